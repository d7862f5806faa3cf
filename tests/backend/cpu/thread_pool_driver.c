/* Drives the thread pool from several threads, for test_thread_pool.py. Exits with 0 if every task ran exactly once. */
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/thread_pool.h"

enum { CALLERS = 3, REGIONS = 400, MOST_TASKS = 150 };

/* Plain accesses, so that ThreadSanitizer checks the ordering of the fork and the join. */
static void count_run(const void *data, int64_t index, int64_t count) {
  ((int64_t *)data)[index] += count;
  if (index % 3 == 0) yield_core();
}

static void *call(void *argument) {
  unsigned seed = (uintptr_t)argument;
  for (int region = 0; region < REGIONS; region++) {
    const int64_t threads = (int[]){1, 2, 3, 8, 64}[rand_r(&seed) % 5], count = rand_r(&seed) % (2 * threads + 2);
    int64_t runs[MOST_TASKS] = {0};
    run_region(count_run, runs, count, threads);
    for (int64_t i = 0; i < MOST_TASKS; i++)
      if (runs[i] != (i < count ? count : 0)) _exit(1);
    if (region % 100 == 0) usleep(3 * SPIN_MICROSECONDS);
  }
  return NULL;
}

/* Ends only if both tasks run at once. The worker then outlasts the caller's spinning. */
static void meet(const void *data, int64_t index, int64_t count) {
  atomic_fetch_add((atomic_int *)data, 1);
  while (atomic_load((atomic_int *)data) < count) yield_core();
  if (index) usleep(3 * SPIN_MICROSECONDS);
}

static void wake_sleepers(void) {
  for (int i = 0; i < 3; i++) run_region(meet, &(atomic_int){0}, 2, 2), usleep(3 * SPIN_MICROSECONDS);
}

int main(void) {
  alarm(60);
  pthread_t callers[CALLERS];
  for (uintptr_t i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, (void *)i);
  wake_sleepers();
  int status = 0;
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__) /* whose own locks do not survive such a fork */
  if (!fork()) alarm(60), wake_sleepers(), call(NULL), _exit(0);
  wait(&status);
#endif
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
  return status != 0;
}

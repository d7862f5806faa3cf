/* The fork-join thread pool that all steps share. Included by ort_custom_op.c.

   A parallel region borrows a team of workers. There is one team, and more only if regions run at the same time, as
   those of replicas do. Worker i is offered task i + 1, so it finds its share of a tensor in its own cache. The caller
   runs task 0, and then every task whose worker has not begun: no region waits for a thread to wake or to get a core.
   Tasks must therefore never wait for each other. Workers hold no resources, and end with the process. */
#pragma once
#include <stdatomic.h>
#include <stdlib.h>

#include "runtime/kernel_abi.h"
#include "runtime/threads.h"

enum { IDLE, OFFERED, RUNNING };
enum {
  BUSY_SPINS = 256,         /* after these, a waiting worker gives way to any thread that wants its core */
  JOIN_MICROSECONDS = 100,  /* the caller holds on to its core for longer, since all progress depends on it */
  SPIN_MICROSECONDS = 2000, /* long enough to bridge the steps of a loop. Then a waiting thread sleeps. */
  SEPARATE = 128,           /* bytes between variables that must not share a cache line, or a prefetched pair */
};

typedef struct {
  Task *task;
  const void *data;
  int64_t count, threads;
  _Atomic int64_t *next; /* the first task that has no thread yet */
} Region;

typedef struct {
  _Alignas(SEPARATE) atomic_int state;
  atomic_int sleepers;
  int64_t task;
  Region region;
  Monitor monitor;
} Worker;

typedef struct Team {
  _Alignas(SEPARATE) atomic_bool is_taken;
  int64_t size;
  Worker **workers;
  struct Team *older;
} Team;

static _Atomic(Team *) newest_team;
#ifdef _WIN32
static _Atomic(Team *) last_team; /* see windows_startup.h. It is only the first that a caller tries. */
#else
static _Thread_local Team *last_team;
#endif

static void await_state(Worker *worker, int state) {
  for (int64_t spins = 0, start = 0; atomic_load(&worker->state) != state; spins++) {
    if (spins == BUSY_SPINS) start = microseconds();
    const int64_t waited = spins < BUSY_SPINS ? -1 : microseconds() - start;
    if (waited < (state == IDLE ? JOIN_MICROSECONDS : 0)) spin_hint();
    else if (waited < SPIN_MICROSECONDS) yield_core();
    else {
      monitor_enter(&worker->monitor);
      atomic_fetch_add(&worker->sleepers, 1);
      if (atomic_load(&worker->state) != state) monitor_wait(&worker->monitor);
      atomic_fetch_sub(&worker->sleepers, 1);
      monitor_exit(&worker->monitor);
      spins = 0; /* even if its task has been taken back, since the next region is near */
    }
  }
}

/* A sleeper counts itself and then reads the state, and this does the reverse, so one of them sees the other. */
static void set_state(Worker *worker, int state) {
  atomic_store(&worker->state, state);
  if (!atomic_load(&worker->sleepers)) return;
  monitor_enter(&worker->monitor), monitor_exit(&worker->monitor);
  monitor_wake_all(&worker->monitor);
}

/* Whether this thread won the task that is on offer to a worker. */
static bool claim(Worker *worker, int state) {
  int offered = OFFERED;
  return atomic_load(&worker->state) == OFFERED && atomic_compare_exchange_strong(&worker->state, &offered, state);
}

static void run_tasks(const Region *region, int64_t task) {
  do region->task(region->data, task, region->count);
  while (region->count > region->threads && (task = atomic_fetch_add(region->next, 1)) < region->count);
}

static ThreadResult work(void *argument) {
  Worker *worker = argument;
  set_float_mode(float_mode() | FLUSH_DENORMALS);
  for (;;) {
    await_state(worker, OFFERED);
    if (!claim(worker, RUNNING)) continue;
    run_tasks(&worker->region, worker->task);
    set_state(worker, IDLE);
  }
  return 0;
}

static Team *take_team(void) {
  Team *team = last_team;
  if (team && !atomic_exchange(&team->is_taken, true)) return team;
  team = atomic_load(&newest_team);
  while (team && atomic_exchange(&team->is_taken, true)) team = team->older;
  if (!team && (team = allocate_aligned(SEPARATE, sizeof(Team)))) {
    *team = (Team){.is_taken = true, .older = atomic_load(&newest_team)};
    while (!atomic_compare_exchange_weak(&newest_team, &team->older, team)) continue;
  }
  return last_team = team;
}

/* Returns whether the system allowed one more thread. */
static bool add_worker(Team *team) {
  Worker **workers = realloc(team->workers, (team->size + 1) * sizeof(Worker *));
  if (!workers) return false;
  team->workers = workers;
  Worker *worker = allocate_aligned(SEPARATE, sizeof(Worker));
  if (!worker) return false;
  *worker = (Worker){.state = IDLE, .task = team->size + 1, .monitor = MONITOR_INIT};
  if (!start_thread(work, worker)) return free_aligned(worker), false;
  workers[team->size++] = worker;
  return true;
}

/* Runs task(data, index, count) for each index below count, on at most `threads` threads including this one. */
static void run_region(Task *task, const void *data, int64_t count, int64_t threads) {
  int64_t helpers = (count < threads ? count : threads) - 1;
  Team *team = helpers > 0 ? take_team() : NULL;
  if (!team) {
    for (int64_t i = 0; i < count; i++) task(data, i, count);
    return;
  }
  while (team->size < helpers)
    if (!add_worker(team)) helpers = team->size;
  _Atomic int64_t next = helpers + 1;
  const Region region = {task, data, count, helpers + 1, &next};
  for (int64_t i = 0; i < helpers; i++) team->workers[i]->region = region, set_state(team->workers[i], OFFERED);
  run_tasks(&region, 0);
#ifndef __SANITIZE_THREAD__ /* which sees a race only between tasks that run on different threads */
  for (int64_t i = 0; i < helpers; i++)
    if (claim(team->workers[i], IDLE)) run_tasks(&region, i + 1);
#endif
  for (int64_t i = 0; i < helpers; i++) await_state(team->workers[i], IDLE);
  atomic_store_explicit(&team->is_taken, false, memory_order_release);
}

/* A forked child has none of the workers, and starts its own. */
static void forget_teams(void) { atomic_store(&newest_team, last_team = NULL); }
__attribute__((constructor)) static void prepare_pool(void) { call_in_forked_child(forget_teams); }

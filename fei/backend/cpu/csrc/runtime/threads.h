/* All that the thread pool needs from the operating system and the CPU. */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#include "runtime/float_mode.h"

typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t condition;
} Monitor;

#define MONITOR_INIT {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static void monitor_enter(Monitor *m) { pthread_mutex_lock(&m->mutex); }
static void monitor_exit(Monitor *m) { pthread_mutex_unlock(&m->mutex); }
static void monitor_wait(Monitor *m) { pthread_cond_wait(&m->condition, &m->mutex); }
static void monitor_wake_all(Monitor *m) { pthread_cond_broadcast(&m->condition); }
static void yield_core(void) { sched_yield(); }
static void call_in_forked_child(void (*function)(void)) { pthread_atfork(NULL, NULL, function); }

static bool start_thread(void *(*function)(void *), void *argument) {
  pthread_t thread;
  return !pthread_create(&thread, NULL, function, argument) && !pthread_detach(thread);
}

static int64_t microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}

#if defined(__x86_64__)
static void spin_hint(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
static void spin_hint(void) { __asm__ volatile("isb"); }
#else
static void spin_hint(void) {}
#endif

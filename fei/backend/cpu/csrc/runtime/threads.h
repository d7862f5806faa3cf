/* All that the thread pool needs from the operating system and the CPU. */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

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

/* Arithmetic on denormals can be a hundred times slower, and decaying optimizer state is full of them. */
#if defined(__x86_64__)
enum { FLUSH_DENORMALS = 0x8040 };
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((uint32_t)mode); }
static void spin_hint(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
enum { FLUSH_DENORMALS = 1 << 24 };
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void spin_hint(void) { __asm__ volatile("isb"); }
#else
enum { FLUSH_DENORMALS = 0 };
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
static void spin_hint(void) {}
#endif

/* All that the thread pool needs from the operating system and the CPU. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "runtime/float_mode.h"

enum { STACK_BYTES = 8 << 20 }; /* as on Linux. A thread would get 1 MB on Windows, and half of that on macOS. */

#ifdef _WIN32
#ifndef __clang__
#error "On Windows, GCC does not align the stack for AVX. Unset CC, or name a Clang in it."
#endif
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

typedef struct {
  SRWLOCK mutex;
  CONDITION_VARIABLE condition;
} Monitor;
typedef DWORD ThreadResult;

#define MONITOR_INIT {SRWLOCK_INIT, CONDITION_VARIABLE_INIT}

static void monitor_enter(Monitor *m) { AcquireSRWLockExclusive(&m->mutex); }
static void monitor_exit(Monitor *m) { ReleaseSRWLockExclusive(&m->mutex); }
static void monitor_wait(Monitor *m) { SleepConditionVariableSRW(&m->condition, &m->mutex, INFINITE, 0); }
static void monitor_wake_all(Monitor *m) { WakeAllConditionVariable(&m->condition); }
static void yield_core(void) { SwitchToThread(); }
static void call_in_forked_child(void (*function)(void)) { (void)function; }
static void *allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
static void free_aligned(void *memory) { _aligned_free(memory); }

static bool start_thread(ThreadResult (*function)(void *), void *argument) {
  HANDLE thread = CreateThread(NULL, STACK_BYTES, function, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return thread && CloseHandle(thread);
}

static int64_t microseconds(void) {
  LARGE_INTEGER ticks, frequency;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&frequency);
  return ticks.QuadPart * 1e6 / frequency.QuadPart;
}
#else
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t condition;
} Monitor;
typedef void *ThreadResult;

#define MONITOR_INIT {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static void monitor_enter(Monitor *m) { pthread_mutex_lock(&m->mutex); }
static void monitor_exit(Monitor *m) { pthread_mutex_unlock(&m->mutex); }
static void monitor_wait(Monitor *m) { pthread_cond_wait(&m->condition, &m->mutex); }
static void monitor_wake_all(Monitor *m) { pthread_cond_broadcast(&m->condition); }
static void yield_core(void) { sched_yield(); }
static void call_in_forked_child(void (*function)(void)) { pthread_atfork(NULL, NULL, function); }
static void *allocate_aligned(size_t alignment, size_t bytes) { return aligned_alloc(alignment, bytes); }
static void free_aligned(void *memory) { free(memory); }

static bool start_thread(ThreadResult (*function)(void *), void *argument) {
  pthread_t thread;
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes)) return false;
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  const bool started = !pthread_create(&thread, &attributes, function, argument) && !pthread_detach(thread);
  pthread_attr_destroy(&attributes);
  return started;
}

static int64_t microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}
#endif

#if defined(__x86_64__)
static void spin_hint(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
static void spin_hint(void) { __asm__ volatile("isb"); }
#else
static void spin_hint(void) {}
#endif

/* Arithmetic for sizing work and sharing it between threads. */
#pragma once
#include <stdbool.h>

#include "runtime/kernel_abi.h"
#include "simd/vector.h"

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32 /* for vectors */
#else
#define REGISTERS 16
#endif

enum {
  LINE = 16,          /* floats in a cache line */
  TASK_CYCLES = 12000 /* less work than this does not repay waking a thread */
};

/* Hides where a value came from. GCC otherwise rewrites an unrolled loop's addresses until it runs out of registers. */
#define KEEP(value) __asm__("" : "+r"(value))

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t clamp(int64_t x, int64_t low, int64_t high) { return most(low, least(x, high)); }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

/* The size that cuts `total` into the fewest parts of at most `limit`, and leaves no tiny last part. */
INLINE int64_t even_size(int64_t total, int64_t limit) { return total ? divide_up(total, divide_up(total, limit)) : 1; }

INLINE int64_t task_count(const Call *call, int64_t cycles) { return clamp(cycles / TASK_CYCLES, 1, call->threads); }

#define FOR_SHARE(item, total, task, tasks) \
  for (int64_t item = share(total, task, tasks), item##_end = share(total, task + 1, tasks); item < item##_end; item++)

/* The distance between two tasks' arrays of this size. Without a gap, one core prefetches what the next is writing. */
INLINE int64_t apart(int64_t size) { return round_up(size, LINE) + 64 * LINE; }

/* Where element `index` of a row-major array of these sizes lies under other strides. */
INLINE int64_t strided_offset(int64_t index, int64_t rank, const int64_t *sizes, const int64_t *strides) {
  int64_t offset = 0;
  for (int64_t axis = rank - 1; axis >= 0 && index; index /= sizes[axis--])
    offset += index % sizes[axis] * strides[axis];
  return offset;
}

/* The call's one piece of scratch memory, cut into tables of offsets and an array of floats. */
typedef struct {
  int64_t *tables;
  float *floats;
} Scratch;

INLINE Scratch get_scratch(Call *call, int64_t offsets, int64_t floats) {
  offsets = round_up(offsets, LINE);
  int64_t *memory = call->scratch(call, offsets * sizeof(int64_t) + floats * sizeof(float));
  return (Scratch){memory, memory ? (float *)(memory + offsets) : NULL};
}

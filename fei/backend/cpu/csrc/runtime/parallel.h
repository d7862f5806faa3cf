/* Integer helpers for sizing work, static partitioning among threads, and scratch memory. */
#pragma once
#include <stdbool.h>

#include "runtime/compiler_hints.h"
#include "runtime/kernel_abi.h"

enum {
  LINE = 16,          /* floats in a cache line */
  TASK_CYCLES = 12000 /* the minimum work that justifies waking a thread */
};

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t clamp(int64_t x, int64_t low, int64_t high) { return max(low, min(x, high)); }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* The size that cuts `total` into the fewest parts of at most `limit`, and leaves no tiny last part. */
INLINE int64_t even_size(int64_t total, int64_t limit) { return total ? ceil_div(total, ceil_div(total, limit)) : 1; }

INLINE int64_t task_count(const Call *call, int64_t cycles) { return clamp(cycles / TASK_CYCLES, 1, call->threads); }

/* The start of shard `index`, when `total` items are split into `count` nearly equal shards. */
INLINE int64_t shard(int64_t total, int64_t index, int64_t count) { return total * index / count; }

#define FOR_SHARD(item, total, task, tasks) \
  for (int64_t item = shard(total, task, tasks), item##_end = shard(total, task + 1, tasks); item < item##_end; item++)

/* The stride between per-task arrays of this size. The gap stops false sharing through the hardware prefetcher. */
INLINE int64_t padded_stride(int64_t size) { return round_up(size, LINE) + 64 * LINE; }

/* The offset, under `strides`, of element `index` of a row-major array of these sizes. */
INLINE int64_t strided_offset(int64_t index, int64_t rank, const int64_t *sizes, const int64_t *strides) {
  int64_t offset = 0;
  for (int64_t axis = rank - 1; axis >= 0 && index; index /= sizes[axis--])
    offset += index % sizes[axis] * strides[axis];
  return offset;
}

/* The call's single scratch allocation, split into offset tables and an array of floats. */
typedef struct {
  int64_t *tables;
  float *floats;
} Scratch;

INLINE Scratch get_scratch(Call *call, int64_t offsets, int64_t floats) {
  offsets = round_up(offsets, LINE);
  int64_t *memory = call->scratch(call, offsets * sizeof(int64_t) + floats * sizeof(float));
  return (Scratch){memory, memory ? (float *)(memory + offsets) : NULL};
}

/* Software prefetching. Requesting a few cache lines at a time overlaps memory latency with arithmetic. */
#pragma once
#include "runtime/parallel.h"

/* The rows of a matrix that remain to be prefetched. All zeros means none. */
typedef struct {
  const float *row;
  int64_t rows, width, stride;
  int64_t pace, offset; /* cache lines per round; position in the current row */
} Prefetch;

INLINE Prefetch plan_prefetch(const float *first, int64_t rows, int64_t width, int64_t stride, int64_t rounds) {
  if (rows <= 0 || width <= 0) return (Prefetch){0};
  if (width == stride) width *= rows, rows = 1;
  const int64_t misalignment = (uintptr_t)first / sizeof(float) % LINE; /* from the start of the cache line */
  width += stride % LINE ? LINE - 1 : misalignment;
  return (Prefetch){first - misalignment, rows, width, stride, ceil_div(rows * ceil_div(width, LINE), rounds), 0};
}

/* Prefetches the next `pace` cache lines. */
INLINE void prefetch_round(Prefetch *prefetch) {
  if (!prefetch->rows) return;
  int64_t offset = prefetch->offset, remaining = prefetch->pace;
  do {
    __builtin_prefetch(prefetch->row + offset, 0, 2);
    if ((offset += LINE) < prefetch->width) continue;
    offset = 0, prefetch->row += prefetch->stride;
    if (!--prefetch->rows) return;
  } while (--remaining);
  prefetch->offset = offset;
}

/* Prefetches the start of the row that a loop over `ids` reaches soon after position i. The hardware does the rest. */
INLINE void prefetch_later_row(const float *table, int64_t rows, int64_t width, const int64_t *ids, int64_t i,
                               int64_t count) {
  const int64_t row = ids[min(i + 16, count - 1)];
  if (0 <= row && row < rows)
    for (int64_t j = 0; j < min(width, 8 * LINE); j += LINE) __builtin_prefetch(table + row * width + j);
}

/* Prefetches a contiguous range that is too large for rounds, since a burst of requests stalls the CPU. The
   microkernel's inner loop issues one request per iteration, `pace` floats apart. */
typedef struct {
  const float *next;
  int64_t pace;
} PrefetchStream;

/* Prefetching. Asking for a few cache lines at a time hides the wait for memory behind other work. */
#pragma once
#include "runtime/parallel.h"

/* A matrix that will be needed soon, less the rows that have been asked for. All zeros is none. */
typedef struct {
  const float *row;
  int64_t rows, width, stride;
  int64_t pace, at; /* cache lines in each round; the place in the row */
} Ahead;

INLINE Ahead ahead_of(const float *first, int64_t rows, int64_t width, int64_t stride, int64_t rounds) {
  if (rows <= 0 || width <= 0) return (Ahead){0};
  if (width == stride) width *= rows, rows = 1;
  const int64_t early = (uintptr_t)first / sizeof(float) % LINE; /* from the start of the cache line */
  width += stride % LINE ? LINE - 1 : early;
  return (Ahead){first - early, rows, width, stride, divide_up(rows * divide_up(width, LINE), rounds), 0};
}

/* One round. */
INLINE void fetch_ahead(Ahead *ahead) {
  if (!ahead->rows) return;
  int64_t at = ahead->at, left = ahead->pace;
  do {
    __builtin_prefetch(ahead->row + at, 0, 2);
    if ((at += LINE) < ahead->width) continue;
    at = 0, ahead->row += ahead->stride;
    if (!--ahead->rows) return;
  } while (--left);
  ahead->at = at;
}

/* Memory in one piece, where there is too much of it for rounds: a burst of requests stalls the CPU until most are
   answered. The innermost loop asks for it instead, and moves on by `pace` floats each time. */
typedef struct {
  const float *at;
  int64_t pace;
} Trickle;

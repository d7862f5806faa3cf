/* The products of Winograd's method. A stack is 36 small matrices, one for each point of the transform. */
#pragma once
#include "simd/prefetch.h"
#include "simd/copy.h"
#include "winograd/transforms.h"

enum { PANEL = 2 * LANES, HIGH = REGISTERS == 32 ? 8 : 6, LOW = 4, AHEADS = 3 };

typedef struct {
  float *at;
  int64_t row, point; /* strides */
  int64_t size;
} Stack;

/* Products use whole groups of rows, and an odd number of lines spreads the points over the cache's sets. */
INLINE Stack stack_of(int64_t rows, int64_t columns) {
  const int64_t point = (divide_up((rows + LOW - 1) * columns, LINE) | 1) * LINE;
  return (Stack){NULL, columns, point, POINTS * point};
}

/* A stack that keeps all the points of a row together. */
INLINE Stack stack_by_rows(int64_t rows, int64_t columns) {
  const int64_t row = (divide_up(POINTS * columns, LINE) | 1) * LINE;
  return (Stack){NULL, row, columns, (rows + LOW - 1) * row};
}

/* c[i][j] (+)= sum over k of a[i * a_row + k * a_step] * b[k][j], where the rows of b and c are one panel wide. */
INLINE void multiply_rows(float *c, const float *a, int64_t a_row, int64_t a_step, const float *b, int64_t depth,
                          bool add, const int height, const int vectors) {
  const float *from[] = {a, a + 3 * a_row, a + 6 * a_row}; /* one register addresses three rows */
  const float *const end = b + depth * PANEL;
  vec sums[HIGH][2] = {0};
#pragma GCC unroll 2
  do {
    UNROLL for (int i = 0; i < height; i++) {
      UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += splat(from[i / 3][i % 3 * a_row]) * load(b + j * LANES);
    }
    UNROLL for (int i = 0; i < height; i += 3) {
      from[i / 3] += a_step;
      if (!add) KEEP(from[i / 3]);
    }
  } while ((b += PANEL) != end);
  UNROLL for (int i = 0; i < height; i++) {
    UNROLL for (int j = 0; j < vectors; j++) {
      float *to = c + i * PANEL + j * LANES;
      store(to, add ? load(to) + sums[i][j] : sums[i][j]);
    }
  }
}

/* A round of prefetching. Products are short, so one run of memory takes a short cut, which may overshoot a little. */
INLINE void fetch(Ahead *ahead) {
  if (ahead->rows != 1) {
    fetch_ahead(ahead);
    return;
  }
  const float *at = ahead->row + ahead->at, *end = ahead->row + (ahead->at += ahead->pace * LINE);
  do __builtin_prefetch(at, 0, 2);
  while ((at += LINE) < end);
}

INLINE void multiply_stacks(Stack c, Stack a, int64_t a_row, int64_t a_step, Stack b, int64_t rows, int64_t depth,
                            bool add, Ahead ahead[AHEADS], const int vectors) {
  for (int point = 0; point < POINTS; point++, a.at += a.point, b.at += b.point, c.at += c.point) {
    UNROLL for (int i = 0; i < AHEADS; i++) fetch(ahead + i);
    int64_t i = 0;
    for (; rows - i > LOW && (rows - i > 2 * LOW || rows - i <= HIGH); i += HIGH)
      multiply_rows(c.at + i * PANEL, a.at + i * a_row, a_row, a_step, b.at, depth, add, HIGH, vectors);
    for (; i < rows; i += LOW)
      multiply_rows(c.at + i * PANEL, a.at + i * a_row, a_row, a_step, b.at, depth, add, LOW, vectors);
  }
}

/* c = a b at each point, with a round of prefetching before each. */
static __attribute__((noinline)) void multiply(Stack c, Stack a, Stack b, int64_t rows, int64_t columns, int64_t depth,
                                               Ahead ahead[AHEADS]) {
  if (columns > LANES) multiply_stacks(c, a, a.row, 1, b, rows, depth, false, ahead, 2);
  else multiply_stacks(c, a, a.row, 1, b, rows, depth, false, ahead, 1);
}

/* Likewise c += transpose(a) b. */
static __attribute__((noinline)) void add_product(Stack c, Stack a, Stack b, int64_t rows, int64_t columns,
                                                  int64_t depth, Ahead ahead[AHEADS]) {
  if (columns > LANES) multiply_stacks(c, a, 1, a.row, b, rows, depth, true, ahead, 2);
  else multiply_stacks(c, a, 1, a.row, b, rows, depth, true, ahead, 1);
}

/* Products with very few rows, whose time is that of reading b. Each row of c is a weighted sum of b's rows, which are
   read from end to end, several side by side. */
#pragma once
#include "gemm/blocking.h"

enum {
  SWEPT_HEIGHT = 3, /* the most rows of c */
  SWEPT_ROWS = 8,   /* of b */
  SWEPT_COLUMNS = 1024,
};
_Static_assert(SWEPT_HEIGHT * SWEPT_COLUMNS <= DEPTH * PANEL, "the sums must fit where a panel would");

INLINE void sweep_vector(float *sums, const vec *weights, const float *b, int64_t stride, int64_t n, const int rows) {
  vec sum = splat(0);
  UNROLL for (int k = 0; k < rows; k++) sum += weights[k] * load_part(b + k * stride, n);
  store_part(sums, load_part(sums, n) + sum, n);
}

INLINE void sweep(float *sums, const float *a, const float *b, int64_t stride, int64_t columns, const int rows) {
  vec weights[SWEPT_ROWS];
  UNROLL for (int k = 0; k < rows; k++) weights[k] = splat(a[k]);
  int64_t j = 0;
  for (; j + LANES <= columns; j += LANES) sweep_vector(sums + j, weights, b + j, stride, LANES, rows);
  if (j < columns) sweep_vector(sums + j, weights, b + j, stride, columns - j, rows);
}

/* Neither matrix is transposed. The room for packing b holds the sums of DEPTH terms, to keep rounding errors small. */
static void multiply_sweeps(const Form *f, const Part *part) {
  for (int64_t first = 0; first < part->columns; first += SWEPT_COLUMNS) {
    const int64_t columns = least(SWEPT_COLUMNS, part->columns - first);
    float *c = part->c + first, *sums = part->packed_b;
    for (int64_t i = 0; i < part->rows; i++) {
      if (part->bias) copy(c + i * f->columns, part->bias + first, columns);
      else clear(c + i * f->columns, columns);
    }
    for (int64_t k = 0; k < part->depth;) {
      clear(sums, part->rows * columns);
      for (int64_t end = least(k + DEPTH, part->depth), taken; k < end; k += taken) {
        taken = end - k >= SWEPT_ROWS ? SWEPT_ROWS : 1;
        for (int64_t i = 0; i < part->rows; i++) {
          const float *a = part->a + i * f->depth + k, *b = part->b + k * f->columns + first;
          if (taken > 1) sweep(sums + i * columns, a, b, f->columns, columns, SWEPT_ROWS);
          else sweep(sums + i * columns, a, b, f->columns, columns, 1);
        }
      }
      for (int64_t i = 0; i < part->rows; i++) add_to(c + i * f->columns, sums + i * columns, columns);
    }
    for (int64_t i = 0; i < part->rows; i++) clip_row(c + i * f->columns, columns, part->bounds);
  }
}

/* GEMV-style GEMM for very few rows, which is bound by reading b. Each row of c is a weighted sum of the rows of b,
   which are streamed several at a time. */
#pragma once
#include "gemm/blocking.h"

enum {
  GEMV_MAX_M = 3, /* the most rows of c */
  GEMV_ROWS = 8,  /* of b */
  GEMV_COLUMNS = 1024,
};
_Static_assert(GEMV_MAX_M * GEMV_COLUMNS <= K_BLOCK * PANEL, "the sums must fit where a panel would");

INLINE void gemv_vector(float *sums, const vec *weights, const float *b, int64_t stride, int64_t n, const int rows) {
  vec sum = splat(0);
  UNROLL for (int k = 0; k < rows; k++) sum += weights[k] * load_part(b + k * stride, n);
  store_part(sums, load_part(sums, n) + sum, n);
}

INLINE void gemv(float *sums, const float *a, const float *b, int64_t stride, int64_t columns, const int rows) {
  vec weights[GEMV_ROWS];
  UNROLL for (int k = 0; k < rows; k++) weights[k] = splat(a[k]);
  int64_t j = 0;
  for (; j + LANES <= columns; j += LANES) gemv_vector(sums + j, weights, b + j, stride, LANES, rows);
  if (j < columns) gemv_vector(sums + j, weights, b + j, stride, columns - j, rows);
}

/* Neither matrix is transposed. The packing buffer holds partial sums of K_BLOCK terms, to limit rounding errors. */
static void gemm_small_m(const Shape *f, const Part *part) {
  for (int64_t first = 0; first < part->columns; first += GEMV_COLUMNS) {
    const int64_t columns = min(GEMV_COLUMNS, part->columns - first);
    float *c = part->c + first, *sums = part->packed_b;
    for (int64_t i = 0; i < part->rows; i++) {
      if (part->bias) copy(c + i * f->columns, part->bias + first, columns);
      else clear(c + i * f->columns, columns);
    }
    for (int64_t k = 0; k < part->depth;) {
      clear(sums, part->rows * columns);
      for (int64_t end = min(k + K_BLOCK, part->depth), taken; k < end; k += taken) {
        taken = end - k >= GEMV_ROWS ? GEMV_ROWS : 1;
        for (int64_t i = 0; i < part->rows; i++) {
          const float *a = part->a + i * f->depth + k, *b = part->b + k * f->columns + first;
          if (taken > 1) gemv(sums + i * columns, a, b, f->columns, columns, GEMV_ROWS);
          else gemv(sums + i * columns, a, b, f->columns, columns, 1);
        }
      }
      for (int64_t i = 0; i < part->rows; i++) add_to(c + i * f->columns, sums + i * columns, columns);
    }
    for (int64_t i = 0; i < part->rows; i++) clip_row(c + i * f->columns, columns, part->bounds);
  }
}

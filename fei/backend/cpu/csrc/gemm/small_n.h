/* Dot-product GEMM for few columns, or few rows with b transposed: c[i][j] = dot(a[i], b[j]). The SIMD lanes run along
   k, so b needs no transposing and few columns waste no lanes, but each result needs a horizontal sum. */
#pragma once
#include "simd/copy.h"

enum {
  DOT_ROWS = REGISTERS == 32 ? 4 : 3,
  DOT_COLUMNS = 4,
  DOT_TERMS = 1024,    /* so that a tile's rows stay in the L1 cache */
  DOT_BLOCK = 96,      /* rows of a that stay in the L2 cache */
  DOT_CACHED = 1 << 17 /* floats of b that stay in the L2 cache */
};

typedef struct {
  const float *a, *b, *bias;
  float *c;
  int64_t rows, columns, depth;
  int64_t stride, c_stride; /* `stride` applies to both a and b */
  const Bounds *bounds;     /* or NULL */
} DotGemm;

INLINE void add_terms(vec sums[DOT_ROWS][DOT_COLUMNS], const float *const a[], const float *const b[], int64_t k,
                      int64_t n, const int height) {
  vec a_vectors[DOT_ROWS];
  UNROLL for (int i = 0; i < height; i++) a_vectors[i] = in_register(load_part(a[i] + k, n));
  UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
    const vec b_vector = in_register(load_part(b[j] + k, n));
    UNROLL for (int i = 0; i < height; i++) sums[i][j] += a_vectors[i] * b_vector;
  }
}

INLINE vec add_pairs(vec x, vec y) { return SHUFFLE(x, y, INNER_LOW) + SHUFFLE(x, y, INNER_HIGH); }

/* Horizontal sums of four vectors, in the first four lanes. */
INLINE vec lane_sums(const vec v[DOT_COLUMNS]) {
  vec sums = add_pairs(add_pairs(v[0], v[2]), add_pairs(v[1], v[3]));
#define OTHER_HALF(i) (i ^ LANES / 2)
#define NEXT_FOUR(i) (i ^ 4)
  if (LANES > 8) sums += SHUFFLE(sums, sums, OTHER_HALF);
  if (LANES > 4) sums += SHUFFLE(sums, sums, NEXT_FOUR);
  return sums;
}

/* Adds the terms from k up to `end` to c. */
INLINE void dot_tile(const DotGemm *d, int64_t row, int64_t column, int64_t k, int64_t end, const int height) {
  const int64_t columns = min(DOT_COLUMNS, d->columns - column), c_stride = d->c_stride;
  const bool first = k == 0;
  const float *a[DOT_ROWS], *b[DOT_COLUMNS];
  vec sums[DOT_ROWS][DOT_COLUMNS];
  UNROLL for (int i = 0; i < height; i++) {
    a[i] = d->a + (row + i) * d->stride;
    OPAQUE(a[i]);
    UNROLL for (int j = 0; j < DOT_COLUMNS; j++) sums[i][j] = splat(0);
  }
  UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
    b[j] = d->b + (j < columns ? column + j : column) * d->stride;
    OPAQUE(b[j]);
  }
  for (; k + LANES <= end; k += LANES) add_terms(sums, a, b, k, LANES, height);
  if (k < end) add_terms(sums, a, b, k, end - k, height);
  float *c = d->c + row * c_stride + column;
  const vec bias = d->bias ? load_part(d->bias + column, columns) : splat(0);
  UNROLL for (int i = 0; i < height; i++, c += c_stride) {
    const vec v = lane_sums(sums[i]) + (first ? bias : load_part(c, columns));
    if (columns == DOT_COLUMNS) *(vec4 *)c = (vec4){v[0], v[1], v[2], v[3]};
    else store_part(c, v, columns);
  }
}

/* The depth must not be 0. Each tile of b is applied to a block of rows of a, unless all of b stays in the cache. */
static void gemm_small_n(const DotGemm *d) {
  const int64_t terms = round_up(even_size(d->depth, DOT_TERMS), LANES);
  const int64_t height = round_up(d->columns * d->depth <= DOT_CACHED ? 1 : even_size(d->rows, DOT_BLOCK), DOT_ROWS);
  for (int64_t first = 0; first < d->rows; first += height) {
    const int64_t last = min(first + height, d->rows);
    for (int64_t k = 0; k < d->depth; k += terms) {
      const int64_t end = min(k + terms, d->depth);
      for (int64_t column = 0; column < d->columns; column += DOT_COLUMNS) {
        int64_t row = first;
        for (; row + DOT_ROWS <= last; row += DOT_ROWS) dot_tile(d, row, column, k, end, DOT_ROWS);
        for (; row + 2 <= last; row += 2) dot_tile(d, row, column, k, end, 2);
        if (row < last) dot_tile(d, row, column, k, end, 1);
      }
    }
    for (int64_t row = first; row < last; row++) clip_row(d->c + row * d->c_stride, d->columns, d->bounds);
  }
}

/* The batched GEMM of Winograd convolution: 36 small matrix multiplications, one per transform point. */
#pragma once
#include "simd/prefetch.h"
#include "simd/copy.h"
#include "winograd/transforms.h"

/* The register tile. NEON's vectors are short and its registers many, so it takes four for a panel of 16 columns. */
enum {
  PANEL_VECTORS = LANES == 4 && REGISTERS == 32 ? 4 : 2,
  PANEL = PANEL_VECTORS * LANES,
  FULL_ROWS = LANES == 16 ? 8 : 6,
  TAIL_ROWS = 4,
  PREFETCHES = 3,
};

typedef struct {
  float *at;
  int64_t row, point; /* strides */
  int64_t size;
} Batched;

/* The microkernel uses whole groups of rows. An odd number of cache lines spreads the points over the cache sets. */
INLINE Batched point_major(int64_t rows, int64_t columns) {
  const int64_t point = (ceil_div((rows + TAIL_ROWS - 1) * columns, LINE) | 1) * LINE;
  return (Batched){NULL, columns, point, POINTS * point};
}

/* A layout that keeps all the points of a row together. */
INLINE Batched row_major(int64_t rows, int64_t columns) {
  const int64_t row = (ceil_div(POINTS * columns, LINE) | 1) * LINE;
  return (Batched){NULL, row, columns, (rows + TAIL_ROWS - 1) * row};
}

/* c[i][j] (+)= sum over k of a[i * a_row + k * a_step] * b[k][j], where the rows of b and c are one panel wide. */
INLINE void microkernel(float *c, const float *a, int64_t a_row, int64_t a_step, const float *b, int64_t depth,
                        bool add, const int height, const int vectors) {
  const float *from[] = {a, a + 3 * a_row, a + 6 * a_row}; /* one register addresses three rows */
  const float *const end = b + depth * PANEL;
  vec sums[FULL_ROWS][PANEL_VECTORS]; /* with an initializer, Clang 14 keeps them in memory */
  UNROLL for (int i = 0; i < height; i++) UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
#pragma GCC unroll 2
  do {
    UNROLL for (int i = 0; i < height; i++) {
      UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += splat(from[i / 3][i % 3 * a_row]) * load(b + j * LANES);
    }
    UNROLL for (int i = 0; i < height; i += 3) {
      from[i / 3] += a_step;
      if (!add) OPAQUE(from[i / 3]);
    }
  } while ((b += PANEL) != end);
  UNROLL for (int i = 0; i < height; i++) {
    UNROLL for (int j = 0; j < vectors; j++) {
      float *to = c + i * PANEL + j * LANES;
      store(to, add ? load(to) + sums[i][j] : sums[i][j]);
    }
  }
}

/* One round of prefetching, with a fast path for a contiguous range, which may overshoot a little. */
INLINE void prefetch_fast(Prefetch *prefetch) {
  if (prefetch->rows != 1) {
    prefetch_round(prefetch);
    return;
  }
  const float *at = prefetch->row + prefetch->offset;
  const float *end = prefetch->row + (prefetch->offset += prefetch->pace * LINE);
  do __builtin_prefetch(at, 0, 2);
  while ((at += LINE) < end);
}

INLINE void gemm_points(Batched c, Batched a, int64_t a_row, int64_t a_step, Batched b, int64_t rows, int64_t depth,
                        bool add, Prefetch prefetch[PREFETCHES], const int vectors) {
  for (int point = 0; point < POINTS; point++, a.at += a.point, b.at += b.point, c.at += c.point) {
    UNROLL for (int i = 0; i < PREFETCHES; i++) prefetch_fast(prefetch + i);
    int64_t i = 0;
    for (; rows - i > TAIL_ROWS && (rows - i > 2 * TAIL_ROWS || rows - i <= FULL_ROWS); i += FULL_ROWS)
      microkernel(c.at + i * PANEL, a.at + i * a_row, a_row, a_step, b.at, depth, add, FULL_ROWS, vectors);
    for (; i < rows; i += TAIL_ROWS)
      microkernel(c.at + i * PANEL, a.at + i * a_row, a_row, a_step, b.at, depth, add, TAIL_ROWS, vectors);
  }
}

/* Uses only as many vectors as the columns need. */
#define GEMM_POINTS(columns, ...)                                                 \
  if (PANEL_VECTORS > 3 && columns > 3 * LANES) gemm_points(__VA_ARGS__, 4);      \
  else if (PANEL_VECTORS > 2 && columns > 2 * LANES) gemm_points(__VA_ARGS__, 3); \
  else if (columns > LANES) gemm_points(__VA_ARGS__, 2);                          \
  else gemm_points(__VA_ARGS__, 1)

/* c = a b at each point, with a round of prefetching before each. */
static __attribute__((noinline)) void batched_gemm(Batched c, Batched a, Batched b, int64_t rows, int64_t columns,
                                                   int64_t depth, Prefetch prefetch[PREFETCHES]) {
  GEMM_POINTS(columns, c, a, a.row, 1, b, rows, depth, false, prefetch);
}

/* Likewise c += transpose(a) b. */
static __attribute__((noinline)) void batched_gemm_add(Batched c, Batched a, Batched b, int64_t rows, int64_t columns,
                                                       int64_t depth, Prefetch prefetch[PREFETCHES]) {
  GEMM_POINTS(columns, c, a, 1, a.row, b, rows, depth, true, prefetch);
}

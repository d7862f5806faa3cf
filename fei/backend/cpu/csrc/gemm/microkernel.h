/* The inner loop of every matrix product and dense convolution:

       c[c_rows[i] + j] = sum over k of a[a_rows[i] + a_steps[k]] * b[k * b_stride + j]

   Tables of offsets let `a` be a matrix, its transpose or the patches of an image, with no copy. The columns j are
   one panel: few enough that a tile of several rows of sums stays in registers. */
#pragma once
#include "simd/prefetch.h"
#include "simd/copy.h"

#ifndef TRICKLES /* whether every product of this kernel has a `trickle`. The others' loops pay nothing for it. */
#define TRICKLES false
#endif

#if REGISTERS == 32
#define PANEL_VECTORS 4
#define TILE_ROWS(vectors) ((vectors) == 4 ? 6 : 8)
#else
#define PANEL_VECTORS 3
#define TILE_ROWS(vectors) ((vectors) == 3 ? 4 : (vectors) == 2 ? 6 : 8)
#endif

enum {
  MAX_TILE_ROWS = 8,
  PANEL = PANEL_VECTORS * LANES,
  DEPTH = 256,                      /* terms summed in one go: keeps b in the cache, and rounding errors small */
  SLICE = PANEL > 32 ? 128 : DEPTH, /* as many rows of a panel as fit in the L1 cache */
};

typedef struct {
  const float *a;
  const int64_t *a_rows, *a_steps;
  const float *b; /* read in whole vectors, so past the last column */
  int64_t b_stride;
  float *c;
  const int64_t *c_rows;
  int64_t rows, columns, depth;
  const float *bias;    /* or NULL */
  const Bounds *bounds; /* or NULL */
  bool add;             /* to what c holds, before the bounds apply */
  bool fetch_c;         /* each tile prefetches the place of its results */
  Ahead *ahead;         /* NULL, or two matrices that each get a round before every tile */
  Trickle *trickle;     /* see TRICKLES */
} Product;

/* Some columns, and their number rounded up to whole vectors. */
typedef struct {
  int64_t first, columns, width;
} Panel;

INLINE int64_t panel_count(int64_t columns) { return divide_up(columns, PANEL); }

/* Panels are of nearly equal width, because a narrow one is slow. */
INLINE Panel panel_at(int64_t columns, int64_t index) {
  int64_t vectors = divide_up(columns, LANES), count = panel_count(columns);
  int64_t first = share(vectors, index, count) * LANES, end = share(vectors, index + 1, count) * LANES;
  return (Panel){first, least(end, columns) - first, end - first};
}

INLINE void clip_tile(const Bounds *bounds, vec sums[][PANEL_VECTORS], const int height, const int vectors) {
  const vec low = splat(bounds->low), high = splat(bounds->high);
  UNROLL for (int i = 0; i < height; i++)
    UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = clip_between(sums[i][j], low, high);
}

/* For sums that were added to c. They are deep, so a second look at the tile costs little. */
static __attribute__((noinline)) void clip_stored(const Product *p, int64_t row, int64_t rows) {
  for (int64_t i = 0; i < rows; i++) clip_row(p->c + p->c_rows[row + i], p->columns, p->bounds);
}

/* Row by row, because the rows of c may overlap. */
INLINE void store_tile(const Product *p, int64_t row, vec sums[][PANEL_VECTORS], const bool add, const int height,
                       const int vectors) {
  const int64_t *c_rows = p->c_rows + row;
  float *const first = p->c;
  UNROLL for (int i = 0; i < height; i++) {
    float *c = first + c_rows[i];
    if (add) UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += load(c + j * LANES);
    UNROLL for (int j = 0; j < vectors; j++) store(c + j * LANES, sums[i][j]);
  }
}

INLINE void store_result(float *c, vec sum, int64_t n, bool add, const Bounds *bounds) {
  if (add) sum += load_part(c, n);
  store_part(c, clip(sum, bounds), n);
}

/* Stores a tile that hangs over the last row or column. */
static __attribute__((noinline)) void store_edge(const Product *p, int64_t row, int64_t rows, const vec *sums) {
  const int64_t columns = p->columns, last = columns % LANES, *c_rows = p->c_rows + row;
  const bool add = p->add;
  const Bounds *bounds = p->bounds;
  float *const first = p->c;
  for (int64_t i = 0; i < rows; i++) {
    float *c = first + c_rows[i];
    for (const float *end = c + columns - last; c < end; c += LANES) store_result(c, *sums++, LANES, add, bounds);
    if (last) store_result(c, *sums++, last, add, bounds);
  }
}

/* `height` and `vectors` are constants, so that every loop over them unrolls. The sums and their terms may fill every
   register, so the bias is read from memory. */
INLINE void multiply_tile(const Product *p, const vec *bias, int64_t row, int64_t rows, const int height,
                          const int vectors) {
  KEEP(row);
  const float *a[MAX_TILE_ROWS], *b = p->b;
  vec sums[MAX_TILE_ROWS][PANEL_VECTORS];
  if (p->ahead) fetch_ahead(p->ahead), fetch_ahead(p->ahead + 1);
  UNROLL for (int i = 0; i < height; i++) {
    a[i] = p->a + p->a_rows[i < rows ? row + i : row];
    KEEP(a[i]);
    UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = bias[j];
  }
  if (p->fetch_c && rows == height) {
    UNROLL for (int i = 0; i < height; i++)
      UNROLL for (int j = 0; j < vectors * LANES; j += LINE) __builtin_prefetch(p->c + p->c_rows[row + i] + j, 1);
  }
  const int64_t b_stride = p->b_stride;
  Trickle trickle = TRICKLES ? *p->trickle : (Trickle){0};
#pragma GCC unroll 2
  for (const int64_t *step = p->a_steps, *end = step + p->depth; step < end; step++, b += b_stride) {
    if (TRICKLES) __builtin_prefetch(trickle.at, 0, 2), trickle.at += trickle.pace;
    vec right[PANEL_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) right[j] = in_register(load(b + j * LANES));
    UNROLL for (int i = 0; i < height; i++) {
      vec left = splat(a[i][*step]);
      UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += left * right[j];
    }
  }
  if (TRICKLES) p->trickle->at = trickle.at;
  if (rows < height || p->columns < vectors * LANES) {
    vec edge[MAX_TILE_ROWS * PANEL_VECTORS];
    UNROLL for (int i = 0; i < height; i++) UNROLL for (int j = 0; j < vectors; j++) edge[i * vectors + j] = sums[i][j];
    store_edge(p, row, rows, edge);
  } else if (p->add) {
    store_tile(p, row, sums, true, height, vectors);
    if (p->bounds) clip_stored(p, row, height);
  } else {
    if (p->bounds) clip_tile(p->bounds, sums, height, vectors);
    store_tile(p, row, sums, false, height, vectors);
  }
}

/* Full tiles, then low ones for the rows left over. */
#define DEFINE_MULTIPLY(vectors)                                                                           \
  static void multiply_##vectors(const Product *p, const vec *bias) {                                      \
    enum { FULL = TILE_ROWS(vectors), LOW = FULL == 8 ? 4 : 2 };                                           \
    int64_t row = 0;                                                                                       \
    for (; row + FULL <= p->rows; row += FULL) multiply_tile(p, bias, row, FULL, FULL, vectors);           \
    for (; row < p->rows; row += LOW) multiply_tile(p, bias, row, least(p->rows - row, LOW), LOW, vectors); \
  }
DEFINE_MULTIPLY(1)
DEFINE_MULTIPLY(2)
DEFINE_MULTIPLY(3)
#if PANEL_VECTORS == 4
DEFINE_MULTIPLY(4)
#endif

static void multiply(const Product *whole) {
  static void (*const by_vectors[])(const Product *, const vec *) = {
      multiply_1, multiply_2, multiply_3,
#if PANEL_VECTORS == 4
      multiply_4,
#endif
  };
  Product part = *whole;
  int64_t size = whole->depth <= DEPTH ? DEPTH : even_size(whole->depth, DEPTH), left = whole->depth;
  for (;;) {
    part.depth = least(size, left);
    left -= part.depth;
    part.bounds = bounds_if(whole->bounds, !left);
    vec bias[PANEL_VECTORS];
    UNROLL for (int j = 0; j < PANEL_VECTORS; j++) bias[j] = splat(0);
    for (int64_t j = 0; part.bias && j < part.columns; j += LANES)
      bias[j / LANES] = load_part(part.bias + j, least(part.columns - j, LANES));
    by_vectors[(part.columns - 1) / LANES](&part, bias);
    if (!left) return;
    part.a_steps += size;
    part.b += size * part.b_stride;
    part.bias = NULL;
    part.add = true;
  }
}

/* Rows of b that lie far apart crowd into a few cache sets, which matters if many tiles will read them. */
INLINE bool worth_packing(int64_t b_stride, int64_t rows) { return b_stride > 2 * PANEL && rows > 2 * MAX_TILE_ROWS; }

/* Whether the last vector of b would reach past the end of its array. */
INLINE bool reads_past(const Product *p, const float *end) {
  return (p->depth - 1) * p->b_stride + round_up(p->columns, LANES) > end - p->b;
}

INLINE void copy_vectors(float *to, const float *from, int64_t stride, int64_t rows, const int vectors) {
  for (; rows > 0; rows--, from += stride, to += vectors * LANES)
    UNROLL for (int j = 0; j < vectors; j++) store(to + j * LANES, load(from + j * LANES));
}

/* Replaces b by a copy whose rows are aligned and close together. */
INLINE void pack_b(Product *p, float *packed) {
  if (p->columns == PANEL) copy_vectors(packed, p->b, p->b_stride, p->depth, PANEL_VECTORS);
  else if (p->columns == 2 * LANES) copy_vectors(packed, p->b, p->b_stride, p->depth, 2);
  else copy_matrix(packed, round_up(p->columns, LANES), p->b, p->b_stride, p->depth, p->columns);
  p->b = packed, p->b_stride = round_up(p->columns, LANES);
}

INLINE void fill_offsets(int64_t *table, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; i++) table[i] = i * stride;
}

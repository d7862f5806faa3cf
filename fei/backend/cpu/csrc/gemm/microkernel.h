/* The register-tiled GEMM microkernel behind matmul, direct convolution, attention and RNNs:

       c[c_rows[i] + j] = sum over k of a[a_rows[i] + a_steps[k]] * b[k * b_stride + j]

   Offset tables let `a` be a matrix, its transpose or an image's im2col matrix, with no copy. The columns j form one
   panel, narrow enough that a tile of accumulators stays in registers. The epilogue adds a bias and clamps. */
#pragma once
#include "simd/prefetch.h"
#include "simd/copy.h"

#ifndef STREAM_PREFETCH /* whether every Gemm in this file has a `stream`; other kernels pay nothing for it */
#define STREAM_PREFETCH false
#endif
#ifndef SPREAD_PREFETCH /* whether a tile has a further round of prefetching after every ROUND_STEPS terms */
#define SPREAD_PREFETCH false
#endif

/* With 32 registers, 24 hold sums and 4 a row of b. The others take elements of a, which NEON multiplies by as lanes. */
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
  K_BLOCK = 256,                      /* terms per pass: keeps b in the cache, and rounding errors small */
  SLICE = PANEL > 32 ? 128 : K_BLOCK, /* as many rows of a panel as fit in the L1 cache */
  ROUND_STEPS = PANEL > 32 ? 32 : 64, /* about 400 cycles */
};

typedef struct {
  const float *a;
  const int64_t *a_rows, *a_steps;
  const float *b; /* read in whole vectors, so past the last column */
  int64_t b_stride;
  float *c;
  const int64_t *c_rows;
  int64_t rows, columns, depth;
  const float *bias;      /* or NULL */
  const Bounds *bounds;   /* or NULL */
  bool add;               /* accumulate into c, before the clamp */
  bool fetch_c;           /* each tile prefetches its part of c */
  Prefetch *prefetch;     /* NULL, or two matrices to prefetch, one round before every tile */
  PrefetchStream *stream; /* see STREAM_PREFETCH */
} Gemm;

/* A range of columns. The width is their number rounded up to whole vectors. */
typedef struct {
  int64_t first, columns, width;
} Panel;

INLINE int64_t panel_count(int64_t columns) { return ceil_div(columns, PANEL); }

/* Part `index` of `count`, when the columns are split evenly by whole vectors. */
INLINE Panel split_columns(int64_t columns, int64_t index, int64_t count) {
  int64_t vectors = ceil_div(columns, LANES);
  int64_t first = shard(vectors, index, count) * LANES, end = shard(vectors, index + 1, count) * LANES;
  return (Panel){first, min(end, columns) - first, end - first};
}

/* Panels are of nearly equal width, because a narrow one is slow. */
INLINE Panel panel_at(int64_t columns, int64_t index) { return split_columns(columns, index, panel_count(columns)); }

INLINE void clip_tile(const Bounds *bounds, vec sums[][PANEL_VECTORS], const int height, const int vectors) {
  const vec low = splat(bounds->low), high = splat(bounds->high);
  UNROLL for (int i = 0; i < height; i++)
    UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = clip_between(sums[i][j], low, high);
}

/* Clamps a tile that was accumulated into c. Such sums are deep, so a second pass costs little. */
static __attribute__((noinline)) void clip_stored(const Gemm *p, int64_t row, int64_t rows) {
  for (int64_t i = 0; i < rows; i++) clip_row(p->c + p->c_rows[row + i], p->columns, p->bounds);
}

/* Row by row, because the rows of c may overlap. */
INLINE void store_tile(const Gemm *p, int64_t row, vec sums[][PANEL_VECTORS], const bool add, const int height,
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

/* Stores a partial tile at the last rows or columns. */
static __attribute__((noinline)) void store_edge(const Gemm *p, int64_t row, int64_t rows, const vec *sums) {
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

/* In place and in the order written. Clang otherwise shuffles the accumulators about, and spills some. */
INLINE void multiply_add(vec *sum, vec a, vec b) {
#if defined(__clang__) && defined(__FMA__) && LANES > 4
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#else
  *sum += a * b;
#endif
}

/* Adds the outer product of a column of a and a row of b to a tile. */
INLINE void add_term(vec sums[][PANEL_VECTORS], const float *const a[], int64_t step, const float *b, const int height,
                     const int vectors) {
  vec b_vectors[PANEL_VECTORS];
  UNROLL for (int j = 0; j < vectors; j++) b_vectors[j] = in_register(load(b + j * LANES));
  UNROLL for (int i = 0; i < height; i++) {
    vec a_element = splat(a[i][step]);
    UNROLL for (int j = 0; j < vectors; j++) multiply_add(&sums[i][j], a_element, b_vectors[j]);
  }
}

/* Computes one tile of c. `height` and `vectors` are constants, so every loop over them unrolls. The accumulators and
   operands may fill every register, so the bias is read from memory. */
INLINE void gemm_microkernel(const Gemm *p, const vec *bias, int64_t row, int64_t rows, const int height,
                             const int vectors) {
  OPAQUE(row);
  const float *a[MAX_TILE_ROWS], *b = p->b;
  vec sums[MAX_TILE_ROWS][PANEL_VECTORS];
  if (p->prefetch) prefetch_round(p->prefetch), prefetch_round(p->prefetch + 1);
  UNROLL for (int i = 0; i < height; i++) {
    a[i] = p->a + p->a_rows[i < rows ? row + i : row];
    OPAQUE(a[i]);
    UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = bias[j];
  }
  if (p->fetch_c && rows == height) {
    UNROLL for (int i = 0; i < height; i++)
      UNROLL for (int j = 0; j < vectors * LANES; j += LINE) __builtin_prefetch(p->c + p->c_rows[row + i] + j, 1);
  }
  const int64_t b_stride = p->b_stride;
  PrefetchStream stream = STREAM_PREFETCH ? *p->stream : (PrefetchStream){0};
  const int64_t *step = p->a_steps, *const end = step + p->depth;
  while (SPREAD_PREFETCH && p->prefetch && end - step > ROUND_STEPS && p->prefetch[0].rows | p->prefetch[1].rows) {
#pragma GCC unroll 2
    for (int k = 0; k < ROUND_STEPS; k++, step++, b += b_stride) add_term(sums, a, *step, b, height, vectors);
    prefetch_round(p->prefetch), prefetch_round(p->prefetch + 1);
  }
#pragma GCC unroll 2
  for (; step < end; step++, b += b_stride) {
    if (STREAM_PREFETCH) __builtin_prefetch(stream.next, 0, 2), stream.next += stream.pace;
    add_term(sums, a, *step, b, height, vectors);
  }
  if (STREAM_PREFETCH) p->stream->next = stream.next;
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

/* Runs the microkernel on full tiles, then on shorter ones for the remaining rows. */
#define DEFINE_GEMM(vectors)                                                                                    \
  static void gemm_##vectors(const Gemm *p, const vec *bias) {                                                  \
    enum { FULL = TILE_ROWS(vectors), TAIL = FULL == 8 ? 4 : 2 };                                               \
    int64_t row = 0;                                                                                            \
    for (; row + FULL <= p->rows; row += FULL) gemm_microkernel(p, bias, row, FULL, FULL, vectors);             \
    for (; row < p->rows; row += TAIL) gemm_microkernel(p, bias, row, min(p->rows - row, TAIL), TAIL, vectors); \
  }
DEFINE_GEMM(1)
DEFINE_GEMM(2)
DEFINE_GEMM(3)
#if PANEL_VECTORS == 4
DEFINE_GEMM(4)
#endif

static void gemm_panel(const Gemm *gemm) {
  static void (*const by_vectors[])(const Gemm *, const vec *) = {
      gemm_1, gemm_2, gemm_3,
#if PANEL_VECTORS == 4
      gemm_4,
#endif
  };
  Gemm part = *gemm;
  int64_t size = gemm->depth <= K_BLOCK ? K_BLOCK : even_size(gemm->depth, K_BLOCK), remaining = gemm->depth;
  for (;;) {
    part.depth = min(size, remaining);
    remaining -= part.depth;
    part.bounds = bounds_if(gemm->bounds, !remaining);
    vec bias[PANEL_VECTORS];
    UNROLL for (int j = 0; j < PANEL_VECTORS; j++) bias[j] = splat(0);
    for (int64_t j = 0; part.bias && j < part.columns; j += LANES)
      bias[j / LANES] = load_part(part.bias + j, min(part.columns - j, LANES));
    by_vectors[(part.columns - 1) / LANES](&part, bias);
    if (!remaining) return;
    part.a_steps += size;
    part.b += size * part.b_stride;
    part.bias = NULL;
    part.add = true;
  }
}

/* Widely strided rows of b conflict in a few cache sets, which matters if many tiles read them. */
INLINE bool worth_packing(int64_t b_stride, int64_t rows) { return b_stride > 2 * PANEL && rows > 2 * MAX_TILE_ROWS; }

/* Whether the last vector of b would reach past the end of its array. */
INLINE bool reads_past(const Gemm *p, const float *end) {
  return (p->depth - 1) * p->b_stride + round_up(p->columns, LANES) > end - p->b;
}

INLINE void copy_vectors(float *to, const float *from, int64_t stride, int64_t rows, const int vectors) {
  for (; rows > 0; rows--, from += stride, to += vectors * LANES)
    UNROLL for (int j = 0; j < vectors; j++) store(to + j * LANES, load(from + j * LANES));
}

/* Packs b: replaces it by a copy with aligned, adjacent rows. */
INLINE void pack_b(Gemm *p, float *packed) {
  if (p->columns == PANEL) copy_vectors(packed, p->b, p->b_stride, p->depth, PANEL_VECTORS);
  else if (p->columns == 2 * LANES) copy_vectors(packed, p->b, p->b_stride, p->depth, 2);
  else copy_matrix(packed, round_up(p->columns, LANES), p->b, p->b_stride, p->depth, p->columns);
  p->b = packed, p->b_stride = round_up(p->columns, LANES);
}

INLINE void fill_offsets(int64_t *table, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; i++) table[i] = i * stride;
}

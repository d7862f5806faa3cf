/* Cache blocking and packing for one task's part of a GEMM. A block of b is packed into panels and stays in the L2
   cache, while the rows of a stream past it a few at a time. */
#pragma once
#include "gemm/microkernel.h"
#include "gemm/packed_matrix.h"

enum {
  ROW_UNIT = 24,             /* a multiple of every tile's height */
  BLOCK_ROWS = 4 * ROW_UNIT, /* of a and c */
  MAX_ROWS = 11 * ROW_UNIT,  /* the same, for short rows */
  B_FLOATS = 288 * K_BLOCK,  /* in a block of b */
  A_STRIDE = SLICE + LINE,   /* of a packed block of a */
  A_FLOATS = BLOCK_ROWS * A_STRIDE,
  CACHED = 1 << 16, /* a matrix of more floats is probably not in the L2 cache */
};

/* The shape of the full GEMM. */
typedef struct {
  int64_t rows, columns, depth, transpose_a, transpose_b;
} Shape;

typedef struct {
  const float *a, *b, *b_end, *bias;
  float *c, *packed_a, *packed_b;
  int64_t rows, columns, depth;
  const Bounds *bounds; /* or NULL */
  /* If not NULL, this stands for b. The part then starts at these positions along its n and k. */
  const PackedMatrix *packed;
  int64_t first_column, first_k;
} Part;

/* Each step down a transposed matrix touches a new cache line, and long rows conflict in a few cache sets. Packing is
   worth its cost only if many panels read the copy. */
static bool packs_a(const Shape *f) { return f->transpose_a && f->rows > 128 && f->columns >= 128 && f->depth >= 16; }
static bool walks_down_a(const Shape *f) { return f->transpose_a && !packs_a(f) && f->depth >= 32; }

/* With few rows of a, packing b is not worth its cost, and b is best read along its rows. */
static bool streams_b(const Shape *f) { return !f->transpose_b && f->rows <= 2 * MAX_TILE_ROWS && f->columns > 128; }

/* A GEMM with small k is mostly stores, which are faster along a few long rows than down many. */
static int64_t block_rows(const Shape *f) {
  if (walks_down_a(f) || max(f->depth, f->columns) <= 64) return MAX_ROWS;
  return f->depth < 32 && f->columns > 128 ? ROW_UNIT : BLOCK_ROWS;
}

/* When tiles read down an unpacked matrix, the rows that they touch must stay in the L1 cache. */
static int64_t block_depth(const Shape *f) {
  if (streams_b(f)) return 32;
  if (packs_a(f)) return SLICE;
  if (!walks_down_a(f) || f->depth <= K_BLOCK) return K_BLOCK;
  return min(f->rows, f->columns) < 32 ? 64 : 128;
}

/* Packs a panel of a b that is stored in a smaller type, widening it on the way. */
static __attribute__((noinline)) void widen_panel(float *to, const Shape *f, const Part *part, int64_t k, int64_t depth,
                                                  Panel panel) {
  const int64_t column = part->first_column + panel.first;
  k += part->first_k;
  if (!f->transpose_b) return widen(to, panel.width, part->packed, k, depth, column, panel.columns);
  _Alignas(vec) float rows[LANES * K_BLOCK];
  for (int64_t j = 0; j < panel.columns; j += LANES) {
    const int64_t count = min(LANES, panel.columns - j);
    int64_t done = 0;
    if (count == LANES) done = transpose_bfloat16(to + j, panel.width, part->packed, column + j, k, depth);
    if (done == depth) continue;
    widen(rows, K_BLOCK, part->packed, column + j, count, k + done, depth - done);
    transpose_matrix(to + done * panel.width + j, panel.width, rows, K_BLOCK, count, depth - done);
  }
}

/* Points `p` at a panel of b, packing it if needed. With `fresh` false, `packed` already holds it. */
static void read_panel(Gemm *p, const Shape *f, const Part *part, int64_t k, Panel panel, float *packed, bool fresh) {
  if (IS_B_PACKED) {
    if (fresh) widen_panel(packed, f, part, k, p->depth, panel);
    p->b = packed, p->b_stride = panel.width, p->columns = panel.columns;
    return;
  }
  p->b = part->b + (f->transpose_b ? panel.first * f->depth + k : k * f->columns + panel.first);
  p->b_stride = f->columns, p->columns = panel.columns;
  if (!f->transpose_b && !worth_packing(f->columns, part->rows) && !reads_past(p, part->b_end)) return;
  if (fresh && f->transpose_b) transpose_matrix(packed, panel.width, p->b, f->depth, panel.columns, p->depth);
  else if (fresh) pack_b(p, packed);
  p->b = packed, p->b_stride = panel.width;
}

/* These three prefetch a block, or as much of it as is inside the part. */
static Prefetch prefetch_a(const Shape *f, const Part *part, int64_t row, int64_t rows, int64_t k, int64_t depth,
                           int64_t rounds) {
  rows = min(rows, part->rows - row), depth = min(depth, part->depth - k);
  if (f->transpose_a) return plan_prefetch(part->a + k * f->rows + row, depth, rows, f->rows, rounds);
  return plan_prefetch(part->a + row * f->depth + k, rows, depth, f->depth, rounds);
}

static Prefetch prefetch_b(const Shape *f, const Part *part, int64_t column, int64_t columns, int64_t k, int64_t depth,
                           int64_t rounds) {
  columns = min(columns, part->columns - column), depth = min(depth, part->depth - k);
  if (columns <= 0 || depth <= 0) return (Prefetch){0};
  if (IS_B_PACKED) {
    column += part->first_column, k += part->first_k;
    if (f->transpose_b) return prefetch_codes(part->packed, column, columns, k, depth, rounds);
    return prefetch_codes(part->packed, k, depth, column, columns, rounds);
  }
  if (f->transpose_b) return plan_prefetch(part->b + column * f->depth + k, columns, depth, f->depth, rounds);
  return plan_prefetch(part->b + k * f->columns + column, depth, columns, f->columns, rounds);
}

static Prefetch prefetch_c(const Shape *f, const Part *part, int64_t row, int64_t rows, int64_t rounds) {
  return plan_prefetch(part->c + row * f->columns, min(rows, part->rows - row), part->columns, f->columns, rounds);
}

static void gemm_blocked(const Shape *f, const Part *part) {
  int64_t a_rows[MAX_ROWS], c_rows[MAX_ROWS], a_steps[K_BLOCK];
  const int64_t row_stride = f->transpose_a ? 1 : f->depth, step_stride = f->transpose_a ? f->rows : 1;
  const int64_t height = round_up(even_size(part->rows, block_rows(f)), ROW_UNIT);
  const int64_t depth = round_up(even_size(part->depth, block_depth(f)), LINE), panels = panel_count(part->columns);
  const bool packed_a = packs_a(f), keeps_b = part->rows > height; /* else all panels share one place */
  const int64_t panels_at_once = keeps_b ? even_size(panels, B_FLOATS / (depth * PANEL)) : panels;
  for (int64_t i = 0; i < min(height, part->rows); i++)
    a_rows[i] = i * (packed_a ? A_STRIDE : row_stride), c_rows[i] = i * f->columns;
  fill_offsets(a_steps, depth, packed_a ? 1 : step_stride);

  /* The hardware prefetches short rows. A narrow b is prefetched whole, and a wide one by panels. Tiles with large k
     prefetch their own part of c; those with small k finish too soon for that. */
  const bool narrow = part->columns <= 128 || streams_b(f), deep = part->depth >= 64;
  const bool large_c = f->rows * f->columns > 2 * CACHED;
  const bool fetches_a = f->rows * f->depth > CACHED && (f->transpose_a || f->depth > 64);
  const bool fetches_b = f->depth * f->columns > CACHED && deep;
  const bool fetches_c = large_c && !deep && f->columns > 64 && panels_at_once == panels;
  Prefetch prefetch[2] = {0};
  Gemm p = {.a_rows = a_rows, .a_steps = a_steps, .c_rows = c_rows, .fetch_c = large_c && deep};
  if (fetches_a || fetches_b || fetches_c) p.prefetch = prefetch;

  for (int64_t first_panel = 0; first_panel < panels; first_panel += panels_at_once) {
    const int64_t count = min(panels_at_once, panels - first_panel), late = min(count, 6);
    for (int64_t k = 0; k == 0 || k < part->depth; k += depth) {
      p.depth = min(depth, part->depth - k);
      p.add = k > 0;
      p.bounds = bounds_if(part->bounds, k + depth >= part->depth);
      for (int64_t row = 0; row < part->rows; row += height) {
        p.rows = min(height, part->rows - row);
        p.a = part->a + row * row_stride + k * step_stride;
        if (packed_a) {
          transpose_matrix(part->packed_a, A_STRIDE, p.a, step_stride, p.depth, p.rows);
          p.a = part->packed_a;
        }
        const bool last = row + height >= part->rows;
        /* How many rounds of prefetching one panel has. */
        const int64_t rounds = ceil_div(p.rows, TILE_ROWS(PANEL_VECTORS)) * max(p.depth / ROUND_STEPS, 1);
        const int64_t next_row = last ? 0 : row + height, next_k = last ? k + depth : k;
        if (fetches_b && narrow && last)
          prefetch[1] = prefetch_b(f, part, 0, part->columns, next_k, depth, rounds * count);
        if (fetches_c && !last) prefetch[1] = prefetch_c(f, part, next_row, height, rounds * count);
        for (int64_t i = 0; i < count; i++) {
          const Panel panel = panel_at(part->columns, first_panel + i);
          read_panel(&p, f, part, k, panel, part->packed_b + (keeps_b ? i : 0) * depth * PANEL, row == 0);
          if (fetches_a && i == count - late)
            prefetch[0] = prefetch_a(f, part, next_row, height, next_k, depth, rounds * late);
          if (fetches_b && !narrow && row == 0 && i + 1 < count)
            prefetch[1] = prefetch_b(f, part, panel.first + panel.columns, PANEL, k, depth, rounds);
          if (fetches_b && !narrow && last && i + 1 == count) { /* the next block's first panel */
            const bool deeper = next_k < part->depth;
            const int64_t column = deeper ? panel_at(part->columns, first_panel).first : panel.first + panel.columns;
            prefetch[1] = prefetch_b(f, part, column, PANEL, deeper ? next_k : 0, depth, rounds);
          }
          p.c = part->c + row * f->columns + panel.first;
          p.bias = part->bias && k == 0 ? part->bias + panel.first : NULL;
          gemm_panel(&p);
        }
      }
    }
  }
}

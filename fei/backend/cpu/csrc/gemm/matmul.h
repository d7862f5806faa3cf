/* Batched GEMM with a bias and clamp epilogue. Partitions m, n and k (split-K) among threads, and picks the blocked,
   small-n, small-m or packed GEMV routine. The including file says in IS_B_PACKED whether b has a smaller type. */
#pragma once
#define SPREAD_PREFETCH true /* large blocks come from memory, and a burst of requests would stall the CPU */
#include "gemm/blocking.h"
#include "gemm/small_n.h"
#include "runtime/work_stealing.h"
#include "gemm/small_m.h"
#include "gemm/packed_gemv.h"

typedef struct {
  Shape shape;
  int64_t bias;
  Bounds bounds;
  int64_t batches, rank;
  int64_t batch_axes[]; /* their sizes, then their strides in a, then in b */
} Params;

/* The number of parts along m, n and k. */
typedef struct {
  int64_t rows, columns, depth;
} Grid;

typedef struct {
  const Params *s;
  const float *a, *b, *bias;
  const PackedMatrix *stored_b; /* or NULL */
  float *c;
  Grid grid;
  WorkQueue *queue;        /* of parts */
  float *packed, *partial; /* each task's packed blocks; split-K partial results */
  int64_t packed_a_size, packed_b_size;
} Matmul;

INLINE int64_t part_count(Grid grid) { return grid.rows * grid.columns * grid.depth; }

/* Packing a transposed b needs many rows of a to pay off, and horizontal sums need a large k. Rows that are not whole
   vectors make the small-n routine load across cache lines, at half the speed on Intel. */
static bool is_small_n(const Shape *f) {
  if (f->transpose_a || !f->transpose_b || f->depth < 4 * LANES) return false;
  const int64_t max_rows = f->depth % LANES == 0 ? 48 : LANES < LINE ? 32 : 16;
  const bool few_rows = f->rows <= max_rows && 4 * f->depth > f->rows * LANES;
  const bool few_columns = 3 * f->columns <= 2 * round_up(f->columns, LANES);
  return few_rows || (few_columns && f->depth >= 8 * LANES);
}

/* The time that a grid's largest part takes, counted in vector multiplications. */
static int64_t part_cost(const Shape *f, Grid grid) {
  enum { READ = 2, PACK = 8, MERGE = 16 }; /* for one vector */
  const int64_t rows = ceil_div(f->rows, grid.rows), vectors = ceil_div(f->columns, grid.columns * LANES);
  const int64_t b_cost = (is_small_n(f) ? READ : PACK) * vectors;
  const int64_t product = ceil_div(f->depth, grid.depth) * (rows * (vectors + 1) + b_cost);
  return grid.depth > 1 ? product + MERGE * rows * vectors : product;
}

static int64_t grid_cost(const Shape *f, Grid grid) { return part_cost(f, grid) + (grid.depth > 1 ? TASK_CYCLES : 0); }

static Grid choose_grid(const Shape *f, int64_t parts) {
  Grid best = {1, 1, 1};
  for (int64_t down = 1; down <= parts; down++) {
    for (int64_t across = 1; down * across <= parts; across++) {
      const Grid full_k = {down, across, 1}, split_k = {down, across, parts / (down * across)};
      if (grid_cost(f, full_k) < grid_cost(f, best)) best = full_k;
      if (grid_cost(f, split_k) < grid_cost(f, best)) best = split_k;
    }
  }
  return best;
}

/* Refines the grid for work stealing, as long as that adds at most 2% to the work. */
static Grid refine_grid(const Shape *f, Grid grid) {
  const int64_t budget = part_cost(f, grid) * 51 / 50;
  for (int64_t factor = 2; factor <= 16; factor *= 2) {
    const Grid across = {grid.rows, 2 * grid.columns, grid.depth}, deep = {grid.rows, grid.columns, 2 * grid.depth};
    Grid best = {2 * grid.rows, grid.columns, grid.depth};
    if (part_cost(f, across) < part_cost(f, best)) best = across;
    if (grid.depth > 1 && part_cost(f, deep) < part_cost(f, best)) best = deep;
    if (factor * part_cost(f, best) > budget || part_cost(f, best) < 8 * TASK_CYCLES) break;
    grid = best;
  }
  return grid;
}

static bool is_small_m(const Shape *f) { return streams_b(f) && !f->transpose_a && f->rows <= GEMV_MAX_M; }

/* Where a part starts along k. Packed codes widen fastest in whole vectors. */
static int64_t depth_shard(const Matmul *m, int64_t index) {
  const int64_t depth = m->s->shape.depth, k = shard(depth, index, m->grid.depth);
  return m->stored_b && k < depth ? k / LANES * LANES : k;
}

static void gemm_task(const void *data, int64_t task, int64_t tasks) {
  const Matmul *m = data;
  const Params *s = m->s;
  const Shape *f = &s->shape;
  const Grid grid = m->grid;
  const int64_t parts = part_count(grid), size = f->rows * f->columns;
  const int64_t *sizes = s->batch_axes, vectors = ceil_div(f->columns, LANES);
  float *packed = m->packed + task * (m->packed_a_size + m->packed_b_size);
  FOR_QUEUE(item, m->queue, task, tasks) {
    int64_t batch = item / parts, deep = item % parts / (grid.rows * grid.columns);
    int64_t down = item / grid.columns % grid.rows, across = item % grid.columns;
    int64_t row = shard(f->rows, down, grid.rows), k = depth_shard(m, deep);
    int64_t column = shard(vectors, across, grid.columns) * LANES;
    const float *a = m->a + strided_offset(batch, s->rank, sizes, sizes + s->rank);
    const float *b = m->b + strided_offset(batch, s->rank, sizes, sizes + 2 * s->rank);
    float *c = deep ? m->partial + (deep - 1) * s->batches * size : m->c;
    Part part = {
        .a = a + (f->transpose_a ? k * f->rows + row : row * f->depth + k),
        .b = m->stored_b ? NULL : b + (f->transpose_b ? column * f->depth + k : k * f->columns + column),
        .b_end = m->stored_b ? NULL : b + f->depth * f->columns,
        .packed = m->stored_b,
        .first_column = column,
        .first_k = k,
        .bias = m->bias && !deep ? m->bias + column : NULL,
        .c = c + batch * size + row * f->columns + column,
        .packed_a = packed,
        .packed_b = packed + m->packed_a_size,
        .rows = shard(f->rows, down + 1, grid.rows) - row,
        .columns = min(shard(vectors, across + 1, grid.columns) * LANES, f->columns) - column,
        .depth = depth_shard(m, deep + 1) - k,
        .bounds = bounds_if(&s->bounds, grid.depth == 1),
    };
    if (!part.rows || part.columns <= 0) continue;
    if (IS_B_PACKED) (is_packed_gemv(f, &m->stored_b->layout) ? gemm_packed_gemv : gemm_blocked)(f, &part);
    else if (is_small_n(f) && part.depth)
      gemm_small_n(&(DotGemm){part.a, part.b, part.bias, part.c, part.rows, part.columns, part.depth, f->depth,
                              f->columns, part.bounds});
    else if (is_small_m(f)) gemm_small_m(f, &part);
    else gemm_blocked(f, &part);
  }
}

static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const Matmul *m = data;
  const int64_t size = m->s->batches * m->s->shape.rows * m->s->shape.columns, end = shard(size, task + 1, tasks);
  for (int64_t i = shard(size, task, tasks); i < end; i += LANES) {
    int64_t n = min(end - i, LANES);
    vec sum = load_part(m->c + i, n);
    for (int64_t part = 0; part < m->grid.depth - 1; part++) sum += load_part(m->partial + part * size + i, n);
    store_part(m->c + i, clip(sum, bounds_if(&m->s->bounds, true)), n);
  }
}

static void run(Call *call, const float *a, const float *b, const PackedMatrix *stored_b) {
  const Params *s = (const Params *)(call->params + (stored_b ? sizeof(PackedLayout) / sizeof(int64_t) : 0));
  const Shape *f = &s->shape;
  const int64_t size = s->batches * f->rows * f->columns;
  if (!size) return;
  const float *bias = s->bias ? call->in[stored_b ? 4 : 2] : NULL;
  Matmul m = {.s = s, .a = a, .b = b, .bias = bias, .stored_b = stored_b, .c = call->out[0]};
  int64_t tasks = task_count(call, s->batches * (f->rows + 8) * ceil_div(f->columns, LANES) * (f->depth + 4) / 2);
  /* Whole matrices balance well enough if there are many, or a multiple of the task count. */
  m.grid = choose_grid(f, s->batches >= 4 * tasks || s->batches % tasks == 0 ? 1 : tasks);
  if (tasks > 1 && s->batches < 4 * tasks) m.grid = refine_grid(f, m.grid);
  /* Split-K also reduces the rounding error of a very long sum, if the result is small enough to keep the parts. */
  m.grid.depth *= clamp(min(f->depth / 8192, 262144 / size) / m.grid.depth, 1, 256);
  if (stored_b && is_packed_gemv(f, &stored_b->layout)) m.grid = (Grid){1, tasks > 1 ? 4 * tasks : 1, 1};
  m.queue = &(WorkQueue){s->batches * part_count(m.grid)};
  tasks = min(tasks, m.queue->items);

  const bool keeps_b = ceil_div(f->rows, m.grid.rows) > block_rows(f);
  m.packed_a_size = packs_a(f) ? A_FLOATS : 0;
  m.packed_b_size = padded_stride(min(B_FLOATS, (keeps_b ? panel_count(f->columns) : 1) * K_BLOCK * PANEL));
  int64_t packed_size = tasks * (m.packed_a_size + m.packed_b_size);
  if (!(m.packed = get_scratch(call, 0, packed_size + (m.grid.depth - 1) * size).floats)) return;
  m.partial = m.packed + packed_size;
  call->parallel(call, gemm_task, &m, tasks);
  if (m.grid.depth > 1) call->parallel(call, merge_task, &m, task_count(call, m.grid.depth * size / 4));
}

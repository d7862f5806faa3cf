/* Batched matrix products, with an optional bias and bounds: how they are shared between threads. */
#include "gemm/blocking.h"
#include "gemm/small_n.h"
#include "runtime/work_stealing.h"
#include "gemm/small_m.h"

typedef struct {
  Form form;
  int64_t bias;
  Bounds bounds;
  int64_t batches, rank;
  int64_t batch_axes[]; /* their sizes, then their strides in a, then in b */
} Settings;

/* Into how many parts each product is cut. */
typedef struct {
  int64_t rows, columns, depth;
} Grid;

typedef struct {
  const Settings *s;
  const float *a, *b, *bias;
  float *c;
  Grid grid;
  Queue *queue;            /* of parts */
  float *packed, *partial; /* each task's packed blocks; the results of the depth's later parts */
  int64_t packed_a_size, packed_b_size;
} Matmul;

INLINE int64_t part_count(Grid grid) { return grid.rows * grid.columns * grid.depth; }

/* Transposing b has to be repaid by the rows of a, and a sum across the lanes by the depth. Rows that are not whole
   vectors make dots load across cache lines, at half the speed on Intel. With dots, few columns waste no lanes. */
static bool uses_dots(const Form *f) {
  if (f->transpose_a || !f->transpose_b || f->depth < 4 * LANES) return false;
  const int64_t most_rows = f->depth % LANES == 0 ? 48 : LANES < LINE ? 32 : 16;
  const bool few_rows = f->rows <= most_rows && 4 * f->depth > f->rows * LANES;
  const bool few_columns = 3 * f->columns <= 2 * round_up(f->columns, LANES);
  return few_rows || (few_columns && f->depth >= 8 * LANES);
}

/* The time that a grid's largest part takes, counted in vector multiplications. */
static int64_t part_cost(const Form *f, Grid grid) {
  enum { READ = 2, PACK = 8, MERGE = 16 }; /* for one vector */
  const int64_t rows = divide_up(f->rows, grid.rows), vectors = divide_up(f->columns, grid.columns * LANES);
  const int64_t b_cost = (uses_dots(f) ? READ : PACK) * vectors;
  const int64_t product = divide_up(f->depth, grid.depth) * (rows * (vectors + 1) + b_cost);
  return grid.depth > 1 ? product + MERGE * rows * vectors : product;
}

static int64_t grid_cost(const Form *f, Grid grid) { return part_cost(f, grid) + (grid.depth > 1 ? TASK_CYCLES : 0); }

static Grid choose_grid(const Form *f, int64_t parts) {
  Grid best = {1, 1, 1};
  for (int64_t down = 1; down <= parts; down++) {
    for (int64_t across = 1; down * across <= parts; across++) {
      const Grid whole_depth = {down, across, 1}, cut_depth = {down, across, parts / (down * across)};
      if (grid_cost(f, whole_depth) < grid_cost(f, best)) best = whole_depth;
      if (grid_cost(f, cut_depth) < grid_cost(f, best)) best = cut_depth;
    }
  }
  return best;
}

/* Smaller parts let a fast core take over from a slow one. They may add a fiftieth to the work. */
static Grid refine_grid(const Form *f, Grid grid) {
  const int64_t budget = part_cost(f, grid) * 51 / 50;
  for (int64_t pieces = 2; pieces <= 16; pieces *= 2) {
    const Grid across = {grid.rows, 2 * grid.columns, grid.depth}, deep = {grid.rows, grid.columns, 2 * grid.depth};
    Grid best = {2 * grid.rows, grid.columns, grid.depth};
    if (part_cost(f, across) < part_cost(f, best)) best = across;
    if (grid.depth > 1 && part_cost(f, deep) < part_cost(f, best)) best = deep;
    if (pieces * part_cost(f, best) > budget || part_cost(f, best) < 8 * TASK_CYCLES) break;
    grid = best;
  }
  return grid;
}

static bool uses_sweeps(const Form *f) { return streams_b(f) && !f->transpose_a && f->rows <= SWEPT_HEIGHT; }

static void multiply_task(const void *data, int64_t task, int64_t tasks) {
  const Matmul *m = data;
  const Settings *s = m->s;
  const Form *f = &s->form;
  const Grid grid = m->grid;
  const int64_t parts = part_count(grid), size = f->rows * f->columns;
  const int64_t *sizes = s->batch_axes, vectors = divide_up(f->columns, LANES);
  float *packed = m->packed + task * (m->packed_a_size + m->packed_b_size);
  FOR_QUEUE(item, m->queue, task, tasks) {
    int64_t batch = item / parts, deep = item % parts / (grid.rows * grid.columns);
    int64_t down = item / grid.columns % grid.rows, across = item % grid.columns;
    int64_t row = share(f->rows, down, grid.rows), k = share(f->depth, deep, grid.depth);
    int64_t column = share(vectors, across, grid.columns) * LANES;
    const float *a = m->a + strided_offset(batch, s->rank, sizes, sizes + s->rank);
    const float *b = m->b + strided_offset(batch, s->rank, sizes, sizes + 2 * s->rank);
    float *c = deep ? m->partial + (deep - 1) * s->batches * size : m->c;
    Part part = {
        .a = a + (f->transpose_a ? k * f->rows + row : row * f->depth + k),
        .b = b + (f->transpose_b ? column * f->depth + k : k * f->columns + column),
        .b_end = b + f->depth * f->columns,
        .bias = m->bias && !deep ? m->bias + column : NULL,
        .c = c + batch * size + row * f->columns + column,
        .packed_a = packed,
        .packed_b = packed + m->packed_a_size,
        .rows = share(f->rows, down + 1, grid.rows) - row,
        .columns = least(share(vectors, across + 1, grid.columns) * LANES, f->columns) - column,
        .depth = share(f->depth, deep + 1, grid.depth) - k,
        .bounds = bounds_if(&s->bounds, grid.depth == 1),
    };
    if (!part.rows || part.columns <= 0) continue;
    if (uses_dots(f) && part.depth)
      multiply_dots(&(Dots){part.a, part.b, part.bias, part.c, part.rows, part.columns, part.depth, f->depth,
                            f->columns, part.bounds});
    else if (uses_sweeps(f)) multiply_sweeps(f, &part);
    else multiply_part(f, &part);
  }
}

static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const Matmul *m = data;
  const int64_t size = m->s->batches * m->s->form.rows * m->s->form.columns, end = share(size, task + 1, tasks);
  for (int64_t i = share(size, task, tasks); i < end; i += LANES) {
    int64_t n = least(end - i, LANES);
    vec sum = load_part(m->c + i, n);
    for (int64_t part = 0; part < m->grid.depth - 1; part++) sum += load_part(m->partial + part * size + i, n);
    store_part(m->c + i, clip(sum, bounds_if(&m->s->bounds, true)), n);
  }
}

static void run(Call *call, const float *a, const float *b) {
  const Settings *s = (const Settings *)call->settings;
  const Form *f = &s->form;
  const int64_t size = s->batches * f->rows * f->columns;
  if (!size) return;
  Matmul m = {.s = s, .a = a, .b = b, .bias = s->bias ? call->in[2] : NULL, .c = call->out[0]};
  int64_t tasks = task_count(call, s->batches * (f->rows + 8) * divide_up(f->columns, LANES) * (f->depth + 4) / 2);
  /* Whole products share out evenly enough if there are many, or a multiple of the tasks. */
  m.grid = choose_grid(f, s->batches >= 4 * tasks || s->batches % tasks == 0 ? 1 : tasks);
  if (tasks > 1 && s->batches < 4 * tasks) m.grid = refine_grid(f, m.grid);
  /* A very long sum loses fewer digits in several pieces, and a small result has room for them. */
  m.grid.depth *= clamp(least(f->depth / 8192, 262144 / size) / m.grid.depth, 1, 256);
  m.queue = &(Queue){s->batches * part_count(m.grid)};
  tasks = least(tasks, m.queue->items);

  const bool keeps_b = divide_up(f->rows, m.grid.rows) > block_rows(f);
  m.packed_a_size = packs_a(f) ? A_FLOATS : 0;
  m.packed_b_size = apart(least(B_FLOATS, (keeps_b ? panel_count(f->columns) : 1) * DEPTH * PANEL));
  int64_t packed_size = tasks * (m.packed_a_size + m.packed_b_size);
  if (!(m.packed = get_scratch(call, 0, packed_size + (m.grid.depth - 1) * size).floats)) return;
  m.partial = m.packed + packed_size;
  call->parallel(call, multiply_task, &m, tasks);
  if (m.grid.depth > 1) call->parallel(call, merge_task, &m, task_count(call, m.grid.depth * size / 4));
}

void matmul(Call *call) { run(call, call->in[0], call->in[1]); }
void matmul_swapped(Call *call) { run(call, call->in[1], call->in[0]); }

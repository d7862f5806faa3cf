/* The driver of every generated elementwise or reduction kernel. It tiles the loop nest, partitions the tiles among
   threads, handles the SIMD remainder columns, and combines the threads' partial reductions. */
#include "fused/loops.h"

#include "runtime/float_mode.h"
#include "runtime/parallel.h"

enum { INPUT, RANDOM, INPUT64, OUTPUT64, OUTPUT, UPDATE, SUM, MAX }; /* where an operand lives, and how it is written */
enum {
  TILE = 8192,                            /* elements. Along a row, this is also the block size of the summation. */
  MAX_COLUMNS = 1024,                     /* columns of a tile that is folded, or that is reduced down its columns */
  BUFFER_STRIDE = MAX_COLUMNS + 9 * LINE, /* padded, so that row buffers fall in different cache sets */
  SUMMED_ROWS = 64,                       /* the block size of a summation down a column */
  SHORT_ROW = 128,
  EDGE_ROWS = 8,
  WORK_PER_TASK = 1 << 16, /* the minimum that justifies waking another thread */
};

/* The parameters, as codegen/elementwise.py writes them. The last two of the `rank` axes are rows and columns. */
typedef struct {
  void (*body)(const Tile *tile);
  int64_t rank, operands, scalars;
  int64_t cost; /* the work per element */
  int64_t reduces_outer, reduces_rows, reduces_columns;
  int64_t has_float64; /* whose denormals are not flushed to zero */
  int64_t rest[]; /* the sizes, then the scalars, then a Layout for each operand */
} LoopParams;

typedef struct {
  int64_t kind, slot, offset, size;
  int64_t strides[];
} Layout;

typedef struct {
  Call *call;
  const LoopParams *loop;
  int64_t tile_rows, tile_columns, tiles, tasks;
  int64_t fold;    /* this many short rows are run as one long one */
  int64_t partial; /* floats that each task needs for its own reductions, or 0 if no two tasks share a result */
  int64_t buffer_count;
  bool is_buffered[MAX_OPERANDS]; /* one row buffer serves a whole tile: a folded input, or column totals */
  float *partials, *buffers;
} Job;

INLINE const Layout *layout(const LoopParams *loop, int64_t operand) {
  return (const Layout *)(loop->rest + loop->rank + loop->scalars + operand * (4 + loop->rank));
}

/* The number of short rows to run as one long row. A row of 3 or 20 channels wastes SIMD lanes, and one of 16 is mostly
   loop overhead. Rows can be joined if every operand is either contiguous across rows or the same in each. */
static int64_t choose_fold(const LoopParams *loop, int64_t rows, int64_t columns) {
  if (loop->reduces_columns) return 1;
  for (int64_t k = 0; k < loop->operands; k++) {
    const int64_t *steps = layout(loop, k)->strides + loop->rank - 2;
    const int64_t kind = layout(loop, k)->kind;
    const bool repeats = !steps[0] && (steps[1] == 0 || (steps[1] == 1 && kind != INPUT64)) && kind != RANDOM;
    if (!repeats && !(steps[0] == columns && steps[1] == 1)) return 1;
  }
  const int64_t multiple = LINE / min(LINE, columns & -columns);
  const int64_t fold = multiple * ceil_div(SHORT_ROW, multiple * columns);
  return fold * columns <= MAX_COLUMNS && rows >= 4 * fold ? fold : 1;
}

/* Chooses the tile sizes and the number of tasks. They depend only on the sizes and the number of threads. */
static void plan(Job *job) {
  const LoopParams *loop = job->loop;
  const int64_t rows = loop->rest[loop->rank - 2], columns = loop->rest[loop->rank - 1];
  const bool down_columns = loop->reduces_rows && !loop->reduces_columns;
  int64_t outer = 1, totals = 0;
  for (int64_t axis = 0; axis < loop->rank - 2; axis++) outer *= loop->rest[axis];
  const int64_t fold = job->fold = choose_fold(loop, rows, columns);
  const int64_t max_tasks = clamp(outer * rows * columns * loop->cost / WORK_PER_TASK, 1, job->call->threads);
  job->tile_columns = min(columns, down_columns ? MAX_COLUMNS : TILE);
  const int64_t strips = outer * ceil_div(columns, job->tile_columns);
  job->tile_rows = fold * (down_columns ? clamp(rows * strips / (4 * max_tasks * fold), 8, SUMMED_ROWS)
                                        : max(TILE / (job->tile_columns * fold), 1));
  job->tiles = strips * ceil_div(rows, job->tile_rows);
  job->tasks = min(max_tasks, job->tiles);
  for (int64_t k = 0; k < loop->operands; k++) {
    const Layout *x = layout(loop, k);
    const bool is_folded = x->kind == INPUT && fold > 1 && !x->strides[loop->rank - 2] && x->strides[loop->rank - 1];
    job->buffer_count += job->is_buffered[k] = x->kind >= SUM ? down_columns : is_folded;
    totals += x->kind >= SUM ? x->size : 0;
  }
  const bool shares = loop->reduces_outer || loop->reduces_rows || job->tile_columns < columns;
  job->partial = job->tasks > 1 && shares ? round_up(totals, LINE) : 0;
}

static void start_totals(float *totals, int64_t count, int64_t kind) {
  const vec start = splat(kind == SUM ? 0 : -INF);
  for (int64_t i = 0; i < count; i += LANES) store_part(totals + i, start, min(LANES, count - i));
}

static void combine(float *totals, const float *part, int64_t count, int64_t kind) {
  for (int64_t i = 0; i < count; i += LANES) {
    const int64_t n = min(LANES, count - i);
    const vec a = load_part(totals + i, n), b = load_part(part + i, n);
    store_part(totals + i, kind == SUM ? a + b : vmax(a, b), n);
  }
}

/* The last few columns of a tile go through copies that are one vector wide. */
static void run_edge(const Job *job, const Tile *tile, int64_t first, int64_t lanes) {
  const LoopParams *loop = job->loop;
  vec copies[MAX_OPERANDS][EDGE_ROWS];
  Tile edge;
  edge.columns = LANES, edge.lanes = lanes, edge.scalars = tile->scalars;
  for (int64_t row = 0; row < tile->rows; row += EDGE_ROWS) {
    edge.rows = min(EDGE_ROWS, tile->rows - row);
    for (int64_t k = 0; k < loop->operands; k++) {
      const Layout *spec = layout(loop, k);
      Operand x = tile->operand[k];
      x.at += row * x.row + first * x.column;
      edge.operand[k] = x;
      const bool is_copied = spec->kind == INPUT ? x.column != 0 : spec->kind == OUTPUT || spec->kind == UPDATE;
      if (job->is_buffered[k] || !is_copied) continue;
      edge.operand[k] = (Operand){(float *)copies[k], 0, LANES, 1};
      for (int64_t r = 0; spec->kind == INPUT && r < edge.rows; r++)
        copies[k][r] = x.column == 1 ? load_part(cell(x, r), lanes) : load_strided(cell(x, r), x.column, lanes);
    }
    loop->body(&edge);
    for (int64_t k = 0; k < loop->operands; k++) {
      if (layout(loop, k)->kind != OUTPUT && layout(loop, k)->kind != UPDATE) continue;
      for (int64_t r = 0; r < edge.rows; r++) store_part(cell(tile->operand[k], row + r) + first, copies[k][r], lanes);
    }
  }
}

static void run_tile(const Job *job, Tile *tile, int64_t rows, int64_t columns) {
  tile->rows = rows, tile->columns = columns - columns % LANES;
  if (tile->columns) job->loop->body(tile);
  if (columns % LANES) run_edge(job, tile, tile->columns, columns % LANES);
}

/* Runs `rows` long rows, each made of `joined` short ones. Totals restart here, which bounds the rounding error. */
static void run_block(const Job *job, const Operand *operands, float *buffers, const float **cached, int64_t rows,
                      int64_t joined, int64_t columns) {
  const LoopParams *loop = job->loop;
  const int64_t width = joined * columns;
  Tile tile;
  tile.lanes = LANES, tile.scalars = loop->rest + loop->rank;
  for (int64_t k = 0; k < loop->operands; k++) {
    Operand *x = &tile.operand[k];
    *x = operands[k];
    x->row *= joined;
    if (!job->is_buffered[k]) continue;
    if (layout(loop, k)->kind >= SUM) start_totals(buffers, round_up(width, LANES), layout(loop, k)->kind);
    else if (cached[k] != cell(*x, 0)) {
      cached[k] = cell(*x, 0);
      for (int64_t i = 0; i < job->fold * columns; i++) buffers[i] = i < columns ? cached[k][i] : buffers[i - columns];
    }
    *x = (Operand){buffers, 0, 0, 1};
    buffers += BUFFER_STRIDE;
  }
  run_tile(job, &tile, rows, width);
  for (int64_t k = 0; k < loop->operands; k++) {
    const Layout *x = layout(loop, k);
    for (int64_t i = 0; job->is_buffered[k] && x->kind >= SUM && i < joined; i++)
      combine(cell(operands[k], 0), tile.operand[k].base + i * columns, columns, x->kind);
  }
}

static void run_tiles(const Job *job, int64_t task, int64_t first, int64_t end) {
  const LoopParams *loop = job->loop;
  const int64_t *sizes = loop->rest, outer = loop->rank - 2, rows = sizes[outer], columns = sizes[outer + 1];
  Operand operands[MAX_OPERANDS];
  const float *cached[MAX_OPERANDS] = {0}; /* the source row in each folded input's buffer */
  int64_t used = task * job->partial;
  for (int64_t k = 0; k < loop->operands; k++) {
    const Layout *x = layout(loop, k);
    const bool is_result = x->kind == OUTPUT || x->kind == OUTPUT64 || x->kind >= SUM;
    float *base = is_result ? job->call->out[x->slot] : (float *)job->call->in[x->slot];
    if (x->kind >= SUM && job->partial) {
      start_totals(base = job->partials + used, x->size, x->kind);
      used += x->size;
    }
    operands[k] = (Operand){base, 0, x->strides[outer], x->strides[outer + 1]};
  }

  const int64_t across = ceil_div(columns, job->tile_columns), down = ceil_div(rows, job->tile_rows);
  float *buffers = job->buffers + task * padded_stride(job->buffer_count * BUFFER_STRIDE);
  const uint64_t mode = loop->has_float64 ? float_mode() : 0;
  if (loop->has_float64) set_float_mode(mode & ~(uint64_t)FLUSH_DENORMALS);
  for (int64_t t = first; t < end; t++) {
    const int64_t column = t % across * job->tile_columns, row = t / across % down * job->tile_rows;
    for (int64_t k = 0; k < loop->operands; k++)
      operands[k].at = layout(loop, k)->offset + row * operands[k].row + column * operands[k].column;
    for (int64_t axis = outer - 1, rest = t / across / down; axis >= 0; rest /= sizes[axis--])
      for (int64_t k = 0, at = rest % sizes[axis]; k < loop->operands; k++)
        operands[k].at += at * layout(loop, k)->strides[axis];
    const int64_t height = min(job->tile_rows, rows - row), width = min(job->tile_columns, columns - column);
    const int64_t remainder = height % job->fold;
    if (height > remainder) run_block(job, operands, buffers, cached, height / job->fold, job->fold, width);
    if (!remainder) continue;
    for (int64_t k = 0; k < loop->operands; k++) operands[k].at += (height - remainder) * operands[k].row;
    run_block(job, operands, buffers, cached, 1, remainder, width);
  }
  if (loop->has_float64) set_float_mode(mode);
}

static void loop_task(const void *data, int64_t task, int64_t tasks) {
  const Job *job = data;
  run_tiles(job, task, shard(job->tiles, task, tasks), shard(job->tiles, task + 1, tasks));
}

void run_fused_loop(Call *call) {
  const LoopParams *loop = (const LoopParams *)call->params;
  Job job = {call, loop};
  plan(&job);
  const int64_t floats = job.tasks * (job.partial + padded_stride(job.buffer_count * BUFFER_STRIDE));
  if (!(job.partials = get_scratch(call, 0, floats).floats)) return;
  job.buffers = job.partials + job.tasks * job.partial;
  for (int64_t k = 0; k < loop->operands; k++) {
    const Layout *x = layout(loop, k);
    if (x->kind >= SUM) start_totals(call->out[x->slot], x->size, x->kind);
  }
  call->parallel(call, loop_task, &job, job.tasks);

  /* In the order of the tasks, so that every run rounds the same way. */
  for (int64_t task = 0; job.partial && task < job.tasks; task++) {
    const float *part = job.partials + task * job.partial;
    for (int64_t k = 0; k < loop->operands; k++) {
      const Layout *x = layout(loop, k);
      if (x->kind < SUM) continue;
      combine(call->out[x->slot], part, x->size, x->kind);
      part += x->size;
    }
  }
}

#include "fused/updates.h"

/* The loops around every generated kernel: they cut the work into tiles, share those among the threads, deal with the
   columns that fill no vector, and add up the threads' partial reductions. */
#include "fused/loops.h"

#include "runtime/parallel.h"

enum { INPUT, NOISE, OUTPUT, UPDATE, SUM, MAX }; /* where an operand lives, and how it is written */
enum {
  WIDEST = 1024, /* columns of a tile that is folded, or that is reduced down its columns */
  SPARE = WIDEST + 9 * LINE, /* between spare rows, so that they fall in different sets of the cache */
  EDGE_ROWS = 8,
};

/* The start of the settings, as codegen.py writes them. The last two of the `rank` axes are rows and columns. */
typedef struct {
  void (*body)(const Tile *tile);
  int64_t rank, operands, numbers, tile_rows, tile_columns, tasks;
  int64_t fold;    /* this many short rows are run as one long one */
  int64_t spares;  /* operands that `is_spare` */
  int64_t partial; /* floats that each task needs for its own reductions, or 0 if no two tasks share a result */
  int64_t guard;   /* 1 + the input that must not be 0 for the kernel to run, or 0. It is passed on to output 0. */
  int64_t rest[];  /* the sizes, then the numbers, then a Layout for each operand */
} Loops;

typedef struct {
  int64_t place, slot, offset, size;
  int64_t is_spare; /* one row that serves a whole tile: a folded input, or totals down the columns */
  int64_t strides[];
} Layout;

typedef struct {
  Call *call;
  const Loops *loops;
  float *partials, *spares;
} Job;

INLINE const Layout *layout(const Loops *loops, int64_t operand) {
  return (const Layout *)(loops->rest + loops->rank + loops->numbers + operand * (5 + loops->rank));
}

static void start_totals(float *totals, int64_t count, int64_t place) {
  const vec start = splat(place == SUM ? 0 : -__builtin_inff());
  for (int64_t i = 0; i < count; i += LANES) store_part(totals + i, start, least(LANES, count - i));
}

static void combine(float *totals, const float *part, int64_t count, int64_t place) {
  for (int64_t i = 0; i < count; i += LANES) {
    const int64_t n = least(LANES, count - i);
    const vec a = load_part(totals + i, n), b = load_part(part + i, n);
    store_part(totals + i, place == SUM ? a + b : vmax(a, b), n);
  }
}

/* The last few columns of a tile go through copies that are one vector wide. */
static void run_edge(const Loops *loops, const Tile *tile, int64_t first, int64_t lanes) {
  vec copies[MAX_OPERANDS][EDGE_ROWS];
  Tile edge;
  edge.columns = LANES, edge.lanes = lanes, edge.numbers = tile->numbers;
  for (int64_t row = 0; row < tile->rows; row += EDGE_ROWS) {
    edge.rows = least(EDGE_ROWS, tile->rows - row);
    for (int64_t k = 0; k < loops->operands; k++) {
      const Layout *kind = layout(loops, k);
      Operand x = tile->operand[k];
      x.at += row * x.row + first * x.column;
      edge.operand[k] = x;
      if (kind->is_spare || kind->place == NOISE || kind->place >= SUM || (kind->place == INPUT && !x.column)) continue;
      edge.operand[k] = (Operand){(float *)copies[k], 0, LANES, 1};
      for (int64_t r = 0; kind->place == INPUT && r < edge.rows; r++)
        copies[k][r] = x.column == 1 ? load_part(cell(x, r), lanes) : load_strided(cell(x, r), x.column, lanes);
    }
    loops->body(&edge);
    for (int64_t k = 0; k < loops->operands; k++) {
      if (layout(loops, k)->place != OUTPUT && layout(loops, k)->place != UPDATE) continue;
      for (int64_t r = 0; r < edge.rows; r++) store_part(cell(tile->operand[k], row + r) + first, copies[k][r], lanes);
    }
  }
}

static void run_tile(const Loops *loops, Tile *tile, int64_t rows, int64_t columns) {
  tile->rows = rows, tile->columns = columns - columns % LANES;
  if (tile->columns) loops->body(tile);
  if (columns % LANES) run_edge(loops, tile, tile->columns, columns % LANES);
}

/* Runs `rows` long rows, each of `joined` short ones, from `places`. Totals start afresh here, which bounds the
   rounding error. */
static void run_block(const Loops *loops, const Operand *places, float *spares, const float **held, int64_t rows,
                      int64_t joined, int64_t columns) {
  const int64_t width = joined * columns;
  Tile tile;
  tile.lanes = LANES, tile.numbers = loops->rest + loops->rank;
  for (int64_t k = 0; k < loops->operands; k++) {
    Operand *x = &tile.operand[k];
    *x = places[k];
    x->row *= joined;
    if (!layout(loops, k)->is_spare) continue;
    if (layout(loops, k)->place >= SUM) start_totals(spares, round_up(width, LANES), layout(loops, k)->place);
    else if (held[k] != cell(*x, 0)) {
      held[k] = cell(*x, 0);
      for (int64_t i = 0; i < loops->fold * columns; i++) spares[i] = i < columns ? held[k][i] : spares[i - columns];
    }
    *x = (Operand){spares, 0, 0, 1};
    spares += SPARE;
  }
  run_tile(loops, &tile, rows, width);
  for (int64_t k = 0; k < loops->operands; k++) {
    const Layout *x = layout(loops, k);
    for (int64_t i = 0; x->is_spare && x->place >= SUM && i < joined; i++)
      combine(cell(places[k], 0), tile.operand[k].base + i * columns, columns, x->place);
  }
}

static void loop_task(const void *data, int64_t task, int64_t tasks) {
  const Job *job = data;
  const Loops *loops = job->loops;
  const int64_t *sizes = loops->rest, outer = loops->rank - 2, rows = sizes[outer], columns = sizes[outer + 1];
  Operand places[MAX_OPERANDS];
  const float *held[MAX_OPERANDS] = {0}; /* the row that each folded input's spare repeats */
  int64_t used = task * loops->partial;
  for (int64_t k = 0; k < loops->operands; k++) {
    const Layout *x = layout(loops, k);
    float *base = x->place == OUTPUT || x->place >= SUM ? job->call->out[x->slot] : (float *)job->call->in[x->slot];
    if (x->place >= SUM && loops->partial) {
      start_totals(base = job->partials + used, x->size, x->place);
      used += x->size;
    }
    places[k] = (Operand){base, 0, x->strides[outer], x->strides[outer + 1]};
  }

  const int64_t across = divide_up(columns, loops->tile_columns), down = divide_up(rows, loops->tile_rows);
  float *spares = job->spares + task * apart(loops->spares * SPARE);
  int64_t tiles = across * down;
  for (int64_t axis = 0; axis < outer; axis++) tiles *= sizes[axis];
  FOR_SHARE(t, tiles, task, tasks) {
    const int64_t column = t % across * loops->tile_columns, row = t / across % down * loops->tile_rows;
    for (int64_t k = 0; k < loops->operands; k++)
      places[k].at = layout(loops, k)->offset + row * places[k].row + column * places[k].column;
    for (int64_t axis = outer - 1, rest = t / across / down; axis >= 0; rest /= sizes[axis--])
      for (int64_t k = 0, at = rest % sizes[axis]; k < loops->operands; k++)
        places[k].at += at * layout(loops, k)->strides[axis];
    const int64_t height = least(loops->tile_rows, rows - row), width = least(loops->tile_columns, columns - column);
    const int64_t left = height % loops->fold;
    if (height > left) run_block(loops, places, spares, held, height / loops->fold, loops->fold, width);
    if (!left) continue;
    for (int64_t k = 0; k < loops->operands; k++) places[k].at += (height - left) * places[k].row;
    run_block(loops, places, spares, held, 1, left, width);
  }
}

void loops(Call *call) {
  const Loops *loops = (const Loops *)call->settings;
  if (loops->guard && !(*call->out[0] = *(const float *)call->in[loops->guard - 1])) return;
  Job job = {call, loops, NULL, NULL};
  const int64_t floats = loops->tasks * (loops->partial + apart(loops->spares * SPARE));
  if (!(job.partials = get_scratch(call, 0, floats).floats)) return;
  job.spares = job.partials + loops->tasks * loops->partial;
  for (int64_t k = 0; k < loops->operands; k++) {
    const Layout *x = layout(loops, k);
    if (x->place >= SUM) start_totals(call->out[x->slot], x->size, x->place);
  }
  call->parallel(call, loop_task, &job, loops->tasks);

  /* In the order of the tasks, so that every run rounds the same way. */
  for (int64_t task = 0; loops->partial && task < loops->tasks; task++) {
    const float *part = job.partials + task * loops->partial;
    for (int64_t k = 0; k < loops->operands; k++) {
      const Layout *x = layout(loops, k);
      if (x->place < SUM) continue;
      combine(call->out[x->slot], part, x->size, x->place);
      part += x->size;
    }
  }
}

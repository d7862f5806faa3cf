/* Fused LSTM, GRU and Elman RNN: the forward time loop and backpropagation through time. See ops/nn/rnn.py.

   The work is a grid of batch row groups by strips of hidden units. Rows are independent, so with one strip a task runs
   its rows through every time step. With several strips, each step is a parallel section, because every strip needs the
   others' results. Inactive (padded) rows are left out of the GEMMs. */
#define STREAM_PREFETCH true
#include "simd/math.h"
#include "gemm/microkernel.h"

enum {
  BLOCK_ROWS = 48,         /* whose sums stay in the cache until the gates read them */
  CACHED_WEIGHTS = 1 << 16 /* floats that stay in the L2 cache between time steps */
};

typedef enum { LSTM, GRU, TANH, RELU } Cell;

typedef struct {
  int64_t cell, steps, rows, hidden;
  int64_t present; /* a bit for each optional input */
} Params;

typedef Panel Strip; /* of hidden units. It may be wider than PANEL. */

typedef struct Rnn Rnn;
typedef void Step(const Rnn *r, int64_t iteration, int64_t row, int64_t rows, Strip strip, float *sums);

struct Rnn {
  Params s;
  int64_t blocks, saved_blocks, states; /* widths of x, the saved gates and the state, in units of h */
  const float *weight, *active;
  struct {
    const float *x, *bias;
    float *y, *last[2], *gates, *previous[2];
  } forward;
  struct {
    const float *gates, *previous[2], *dy;
    float *dx, *du, *carried[2];
  } backward;
  Step *step;
  int64_t groups, strips, first_step, end_step, sums_size;
  const int64_t *iota; /* 0, 1, 2 ... */
  float *packed, *sums;
};

static Strip strip_at(const Rnn *r, int64_t index) { return split_columns(r->s.hidden, index, r->strips); }

INLINE bool is_active(const Rnn *r, int64_t t, int64_t row) { return !r->active || r->active[t * r->s.rows + row]; }
INLINE float *packed_strip(const Rnn *r, Strip strip) { return r->packed + strip.first * r->blocks * r->s.hidden; }
INLINE int64_t sums_stride(const Rnn *r, Strip strip) { return r->blocks * strip.width + LINE; }

/* For h @ weight.T, a strip's columns are its units in each block, side by side. */
static void pack_forward(const void *data, int64_t task, int64_t tasks) {
  const Rnn *r = data;
  const int64_t hidden = r->s.hidden, parts = tasks / r->strips;
  const Strip strip = strip_at(r, task / parts);
  FOR_SHARD(index, panel_count(r->blocks * strip.width), task % parts, parts) {
    const Panel panel = panel_at(r->blocks * strip.width, index);
    float *to = packed_strip(r, strip) + panel.first * hidden;
    if (strip.columns < strip.width) clear(to, panel.width * hidden);
    for (int64_t j = 0; j < panel.width; j += LANES) {
      const int64_t block = (panel.first + j) / strip.width, unit = strip.first + (panel.first + j) % strip.width;
      const float *from = r->weight + (block * hidden + unit) * hidden;
      transpose_matrix(to + j, panel.width, from, hidden, min(LANES, hidden - unit), hidden);
    }
  }
}

static void pack_backward(const void *data, int64_t task, int64_t tasks) {
  const Rnn *r = data;
  const int64_t depth = r->blocks * r->s.hidden, parts = tasks / r->strips;
  const Strip strip = strip_at(r, task / parts);
  FOR_SHARD(index, panel_count(strip.columns), task % parts, parts) {
    const Panel panel = panel_at(strip.columns, index);
    float *to = packed_strip(r, strip) + panel.first * depth;
    if (panel.columns < panel.width) clear(to, panel.width * depth);
    copy_matrix(to, panel.width, r->weight + strip.first + panel.first, r->s.hidden, depth, panel.columns);
  }
}

/* Plans the prefetch of some rows at step t of a tensor that is `blocks` times as wide as h. */
static Prefetch prefetch_rows(const Rnn *r, const float *x, int64_t blocks, int64_t t, int64_t row, int64_t rows,
                              Strip strip, int64_t tiles) {
  const int64_t hidden = r->s.hidden;
  const float *first = x + (t * r->s.rows + row) * blocks * hidden + strip.first;
  return plan_prefetch(first, rows * blocks, strip.columns, hidden, tiles);
}

INLINE int64_t tile_count(int64_t rows, int64_t columns, int64_t depth) {
  return ceil_div(rows, TILE_ROWS(PANEL_VECTORS)) * panel_count(columns) * ceil_div(depth, SLICE);
}

/* Multiplies by one packed panel, slice by slice. Each slice prefetches the next, and the last prefetches `next`. */
static void gemm_slices(Gemm p, const float *next) {
  const int64_t size = even_size(p.depth, SLICE), tiles = ceil_div(p.rows, TILE_ROWS(PANEL_VECTORS));
  PrefetchStream stream = {.pace = min(ceil_div(p.b_stride, tiles), LINE)};
  p.stream = &stream;
  for (int64_t remaining = p.depth; remaining > 0; remaining -= size) {
    p.depth = min(size, remaining);
    const float *const after = p.b + p.depth * p.b_stride;
    stream.next = remaining > size ? after : next;
    gemm_panel(&p);
    p.a += p.depth, p.b = after, p.add = true;
  }
}

/* sums = the rows of a that are active at step t, times a strip of the weights. */
static void gemm_rows(const Rnn *r, int64_t t, int64_t row, int64_t rows, Strip strip, const float *a, int64_t depth,
                      int64_t columns, float *sums, Prefetch prefetch[2]) {
  int64_t a_rows[BLOCK_ROWS], c_rows[BLOCK_ROWS];
  Gemm p = {.a = a, .a_rows = a_rows, .a_steps = r->iota, .c_rows = c_rows, .depth = depth, .prefetch = prefetch};
  for (int64_t i = 0; i < rows; i++)
    if (is_active(r, t, row + i)) a_rows[p.rows] = (row + i) * depth, c_rows[p.rows++] = i * sums_stride(r, strip);
  for (int64_t i = 0, count = panel_count(columns); p.rows && i < count; i++) {
    /* Odd steps visit the panels in reverse, to start with the weights that are still in the cache. */
    const int64_t index = t % 2 ? count - 1 - i : i, next = clamp(t % 2 ? index - 1 : index + 1, 0, count - 1);
    const Panel panel = panel_at(columns, index);
    p.b = packed_strip(r, strip) + panel.first * depth, p.b_stride = p.columns = panel.width;
    p.c = sums + panel.first;
    gemm_slices(p, packed_strip(r, strip) + panel_at(columns, next).first * depth);
  }
}

/* Runs over a strip's units, with j the first of a vector and n their number. */
#define EACH_VECTOR for (int64_t j = 0, n; n = min(strip.columns - j, LANES), j < strip.columns; j += LANES)
#define GET(row, block) load_part((row) + (block) * hidden + j, n)
#define PUT(row, block, value) store_part((row) + (block) * hidden + j, value, n)

/* One row's gates and next state. Short loops let the CPU overlap the dependency chains of several vectors. */
static void cell_forward(const Rnn *r, int64_t t, int64_t row, Strip strip, float *u) {
  const int64_t hidden = r->s.hidden, place = t * r->s.rows + row, at = place * hidden + strip.first;
  const float *x = r->forward.x + place * r->blocks * hidden + strip.first, *old[2];
  float *gates = r->forward.gates + place * r->saved_blocks * hidden + strip.first, *y = r->forward.y + at, *new[2];
  for (int i = 0; i < r->states; i++) {
    old[i] = r->forward.previous[i] + at;
    new[i] = t + 1 < r->s.steps ? r->forward.previous[i] + at + r->s.rows * hidden
                                : r->forward.last[i] + row * hidden + strip.first;
  }
  if (!is_active(r, t, row)) {
    for (int i = 0; i < r->states; i++) copy(new[i], old[i], strip.columns);
    for (int block = 0; block < r->saved_blocks; block++) clear(gates + block * hidden, strip.columns);
    clear(y, strip.columns);
    return;
  }
  const Cell cell = r->s.cell;
  for (int block = 0; block < r->blocks; block++, u += strip.width) {
    if (r->forward.bias) add_to(u, r->forward.bias + block * hidden + strip.first, strip.columns);
    if (cell == GRU && block == 2) EACH_VECTOR {
      PUT(gates, 2, vtanh(GET(x, 2) + GET(gates, 0) * load(u + j)));
      PUT(gates, 3, load(u + j));
    }
    else if (cell == RELU) EACH_VECTOR PUT(gates, 0, vmax(GET(x, 0) + load(u + j), splat(0)));
    else if (cell == TANH || block == 2) EACH_VECTOR PUT(gates, block, vtanh(GET(x, block) + load(u + j)));
    else EACH_VECTOR PUT(gates, block, vsigmoid(GET(x, block) + load(u + j)));
  }
  if (cell == LSTM) {
    EACH_VECTOR PUT(new[1], 0, GET(gates, 1) * GET(old[1], 0) + GET(gates, 0) * GET(gates, 2));
    EACH_VECTOR PUT(y, 0, GET(gates, 3) * vtanh(GET(new[1], 0)));
  } else if (cell == GRU) {
    EACH_VECTOR PUT(y, 0, GET(gates, 2) + GET(gates, 1) * (GET(old[0], 0) - GET(gates, 2)));
  } else {
    copy(y, gates, strip.columns);
  }
  copy(new[0], y, strip.columns);
}

/* One row's gradients for x and u = h @ weight.T, and the part that flows directly to the previous state. */
static void cell_backward(const Rnn *r, int64_t t, int64_t row, Strip strip) {
  const int64_t hidden = r->s.hidden, place = t * r->s.rows + row, at = place * hidden + strip.first;
  const int64_t wide = place * r->blocks * hidden + strip.first;
  float *dx = r->backward.dx + wide, *du = r->backward.du + wide;
  if (!is_active(r, t, row)) {
    for (int block = 0; block < r->blocks; block++) {
      clear(dx + block * hidden, strip.columns);
      if (du != dx) clear(du + block * hidden, strip.columns);
    }
    return;
  }
  const float *gates = r->backward.gates + place * r->saved_blocks * hidden + strip.first;
  const float *old = r->backward.previous[r->states - 1] + at;
  float *dh = r->backward.carried[0] + row * hidden + strip.first;
  if (r->backward.dy) add_to(dh, r->backward.dy + at, strip.columns);
  if (r->s.cell == LSTM) {
    float *dc = r->backward.carried[1] + row * hidden + strip.first;
    EACH_VECTOR {
      const vec i = GET(gates, 0), f = GET(gates, 1), g = GET(gates, 2), o = GET(gates, 3), c = GET(old, 0);
      const vec tanh_c = vtanh(f * c + i * g), dh_next = GET(dh, 0);
      const vec delta = GET(dc, 0) + dh_next * o * (1 - tanh_c * tanh_c);
      PUT(dx, 0, delta * g * (i * (1 - i)));
      PUT(dx, 1, delta * c * (f * (1 - f)));
      PUT(dx, 2, delta * i * (1 - g * g));
      PUT(dx, 3, dh_next * tanh_c * (o * (1 - o)));
      PUT(dc, 0, delta * f);
    }
  } else if (r->s.cell == GRU) {
    EACH_VECTOR {
      const vec reset = GET(gates, 0), update = GET(gates, 1), candidate = GET(gates, 2), dh_next = GET(dh, 0);
      const vec delta = dh_next * (1 - update) * (1 - candidate * candidate);
      const vec dreset = delta * GET(gates, 3) * reset * (1 - reset);
      const vec dupdate = dh_next * (GET(old, 0) - candidate) * update * (1 - update);
      PUT(dx, 0, dreset), PUT(dx, 1, dupdate), PUT(dx, 2, delta);
      PUT(du, 0, dreset), PUT(du, 1, dupdate), PUT(du, 2, delta * reset);
      PUT(dh, 0, dh_next * update);
    }
  } else {
    EACH_VECTOR {
      const vec h = GET(gates, 0), delta = GET(dh, 0);
      PUT(dx, 0, r->s.cell == TANH ? delta * (1 - h * h) : blend(h > 0.0f, delta, splat(0)));
    }
  }
  if (r->s.cell != GRU) clear(dh, strip.columns);
}

static void step_forward(const Rnn *r, int64_t t, int64_t row, int64_t rows, Strip strip, float *sums) {
  const float *h = r->forward.previous[0] + t * r->s.rows * r->s.hidden;
  const int64_t columns = r->blocks * strip.width, tiles = tile_count(rows, columns, r->s.hidden);
  Prefetch prefetch[] = {prefetch_rows(r, r->forward.x, r->blocks, t, row, rows, strip, tiles),
                         prefetch_rows(r, r->forward.gates, r->saved_blocks, t, row, rows, strip, tiles)};
  gemm_rows(r, t, row, rows, strip, h, r->s.hidden, columns, sums, prefetch);
  for (int64_t i = 0; i < rows; i++) cell_forward(r, t, row + i, strip, sums + i * sums_stride(r, strip));
}

/* Finishes step t with its GEMM, which needs every strip's du, and then starts step t - 1. */
static void step_backward(const Rnn *r, int64_t iteration, int64_t row, int64_t rows, Strip strip, float *sums) {
  const int64_t t = r->s.steps - iteration, depth = r->blocks * r->s.hidden;
  const int64_t next = max(t - 1, 0), tiles = tile_count(rows, strip.columns, depth);
  Prefetch prefetch[] = {prefetch_rows(r, r->backward.gates, r->saved_blocks, next, row, rows, strip, tiles),
                         prefetch_rows(r, r->backward.dx, r->blocks, next, row, rows, strip, tiles)};
  if (iteration)
    gemm_rows(r, t, row, rows, strip, r->backward.du + t * r->s.rows * depth, depth, strip.columns, sums, prefetch);
  for (int64_t i = 0; i < rows; i++) {
    float *dh = r->backward.carried[0] + (row + i) * r->s.hidden + strip.first;
    if (iteration && is_active(r, t, row + i)) add_to(dh, sums + i * sums_stride(r, strip), strip.columns);
    if (t) cell_backward(r, t - 1, row + i, strip);
  }
}

static void step_task(const void *data, int64_t task, int64_t tasks) {
  const Rnn *r = data;
  const Strip strip = strip_at(r, task % r->strips);
  const int64_t group = task / r->strips;
  const int64_t first = shard(r->s.rows, group, r->groups), end = shard(r->s.rows, group + 1, r->groups);
  const int64_t height = min(round_up(even_size(end - first, BLOCK_ROWS), 4), BLOCK_ROWS);
  for (int64_t row = first; row < end; row += height)
    for (int64_t iteration = r->first_step; iteration < r->end_step; iteration++)
      r->step(r, iteration, row, min(height, end - row), strip, r->sums + task * r->sums_size);
}

/* The time of one step for the largest task of a grid, counted in vector multiplications. */
static int64_t grid_cost(const Rnn *r, int64_t groups, int64_t strips) {
  enum { GATE = 40, SECTION = 2 * TASK_CYCLES };
  const int64_t hidden = r->s.hidden, rows = ceil_div(r->s.rows, groups), units = ceil_div(hidden, strips * LANES);
  const int64_t fetch = r->blocks * units * LANES * hidden > CACHED_WEIGHTS ? 2 : 1; /* cost, in rows */
  const int64_t work = r->blocks * units * ((round_up(rows, 2) + fetch) * hidden + rows * GATE);
  /* With strips, every step waits for the slowest core, and fetches the state from the others. */
  return strips > 1 ? work + work / 8 + SECTION + rows * hidden : work;
}

static void run(Call *call, Rnn *r, Task *pack, int64_t iterations) {
  const int64_t hidden = r->s.hidden, vectors = ceil_div(hidden, LANES), depth = r->blocks * hidden;
  const int64_t tasks = task_count(call, iterations * grid_cost(r, 1, 1) / 2);
  r->groups = r->strips = 1;
  for (int64_t strips = 1; strips <= min(tasks, vectors); strips++) {
    const int64_t groups = min(tasks / strips, r->s.rows);
    if (grid_cost(r, groups, strips) < grid_cost(r, r->groups, r->strips)) r->groups = groups, r->strips = strips;
  }
  const int64_t count = r->groups * r->strips, packed_size = round_up(vectors * LANES * depth, LINE);
  const Strip widest = {.width = ceil_div(vectors, r->strips) * LANES};
  r->sums_size = padded_stride(min(r->s.rows, BLOCK_ROWS) * sums_stride(r, widest));
  const Scratch scratch = get_scratch(call, depth, packed_size + count * r->sums_size);
  if (!scratch.floats) return;
  fill_offsets(scratch.tables, depth, 1);
  r->iota = scratch.tables, r->packed = scratch.floats, r->sums = scratch.floats + packed_size;
  call->parallel(call, pack, r, count);
  for (; r->end_step < iterations; r->first_step = r->end_step) {
    r->end_step += r->strips == 1 ? iterations : 1;
    call->parallel(call, step_task, r, count);
  }
}

/* The weight, one more input and the states come first. Then come those optional inputs that are present. */
static const float *optional(const Call *call, const Rnn *r, int bit) {
  const int64_t earlier = __builtin_popcountll(r->s.present & ((1 << bit) - 1));
  return r->s.present >> bit & 1 ? call->in[2 + r->states + earlier] : NULL;
}

static Rnn start(const Call *call, Step *step) {
  Rnn r = {.s = *(const Params *)call->params, .weight = call->in[0], .step = step};
  r.blocks = r.s.cell == LSTM ? 4 : r.s.cell == GRU ? 3 : 1;
  r.saved_blocks = r.blocks > 1 ? 4 : 1;
  r.states = r.s.cell == LSTM ? 2 : 1;
  r.active = optional(call, &r, 0);
  return r;
}

/* Inputs (weight, x, *initial[, active][, bias]). Outputs (y, *last, gates, *previous). */
void rnn_forward(Call *call) {
  Rnn r = start(call, step_forward);
  r.forward.x = call->in[1], r.forward.bias = optional(call, &r, 1);
  r.forward.y = call->out[0], r.forward.gates = call->out[1 + r.states];
  for (int i = 0; i < r.states; i++) {
    r.forward.last[i] = call->out[1 + i], r.forward.previous[i] = call->out[2 + r.states + i];
    copy(r.forward.previous[i], call->in[2 + i], r.s.rows * r.s.hidden);
  }
  run(call, &r, pack_forward, r.s.steps);
}

/* Inputs (weight, gates, *previous[, active][, dy][, *dlast]). Outputs (dx[, du], *dinitial). */
void rnn_backward(Call *call) {
  Rnn r = start(call, step_backward);
  const int64_t sides = call->outputs - r.states, size = r.s.rows * r.s.hidden;
  r.backward.gates = call->in[1], r.backward.dy = optional(call, &r, 1);
  r.backward.dx = call->out[0], r.backward.du = call->out[sides - 1];
  for (int i = 0; i < r.states; i++) {
    const float *dlast = optional(call, &r, 2 + i);
    r.backward.previous[i] = call->in[2 + i], r.backward.carried[i] = call->out[sides + i];
    if (dlast) copy(r.backward.carried[i], dlast, size);
    else clear(r.backward.carried[i], size);
  }
  run(call, &r, pack_backward, r.s.steps + 1);
}

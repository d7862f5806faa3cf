/* A recurrent layer's whole loop over time, and the loop back. The formulas are those of ops/nn/rnn.py.

   The work is a grid: groups of the batch's rows, by strips of the hidden units. Rows never meet, so with one strip a
   task takes its rows through every step. Each strip needs the others' results, so with several, each step is a
   parallel section of its own. Rows that are not running are left out of the products. */
#define TRICKLES true
#include "simd/math.h"
#include "gemm/microkernel.h"

enum {
  BLOCK_ROWS = 48,         /* whose sums stay in the cache until the gates read them */
  CACHED_WEIGHTS = 1 << 16 /* as many as surely stay in the L2 cache from step to step */
};

typedef enum { LSTM, GRU, TANH, RELU } Cell;

typedef struct {
  int64_t cell, steps, rows, hidden;
  int64_t present; /* a bit for each optional input */
} Settings;

typedef struct {
  int64_t first, count, width; /* the width is the count in whole vectors */
} Strip;

typedef struct Loop Loop;
typedef void Step(const Loop *l, int64_t turn, int64_t row, int64_t rows, Strip strip, float *sums);

struct Loop {
  Settings s;
  int64_t blocks, kept_blocks, states; /* how many of h's width there are in x, in the gates, and in a state */
  const float *weight, *running;
  struct {
    const float *x, *bias;
    float *y, *last[2], *gates, *before[2];
  } forth;
  struct {
    const float *gates, *before[2], *for_y;
    float *for_x, *for_u, *carried[2];
  } back;
  Step *step;
  int64_t groups, strips, first_turn, end_turn, sums_size;
  const int64_t *counting; /* 0, 1, 2 ... */
  float *packed, *sums;
};

static Strip strip_at(const Loop *l, int64_t index) {
  const int64_t vectors = divide_up(l->s.hidden, LANES);
  const int64_t first = share(vectors, index, l->strips) * LANES, end = share(vectors, index + 1, l->strips) * LANES;
  return (Strip){first, least(end, l->s.hidden) - first, end - first};
}

INLINE bool is_running(const Loop *l, int64_t t, int64_t row) { return !l->running || l->running[t * l->s.rows + row]; }
INLINE float *packed_strip(const Loop *l, Strip strip) { return l->packed + strip.first * l->blocks * l->s.hidden; }
INLINE int64_t sums_stride(const Loop *l, Strip strip) { return l->blocks * strip.width + LINE; }

/* For h @ weight.T, a strip's columns are its units in each block, side by side. */
static void pack_forward(const void *data, int64_t task, int64_t tasks) {
  const Loop *l = data;
  const int64_t hidden = l->s.hidden, parts = tasks / l->strips;
  const Strip strip = strip_at(l, task / parts);
  FOR_SHARE(index, panel_count(l->blocks * strip.width), task % parts, parts) {
    const Panel panel = panel_at(l->blocks * strip.width, index);
    float *to = packed_strip(l, strip) + panel.first * hidden;
    if (strip.count < strip.width) clear(to, panel.width * hidden);
    for (int64_t j = 0; j < panel.width; j += LANES) {
      const int64_t block = (panel.first + j) / strip.width, unit = strip.first + (panel.first + j) % strip.width;
      const float *from = l->weight + (block * hidden + unit) * hidden;
      transpose_matrix(to + j, panel.width, from, hidden, least(LANES, hidden - unit), hidden);
    }
  }
}

static void pack_backward(const void *data, int64_t task, int64_t tasks) {
  const Loop *l = data;
  const int64_t depth = l->blocks * l->s.hidden, parts = tasks / l->strips;
  const Strip strip = strip_at(l, task / parts);
  FOR_SHARE(index, panel_count(strip.count), task % parts, parts) {
    const Panel panel = panel_at(strip.count, index);
    float *to = packed_strip(l, strip) + panel.first * depth;
    if (panel.columns < panel.width) clear(to, panel.width * depth);
    copy_matrix(to, panel.width, l->weight + strip.first + panel.first, l->s.hidden, depth, panel.columns);
  }
}

/* Some rows at step t of a tensor that is so many blocks wide, to be fetched while a product runs. */
static Ahead rows_ahead(const Loop *l, const float *x, int64_t blocks, int64_t t, int64_t row, int64_t rows,
                        Strip strip, int64_t tiles) {
  const int64_t hidden = l->s.hidden;
  return ahead_of(x + (t * l->s.rows + row) * blocks * hidden + strip.first, rows * blocks, strip.count, hidden, tiles);
}

INLINE int64_t tile_count(int64_t rows, int64_t columns, int64_t depth) {
  return divide_up(rows, TILE_ROWS(PANEL_VECTORS)) * panel_count(columns) * divide_up(depth, SLICE);
}

/* Multiplies by one packed panel, slice by slice. Each fetches the slice after it, and the last the start of `next`. */
static void multiply_slices(Product p, const float *next) {
  const int64_t size = even_size(p.depth, SLICE), tiles = divide_up(p.rows, TILE_ROWS(PANEL_VECTORS));
  Trickle trickle = {.pace = least(divide_up(p.b_stride, tiles), LINE)};
  p.trickle = &trickle;
  for (int64_t left = p.depth; left > 0; left -= size) {
    p.depth = least(size, left);
    const float *const after = p.b + p.depth * p.b_stride;
    trickle.at = left > size ? after : next;
    multiply(&p);
    p.a += p.depth, p.b = after, p.add = true;
  }
}

/* sums = the rows of a that run at step t, times a strip of the weights. */
static void multiply_rows(const Loop *l, int64_t t, int64_t row, int64_t rows, Strip strip, const float *a,
                          int64_t depth, int64_t columns, float *sums, Ahead ahead[2]) {
  int64_t a_rows[BLOCK_ROWS], c_rows[BLOCK_ROWS];
  Product p = {.a = a, .a_rows = a_rows, .a_steps = l->counting, .c_rows = c_rows, .depth = depth, .ahead = ahead};
  for (int64_t i = 0; i < rows; i++)
    if (is_running(l, t, row + i)) a_rows[p.rows] = (row + i) * depth, c_rows[p.rows++] = i * sums_stride(l, strip);
  for (int64_t i = 0, count = panel_count(columns); p.rows && i < count; i++) {
    /* Every other step goes backwards, and so starts with the weights that are still in the cache. */
    const int64_t index = t % 2 ? count - 1 - i : i, next = clamp(t % 2 ? index - 1 : index + 1, 0, count - 1);
    const Panel panel = panel_at(columns, index);
    p.b = packed_strip(l, strip) + panel.first * depth, p.b_stride = p.columns = panel.width;
    p.c = sums + panel.first;
    multiply_slices(p, packed_strip(l, strip) + panel_at(columns, next).first * depth);
  }
}

/* Runs over a strip's units, with j the first of a vector and n their number. */
#define EACH_VECTOR for (int64_t j = 0, n; n = least(strip.count - j, LANES), j < strip.count; j += LANES)
#define GET(row, block) load_part((row) + (block) * hidden + j, n)
#define PUT(row, block, value) store_part((row) + (block) * hidden + j, value, n)

/* One row's gates and next state. Short loops let the CPU overlap the long chains of several vectors. */
static void advance(const Loop *l, int64_t t, int64_t row, Strip strip, float *u) {
  const int64_t hidden = l->s.hidden, place = t * l->s.rows + row, at = place * hidden + strip.first;
  const float *x = l->forth.x + place * l->blocks * hidden + strip.first, *old[2];
  float *gates = l->forth.gates + place * l->kept_blocks * hidden + strip.first, *y = l->forth.y + at, *new[2];
  for (int i = 0; i < l->states; i++) {
    old[i] = l->forth.before[i] + at;
    new[i] = t + 1 < l->s.steps ? l->forth.before[i] + at + l->s.rows * hidden
                                : l->forth.last[i] + row * hidden + strip.first;
  }
  if (!is_running(l, t, row)) {
    for (int i = 0; i < l->states; i++) copy(new[i], old[i], strip.count);
    for (int block = 0; block < l->kept_blocks; block++) clear(gates + block * hidden, strip.count);
    clear(y, strip.count);
    return;
  }
  const Cell cell = l->s.cell;
  for (int block = 0; block < l->blocks; block++, u += strip.width) {
    if (l->forth.bias) add_to(u, l->forth.bias + block * hidden + strip.first, strip.count);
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
    copy(y, gates, strip.count);
  }
  copy(new[0], y, strip.count);
}

/* One row's gradients for x and u, and what goes to the old state directly. */
static void retreat(const Loop *l, int64_t t, int64_t row, Strip strip) {
  const int64_t hidden = l->s.hidden, place = t * l->s.rows + row, at = place * hidden + strip.first;
  const int64_t wide = place * l->blocks * hidden + strip.first;
  float *for_x = l->back.for_x + wide, *for_u = l->back.for_u + wide;
  if (!is_running(l, t, row)) {
    for (int block = 0; block < l->blocks; block++) {
      clear(for_x + block * hidden, strip.count);
      if (for_u != for_x) clear(for_u + block * hidden, strip.count);
    }
    return;
  }
  const float *gates = l->back.gates + place * l->kept_blocks * hidden + strip.first;
  const float *old = l->back.before[l->states - 1] + at;
  float *for_h = l->back.carried[0] + row * hidden + strip.first;
  if (l->back.for_y) add_to(for_h, l->back.for_y + at, strip.count);
  if (l->s.cell == LSTM) {
    float *for_c = l->back.carried[1] + row * hidden + strip.first;
    EACH_VECTOR {
      const vec i = GET(gates, 0), f = GET(gates, 1), g = GET(gates, 2), o = GET(gates, 3), c = GET(old, 0);
      const vec shown = vtanh(f * c + i * g), given = GET(for_h, 0);
      const vec head = GET(for_c, 0) + given * o * (1 - shown * shown);
      PUT(for_x, 0, head * g * (i * (1 - i)));
      PUT(for_x, 1, head * c * (f * (1 - f)));
      PUT(for_x, 2, head * i * (1 - g * g));
      PUT(for_x, 3, given * shown * (o * (1 - o)));
      PUT(for_c, 0, head * f);
    }
  } else if (l->s.cell == GRU) {
    EACH_VECTOR {
      const vec reset = GET(gates, 0), update = GET(gates, 1), candidate = GET(gates, 2), given = GET(for_h, 0);
      const vec head = given * (1 - update) * (1 - candidate * candidate);
      const vec for_reset = head * GET(gates, 3) * reset * (1 - reset);
      const vec for_update = given * (GET(old, 0) - candidate) * update * (1 - update);
      PUT(for_x, 0, for_reset), PUT(for_x, 1, for_update), PUT(for_x, 2, head);
      PUT(for_u, 0, for_reset), PUT(for_u, 1, for_update), PUT(for_u, 2, head * reset);
      PUT(for_h, 0, given * update);
    }
  } else {
    EACH_VECTOR {
      const vec h = GET(gates, 0), head = GET(for_h, 0);
      PUT(for_x, 0, l->s.cell == TANH ? head * (1 - h * h) : blend(h > 0.0f, head, splat(0)));
    }
  }
  if (l->s.cell != GRU) clear(for_h, strip.count);
}

static void step_forward(const Loop *l, int64_t t, int64_t row, int64_t rows, Strip strip, float *sums) {
  const float *h = l->forth.before[0] + t * l->s.rows * l->s.hidden;
  const int64_t columns = l->blocks * strip.width, tiles = tile_count(rows, columns, l->s.hidden);
  Ahead ahead[] = {rows_ahead(l, l->forth.x, l->blocks, t, row, rows, strip, tiles),
                   rows_ahead(l, l->forth.gates, l->kept_blocks, t, row, rows, strip, tiles)};
  multiply_rows(l, t, row, rows, strip, h, l->s.hidden, columns, sums, ahead);
  for (int64_t i = 0; i < rows; i++) advance(l, t, row + i, strip, sums + i * sums_stride(l, strip));
}

/* Finishes step t with its product, which needs every strip's for_u, and then starts the step before. */
static void step_backward(const Loop *l, int64_t turn, int64_t row, int64_t rows, Strip strip, float *sums) {
  const int64_t t = l->s.steps - turn, depth = l->blocks * l->s.hidden;
  const int64_t next = most(t - 1, 0), tiles = tile_count(rows, strip.count, depth);
  Ahead ahead[] = {rows_ahead(l, l->back.gates, l->kept_blocks, next, row, rows, strip, tiles),
                   rows_ahead(l, l->back.for_x, l->blocks, next, row, rows, strip, tiles)};
  if (turn)
    multiply_rows(l, t, row, rows, strip, l->back.for_u + t * l->s.rows * depth, depth, strip.count, sums, ahead);
  for (int64_t i = 0; i < rows; i++) {
    float *for_h = l->back.carried[0] + (row + i) * l->s.hidden + strip.first;
    if (turn && is_running(l, t, row + i)) add_to(for_h, sums + i * sums_stride(l, strip), strip.count);
    if (t) retreat(l, t - 1, row + i, strip);
  }
}

static void step_task(const void *data, int64_t task, int64_t tasks) {
  const Loop *l = data;
  const Strip strip = strip_at(l, task % l->strips);
  const int64_t group = task / l->strips;
  const int64_t first = share(l->s.rows, group, l->groups), end = share(l->s.rows, group + 1, l->groups);
  const int64_t height = least(round_up(even_size(end - first, BLOCK_ROWS), 4), BLOCK_ROWS);
  for (int64_t row = first; row < end; row += height)
    for (int64_t turn = l->first_turn; turn < l->end_turn; turn++)
      l->step(l, turn, row, least(height, end - row), strip, l->sums + task * l->sums_size);
}

/* The time of one step for the largest task of a grid, counted in vector multiplications. */
static int64_t grid_cost(const Loop *l, int64_t groups, int64_t strips) {
  enum { GATE = 40, SECTION = 2 * TASK_CYCLES };
  const int64_t hidden = l->s.hidden, rows = divide_up(l->s.rows, groups), units = divide_up(hidden, strips * LANES);
  const int64_t fetch = l->blocks * units * LANES * hidden > CACHED_WEIGHTS ? 2 : 1; /* as dear as this many rows */
  const int64_t work = l->blocks * units * ((round_up(rows, 2) + fetch) * hidden + rows * GATE);
  /* With strips, every step waits for the slowest core, and fetches the state from the others. */
  return strips > 1 ? work + work / 8 + SECTION + rows * hidden : work;
}

static void run(Call *call, Loop *l, Task *pack, int64_t turns) {
  const int64_t hidden = l->s.hidden, vectors = divide_up(hidden, LANES), depth = l->blocks * hidden;
  const int64_t tasks = task_count(call, turns * grid_cost(l, 1, 1) / 2);
  l->groups = l->strips = 1;
  for (int64_t strips = 1; strips <= least(tasks, vectors); strips++) {
    const int64_t groups = least(tasks / strips, l->s.rows);
    if (grid_cost(l, groups, strips) < grid_cost(l, l->groups, l->strips)) l->groups = groups, l->strips = strips;
  }
  const int64_t count = l->groups * l->strips, packed_size = round_up(vectors * LANES * depth, LINE);
  const Strip widest = {.width = divide_up(vectors, l->strips) * LANES};
  l->sums_size = apart(least(l->s.rows, BLOCK_ROWS) * sums_stride(l, widest));
  const Scratch scratch = get_scratch(call, depth, packed_size + count * l->sums_size);
  if (!scratch.floats) return;
  fill_offsets(scratch.tables, depth, 1);
  l->counting = scratch.tables, l->packed = scratch.floats, l->sums = scratch.floats + packed_size;
  call->parallel(call, pack, l, count);
  for (; l->end_turn < turns; l->first_turn = l->end_turn) {
    l->end_turn += l->strips == 1 ? turns : 1;
    call->parallel(call, step_task, l, count);
  }
}

/* The weight, one more input and the states come first. Then come those optional inputs that are present. */
static const float *optional(const Call *call, const Loop *l, int bit) {
  const int64_t earlier = __builtin_popcountll(l->s.present & ((1 << bit) - 1));
  return l->s.present >> bit & 1 ? call->in[2 + l->states + earlier] : NULL;
}

static Loop start(const Call *call, Step *step) {
  Loop l = {.s = *(const Settings *)call->settings, .weight = call->in[0], .step = step};
  l.blocks = l.s.cell == LSTM ? 4 : l.s.cell == GRU ? 3 : 1;
  l.kept_blocks = l.blocks > 1 ? 4 : 1;
  l.states = l.s.cell == LSTM ? 2 : 1;
  l.running = optional(call, &l, 0);
  return l;
}

/* Inputs (weight, x, *first[, running][, bias]). Outputs (y, *last, gates, *before). */
void recur_forward(Call *call) {
  Loop l = start(call, step_forward);
  l.forth.x = call->in[1], l.forth.bias = optional(call, &l, 1);
  l.forth.y = call->out[0], l.forth.gates = call->out[1 + l.states];
  for (int i = 0; i < l.states; i++) {
    l.forth.last[i] = call->out[1 + i], l.forth.before[i] = call->out[2 + l.states + i];
    copy(l.forth.before[i], call->in[2 + i], l.s.rows * l.s.hidden);
  }
  run(call, &l, pack_forward, l.s.steps);
}

/* Inputs (weight, gates, *before[, running][, for_y][, *for_last]). Outputs (for_x[, for_u], *for_first). */
void recur_backward(Call *call) {
  Loop l = start(call, step_backward);
  const int64_t sides = call->outputs - l.states, size = l.s.rows * l.s.hidden;
  l.back.gates = call->in[1], l.back.for_y = optional(call, &l, 1);
  l.back.for_x = call->out[0], l.back.for_u = call->out[sides - 1];
  for (int i = 0; i < l.states; i++) {
    const float *for_last = optional(call, &l, 2 + i);
    l.back.before[i] = call->in[2 + i], l.back.carried[i] = call->out[sides + i];
    if (for_last) copy(l.back.carried[i], for_last, size);
    else clear(l.back.carried[i], size);
  }
  run(call, &l, pack_backward, l.s.steps + 1);
}

/* Max and sum pooling and their gradients. The lanes of a vector are channels. */
#include "conv/pool_borders.h"

enum { BLOCK_FLOATS = 8192, SUM_TERMS = 64 };

typedef struct {
  const Window *w;
  Operation *operation;
  bool backward, overlaps, tiles; /* tiles: each input is in exactly one window */
  Blocks blocks;                  /* of the result */
  const float *x, *dy;
  float *out;
  int64_t *tables;
  int64_t own_first, own_size; /* the block of dx that a task is working on */
  Ahead *ahead;                /* x, dx and dy */
} Pool;

INLINE void max_tile(const Pool *pool, const Span *span, int64_t pixel, int64_t channel, int64_t n) {
  const float *x = pool->x + channel;
  const int64_t *input = span->input + pixel;
  vec best[TILE];
  UNROLL for (int i = 0; i < TILE; i++) best[i] = splat(-__builtin_inff());
  for (int64_t t = 0; t < span->count; t++) {
    UNROLL for (int i = 0; i < TILE; i++)
      best[i] = vmax(load_part(x + input[i] + span->taps[t], n), best[i]);
  }
  UNROLL for (int i = 0; i < TILE; i++) store_part(pool->out + span->output[pixel + i] + channel, best[i], n);
}

INLINE void sum_tile(const Pool *pool, const Span *span, int64_t pixel, int64_t channel, int64_t n) {
  const float *x = pool->x + channel;
  const int64_t *input = span->input + pixel;
  vec totals[TILE] = {0};
  for (int64_t t = 0; t < span->count;) { /* a global window is long, and summing in pieces loses fewer digits */
    vec sums[TILE] = {0};
    for (int64_t end = least(t + SUM_TERMS, span->count); t < end; t++) {
      UNROLL for (int i = 0; i < TILE; i++) sums[i] += load_part(x + input[i] + span->taps[t], n);
    }
    UNROLL for (int i = 0; i < TILE; i++) totals[i] += sums[i];
  }
  UNROLL for (int i = 0; i < TILE; i++) store_part(pool->out + span->output[pixel + i] + channel, totals[i], n);
}

/* Gives each pixel's gradient to the tap that `winners` names, or without them to every tap. */
INLINE void give(const Pool *pool, const Span *span, int64_t pixel, int64_t channel, int64_t n, const ivec *winners) {
  const int64_t *taps = span->taps;
  const int64_t count = span->count, pixels = span->pixels - pixel;
  float *own = pool->out + pool->own_first;
  UNROLL for (int i = 0; i < TILE; i++) {
    const vec gradient = load_part(pool->dy + span->output[pixel + i] + channel, n);
    const int64_t window = span->input[pixel + i] + channel - pool->own_first;
    ivec tap = {0};
    for (int64_t t = 0; i < pixels && t < count; t++, tap += 1) {
      uint64_t at = window + taps[t];
      if (at >= (uint64_t)pool->own_size) continue;
      vec part = winners ? blend(winners[i] == tap, gradient, splat(0)) : gradient;
      store_part(own + at, pool->overlaps ? load_part(own + at, n) + part : part, n);
    }
  }
}

INLINE void max_grad_tile(const Pool *pool, const Span *span, int64_t pixel, int64_t channel, int64_t n) {
  const float *x = pool->x + channel;
  const int64_t *input = span->input + pixel;
  vec best[TILE];
  ivec winners[TILE] = {0}, tap = {0};
  UNROLL for (int i = 0; i < TILE; i++) best[i] = splat(-__builtin_inff());
  for (int64_t t = 0; t < span->count; t++, tap += 1) {
    UNROLL for (int i = 0; i < TILE; i++) {
      vec value = load_part(x + input[i] + span->taps[t], n);
      ivec wins = ~(value <= best[i]) & (best[i] == best[i]); /* the first NaN is the maximum, as for argmax */
      best[i] = blend(wins, value, best[i]);
      winners[i] = (wins & tap) | (~wins & winners[i]);
    }
  }
  give(pool, span, pixel, channel, n, winners);
}

INLINE void sum_grad_tile(const Pool *pool, const Span *span, int64_t pixel, int64_t channel, int64_t n) {
  give(pool, span, pixel, channel, n, NULL);
}

/* Windows hop through memory in a way that the CPU does not foresee, so prefetches run a few rows in front. */
static void look_ahead(const Pool *pool, const Box *outputs) {
  const Window *w = pool->w;
  Box inputs = inputs_under(w, outputs);
  for (int axis = 0; axis < AXES; axis++) inputs.first[axis] = most(inputs.first[axis], 0);
  const int64_t input = pixel_index(w->input, inputs.first) + (reach(w, 2) + 1 + w->stride[2]) * w->input[WIDTH];
  const int64_t output = pixel_index(w->output, outputs->first) + w->output[WIDTH];
  const int64_t pixels = pixels_in(outputs), rounds = divide_up(pixels, TILE), c = w->channels;
  const int64_t input_count = least(pixels * volume(w->stride), volume(w->input) - input);
  const int64_t output_count = least(pixels, volume(w->output) - output);
  if (pool->x) pool->ahead[0] = ahead_of(pool->x + input * c, input_count, c, c, rounds);
  if (!pool->backward) return;
  if (pool->tiles) pool->ahead[1] = ahead_of(pool->out + input * c, input_count, c, c, rounds);
  pool->ahead[2] = ahead_of(pool->dy + output * c, output_count, c, c, rounds);
}

static void pool_task(const void *data, int64_t task, int64_t tasks) {
  Pool pool = *(const Pool *)data;
  const Window *w = pool.w;
  const Box all_taps = box_of(w->kernel);
  Ahead ahead[3] = {0};
  pool.ahead = ahead;
  FOR_SHARE(item, pool.blocks.count, task, tasks) {
    Box box = block_at(&pool.blocks, item);
    if (pool.backward) {
      pool.own_first = pixel_index(w->input, box.first) * w->channels;
      pool.own_size = pixels_in(&box) * w->channels;
      if (!pool.tiles) clear(pool.out + pool.own_first, pool.own_size);
      box = outputs_touching(w, &box, &all_taps);
    }
    if (pixels_in(&box) <= 0) continue;
    look_ahead(&pool, &box);
    visit_spans(w, &box, pool.tables + task * span_table_size(w), pool.operation, &pool);
  }
}

static void run(Call *call, Operation *operation, bool backward) {
  const Window *w = (const Window *)call->settings;
  const int64_t *grid = backward ? w->input : w->output;
  if (!volume(grid) || !w->channels) return;
  Pool pool = {.w = w, .operation = operation, .backward = backward, .tiles = true, .out = call->out[0]};
  pool.x = call->inputs > backward ? call->in[0] : NULL, pool.dy = call->in[call->inputs - 1];
  for (int axis = 0; axis < AXES; axis++) {
    pool.overlaps |= w->stride[axis] <= reach(w, axis);
    pool.tiles &= w->stride[axis] == w->kernel[axis] && w->dilation[axis] == 1;
    pool.tiles &= origin(w, axis, w->output[axis]) >= w->input[axis];
  }

  const int64_t tasks = task_count(call, volume(w->output) * divide_up(w->channels, LANES) * volume(w->kernel) * 4);
  /* A window is visited once for each block of dx that it touches, so those blocks are several windows high. */
  const int64_t high = 4 * (reach(w, 1) * w->input[2] + reach(w, 2) + 1) * w->input[WIDTH];
  const int64_t fewest = backward ? least(high, volume(grid) / tasks) : TILE;
  pool.blocks = cut_blocks(grid, most(BLOCK_FLOATS / w->channels, fewest), fewest, tasks);
  if (!(pool.tables = get_scratch(call, tasks * span_table_size(w), 0).tables)) return;
  call->parallel(call, pool_task, &pool, least(tasks, pool.blocks.count));
}

/* The copy of the pool tells the compiler that no store changes it. Where a result may be written twice, the last
   vector reaches back over the one before, which is cheaper than a partial one. */
#define DEFINE_KERNEL(name, tile, backward)                                                       \
  static void name##_span(const void *data, const Span *span) {                                   \
    const Pool pool = *(const Pool *)data;                                                        \
    const int64_t channels = pool.w->channels, last = channels - LANES;                           \
    const int64_t whole = last < 0 || (backward && pool.overlaps) ? last + 1 : channels;          \
    for (int64_t pixel = 0; pixel < span->pixels; pixel += TILE) {                                \
      for (int i = 0; i < 3; i++) fetch_ahead(pool.ahead + i);                                    \
      int64_t c = 0;                                                                              \
      for (; c < whole; c += LANES) tile(&pool, span, pixel, least(c, last), LANES);              \
      if (c < channels) tile(&pool, span, pixel, c, channels - c);                                \
    }                                                                                             \
  }                                                                                               \
  void name(Call *call) { run(call, name##_span, backward); }

DEFINE_KERNEL(pool_max, max_tile, false)
DEFINE_KERNEL(pool_sum, sum_tile, false)
DEFINE_KERNEL(pool_max_grad, max_grad_tile, true)
DEFINE_KERNEL(pool_sum_grad, sum_grad_tile, true)

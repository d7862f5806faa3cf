/* Direct max and sum pooling and their gradients. The SIMD lanes are channels. Backward recomputes the argmax. */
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
  int64_t dx_first, dx_size; /* the block of dx that a task is working on */
  Prefetch *prefetch;        /* x, dx and dy */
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
  for (int64_t t = 0; t < span->count;) { /* blocked summation limits the rounding error of a global window */
    vec sums[TILE] = {0};
    for (int64_t end = min(t + SUM_TERMS, span->count); t < end; t++) {
      UNROLL for (int i = 0; i < TILE; i++) sums[i] += load_part(x + input[i] + span->taps[t], n);
    }
    UNROLL for (int i = 0; i < TILE; i++) totals[i] += sums[i];
  }
  UNROLL for (int i = 0; i < TILE; i++) store_part(pool->out + span->output[pixel + i] + channel, totals[i], n);
}

/* Adds each pixel's gradient to dx at the tap in `argmax`, or at every tap if that is NULL. */
INLINE void scatter_gradient(const Pool *pool, const Span *span, int64_t pixel, int64_t channel, int64_t n,
                             const ivec *argmax) {
  const int64_t *taps = span->taps;
  const int64_t count = span->count, pixels = span->pixels - pixel;
  float *owned = pool->out + pool->dx_first;
  UNROLL for (int i = 0; i < TILE; i++) {
    const vec gradient = load_part(pool->dy + span->output[pixel + i] + channel, n);
    const int64_t window = span->input[pixel + i] + channel - pool->dx_first;
    ivec tap = {0};
    for (int64_t t = 0; i < pixels && t < count; t++, tap += 1) {
      uint64_t at = window + taps[t];
      if (at >= (uint64_t)pool->dx_size) continue;
      vec part = argmax ? blend(argmax[i] == tap, gradient, splat(0)) : gradient;
      store_part(owned + at, pool->overlaps ? load_part(owned + at, n) + part : part, n);
    }
  }
}

INLINE void max_grad_tile(const Pool *pool, const Span *span, int64_t pixel, int64_t channel, int64_t n) {
  const float *x = pool->x + channel;
  const int64_t *input = span->input + pixel;
  vec best[TILE];
  ivec argmax[TILE] = {0}, tap = {0};
  UNROLL for (int i = 0; i < TILE; i++) best[i] = splat(-__builtin_inff());
  for (int64_t t = 0; t < span->count; t++, tap += 1) {
    UNROLL for (int i = 0; i < TILE; i++) {
      vec value = load_part(x + input[i] + span->taps[t], n);
      ivec wins = ~(value <= best[i]) & (best[i] == best[i]); /* the first NaN is the maximum, as for argmax */
      best[i] = blend(wins, value, best[i]);
      argmax[i] = (wins & tap) | (~wins & argmax[i]);
    }
  }
  scatter_gradient(pool, span, pixel, channel, n, argmax);
}

INLINE void sum_grad_tile(const Pool *pool, const Span *span, int64_t pixel, int64_t channel, int64_t n) {
  scatter_gradient(pool, span, pixel, channel, n, NULL);
}

/* The hardware prefetcher does not follow windows, so this prefetches a few rows ahead. */
static void plan_next(const Pool *pool, const Box *outputs) {
  const Window *w = pool->w;
  Box inputs = inputs_under(w, outputs);
  for (int axis = 0; axis < AXES; axis++) inputs.first[axis] = max(inputs.first[axis], 0);
  const int64_t input = pixel_index(w->input, inputs.first) + (reach(w, 2) + 1 + w->stride[2]) * w->input[WIDTH];
  const int64_t output = pixel_index(w->output, outputs->first) + w->output[WIDTH];
  const int64_t pixels = pixels_in(outputs), rounds = ceil_div(pixels, TILE), c = w->channels;
  const int64_t input_count = min(pixels * volume(w->stride), volume(w->input) - input);
  const int64_t output_count = min(pixels, volume(w->output) - output);
  if (pool->x) pool->prefetch[0] = plan_prefetch(pool->x + input * c, input_count, c, c, rounds);
  if (!pool->backward) return;
  if (pool->tiles) pool->prefetch[1] = plan_prefetch(pool->out + input * c, input_count, c, c, rounds);
  pool->prefetch[2] = plan_prefetch(pool->dy + output * c, output_count, c, c, rounds);
}

static void pool_task(const void *data, int64_t task, int64_t tasks) {
  Pool pool = *(const Pool *)data;
  const Window *w = pool.w;
  const Box all_taps = box_of(w->kernel);
  Prefetch prefetch[3] = {0};
  pool.prefetch = prefetch;
  FOR_SHARD(item, pool.blocks.count, task, tasks) {
    Box box = block_at(&pool.blocks, item);
    if (pool.backward) {
      pool.dx_first = pixel_index(w->input, box.first) * w->channels;
      pool.dx_size = pixels_in(&box) * w->channels;
      if (!pool.tiles) clear(pool.out + pool.dx_first, pool.dx_size);
      box = outputs_touching(w, &box, &all_taps);
    }
    if (pixels_in(&box) <= 0) continue;
    plan_next(&pool, &box);
    visit_spans(w, &box, pool.tables + task * span_table_size(w), pool.operation, &pool);
  }
}

static void run(Call *call, Operation *operation, bool backward) {
  const Window *w = (const Window *)call->params;
  const int64_t *grid = backward ? w->input : w->output;
  if (!volume(grid) || !w->channels) return;
  Pool pool = {.w = w, .operation = operation, .backward = backward, .tiles = true, .out = call->out[0]};
  pool.x = call->inputs > backward ? call->in[0] : NULL, pool.dy = call->in[call->inputs - 1];
  for (int axis = 0; axis < AXES; axis++) {
    pool.overlaps |= w->stride[axis] <= reach(w, axis);
    pool.tiles &= w->stride[axis] == w->kernel[axis] && w->dilation[axis] == 1;
    pool.tiles &= origin(w, axis, w->output[axis]) >= w->input[axis];
  }

  const int64_t tasks = task_count(call, volume(w->output) * ceil_div(w->channels, LANES) * volume(w->kernel) * 4);
  /* A window is visited once for each block of dx that it touches, so those blocks are several windows high. */
  const int64_t high = 4 * (reach(w, 1) * w->input[2] + reach(w, 2) + 1) * w->input[WIDTH];
  const int64_t min_count = backward ? min(high, volume(grid) / tasks) : TILE;
  pool.blocks = plan_blocks(grid, max(BLOCK_FLOATS / w->channels, min_count), min_count, tasks);
  if (!(pool.tables = get_scratch(call, tasks * span_table_size(w), 0).tables)) return;
  call->parallel(call, pool_task, &pool, min(tasks, pool.blocks.count));
}

/* The local copy of the pool rules out aliasing. Where a result may be written twice, the last vector overlaps the
   previous one, which is cheaper than a partial vector. */
#define DEFINE_KERNEL(name, tile, backward)                                                 \
  static void name##_span(const void *data, const Span *span) {                             \
    const Pool pool = *(const Pool *)data;                                                  \
    const int64_t channels = pool.w->channels, last = channels - LANES;                     \
    const int64_t full_end = last < 0 || (backward && pool.overlaps) ? last + 1 : channels; \
    for (int64_t pixel = 0; pixel < span->pixels; pixel += TILE) {                          \
      for (int i = 0; i < 3; i++) prefetch_round(pool.prefetch + i);                        \
      int64_t c = 0;                                                                        \
      for (; c < full_end; c += LANES) tile(&pool, span, pixel, min(c, last), LANES);       \
      if (c < channels) tile(&pool, span, pixel, c, channels - c);                          \
    }                                                                                       \
  }                                                                                         \
  void name(Call *call) { run(call, name##_span, backward); }

DEFINE_KERNEL(pool_max, max_tile, false)
DEFINE_KERNEL(pool_sum, sum_tile, false)
DEFINE_KERNEL(pool_max_grad, max_grad_tile, true)
DEFINE_KERNEL(pool_sum_grad, sum_grad_tile, true)

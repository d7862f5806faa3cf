/* Attention for one query, as in generation ("flash decoding"). One query would fill one SIMD lane of the blocked
   kernel, so here the lanes hold features. Threads take chunks of keys, whose partial softmaxes are then merged in a
   fixed order. Masked keys are never read, so the unused part of a cache costs nothing. */
#pragma once
#include "attention/blocks.h"

enum { CHUNK = 32, COLUMNS = 4 /* vectors of a result that are summed at once */ };

/* One head's softmax over one chunk: the sum of exp(score - max), and the values weighted likewise. */
typedef struct {
  float max, sum, y[];
} Partial;

typedef struct {
  const Call *call;
  int64_t chunks, partial_size;
  int64_t *counts; /* of each chunk's visible keys */
  float *partials;
} Decode;

INLINE bool is_decoding(const Params *s) {
  const bool hides = !s->mask.present || (s->empty_to_zero && !s->mask.head);
  return s->queries == 1 && hides && !s->causal && !s->bias.present && !s->nan_to_zero && !s->dropout.present &&
         !s->packed;
}

INLINE Partial *partial_at(const Decode *d, const Params *s, int64_t item, int64_t head) {
  return (Partial *)(d->partials + (item * s->heads + head) * d->partial_size);
}

/* Lists a chunk's visible keys, as rows of k and v, and returns their number. */
static int64_t visible_rows(const Decode *d, const Params *s, int64_t item, int64_t rows[CHUNK]) {
  const int64_t batch = item / d->chunks, first = item % d->chunks * CHUNK;
  const float *const mask = (const float *)d->call->in[3] + batch * s->mask.batch;
  int64_t count = 0;
  for (int64_t key = first; key < min(first + CHUNK, s->keys); key++)
    if (!s->mask.present || mask[key * s->mask.key] > 0) rows[count++] = batch * s->keys + key;
  return count;
}

/* The dot products of q with LANES rows of k. */
INLINE vec dot_rows(const float *q, const float *k, const int64_t *rows, int64_t stride, int64_t width) {
  vec sums[LANES];
  UNROLL for (int j = 0; j < LANES; j++) sums[j] = splat(0);
  for (int64_t i = 0; i < width; i += LANES) {
    const int64_t n = min(LANES, width - i);
    const vec part = load_part(q + i, n);
    UNROLL for (int j = 0; j < LANES; j++) sums[j] += part * load_part(k + rows[j] * stride + i, n);
  }
  transpose_vectors(sums);
  UNROLL for (int j = 1; j < LANES; j++) sums[0] += sums[j];
  return sums[0];
}

/* y = the weighted sum of rows of v, for `columns` floats. It writes whole vectors. */
INLINE void sum_rows(float *y, const float *weights, const float *v, const int64_t *rows, int64_t count, int64_t stride,
                     int64_t columns) {
  vec sums[COLUMNS] = {0};
  for (int64_t key = 0; key < count; key++) {
    UNROLL for (int j = 0; j < COLUMNS; j++)
      sums[j] += weights[key] * load_part(v + rows[key] * stride + j * LANES, clamp(columns - j * LANES, 0, LANES));
  }
  UNROLL for (int j = 0; j < COLUMNS; j++) if (j * LANES < columns) store(y + j * LANES, sums[j]);
}

static void decode_head(const Decode *d, const Params *s, int64_t item, int64_t head, const int64_t *rows) {
  const int64_t count = d->counts[item], shared = head / (s->heads / s->kv_heads);
  const float *const q = (const float *)d->call->in[0] + (item / d->chunks * s->heads + head) * s->width;
  const float *const k = (const float *)d->call->in[1] + shared * s->width;
  const float *const v = (const float *)d->call->in[2] + shared * s->value_width;
  float weights[CHUNK];
  vec largest = splat(-INF), sum = splat(0);
  for (int64_t i = 0; i < count; i += LANES) {
    const vec dots = dot_rows(q, k, rows + i, s->kv_heads * s->width, s->width);
    store(weights + i, blend(lane_index() < (int32_t)(count - i), dots * as_float(s->scale), splat(-INF)));
    largest = fast_max(load(weights + i), largest);
  }
  Partial *const partial = partial_at(d, s, item, head);
  partial->max = lane_max(largest);
  for (int64_t i = 0; i < count; i += LANES) {
    store(weights + i, vexp_of_small(load(weights + i) - shift_for(splat(partial->max))));
    sum += load(weights + i);
  }
  partial->sum = lane_sum(sum);
  const int64_t stride = s->kv_heads * s->value_width, step = COLUMNS * LANES;
  int64_t i = 0;
  for (; i + step <= s->value_width; i += step) sum_rows(partial->y + i, weights, v + i, rows, count, stride, step);
  if (i < s->value_width) sum_rows(partial->y + i, weights, v + i, rows, count, stride, s->value_width - i);
}

/* Tasks take turns, since a cache fills from the front. */
static void decode_task(const void *data, int64_t task, int64_t tasks) {
  const Decode *d = data;
  const Params *s = (const Params *)d->call->params;
  for (int64_t item = task; item < s->batch * d->chunks; item += tasks) {
    if (!d->counts[item]) continue;
    int64_t rows[CHUNK];
    for (int64_t i = visible_rows(d, s, item, rows); i < CHUNK; i++) rows[i] = rows[0];
    for (int64_t head = 0; head < s->heads; head++) decode_head(d, s, item, head, rows);
  }
}

static void merge_chunks(const Decode *d, const Params *s, int64_t batch, int64_t head) {
  const int64_t row = batch * s->heads + head, first = batch * d->chunks, end = first + d->chunks;
  float *const y = d->call->out[0] + row * s->value_width, largest = -INF, sum = 0;
  for (int64_t item = first; item < end; item++)
    if (d->counts[item] && partial_at(d, s, item, head)->max > largest) largest = partial_at(d, s, item, head)->max;
  for (int64_t item = first; item < end; item++) {
    if (!d->counts[item]) continue;
    Partial *const partial = partial_at(d, s, item, head);
    partial->max = vexp_of_small(partial->max - shift_for(splat(largest)))[0]; /* now the chunk's factor */
    sum += partial->max * partial->sum;
  }
  const float rescale = s->empty_to_zero && sum == 0 ? 0 : 1 / sum;
  for (int64_t i = 0; i < s->value_width; i += LANES) {
    vec total = splat(0);
    for (int64_t item = first; item < end; item++)
      if (d->counts[item]) total += partial_at(d, s, item, head)->max * load(partial_at(d, s, item, head)->y + i);
    store_part(y + i, total * rescale, min(LANES, s->value_width - i));
  }
  d->call->out[1][row] = largest, d->call->out[2][row] = rescale;
}

static void decode(Call *call) {
  const Params *s = (const Params *)call->params;
  Decode d = {call, ceil_div(s->keys, CHUNK), 2 + padded(s->value_width)};
  const Scratch scratch = get_scratch(call, s->batch * d.chunks, s->batch * d.chunks * s->heads * d.partial_size);
  if (!scratch.floats) return;
  d.counts = scratch.tables, d.partials = scratch.floats;
  int64_t keys = 0, rows[CHUNK];
  for (int64_t item = 0; item < s->batch * d.chunks; item++) keys += d.counts[item] = visible_rows(&d, s, item, rows);
  call->parallel(call, decode_task, &d, task_count(call, keys * s->heads * (s->width + s->value_width) / 4));
  for (int64_t row = 0; row < s->batch * s->heads; row++) merge_chunks(&d, s, row / s->heads, row % s->heads);
}

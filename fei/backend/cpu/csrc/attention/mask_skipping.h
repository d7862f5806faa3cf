/* Skips masked key blocks. Exporters express causal and padding masks as a mask or bias that hides each query's last
   keys. Those keys are deferred, and then skipped only if every weight would be exactly 0. */
#pragma once
#include "attention/blocks.h"

enum {
  MASKED = -8000, /* a little above the -10000 of older models */
  UNDERFLOW = 100 /* a score this far below the maximum has zero weight in float32 */
};

/* A query's part of a mask or a bias, for n keys. */
INLINE vec score_mod_at(const float *x, const ScoreMod *o, const Work *w, int64_t query, int64_t key, int64_t n) {
  x += w->batch * o->batch + w->head * o->head + query * o->query;
  return o->key ? load_part(x + key, n) : splat(*x);
}

/* Whether the mask and bias lower a query's scores to MASKED, for the keys from `key` to `end`. */
static bool is_masked(const Attention *a, const Work *w, int64_t query, int64_t key, int64_t end) {
  const Params *s = &a->s;
  ivec seen = {0};
  for (; key < end; key += LANES) {
    const int64_t n = min(end - key, LANES);
    vec level = splat(0);
    if (s->mask.present)
      level = blend(score_mod_at(a->mask, &s->mask, w, query, key, n) > 0, level, splat(as_float(s->fill)));
    if (s->bias.present) level += score_mod_at(a->bias, &s->bias, w, query, key, n);
    seen |= ~(level <= (float)MASKED) & (lane_index() < (int32_t)n);
  }
  return lane_sum(blend(seen, splat(1), splat(0))) == 0;
}

/* The start of the trailing keys that are masked for all the queries. The last query usually sees the most. */
static int64_t first_masked(const Attention *a, const Work *w) {
  const int64_t last = w->query + w->queries - 1, first = a->s.mask.query || a->s.bias.query ? w->query : last;
  int64_t end = 0;
  for (int64_t query = last; query >= first; query--) {
    if (is_masked(a, w, query, end, w->end)) continue;
    int64_t key = (w->end - 1) / LANES * LANES;
    while (is_masked(a, w, query, key, min(key + LANES, w->end))) key -= LANES;
    end = min(key + LANES, w->end);
  }
  return end;
}

/* Heads with the same mask, bias and lengths share the search. The race is benign, since all tasks store the same
   result. */
static void defer_masked_keys(const Attention *a, Work *w) {
  const ScoreMod *mask = &a->s.mask, *bias = &a->s.bias;
  if (!mask->present && !bias->present) return;
  const int64_t batch = a->s.packed || mask->batch || bias->batch ? w->batch : 0;
  const int64_t head = mask->head || bias->head ? w->head : 0;
  int64_t *const known = a->ends + (batch * a->s.heads + head) * a->blocks + w->block;
  int64_t end = __atomic_load_n(known, __ATOMIC_RELAXED);
  if (end == UNKNOWN) __atomic_store_n(known, end = first_masked(a, w), __ATOMIC_RELAXED);
  w->end = end;
}

/* The largest absolute value in a matrix, or NaN if it holds one. */
static float magnitude(const float *x, int64_t stride, int64_t rows, int64_t columns) {
  vec largest = splat(0);
  for (; rows > 0; rows--, x += stride)
    for (int64_t i = 0; i < columns; i += LANES)
      largest = vmax(largest, vabs(load_part(x + i, min(columns - i, LANES))));
  return lane_max(largest);
}

/* Whether the deferred keys would add only zeros. That fails if a query has no higher score so far, if a huge dot(q, k)
   outweighs the mask, or if a zero weight would multiply a NaN or an infinity. */
static bool can_skip_masked(const Attention *a, Work *w) {
  const Params *s = &a->s;
  const float *const k = a->k + offset(w, a->key, w->first_key, 0);
  const float *const v = a->v + offset(w, a->value, w->first_key, 0);
  if (w->measured != k) {
    w->largest_k = magnitude(k, a->key.stride, w->sample_keys, s->width);
    w->largest_v = magnitude(v, a->value.stride, w->sample_keys, s->value_width);
    w->measured = k;
  }
  const float highest = MASKED + magnitude(w->q_t, BLOCK, s->width, w->queries) * w->largest_k * s->width;
  for (int64_t i = 0; i < w->queries; i++)
    if (!(highest + UNDERFLOW < w->row_max[i] && __builtin_isfinite(w->largest_v * w->row_sum[i] * w->rescale[i])))
      return false;
  return true;
}

/* Moves to the next block of keys that matter to these queries, if there is one. */
static bool next_key_block(const Attention *a, Work *w) {
  if (w->key + w->keys == w->end && w->end < key_count(a, w) && !can_skip_masked(a, w)) w->end = key_count(a, w);
  return load_keys(a, w);
}

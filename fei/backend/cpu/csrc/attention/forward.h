/* Flash attention's forward pass: blockwise scores and online softmax. For the backward pass it saves only each
   query's maximum and 1 / sum. */
#pragma once
#include "attention/mask_skipping.h"

/* Two keys at a time, which halves the chain of dependent instructions. It ignores NaN. */
INLINE vec column_max(const float *scores, int64_t keys, vec start) {
  vec even = start, odd = start;
  for (int64_t key = 0; key < keys; key += 2) {
    even = fast_max(load(scores + key * BLOCK), even);
    odd = fast_max(load(scores + min(key + 1, keys - 1) * BLOCK), odd);
  }
  return fast_max(even, odd);
}

/* Replaces scores by exp(score - running maximum), and computes the correction factor for the earlier sums. A NaN goes
   only into the row sum, where it can be told from a NaN among the values. */
static void online_softmax(const Attention *a, const Work *w, int64_t keys, Panel panel) {
  FOR_LANES(i, panel) {
    const int64_t seen = visible_to_vector(a, w, i, keys);
    float *const first = w->weights + i, *const end = first + seen * BLOCK;
    const vec old = load(w->row_max + i), row_max = column_max(first, seen, old);
    const vec shift = shift_for(row_max), correction = vexp_of_small(old - shift);
    vec row_sum = splat(0);
    for (float *at = first; at < end; at += BLOCK) {
      const vec weight = vexp_of_small(load(at) - shift);
      row_sum += weight;
      store(at, without_nan(weight));
    }
    Rng rng = dropout_rng(a, w, i);
    if (a->s.dropout.present)
      for (float *at = first; at < end; at += BLOCK) store(at, load(at) * next_factor(&rng));
    clear_column(first, seen, keys);
    store(w->row_max + i, row_max);
    store(w->row_sum + i, load(w->row_sum + i) * correction + row_sum);
    store(w->rescale + i, without_nan(correction));
  }
}

static void forward_task(const void *data, int64_t task, int64_t tasks) {
  const Attention *a = data;
  const Params *s = &a->s;
  const float *const tensors[] = {a->q, a->out[0], a->k, a->v};
  const Layout *const layouts[] = {&a->query, &a->output, &a->key, &a->value};
  Work w = new_work(a, task, (Prefetch[PREFETCHES]){0});
  FOR_QUEUE(item, a->queue, task, tasks) {
    locate_item(a, &w, item);
    if (!w.queries) continue;
    const Panel all = load_queries(a, &w);
    plan_next(a, &w, item, tensors, layouts, 2, 4);
    FOR_LANES(i, all) store(w.row_max + i, splat(-INF)), store(w.row_sum + i, splat(0));
    defer_masked_keys(a, &w);
    while (next_key_block(a, &w)) {
      for (int64_t index = 0, count = query_panels(a, &w); index < count; index++) {
        const Panel panel = split_columns(w.queries, index, count);
        const int64_t keys = visible(a, &w, panel);
        if (!keys) continue;
        compute_scores(a, &w, keys, panel);
        online_softmax(a, &w, keys, panel);
        if (w.key) scale_columns(w.y_t, s->value_width, panel, w.rescale);
        gemm_accumulate(a, &w, a->value, w.y_t, w.v, w.weights, keys, panel);
      }
    }
    FOR_LANES(i, all) {
      const vec row_sum = load(w.row_sum + i);
      const ivec zero = s->nan_to_zero ? ~(row_sum > 0) : s->empty_to_zero ? row_sum == 0 : (ivec){0};
      store(w.rescale + i, blend(zero, splat(0), 1.0f / row_sum));
    }
    scale_columns(w.y_t, s->value_width, all, w.rescale);
    float *y = a->out[0] + offset(&w, a->output, w.first_query, w.query);
    transpose_matrix(y, a->output.stride, w.y_t, BLOCK, s->value_width, w.queries);
    copy(a->out[1] + row_offset(s, &w), w.row_max, w.queries);
    copy(a->out[2] + row_offset(s, &w), w.rescale, w.queries);
  }
}

INLINE bool is_one_plain_query(const Params *s) {
  const bool hides = !s->mask.present || (s->empty_to_zero && !s->mask.head);
  return s->queries == 1 && hides && as_float(s->scale) > 0 &&
         !(s->causal || s->bias.present || s->nan_to_zero || s->dropout.present || s->packed);
}

INLINE int64_t tile_count(const Params *s) { return s->batch * s->kv_heads * ceil_div(s->heads / s->kv_heads, ROWS); }

enum { AHEAD = 8 }; /* keys. A head's rows are too far apart for the hardware prefetcher. */

INLINE void prefetch_rows(Segment x, int64_t first, int64_t width) {
  for (int64_t row = first; row < min(first + AHEAD, x.count); row++)
    for (int64_t i = 0; i < width; i += LINE) __builtin_prefetch(x.first + row * x.stride + i, 0, 2);
}

/* One query for each sample. Masked keys at either end are never read, so the unused part of a cache costs nothing. */
static void one_query_task(const void *data, int64_t task, int64_t tasks) {
  const Job *job = data;
  const Params s = *(const Params *)job->call->params;
  const float *const *in = (const float *const *)job->call->in, scale = as_float(s.scale);
  float *const *out = job->call->out, *const scores = job->scores + task * job->stride;
  const int64_t group = s.heads / s.kv_heads, tiles = ceil_div(group, ROWS);
  FOR_SHARD(item, tile_count(&s), task, tasks) {
    const int64_t sample = item / tiles / s.kv_heads, kv_head = item / tiles % s.kv_heads;
    const float *const mask = in[3] + sample * s.mask.batch, *q[ROWS];
    int64_t first = 0, end = s.keys, rows[ROWS];
    while (s.mask.present && end && !(mask[(end - 1) * s.mask.key] > 0)) end--;
    while (s.mask.present && first < end && !(mask[first * s.mask.key] > 0)) first++;
    float *y[ROWS];
    for (int r = 0; r < ROWS; r++) {
      rows[r] = sample * s.heads + kv_head * group + min(item % tiles * ROWS + r, group - 1);
      q[r] = in[0] + rows[r] * s.width, y[r] = out[0] + rows[r] * s.value_width;
    }
    const int64_t at = (sample * s.keys + first) * s.kv_heads + kv_head, count = end - first;
    const Segment keys = {in[1] + at * s.width, count, s.kv_heads * s.width};
    const Segment values[2] = {{in[2] + at * s.value_width, count, s.kv_heads * s.value_width}};
    for (int64_t key = 0; key < count; key += AHEAD) {
      prefetch_rows(keys, key + AHEAD, s.width), prefetch_rows(values[0], key, s.value_width);
      const Segment part = {keys.first + key * keys.stride, min(AHEAD, count - key), keys.stride};
      dot_products(scores + key * ROWS, q, part, s.width);
    }
    for (int64_t key = 0; s.mask.present && key < count; key++)
      if (!(mask[(first + key) * s.mask.key] > 0)) *(vec4 *)(scores + key * ROWS) = (vec4){0} - INF;
    const Softmax softmax = exponentiate(scores, count * ROWS, scale);
    const vec rescale = blend((softmax.sum == 0) & -(int32_t)s.empty_to_zero, splat(0), 1.0f / softmax.sum);
    weighted_values(y, scores, rescale, values, s.value_width);
    for (int r = 0; r < ROWS; r++) out[1][rows[r]] = softmax.largest[r] * scale, out[2][rows[r]] = rescale[r];
  }
}

void attention_forward(Call *call) {
  const Params *s = (const Params *)call->params;
  if (is_one_plain_query(s)) {
    const int64_t cycles = tile_count(s) * s->keys * (s->width + s->value_width) / 4;
    const int64_t tasks = min(task_count(call, cycles), tile_count(s)), stride = padded_stride(s->keys * ROWS);
    const Job job = {call, get_scratch(call, 0, tasks * stride).floats, stride};
    if (job.scores) call->parallel(call, one_query_task, &job, tasks);
    return;
  }
  Attention a;
  if (!prepare(&a, call, false)) return;
  a.queue = &(WorkQueue){a.shards};
  call->parallel(call, forward_task, &a, a.tasks);
}

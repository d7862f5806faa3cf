/* Flash attention's forward pass: blockwise scores and online softmax. It saves only each query's maximum and 1 /
   sum. */
#pragma once
#include "attention/decode.h"
#include "attention/mask_skipping.h"

/* Replaces scores by exp(score - running maximum), and computes the correction factor for the earlier sums. A NaN goes
   only into the row sum, where it can be told from a NaN among the values. */
static void online_softmax(const Work *w, int64_t keys, Panel panel) {
  FOR_LANES(i, panel) {
    float *const first = w->weights + i, *const end = w->weights + keys * BLOCK;
    vec old = load(w->row_max + i), row_max = old, row_sum = splat(0);
    for (float *at = first; at < end; at += BLOCK) row_max = fast_max(load(at), row_max);
    const vec shift = shift_for(row_max), correction = vexp_of_small(old - shift);
    for (float *at = first; at < end; at += BLOCK) {
      const vec weight = vexp_of_small(load(at) - shift);
      row_sum += weight;
      store(at, without_nan(weight));
    }
    store(w->row_max + i, row_max);
    store(w->row_sum + i, load(w->row_sum + i) * correction + row_sum);
    store(w->rescale + i, without_nan(correction));
  }
}

static void drop_weights(const Attention *a, const Work *w, int64_t keys, Panel panel) {
  FOR_LANES(i, panel) {
    float *at = w->weights + i;
    for (int64_t key = 0; key < keys; key++, at += BLOCK) store(at, load(at) * dropout_factor(a, w, i, key));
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
      for (int64_t index = 0; index < panel_count(w.queries); index++) {
        const Panel panel = panel_at(w.queries, index);
        const int64_t keys = visible(a, &w, panel);
        if (!keys) continue;
        compute_scores(a, &w, keys, panel);
        online_softmax(&w, keys, panel);
        if (s->dropout.present) drop_weights(a, &w, keys, panel);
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

void attention_forward(Call *call) {
  if (is_decoding((const Params *)call->params)) {
    decode(call);
    return;
  }
  Attention a;
  if (!prepare(&a, call, false)) return;
  a.queue = &(WorkQueue){a.shards};
  call->parallel(call, forward_task, &a, a.tasks);
}

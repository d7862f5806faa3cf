/* Flash attention's backward pass: dq, dk and dv. It recomputes each block of scores instead of storing them. */
#pragma once
#include "attention/mask_skipping.h"

/* The dot products of up to LANES rows of x with those of y. */
INLINE vec row_dots(const float *x, int64_t x_stride, const float *y, int64_t y_stride, int64_t rows, int64_t width) {
  vec sums[LANES];
  for (int64_t row = 0; row < LANES; row++) {
    vec sum = splat(0);
    for (int64_t i = 0; row < rows && i < width; i += LANES) {
      const int64_t n = min(LANES, width - i);
      sum += load_part(x + row * x_stride + i, n) * load_part(y + row * y_stride + i, n);
    }
    sums[row] = sum;
  }
  transpose_vectors(sums);
  UNROLL for (int i = 1; i < LANES; i++) sums[0] += sums[i];
  return sums[0];
}

/* Loads dy and the saved statistics. Here `row_sum` holds dot(dy, y), the mean gradient of a query's weights. */
static void load_output_grads(const Attention *a, Work *w, Panel all) {
  const Params *s = &a->s;
  const int64_t at = offset(w, a->output, w->first_query, w->query), width = s->value_width;
  w->q = maybe_pack(a->query, a->q + offset(w, a->query, w->first_query, w->query), w->queries, w->q_copy);
  w->dy = maybe_pack(a->output, a->dy + at, w->queries, w->dy_copy);
  transpose_matrix(w->dy_t, BLOCK, w->dy, a->output.read[1], w->queries, width);
  copy(w->row_max, a->row_maxes + row_offset(s, w), w->queries);
  copy(w->rescale, a->rescales + row_offset(s, w), w->queries);
  const int64_t dy_stride = a->output.read[1], y_stride = a->output.stride;
  FOR_LANES(i, all) {
    const float *const dy = w->dy + i * dy_stride, *const y = a->y + at + i * y_stride;
    store(w->row_sum + i, row_dots(dy, dy_stride, y, y_stride, w->queries - i, width));
  }
}

/* Recomputes the softmax weights from the scores, and turns their gradients into those of dot(q, k). Short loops
   overlap better than one long one. */
static void softmax_backward(const Attention *a, const Work *w, int64_t keys, Panel panel) {
  float *const weights = w->weights, *const dscores = w->dscores;
  const float *const mask = w->mask, scale = as_float(a->s.scale);
  FOR_LANES(i, panel) {
    const int64_t seen = visible_to_vector(a, w, i, keys), end = seen * BLOCK;
    const vec shift = shift_for(load(w->row_max + i)), rescale = load(w->rescale + i), mean = load(w->row_sum + i);
    Rng rng = dropout_rng(a, w, i);
    if (a->s.dropout.present) {
      for (int64_t at = i; at < end; at += BLOCK)
        store(weights + at, without_nan(vexp_of_small(load(weights + at) - shift)) * rescale);
      for (int64_t at = i; at < end; at += BLOCK) {
        const vec factor = next_factor(&rng), weight = load(weights + at);
        store(dscores + at, (load(dscores + at) * factor - mean) * scale * weight);
        store(weights + at, weight * factor);
      }
    } else {
      for (int64_t at = i; at < end; at += BLOCK) {
        const vec weight = without_nan(vexp_of_small(load(weights + at) - shift)) * rescale;
        store(dscores + at, (load(dscores + at) - mean) * scale * weight);
        store(weights + at, weight);
      }
    }
    if (w->has_mask)
      for (int64_t at = i; at < end; at += BLOCK)
        store(dscores + at, blend(load(mask + at) > 0, load(dscores + at), splat(0)));
    clear_column(weights + i, seen, keys), clear_column(dscores + i, seen, keys);
  }
}

/* The accumulator for one head's dk or dv. */
typedef struct {
  float *first;
  const int64_t *rows;
} KvGrad;

/* sums += block x, for the keys from `key` to `end`, and the queries from `query` on. */
static void accumulate_kv_grad(const Attention *a, const Work *w, Layout layout, KvGrad sums, const float *block,
                               const float *x, int64_t key, int64_t end, int64_t query) {
  for (int64_t index = 0; key < end && index < panel_count(layout.width); index++) {
    const Panel panel = panel_at(layout.width, index);
    gemm_panel(&(Gemm){.a = block + key * BLOCK + query, .a_rows = a->rows, .a_steps = a->ones,
                       .b = x + query * layout.read[1] + panel.first, .b_stride = layout.read[1],
                       .c = sums.first + (w->key + key) * sums.rows[1] + panel.first, .c_rows = sums.rows,
                       .rows = end - key, .columns = panel.columns, .depth = w->queries - query, .add = true,
                       .prefetch = pending_prefetch(w)});
  }
}

/* A shard that starts in the middle of a run uses partial sums for it. Others accumulate directly in the outputs. */
static KvGrad kv_grad(const Attention *a, const Work *w, bool is_value, int64_t owner, bool partial) {
  const Layout layout = is_value ? a->value : a->key;
  if (!partial) return (KvGrad){a->out[1 + is_value] + offset(w, layout, w->first_key, 0), layout.strided};
  return (KvGrad){a->partials + owner * a->partial_size + is_value * a->s.keys * padded(a->key.width), layout.packed};
}

static KvGrad cleared(KvGrad sums, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; row++)
    for (int64_t i = 0; i < width; i += LANES)
      store_part(sums.first + row * sums.rows[1] + i, splat(0), min(LANES, width - i));
  return sums;
}

static void backward_shard(const Attention *a, Work w, int64_t owner) {
  const Params *s = &a->s;
  const float *const tensors[] = {a->q, a->dy, a->y, a->out[0], a->k, a->v, a->out[1], a->out[2]};
  const Layout *const layouts[] = {&a->query, &a->output, &a->output, &a->query,
                                   &a->key,   &a->value,  &a->key,    &a->value};
  KvGrad dk = {0}, dv = {0};
  for (int64_t item = a->shard_starts[owner]; item < a->shard_starts[owner + 1]; item++) {
    locate_item(a, &w, item);
    if (!dk.first || item % a->run == 0) {
      dk = cleared(kv_grad(a, &w, false, owner, item % a->run), w.sample_keys, s->width);
      dv = cleared(kv_grad(a, &w, true, owner, item % a->run), w.sample_keys, s->value_width);
    }
    if (!w.queries) continue;
    load_output_grads(a, &w, load_queries(a, &w));
    plan_next(a, &w, item, tensors, layouts, 4, 8);
    defer_masked_keys(a, &w);
    while (next_key_block(a, &w)) {
      /* In reverse order, since the keys that a panel is the first to see need all the later panels. */
      for (int64_t count = query_panels(a, &w), index = count - 1; index >= 0; index--) {
        const Panel panel = split_columns(w.queries, index, count);
        const int64_t keys = visible(a, &w, panel);
        const int64_t seen = index ? visible(a, &w, split_columns(w.queries, index - 1, count)) : 0;
        if (!keys) break;
        compute_scores(a, &w, keys, panel);
        gemm_scores(a, &w, a->value, w.dscores, w.v, w.dy_t, keys, panel);
        softmax_backward(a, &w, keys, panel);
        gemm_accumulate(a, &w, a->key, w.dq_t, w.k, w.dscores, keys, panel);
        accumulate_kv_grad(a, &w, a->query, dk, w.dscores, w.q, seen, keys, panel.first);
        accumulate_kv_grad(a, &w, a->output, dv, w.weights, w.dy, seen, keys, panel.first);
      }
    }
    float *dq = a->out[0] + offset(&w, a->query, w.first_query, w.query);
    transpose_matrix(dq, a->query.stride, w.dq_t, BLOCK, s->width, w.queries);
  }
}

static void backward_task(const void *data, int64_t task, int64_t tasks) {
  const Attention *a = data;
  const Work w = new_work(a, task, (Prefetch[PREFETCHES]){0});
  FOR_QUEUE(owner, a->queue, task, tasks) backward_shard(a, w, owner);
}

/* Adds the partial sums to the outputs, in a fixed order. */
static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const Attention *a = data;
  for (int64_t owner = 1; owner < a->shards; owner++) {
    const int64_t item = a->shard_starts[owner];
    if (item == a->shard_starts[owner + 1]) continue;
    Work w;
    locate_item(a, &w, item);
    for (int is_value = 0; item % a->run && is_value < 2; is_value++) {
      const KvGrad to = kv_grad(a, &w, is_value, owner, false), from = kv_grad(a, &w, is_value, owner, true);
      const int64_t width = is_value ? a->value.width : a->key.width;
      FOR_SHARD(key, w.sample_keys, task, tasks)
        add_to(to.first + key * to.rows[1], from.first + key * from.rows[1], width);
    }
  }
}

INLINE int64_t item_cost(const Attention *a, int64_t item) {
  Work w;
  locate_item(a, &w, item);
  return padded(w.queries) * (key_count(a, &w) + LANES); /* transposing a query costs as much as some keys */
}

/* Each shard is one run, or else has an equal share of the work, which differs among packed samples. */
static void plan_shards(const Attention *a) {
  const int64_t items = item_count(a);
  for (int64_t owner = 0; owner <= a->shards; owner++) a->shard_starts[owner] = shard(items, owner, a->shards);
  if (!a->s.packed || !a->partial_size) return;
  int64_t total = 0, done = 0, item = 0;
  for (int64_t i = 0; i < items; i++) total += item_cost(a, i);
  for (int64_t owner = 1; owner < a->shards; a->shard_starts[owner++] = item)
    while (item < items && done + item_cost(a, item) / 2 < shard(total, owner, a->shards)) done += item_cost(a, item++);
}

void attention_backward(Call *call) {
  Attention a;
  if (!prepare(&a, call, true)) return;
  a.dy = call->in[5], a.y = call->in[6], a.row_maxes = call->in[7], a.rescales = call->in[8];
  plan_shards(&a);
  a.queue = &(WorkQueue){a.shards};
  call->parallel(call, backward_task, &a, a.tasks);
  if (a.partial_size) call->parallel(call, merge_task, &a, a.tasks);
}

/* Attention and its gradients. The backward pass finds each block of scores again, so none are kept. */
#include "attention/mask_skipping.h"

/* Turns scores into exp(score - peak), for the highest score so far, and gives the factor by which earlier sums
   shrink. A NaN only goes into the total, where it can still be told from a NaN among the values. */
static void exponentiate(const Work *w, int64_t keys, Panel panel) {
  FOR_LANES(i, panel) {
    float *const first = w->weights + i, *const end = w->weights + keys * BLOCK;
    vec old = load(w->peak + i), peak = old, total = splat(0);
    for (float *at = first; at < end; at += BLOCK) peak = higher(load(at), peak);
    const vec shift = shift_for(peak), shrink = vexp_of_small(old - shift);
    for (float *at = first; at < end; at += BLOCK) {
      const vec weight = vexp_of_small(load(at) - shift);
      total += weight;
      store(at, without_nan(weight));
    }
    store(w->peak + i, peak);
    store(w->total + i, load(w->total + i) * shrink + total);
    store(w->factor + i, without_nan(shrink));
  }
}

static void forward_task(const void *data, int64_t task, int64_t tasks) {
  const Attention *a = data;
  const Settings *s = &a->s;
  const float *const tensors[] = {a->q, a->out[0], a->k, a->v};
  const Side *const sides[] = {&a->key, &a->value, &a->key, &a->value};
  Work w = new_work(a, task, (Ahead[AHEAD]){0});
  FOR_QUEUE(item, a->queue, task, tasks) {
    const Panel all = take_queries(a, &w, item);
    look_ahead(a, &w, item, tensors, sides, 2, 4);
    FOR_LANES(i, all) store(w.peak + i, splat(-INFINITE)), store(w.total + i, splat(0));
    defer_masked_keys(a, &w);
    while (take_needed_keys(a, &w)) {
      for (int64_t index = 0; index < panel_count(w.queries); index++) {
        const Panel panel = panel_at(w.queries, index);
        const int64_t keys = reach(a, &w, panel);
        if (!keys) continue;
        find_scores(a, &w, keys, panel);
        exponentiate(&w, keys, panel);
        if (w.key) scale_columns(w.y_t, s->value_width, panel, w.factor);
        mix(a, &w, a->value, w.y_t, w.v, w.weights, keys, panel);
      }
    }
    FOR_LANES(i, all) {
      const vec total = load(w.total + i);
      const ivec zero = s->nan_to_zero ? ~(total > 0) : s->empty_to_zero ? total == 0 : (ivec){0};
      store(w.factor + i, blend(zero, splat(0), 1.0f / total));
    }
    scale_columns(w.y_t, s->value_width, all, w.factor);
    float *y = a->out[0] + offset(&w, a->value, s->queries, w.query);
    transpose_matrix(y, a->value.stride, w.y_t, BLOCK, s->value_width, w.queries);
    copy(a->out[1] + row_offset(s, &w), w.peak, w.queries);
    copy(a->out[2] + row_offset(s, &w), w.factor, w.queries);
  }
}

/* Reads what the forward pass left. A query's `total` is the mean gradient of its weights, which is dy . y. */
static void take_heads(const Attention *a, Work *w, Panel all) {
  const Settings *s = &a->s;
  const int64_t at = offset(w, a->value, s->queries, w->query), width = s->value_width;
  w->q = readable(a->key, a->q + offset(w, a->key, s->queries, w->query), w->queries, w->q_copy);
  w->dy = readable(a->value, a->dy + at, w->queries, w->dy_copy);
  transpose_matrix(w->dy_t, BLOCK, w->dy, a->value.read[1], w->queries, width);
  transpose_matrix(w->y_t, BLOCK, a->y + at, a->value.stride, w->queries, width);
  copy(w->peak, a->peaks + row_offset(s, w), w->queries);
  copy(w->factor, a->factors + row_offset(s, w), w->queries);
  FOR_LANES(i, all) {
    vec total = splat(0);
    for (int64_t j = i; j < width * BLOCK; j += BLOCK) total += load(w->dy_t + j) * load(w->y_t + j);
    store(w->total + i, total);
  }
}

/* Turns scores into weights, and the weights' gradients into those of q . k. */
static void differentiate(const Attention *a, const Work *w, int64_t keys, Panel panel) {
  float *const weights = w->weights, *const slopes = w->slopes;
  const float *const mask = a->s.mask.present ? w->mask : NULL, scale = as_float(a->s.scale);
  FOR_LANES(i, panel) {
    const vec shift = shift_for(load(w->peak + i)), factor = load(w->factor + i), mean = load(w->total + i);
    for (int64_t at = i; at < keys * BLOCK; at += BLOCK) {
      const vec weight = without_nan(vexp_of_small(load(weights + at) - shift)) * factor;
      const vec slope = (load(slopes + at) - mean) * scale * weight;
      store(weights + at, weight);
      store(slopes + at, mask ? blend(load(mask + at) > 0, slope, splat(0)) : slope);
    }
  }
}

/* Where one head's gradient for the keys, or the values, adds up. */
typedef struct {
  float *first;
  const int64_t *rows;
} Sums;

/* sums += block x, for the keys from `key` to `end`, and the queries from `query` on. */
static void add_sums(const Attention *a, const Work *w, Side side, Sums sums, const float *block, const float *x,
                     int64_t key, int64_t end, int64_t query) {
  for (int64_t index = 0; key < end && index < panel_count(side.width); index++) {
    const Panel panel = panel_at(side.width, index);
    multiply(&(Product){.a = block + key * BLOCK + query, .a_rows = a->rows, .a_steps = a->ones,
                        .b = x + query * side.read[1] + panel.first, .b_stride = side.read[1],
                        .c = sums.first + (w->key + key) * sums.rows[1] + panel.first, .c_rows = sums.rows,
                        .rows = end - key, .columns = panel.columns, .depth = w->queries - query, .add = true,
                        .ahead = unfetched(w)});
  }
}

/* A share that starts in the middle of a head has spare sums for it. Others add straight into the outputs. */
static Sums sums_for(const Attention *a, const Work *w, bool for_values, int64_t owner, bool spare) {
  const Side side = for_values ? a->value : a->key;
  if (!spare) return (Sums){a->out[1 + for_values] + offset(w, side, a->s.keys, 0), side.spread};
  return (Sums){a->spares + owner * a->spare_size + for_values * a->s.keys * padded(a->key.width), side.packed};
}

static Sums cleared(Sums sums, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; row++)
    for (int64_t i = 0; i < width; i += LANES)
      store_part(sums.first + row * sums.rows[1] + i, splat(0), least(LANES, width - i));
  return sums;
}

static void backward_share(const Attention *a, Work w, int64_t owner) {
  const Settings *s = &a->s;
  const float *const tensors[] = {a->q, a->dy, a->y, a->out[0], a->k, a->v, a->out[1], a->out[2]};
  const Side *const sides[] = {&a->key, &a->value, &a->value, &a->key, &a->key, &a->value, &a->key, &a->value};
  Sums dk = {0}, dv = {0};
  FOR_SHARE(item, item_count(a), owner, a->shares) {
    take_heads(a, &w, take_queries(a, &w, item));
    look_ahead(a, &w, item, tensors, sides, 4, 8);
    if (!dk.first || item % a->blocks == 0) {
      dk = cleared(sums_for(a, &w, false, owner, item % a->blocks), s->keys, s->width);
      dv = cleared(sums_for(a, &w, true, owner, item % a->blocks), s->keys, s->value_width);
    }
    defer_masked_keys(a, &w);
    while (take_needed_keys(a, &w)) {
      /* From the last panel back, since the keys that a panel is the first to see need all the later ones. */
      for (int64_t index = panel_count(w.queries) - 1; index >= 0; index--) {
        const Panel panel = panel_at(w.queries, index);
        const int64_t keys = reach(a, &w, panel), seen = index ? reach(a, &w, panel_at(w.queries, index - 1)) : 0;
        if (!keys) break;
        find_scores(a, &w, keys, panel);
        compare(a, &w, a->value, w.slopes, w.v, w.dy_t, keys, panel);
        differentiate(a, &w, keys, panel);
        mix(a, &w, a->key, w.dq_t, w.k, w.slopes, keys, panel);
        add_sums(a, &w, a->key, dk, w.slopes, w.q, seen, keys, panel.first);
        add_sums(a, &w, a->value, dv, w.weights, w.dy, seen, keys, panel.first);
      }
    }
    float *dq = a->out[0] + offset(&w, a->key, s->queries, w.query);
    transpose_matrix(dq, a->key.stride, w.dq_t, BLOCK, s->width, w.queries);
  }
}

static void backward_task(const void *data, int64_t task, int64_t tasks) {
  const Attention *a = data;
  const Work w = new_work(a, task, (Ahead[AHEAD]){0});
  FOR_QUEUE(owner, a->queue, task, tasks) backward_share(a, w, owner);
}

/* Adds the spare sums to the outputs, in a fixed order. */
static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const Attention *a = data;
  for (int64_t owner = 1; owner < a->shares; owner++) {
    const int64_t item = share(item_count(a), owner, a->shares);
    const Work w = {.batch = item / a->blocks / a->s.heads, .head = item / a->blocks % a->s.heads};
    for (int for_values = 0; item % a->blocks && for_values < 2; for_values++) {
      const Sums to = sums_for(a, &w, for_values, owner, false), from = sums_for(a, &w, for_values, owner, true);
      const int64_t width = for_values ? a->value.width : a->key.width;
      FOR_SHARE(key, a->s.keys, task, tasks)
        add_to(to.first + key * to.rows[1], from.first + key * from.rows[1], width);
    }
  }
}

void attend(Call *call) {
  Attention a;
  if (!prepare(&a, call, false)) return;
  a.queue = &(Queue){a.shares};
  call->parallel(call, forward_task, &a, a.tasks);
}

void attend_back(Call *call) {
  Attention a;
  if (!prepare(&a, call, true)) return;
  a.dy = call->in[5], a.y = call->in[6], a.peaks = call->in[7], a.factors = call->in[8];
  a.queue = &(Queue){a.shares};
  call->parallel(call, backward_task, &a, a.tasks);
  if (a.spare_size) call->parallel(call, merge_task, &a, a.tasks);
}

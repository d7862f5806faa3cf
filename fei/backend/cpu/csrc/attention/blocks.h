/* What both passes of attention share: cutting the work into blocks of queries and keys, and finding their scores.

   A block of scores has a row for each key and a column for each query. So each query has a lane to itself, and
   its softmax never looks across a vector. Lanes past the last query hold rubbish, which is never written out. */
#pragma once
#include "simd/math.h"
#include "gemm/microkernel.h"
#include "runtime/work_stealing.h"

enum {
  BLOCK = 96, /* the most queries, or keys, in a block */
  AHEAD = 8,  /* the most matrices that an item reads and writes */
  UNKNOWN = -1,
};

/* A mask or a bias, with its strides. */
typedef struct {
  int64_t present, batch, head, query, key;
} Overlay;

typedef struct {
  int64_t batch, heads, queries, keys, width, value_width;
  int64_t scale, fill; /* the bits of floats */
  int64_t causal, empty_to_zero, nan_to_zero;
  Overlay mask, bias;
} Settings;

/* Keys and queries have one width, and values and results another. */
typedef struct {
  int64_t width, stride;          /* of a head, and from one time to the next */
  const int64_t *packed, *spread; /* the multiples of the padded width, and of the stride */
  const int64_t *read;            /* whichever of those the products go by */
} Side;

typedef struct {
  Settings s;
  const float *q, *k, *v, *mask, *bias, *dy, *y, *peaks, *factors;
  float *const *out;
  Side key, value;
  const int64_t *ones, *rows; /* the multiples of 1, and of BLOCK */
  int64_t *ends;              /* for each block of queries: where its masked keys start, or UNKNOWN */
  int64_t block, blocks, tasks, shares; /* a share is a run of items that one task takes together */
  Queue *queue;                         /* of shares */
  float *scratch, *spares;
  int64_t scratch_size, spare_size;
} Attention;

/* What a task is working on, and its scratch memory. Whatever ends in _t has a column for each query. */
typedef struct {
  int64_t batch, head, query, queries, key, keys;
  int64_t end;                           /* of all the keys to take */
  float *weights, *slopes, *mask, *bias; /* blocks */
  float *peak, *factor, *total;          /* one row each */
  float *q_t, *dq_t, *y_t, *dy_t, *q_copy, *k_copy, *v_copy, *dy_copy;
  const float *q, *k, *v, *dy;
  const float *measured; /* the first key of the head that these two are for */
  float largest_k, largest_v;
  Ahead *ahead; /* pairs of matrices that the next item needs */
} Work;

INLINE float as_float(int64_t bits) { return ((vec)((ivec){0} + (int32_t)bits))[0]; }
INLINE int64_t padded(int64_t width) { return round_up(width, LANES); }
INLINE vec without_nan(vec x) { return (vec)((ivec)x & (x == x)); }
INLINE vec shift_for(vec peak) { return (vec)((ivec)peak & (peak != -INFINITE)); }
#define FOR_LANES(i, panel) for (int64_t i = (panel).first; i < (panel).first + (panel).width; i += LANES)

INLINE int64_t item_count(const Attention *a) { return a->s.batch * a->s.heads * a->blocks; }

INLINE int64_t offset(const Work *w, Side side, int64_t times, int64_t time) {
  return (w->batch * times + time) * side.stride + w->head * side.width;
}

INLINE int64_t row_offset(const Settings *s, const Work *w) {
  return (w->batch * s->heads + w->head) * s->queries + w->query;
}

static Work new_work(const Attention *a, int64_t task, Ahead ahead[AHEAD]) {
  Work w = {.ahead = ahead};
  float *next = a->scratch + task * a->scratch_size;
  float **blocks[] = {&w.weights, &w.slopes, &w.mask, &w.bias}, **rows[] = {&w.peak, &w.factor, &w.total};
  float **like_keys[] = {&w.q_t, &w.dq_t, &w.q_copy, &w.k_copy};
  float **like_values[] = {&w.y_t, &w.dy_t, &w.v_copy, &w.dy_copy};
  for (int i = 0; i < 3; i++) *rows[i] = next, next += BLOCK;
  for (int i = 0; i < 4; i++) {
    *blocks[i] = next, next += BLOCK * BLOCK;
    *like_keys[i] = next, next += BLOCK * padded(a->key.width);
    *like_values[i] = next, next += BLOCK * padded(a->value.width);
  }
  return w;
}

static const float *readable(Side side, const float *x, int64_t rows, float *room) {
  if (side.read == side.spread) return x;
  copy_matrix(room, padded(side.width), x, side.stride, rows, side.width);
  return room;
}

static void scale_columns(float *x, int64_t rows, Panel panel, const float *factors) {
  FOR_LANES(i, panel) {
    const vec factor = load(factors + i);
    for (int64_t row = 0; row < rows; row++) store(x + row * BLOCK + i, load(x + row * BLOCK + i) * factor);
  }
}

/* An item is one block of one head's queries. Early and late blocks alternate, which evens out causal work. */
static void find_item(const Attention *a, Work *w, int64_t item) {
  const int64_t turn = item % a->blocks;
  w->batch = item / a->blocks / a->s.heads, w->head = item / a->blocks % a->s.heads;
  w->query = (turn % 2 ? a->blocks - 1 - turn / 2 : turn / 2) * a->block;
  w->queries = least(a->block, a->s.queries - w->query);
  w->key = w->keys = 0;
}

/* A head's rows are short and far apart, so the CPU does not see them coming. The products of one item prefetch for
   the next: its rows of `count` tensors, those with a row for each query first. */
static void look_ahead(const Attention *a, const Work *w, int64_t item, const float *const tensors[],
                       const Side *const sides[], int by_query, int count) {
  const Settings *s = &a->s;
  const int64_t rows = s->batch * s->heads * most(s->queries, s->keys), keys = least(s->keys, BLOCK);
  const bool wanted = item + 1 < item_count(a) && rows * s->width > 32768;
  const int64_t tiles = most(1, panel_count(w->queries) * (keys + s->width) / (s->causal ? 16 : 10));
  Work next = {0};
  find_item(a, &next, item + 1);
  for (int i = 0; i < AHEAD; i++) {
    w->ahead[i] = (Ahead){0};
    if (!wanted || i >= count || (i >= by_query && (item + 1) % a->blocks)) continue;
    const Side side = *sides[i];
    const int64_t at = i < by_query ? offset(&next, side, s->queries, next.query) : offset(&next, side, s->keys, 0);
    w->ahead[i] = ahead_of(tensors[i] + at, i < by_query ? next.queries : keys, side.width, side.stride, tiles);
  }
}

static Ahead *unfetched(const Work *w) {
  for (Ahead *pair = w->ahead; pair < w->ahead + AHEAD; pair += 2)
    if (pair[0].rows || pair[1].rows) return pair;
  return NULL;
}

/* How many keys come before those that `causal` hides from all the queries. */
INLINE int64_t key_count(const Attention *a, const Work *w) {
  return a->s.causal ? least(a->s.keys, w->query + w->queries) : a->s.keys;
}

static Panel take_queries(const Attention *a, Work *w, int64_t item) {
  find_item(a, w, item);
  w->end = key_count(a, w);
  const Panel all = {0, w->queries, padded(w->queries)};
  const float *q = a->q + offset(w, a->key, a->s.queries, w->query);
  transpose_matrix(w->q_t, BLOCK, q, a->key.stride, w->queries, a->key.width);
  FOR_LANES(i, all) store(w->factor + i, splat(as_float(a->s.scale)));
  scale_columns(w->q_t, a->key.width, all, w->factor);
  return all;
}

static void take_overlay(float *block, const float *x, const Overlay *o, const Work *w) {
  if (!o->present) return;
  x += w->batch * o->batch + w->head * o->head + w->query * o->query + w->key * o->key;
  if (o->query && o->key) transpose_matrix(block, BLOCK, x, o->query, w->queries, w->keys);
  else if (o->query) copy_matrix(block, BLOCK, x, 0, w->keys, w->queries);
  else
    for (int64_t key = 0; key < w->keys; key++)
      for (int64_t i = 0; i < w->queries; i += LANES) store(block + key * BLOCK + i, splat(x[key * o->key]));
}

/* Moves to the next block of keys before `end`, if there is one. */
static bool take_keys(const Attention *a, Work *w) {
  const Settings *s = &a->s;
  if ((w->key += w->keys) == w->end) return false;
  w->keys = even_size(w->end - w->key, BLOCK);
  w->k = readable(a->key, a->k + offset(w, a->key, s->keys, w->key), w->keys, w->k_copy);
  w->v = readable(a->value, a->v + offset(w, a->value, s->keys, w->key), w->keys, w->v_copy);
  take_overlay(w->mask, a->mask, &s->mask, w);
  take_overlay(w->bias, a->bias, &s->bias, w);
  return true;
}

/* How many of the block's keys some query of the panel can see. */
INLINE int64_t reach(const Attention *a, const Work *w, Panel panel) {
  return a->s.causal ? clamp(w->query + panel.first + panel.columns - w->key, 0, w->keys) : w->keys;
}

/* block = x y_t, for keys or values x. */
static void compare(const Attention *a, const Work *w, Side side, float *block, const float *x, const float *y_t,
                    int64_t keys, Panel panel) {
  multiply(&(Product){.a = x, .a_rows = side.read, .a_steps = a->ones, .b = y_t + panel.first, .b_stride = BLOCK,
                      .c = block + panel.first, .c_rows = a->rows, .ahead = unfetched(w),
                      .rows = keys, .columns = panel.width, .depth = side.width});
}

/* y_t += transpose(x) block, for keys or values x. The first block of keys starts the sum. */
static void mix(const Attention *a, const Work *w, Side side, float *y_t, const float *x, const float *block,
                int64_t keys, Panel panel) {
  multiply(&(Product){.a = x, .a_rows = a->ones, .a_steps = side.read, .b = block + panel.first, .b_stride = BLOCK,
                      .c = y_t + panel.first, .c_rows = a->rows, .ahead = unfetched(w),
                      .rows = side.width, .columns = panel.width, .depth = keys, .add = w->key > 0});
}

static void find_scores(const Attention *a, const Work *w, int64_t keys, Panel panel) {
  float *const scores = w->weights;
  const float *const mask = w->mask, *const bias = w->bias;
  const vec fill = splat(as_float(a->s.fill));
  compare(a, w, a->key, scores, w->k, w->q_t, keys, panel);
  FOR_LANES(i, panel) {
    if (a->s.mask.present)
      for (int64_t at = i; at < keys * BLOCK; at += BLOCK)
        store(scores + at, blend(load(mask + at) > 0, load(scores + at), fill));
    if (a->s.bias.present)
      for (int64_t at = i; at < keys * BLOCK; at += BLOCK) store(scores + at, load(scores + at) + load(bias + at));
    if (!a->s.causal) continue;
    const int64_t diagonal = w->query + i - w->key;
    for (int64_t key = most(diagonal + 1, 0); key < keys; key++) {
      float *at = scores + key * BLOCK + i;
      store(at, blend(lane_index() < (int32_t)(key - diagonal), splat(-INFINITE), load(at)));
    }
  }
}

/* Rows are read in place, unless they end in part of a vector, or enough queries repay a copy. That takes fewer
   where a round stride crowds the rows into a few cache sets. */
static Side new_side(const Attention *a, int64_t width, int64_t *tables, int64_t length) {
  int64_t *const packed = tables, *const spread = tables + length, stride = a->s.heads * width;
  fill_offsets(packed, length, padded(width));
  fill_offsets(spread, length, stride);
  const bool copied = width % LANES || a->s.queries > (stride % 256 ? BLOCK : 2 * LANES);
  return (Side){width, stride, packed, spread, copied ? packed : spread};
}

static bool prepare(Attention *a, Call *call, bool backward) {
  const Settings *s = (const Settings *)call->settings;
  const int64_t heads = s->batch * s->heads, widths = padded(s->width) + padded(s->value_width);
  *a = (Attention){*s, call->in[0], call->in[1], call->in[2], call->in[3], call->in[4], .out = call->out};
  a->tasks = task_count(call, heads * padded(s->queries) * s->keys * (widths + 32) / (backward ? LANES : 2 * LANES));
  /* Smaller blocks where there would be too few to go round. */
  a->block = padded(even_size(s->queries, least(BLOCK, divide_up(s->queries, divide_up(a->tasks, heads)))));
  a->blocks = divide_up(s->queries, a->block);
  a->tasks = least(a->tasks, heads * a->blocks);
  a->scratch_size = apart(BLOCK * (3 + 4 * (BLOCK + widths)));
  /* Going backward, the blocks of a head add to the same sums. A share that starts in mid-head needs spare ones. */
  a->shares = !backward ? item_count(a) : heads >= 4 * a->tasks ? heads : a->tasks;
  a->spare_size = backward && a->blocks > 1 && heads % a->shares ? apart(s->keys * widths) : 0;

  const int64_t length = most(BLOCK, most(s->width, s->value_width));
  const Scratch scratch = get_scratch(call, 6 * length + item_count(a), a->tasks * (a->scratch_size + a->spare_size));
  if (!scratch.floats) return false;
  fill_offsets(scratch.tables, length, 1), a->ones = scratch.tables;
  fill_offsets(scratch.tables + length, length, BLOCK), a->rows = scratch.tables + length;
  a->key = new_side(a, s->width, scratch.tables + 2 * length, length);
  a->value = new_side(a, s->value_width, scratch.tables + 4 * length, length);
  a->ends = scratch.tables + 6 * length;
  for (int64_t i = 0; i < item_count(a); i++) a->ends[i] = UNKNOWN;
  a->scratch = scratch.floats, a->spares = scratch.floats + a->tasks * a->scratch_size;
  return true;
}

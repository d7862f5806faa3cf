/* Blocking and score computation, shared by flash attention's forward and backward passes.

   A block of scores has a row per key and a column per query. Each query thus has its own SIMD lane, and the softmax
   needs no horizontal operation. Lanes past the last query hold garbage, which is never stored. */
#pragma once
#include "attention/few_rows.h"
#include "gemm/microkernel.h"
#include "runtime/work_stealing.h"

enum {
  BLOCK = 96,     /* the maximum number of queries, or keys, in a block */
  PREFETCHES = 8, /* the most matrices that an item reads and writes */
  UNKNOWN = -1,
};

/* A score modifier, that is a mask or a bias, with its strides. */
typedef struct {
  int64_t present, batch, head, query, key;
} ScoreMod;

typedef struct {
  int64_t present, salt, rate, scale; /* the last two are the bits of floats */
} Dropout;

typedef struct {
  int64_t batch, heads, kv_heads, queries, keys, width, value_width;
  int64_t scale, fill; /* the bits of floats */
  int64_t causal, empty_to_zero, nan_to_zero;
  int64_t packed; /* whether the last two inputs say where each sample's queries and keys start */
  ScoreMod mask, bias;
  Dropout dropout;
} Params;

/* The row layout of the queries, keys, values or outputs. */
typedef struct {
  int64_t width, stride;           /* of a head, and between time steps */
  int64_t group;                   /* how many heads of queries share a head */
  const int64_t *packed, *strided; /* the multiples of the padded width, and of the stride */
  const int64_t *read;             /* the one of these two that the GEMMs use */
} Layout;

typedef struct {
  Params s;
  const float *q, *k, *v, *mask, *bias, *dy, *y, *row_maxes, *rescales;
  float *const *out;
  const uint32_t *random_key;
  const int64_t *query_starts, *key_starts;
  Layout query, key, value, output;
  const int64_t *ones, *rows;           /* the multiples of 1, and of BLOCK */
  int64_t *ends;                        /* for each block of queries: where its masked keys start, or UNKNOWN */
  int64_t block, blocks, tasks, shards; /* a shard is a run of items for one task */
  int64_t *shard_starts;                /* in the backward pass */
  int64_t run;                          /* how many items in a row share a head of keys and values */
  WorkQueue *queue;                     /* of shards */
  float *scratch, *partials;
  int64_t scratch_size, partial_size;
} Attention;

/* A task's position and scratch memory. Names that end in _t are transposed, with a column per query. */
typedef struct {
  int64_t batch, head, block, query, queries, key, keys;
  int64_t first_query, first_key, sample_keys; /* the sample's rows in q, and in k and v */
  int64_t end;                            /* of the keys to process */
  float *weights, *dscores, *mask, *bias; /* blocks */
  bool has_mask, has_bias;                /* whether they change any score of this block */
  float *row_max, *rescale, *row_sum;     /* one row each */
  float *q_t, *dq_t, *y_t, *dy_t, *q_copy, *k_copy, *v_copy, *dy_copy;
  const float *q, *k, *v, *dy;
  const float *measured; /* the head's first key, for which the two maxima below hold */
  float largest_k, largest_v;
  Prefetch *prefetch; /* pairs of matrices that the next item needs */
} Work;

INLINE float as_float(int64_t bits) { return ((vec)((ivec){0} + (int32_t)bits))[0]; }
INLINE int64_t padded(int64_t width) { return round_up(width, LANES); }
INLINE vec without_nan(vec x) { return (vec)((ivec)x & (x == x)); }
#define FOR_LANES(i, panel) for (int64_t i = (panel).first; i < (panel).first + (panel).width; i += LANES)

INLINE int64_t item_count(const Attention *a) { return a->s.batch * a->s.heads * a->blocks; }

INLINE int64_t offset(const Work *w, Layout layout, int64_t first, int64_t time) {
  return (first + time) * layout.stride + w->head / layout.group * layout.width;
}

INLINE int64_t row_offset(const Params *s, const Work *w) {
  return (w->batch * s->heads + w->head) * s->queries + w->query;
}

static Work new_work(const Attention *a, int64_t task, Prefetch prefetch[PREFETCHES]) {
  Work w = {.prefetch = prefetch};
  float *next = a->scratch + task * a->scratch_size;
  float **blocks[] = {&w.weights, &w.dscores, &w.mask, &w.bias}, **rows[] = {&w.row_max, &w.rescale, &w.row_sum};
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

static const float *maybe_pack(Layout layout, const float *x, int64_t rows, float *buffer) {
  if (layout.read == layout.strided) return x;
  if (layout.width == 32) copy_vectors(buffer, x, layout.stride, rows, 32 / LANES);
  else if (layout.width == 64) copy_vectors(buffer, x, layout.stride, rows, 64 / LANES);
  else copy_matrix(buffer, padded(layout.width), x, layout.stride, rows, layout.width);
  return buffer;
}

static void scale_columns(float *x, int64_t rows, Panel panel, const float *rescales) {
  FOR_LANES(i, panel) {
    const vec rescale = load(rescales + i);
    for (int64_t row = 0; row < rows; row++) store(x + row * BLOCK + i, load(x + row * BLOCK + i) * rescale);
  }
}

/* An item is one block of one head's queries. Early and late blocks alternate, which evens out causal work. Each
   sample is cut evenly, and a short one in a packed batch leaves some items with no queries. */
static void locate_item(const Attention *a, Work *w, int64_t item) {
  const int64_t turn = item % a->blocks;
  w->batch = item / a->blocks / a->s.heads, w->head = item / a->blocks % a->s.heads;
  w->block = turn % 2 ? a->blocks - 1 - turn / 2 : turn / 2;
  const int64_t *const q = a->query_starts, *const k = a->key_starts, sample = w->batch;
  w->first_query = q ? q[sample] : sample * a->s.queries, w->first_key = k ? k[sample] : sample * a->s.keys;
  w->sample_keys = k ? k[sample + 1] - k[sample] : a->s.keys;
  const int64_t queries = q ? q[sample + 1] - q[sample] : a->s.queries, size = padded(even_size(queries, a->block));
  w->query = w->block * size, w->queries = clamp(queries - w->query, 0, size);
  w->key = w->keys = 0;
}

/* A head's rows are short and far apart, which defeats the hardware prefetcher. The GEMMs of one item therefore
   prefetch the next item's rows of `count` tensors, of which the first `by_query` have a row per query. */
static void plan_next(const Attention *a, const Work *w, int64_t item, const float *const tensors[],
                      const Layout *const layouts[], int by_query, int count) {
  const Params *s = &a->s;
  const int64_t rows = s->batch * s->heads * max(s->queries, s->keys), keys = min(w->sample_keys, BLOCK);
  const bool enabled = rows * s->width > 32768;
  const int64_t tiles = max(1, panel_count(w->queries) * (keys + s->width) / (s->causal ? 16 : 10));
  Work next = {0};
  int64_t later = item;
  while (enabled && !next.queries && ++later < min(item + 1 + a->blocks, item_count(a))) locate_item(a, &next, later);
  for (int i = 0; i < PREFETCHES; i++) {
    w->prefetch[i] = (Prefetch){0};
    if (!next.queries || i >= count || (i >= by_query && later / a->run == item / a->run)) continue;
    const Layout layout = *layouts[i];
    const int64_t height = i < by_query ? next.queries : min(next.sample_keys, BLOCK);
    const int64_t at = i < by_query ? offset(&next, layout, next.first_query, next.query)
                                    : offset(&next, layout, next.first_key, 0);
    w->prefetch[i] = plan_prefetch(tensors[i] + at, height, layout.width, layout.stride, tiles);
  }
}

static Prefetch *pending_prefetch(const Work *w) {
  for (Prefetch *pair = w->prefetch; pair < w->prefetch + PREFETCHES; pair += 2)
    if (pair[0].rows || pair[1].rows) return pair;
  return NULL;
}

/* How many keys come before those that `causal` hides from all the queries. */
INLINE int64_t key_count(const Attention *a, const Work *w) {
  return a->s.causal ? min(w->sample_keys, w->query + w->queries) : w->sample_keys;
}

static Panel load_queries(const Attention *a, Work *w) {
  w->end = key_count(a, w);
  const Panel all = {0, w->queries, padded(w->queries)};
  const float *q = a->q + offset(w, a->query, w->first_query, w->query);
  transpose_matrix(w->q_t, BLOCK, q, a->query.stride, w->queries, a->key.width);
  FOR_LANES(i, all) store(w->rescale + i, splat(as_float(a->s.scale)));
  scale_columns(w->q_t, a->key.width, all, w->rescale);
  return all;
}

/* Loads the block's part of a mask or a bias. Returns false instead if it is absent, or is `neutral` for every key. */
static bool load_score_mod(float *block, const float *x, const ScoreMod *o, const Work *w, float neutral) {
  if (!o->present) return false;
  x += w->batch * o->batch + w->head * o->head + w->query * o->query + w->key * o->key;
  int64_t same = 0;
  while (!o->query && same < w->keys && x[same * o->key] == neutral) same++;
  if (same == w->keys) return false;
  if (o->query && o->key) transpose_matrix(block, BLOCK, x, o->query, w->queries, w->keys);
  else if (o->query) copy_matrix(block, BLOCK, x, 0, w->keys, w->queries);
  else
    for (int64_t key = 0; key < w->keys; key++)
      for (int64_t i = 0; i < w->queries; i += LANES) store(block + key * BLOCK + i, splat(x[key * o->key]));
  return true;
}

/* Moves to the next block of keys before `end`, if there is one. */
static bool load_keys(const Attention *a, Work *w) {
  const Params *s = &a->s;
  if ((w->key += w->keys) == w->end) return false;
  w->keys = even_size(w->end - w->key, BLOCK);
  w->k = maybe_pack(a->key, a->k + offset(w, a->key, w->first_key, w->key), w->keys, w->k_copy);
  w->v = maybe_pack(a->value, a->v + offset(w, a->value, w->first_key, w->key), w->keys, w->v_copy);
  w->has_mask = load_score_mod(w->mask, a->mask, &s->mask, w, 1);
  w->has_bias = load_score_mod(w->bias, a->bias, &s->bias, w, 0);
  return true;
}

/* Narrow panels follow the diagonal of causal attention more closely. */
INLINE int64_t query_panels(const Attention *a, const Work *w) {
  const bool crosses = a->s.causal && w->key + w->keys > w->query + 2 * LANES;
  return ceil_div(w->queries, crosses ? 2 * LANES : PANEL);
}

/* How many of the block's keys some query of the panel can see. */
INLINE int64_t visible(const Attention *a, const Work *w, Panel panel) {
  return a->s.causal ? clamp(w->query + panel.first + panel.columns - w->key, 0, w->keys) : w->keys;
}

/* The same for the vector of queries from `query` on. The panel's other keys need no exponential. */
INLINE int64_t visible_to_vector(const Attention *a, const Work *w, int64_t query, int64_t keys) {
  return a->s.causal ? clamp(w->query + query + LANES - w->key, 0, keys) : keys;
}

INLINE void clear_column(float *block, int64_t key, int64_t end) {
  for (; key < end; key++) store(block + key * BLOCK, splat(0));
}

/* block = x y_t, for keys or values x. */
static void gemm_scores(const Attention *a, const Work *w, Layout layout, float *block, const float *x,
                        const float *y_t, int64_t keys, Panel panel) {
  gemm_panel(&(Gemm){.a = x, .a_rows = layout.read, .a_steps = a->ones, .b = y_t + panel.first, .b_stride = BLOCK,
                     .c = block + panel.first, .c_rows = a->rows, .prefetch = pending_prefetch(w),
                     .rows = keys, .columns = panel.width, .depth = layout.width});
}

/* y_t += transpose(x) block, for keys or values x. The first block of keys starts the sum. */
static void gemm_accumulate(const Attention *a, const Work *w, Layout layout, float *y_t, const float *x,
                            const float *block, int64_t keys, Panel panel) {
  gemm_panel(&(Gemm){.a = x, .a_rows = a->ones, .a_steps = layout.read, .b = block + panel.first, .b_stride = BLOCK,
                     .c = y_t + panel.first, .c_rows = a->rows, .prefetch = pending_prefetch(w),
                     .rows = layout.width, .columns = panel.width, .depth = keys, .add = w->key > 0});
}

static void compute_scores(const Attention *a, const Work *w, int64_t keys, Panel panel) {
  float *const scores = w->weights;
  const float *const mask = w->mask, *const bias = w->bias;
  const vec fill = splat(as_float(a->s.fill));
  gemm_scores(a, w, a->key, scores, w->k, w->q_t, keys, panel);
  FOR_LANES(i, panel) {
    if (w->has_mask)
      for (int64_t at = i; at < keys * BLOCK; at += BLOCK)
        store(scores + at, blend(load(mask + at) > 0, load(scores + at), fill));
    if (w->has_bias)
      for (int64_t at = i; at < keys * BLOCK; at += BLOCK) store(scores + at, load(scores + at) + load(bias + at));
    if (!a->s.causal) continue;
    const int64_t diagonal = w->query + i - w->key, end = visible_to_vector(a, w, i, keys);
    for (int64_t key = max(diagonal + 1, 0); key < end; key++) {
      float *at = scores + key * BLOCK + i;
      store(at, blend(lane_index() < (int32_t)(key - diagonal), splat(-INF), load(at)));
    }
  }
}

/* Dropout's state for a vector of queries. It is a local copy, since any store would force the parameters' reload. */
typedef struct {
  uvec counter;
  uint32_t key[2];
  float rate, scale;
} Rng;

INLINE Rng dropout_rng(const Attention *a, const Work *w, int64_t query) {
  const Params *s = &a->s;
  if (!s->dropout.present) return (Rng){0};
  const uint32_t first = (row_offset(s, w) + query) * s->keys + w->key, salt = s->dropout.salt;
  return (Rng){(uvec)lane_index() * (uint32_t)s->keys + first, {a->random_key[0] ^ salt, a->random_key[1] ^ salt},
               as_float(s->dropout.rate), as_float(s->dropout.scale)};
}

/* Dropout's factor, 0 or 1 / (1 - rate), for the next of the block's keys. */
INLINE vec next_factor(Rng *rng) {
  const ivec kept = hash_uniform(rng->counter, rng->key, (uvec){0}) >= rng->rate;
  rng->counter += 1;
  return (vec)(kept & (ivec)splat(rng->scale));
}

/* Rows are read in place, unless they end in a partial vector or there are enough queries to justify packing. Fewer
   suffice where a stride that is a multiple of 256 causes cache set conflicts. */
static Layout new_layout(const Attention *a, int64_t heads, int64_t width, int64_t *tables, int64_t length) {
  int64_t *const packed = tables, *const strided = tables + length, stride = heads * width;
  fill_offsets(packed, length, padded(width));
  fill_offsets(strided, length, stride);
  const bool copied = width % LANES || a->s.queries > (stride % 256 ? BLOCK : 2 * LANES);
  return (Layout){width, stride, a->s.heads / heads, packed, strided, copied ? packed : strided};
}

static bool prepare(Attention *a, Call *call, bool backward) {
  const Params *s = (const Params *)call->params;
  const int64_t heads = s->batch * s->heads, widths = padded(s->width) + padded(s->value_width);
  *a = (Attention){*s, call->in[0], call->in[1], call->in[2], call->in[3], call->in[4], .out = call->out};
  a->tasks = task_count(call, heads * padded(s->queries) * s->keys * (widths + 32) / (backward ? LANES : 2 * LANES));
  /* Use smaller blocks if there would be fewer blocks than tasks. */
  a->block = min(BLOCK, padded(ceil_div(s->queries, ceil_div(a->tasks, heads))));
  a->blocks = ceil_div(s->queries, a->block);
  a->tasks = min(a->tasks, heads * a->blocks);
  a->scratch_size = padded_stride(BLOCK * (3 + 4 * (BLOCK + widths)));
  /* In the backward pass a run's items share accumulators, so a shard that starts mid-run needs partial sums. */
  const int64_t runs = s->batch * s->kv_heads;
  a->run = item_count(a) / runs;
  a->shards = !backward ? item_count(a) : runs >= 4 * a->tasks || a->tasks == 1 ? runs : a->tasks;
  a->partial_size = backward && a->run > 1 && a->shards != runs ? padded_stride(s->keys * widths) : 0;

  const int64_t length = max(BLOCK, max(s->width, s->value_width));
  const int64_t floats = a->tasks * (a->scratch_size + a->partial_size);
  const Scratch scratch = get_scratch(call, 10 * length + item_count(a) + a->shards + 1, floats);
  if (!scratch.floats) return false;
  fill_offsets(scratch.tables, length, 1), a->ones = scratch.tables;
  fill_offsets(scratch.tables + length, length, BLOCK), a->rows = scratch.tables + length;
  a->key = new_layout(a, s->kv_heads, s->width, scratch.tables + 2 * length, length);
  a->value = new_layout(a, s->kv_heads, s->value_width, scratch.tables + 4 * length, length);
  a->query = new_layout(a, s->heads, s->width, scratch.tables + 6 * length, length);
  a->output = new_layout(a, s->heads, s->value_width, scratch.tables + 8 * length, length);
  if (s->packed) a->query_starts = call->in[call->inputs - 2], a->key_starts = call->in[call->inputs - 1];
  if (s->dropout.present) a->random_key = call->in[backward ? 9 : 5];
  a->ends = scratch.tables + 10 * length, a->shard_starts = a->ends + item_count(a);
  for (int64_t i = 0; i < item_count(a); i++) a->ends[i] = UNKNOWN;
  a->scratch = scratch.floats, a->partials = scratch.floats + a->tasks * a->scratch_size;
  return true;
}

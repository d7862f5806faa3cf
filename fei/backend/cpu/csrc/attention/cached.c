/* Causal attention for generation. The keys come in two segments: the used part of a cache, and the new tokens' own.

   A row is one head of one token. ROWS rows that share their keys go through them together, and their scores are
   interleaved: lane i of a vector of scores belongs to row i % ROWS. */
#include "simd/copy.h"
#include "simd/math.h"

enum { ROWS = 4, COLUMNS = REGISTERS / 8 /* vectors of a value that are summed at once */ };

typedef struct {
  int64_t batch, heads, kv_heads, tokens, capacity, width, value_width;
} Params;

typedef struct {
  const float *first;
  int64_t count, stride;
} Segment;

typedef struct {
  const Call *call;
  float *scores;
  int64_t stride; /* between the tasks' scores */
} Job;

/* Combines the lanes that belong to the same row, and gives the result to each of them. */
INLINE vec over_keys(vec v, bool is_max) {
  float rows[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) rows[i] = v[i];
  UNROLL for (int i = ROWS; i < LANES; i++)
    rows[i % ROWS] = !is_max ? rows[i % ROWS] + v[i] : v[i] > rows[i % ROWS] ? v[i] : rows[i % ROWS];
  UNROLL for (int i = 0; i < LANES; i++) v[i] = rows[i % ROWS];
  return v;
}

INLINE vec add_zipped(vec a, vec b) { return zip_low(a, b) + zip_high(a, b); }

static void dot_products(float *scores, const float *const q[ROWS], Segment keys, int64_t width) {
  for (int64_t key = 0; key < keys.count; key++, scores += ROWS) {
    const float *k = keys.first + key * keys.stride;
    vec sums[ROWS] = {0};
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) UNROLL for (int r = 0; r < ROWS; r++) sums[r] += load(q[r] + i) * load(k + i);
    if (i < width)
      UNROLL for (int r = 0; r < ROWS; r++) sums[r] += load_part(q[r] + i, width - i) * load_part(k + i, width - i);
    const vec mixed = add_zipped(add_zipped(sums[0], sums[2]), add_zipped(sums[1], sums[3]));
    vec4 total = {0};
    UNROLL for (int j = 0; j < LANES; j += ROWS) total += (vec4){mixed[j], mixed[j + 1], mixed[j + 2], mixed[j + 3]};
    *(vec4 *)scores = total;
  }
}

/* Replaces the scores by exp(scale * (score - maximum)), and returns each row's 1 / sum. */
static vec exponentiate(float *scores, int64_t count, float scale) {
  for (int64_t i = count; i < round_up(count, LANES); i++) scores[i] = -__builtin_inff();
  vec largest = splat(-__builtin_inff()), sum = {0};
  for (int64_t i = 0; i < count; i += LANES) largest = fast_max(load(scores + i), largest);
  largest = over_keys(largest, true);
  for (int64_t i = 0; i < count; i += LANES) {
    const vec weights = vexp((load(scores + i) - largest) * scale);
    sum += weights;
    store(scores + i, weights);
  }
  return 1.0f / over_keys(sum, false);
}

/* The weighted sums of `size` features of the values, from `column` on. `size` is at most `vectors` vectors. */
INLINE void weighted_sums(float *const y[ROWS], const float *weights, vec scale, const Segment values[2],
                          int64_t column, int vectors, int64_t size) {
  vec sums[ROWS][COLUMNS] = {0};
  for (const Segment *segment = values; segment < values + 2; segment++)
    for (int64_t key = 0; key < segment->count; key++, weights += ROWS)
      UNROLL for (int c = 0; c < vectors; c++) {
        const float *at = segment->first + key * segment->stride + column + c * LANES;
        const vec value = vectors > 1 ? load(at) : load_part(at, size);
        UNROLL for (int r = 0; r < ROWS; r++) sums[r][c] += weights[r] * value;
      }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < vectors; c++)
      store_part(y[r] + column + c * LANES, sums[r][c] * scale[r], min(size, LANES));
}

static void attend_task(const void *data, int64_t task, int64_t tasks) {
  const Job *job = data;
  const Params s = *(const Params *)job->call->params;
  const float *const *in = (const float *const *)job->call->in;
  const int64_t used = clamp(*(const int64_t *)job->call->in[5], 0, s.capacity), group = s.heads / s.kv_heads;
  const int64_t rows = s.tokens * group, tiles = ceil_div(rows, ROWS);
  float *scores = job->scores + task * job->stride;
  /* Later tokens have more keys, so the tiles are dealt out in turn. */
  for (int64_t item = task; item < s.batch * s.kv_heads * tiles; item += tasks) {
    const int64_t cache = item / tiles, sample = cache / s.kv_heads, kv_head = cache % s.kv_heads;
    const float *q[ROWS];
    float *y[ROWS];
    int64_t visible[ROWS]; /* new tokens */
    for (int r = 0; r < ROWS; r++) {
      const int64_t row = min(item % tiles * ROWS + r, rows - 1); /* a short tile repeats its last row */
      const int64_t index = (sample * s.tokens + row / group) * s.heads + kv_head * group + row % group;
      q[r] = in[0] + index * s.width, y[r] = job->call->out[0] + index * s.value_width, visible[r] = row / group + 1;
    }
    const int64_t fresh = visible[ROWS - 1], first = sample * s.tokens * s.kv_heads + kv_head;
    dot_products(scores, q, (Segment){in[3] + cache * s.capacity * s.width, used, s.width}, s.width);
    dot_products(scores + used * ROWS, q, (Segment){in[1] + first * s.width, fresh, s.kv_heads * s.width}, s.width);
    for (int r = 0; r < ROWS; r++)
      for (int64_t key = visible[r]; key < fresh; key++) scores[(used + key) * ROWS + r] = -__builtin_inff();
    const vec scale = exponentiate(scores, (used + fresh) * ROWS, 1 / vsqrt(splat(s.width))[0]);

    const Segment values[] = {{in[4] + cache * s.capacity * s.value_width, used, s.value_width},
                              {in[2] + first * s.value_width, fresh, s.kv_heads * s.value_width}};
    int64_t column = 0;
    for (; column + COLUMNS * LANES <= s.value_width; column += COLUMNS * LANES)
      weighted_sums(y, scores, scale, values, column, COLUMNS, COLUMNS * LANES);
    for (; column < s.value_width; column += LANES)
      weighted_sums(y, scores, scale, values, column, 1, min(s.value_width - column, LANES));
  }
}

void cached_attention(Call *call) {
  const Params *s = (const Params *)call->params;
  const int64_t stride = padded_stride((s->capacity + s->tokens) * ROWS);
  const Job job = {call, get_scratch(call, 0, call->threads * stride).floats, stride};
  if (!job.scores) return;
  const int64_t keys = clamp(*(const int64_t *)call->in[5], 0, s->capacity) + s->tokens;
  const int64_t tiles = s->batch * s->kv_heads * ceil_div(s->tokens * (s->heads / s->kv_heads), ROWS);
  const int64_t cycles = tiles * keys * (s->width + s->value_width) / 4;
  call->parallel(call, attend_task, &job, min(task_count(call, cycles), tiles));
}

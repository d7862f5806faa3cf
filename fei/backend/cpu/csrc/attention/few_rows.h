/* Attention for a few queries, as in generation. They would leave most lanes of the blocked kernel empty, so here the
   lanes hold features.

   A row is one head of one token. ROWS rows that share their keys go through them together, and their scores are
   interleaved: lane i of a vector of scores belongs to row i % ROWS. */
#pragma once
#include "simd/copy.h"
#include "simd/math.h"

enum { ROWS = 4, COLUMNS = REGISTERS / 8 /* vectors of a value that are summed at once */ };

typedef struct {
  const float *first;
  int64_t count, stride;
} Segment;

typedef struct {
  const Call *call;
  float *scores;
  int64_t stride; /* between the tasks' scores */
} Job;

/* What the softmax subtracts from a row's scores: their maximum, unless all are hidden. */
INLINE vec shift_for(vec row_max) { return (vec)((ivec)row_max & (row_max != -INF)); }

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
    for (; i + LANES <= width; i += LANES)
      UNROLL for (int r = 0; r < ROWS; r++) sums[r] += load(q[r] + i) * load(k + i);
    if (i < width)
      UNROLL for (int r = 0; r < ROWS; r++) sums[r] += load_part(q[r] + i, width - i) * load_part(k + i, width - i);
    const vec mixed = add_zipped(add_zipped(sums[0], sums[2]), add_zipped(sums[1], sums[3]));
    vec4 total = {0};
    UNROLL for (int j = 0; j < LANES; j += ROWS) total += (vec4){mixed[j], mixed[j + 1], mixed[j + 2], mixed[j + 3]};
    *(vec4 *)scores = total;
  }
}

typedef struct {
  vec largest, sum;
} Softmax;

/* Replaces the scores by exp(scale * (score - maximum)), for a positive scale. */
static Softmax exponentiate(float *scores, int64_t count, float scale) {
  for (int64_t i = count; i < round_up(count, LANES); i++) scores[i] = -INF;
  vec largest = splat(-INF), sum = {0};
  for (int64_t i = 0; i < count; i += LANES) largest = fast_max(load(scores + i), largest);
  largest = over_keys(largest, true);
  for (int64_t i = 0; i < count; i += LANES) {
    const vec weights = vexp((load(scores + i) - shift_for(largest)) * scale);
    sum += weights;
    store(scores + i, weights);
  }
  return (Softmax){largest, over_keys(sum, false)};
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

static void weighted_values(float *const y[ROWS], const float *weights, vec scale, const Segment values[2],
                            int64_t width) {
  int64_t column = 0;
  for (; column + COLUMNS * LANES <= width; column += COLUMNS * LANES)
    weighted_sums(y, weights, scale, values, column, COLUMNS, COLUMNS * LANES);
  for (; column < width; column += LANES)
    weighted_sums(y, weights, scale, values, column, 1, min(width - column, LANES));
}

/* Rotary position embedding: rotates pairs of each head's features. Its gradient is the inverse rotation. */
#include "simd/copy.h"

typedef struct {
  int64_t rows, table_rows, heads, width, pairs; /* a row is a token. The tables' rows repeat if they are fewer. */
  int64_t interleaved, inverse;
} Params;

#define PARTNER(i) (i ^ 1)

/* Pair i is the features i and pairs + i. */
INLINE void rotate_halves(float *y, const float *x, int64_t pairs, vec cosine, vec sine, int64_t n) {
  const vec a = load_part(x, n), b = load_part(x + pairs, n);
  store_part(y, a * cosine - b * sine, n);
  store_part(y + pairs, a * sine + b * cosine, n);
}

/* Pair i is the features 2i and 2i + 1. */
INLINE void rotate_neighbours(float *y, const float *x, vec cosine, vec sine, int64_t n) {
  const vec pairs = load_part(x, 2 * n);
  store_part(y, pairs * zip_low(cosine, cosine) + SHUFFLE(pairs, pairs, PARTNER) * zip_low(-sine, sine), 2 * n);
}

static void rotate_task(const void *data, int64_t task, int64_t tasks) {
  const Call *call = data;
  const Params s = *(const Params *)call->params;
  const float *const cosines = call->in[1], *const sines = call->in[2], sign = s.inverse ? -1 : 1;
  const int64_t step = s.interleaved ? LANES / 2 : LANES;
  FOR_SHARD(row, s.rows, task, tasks) {
    const int64_t angles = row % s.table_rows * s.pairs;
    for (int64_t head = row * s.heads; head < (row + 1) * s.heads; head++) {
      const float *const x = (const float *)call->in[0] + head * s.width;
      float *const y = call->out[0] + head * s.width;
      for (int64_t i = 0; i < s.pairs; i += step) {
        const int64_t n = min(step, s.pairs - i);
        const vec cosine = load_part(cosines + angles + i, n), sine = load_part(sines + angles + i, n) * sign;
        if (s.interleaved) rotate_neighbours(y + 2 * i, x + 2 * i, cosine, sine, n);
        else rotate_halves(y + i, x + i, s.pairs, cosine, sine, n);
      }
      copy(y + 2 * s.pairs, x + 2 * s.pairs, s.width - 2 * s.pairs);
    }
  }
}

void rotate(Call *call) {
  const Params *s = (const Params *)call->params;
  call->parallel(call, rotate_task, call, task_count(call, s->rows * s->heads * s->width / 2));
}

/* Causal attention for generation. The keys come in two segments: the used part of a cache, and the new tokens' own. */
#include "attention/few_rows.h"

typedef struct {
  int64_t batch, heads, kv_heads, tokens, capacity, width, value_width;
} Params;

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
      for (int64_t key = visible[r]; key < fresh; key++) scores[(used + key) * ROWS + r] = -INF;
    const vec scale = 1.0f / exponentiate(scores, (used + fresh) * ROWS, 1 / vsqrt(splat(s.width))[0]).sum;

    const Segment values[] = {{in[4] + cache * s.capacity * s.value_width, used, s.value_width},
                              {in[2] + first * s.value_width, fresh, s.kv_heads * s.value_width}};
    weighted_values(y, scores, scale, values, s.value_width);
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

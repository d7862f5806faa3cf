/* Concatenation and zero padding along one axis: each row of the result is made of several parts. */
#include "simd/copy.h"

typedef struct {
  int64_t rows, width, count;
  struct {
    int64_t input, width; /* the input is -1 for zeros */
  } parts[];
} Params;

static void concatenate_task(const void *data, int64_t task, int64_t tasks) {
  const Call *call = data;
  const Params *s = (const Params *)call->params;
  FOR_SHARD(row, s->rows, task, tasks) {
    float *to = call->out[0] + row * s->width;
    for (int64_t i = 0; i < s->count; to += s->parts[i++].width) {
      const int64_t input = s->parts[i].input, width = s->parts[i].width;
      if (input < 0) clear(to, width);
      else copy(to, (const float *)call->in[input] + row * width, width);
    }
  }
}

void concatenate(Call *call) {
  const Params *s = (const Params *)call->params;
  call->parallel(call, concatenate_task, call, min(task_count(call, s->rows * (s->width / 4 + s->count)), s->rows));
}

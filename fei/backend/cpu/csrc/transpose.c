/* N-dimensional transpose, as a batch of cache-blocked matrix copies or transposes. */
#include "simd/copy.h"

enum { BLOCK = 4096 }; /* floats moved at a time, so that both sides stay in the L1 cache */

typedef struct {
  int64_t rows, columns, from_stride, to_stride; /* of one matrix, as the input holds it */
  int64_t transposed, matrices, rank;
  int64_t outer_axes[]; /* their sizes, then their strides in the input, then in the output */
} Params;

static void transpose_task(const void *data, int64_t task, int64_t tasks) {
  const Call *call = data;
  const Params *s = (const Params *)call->params;
  const int64_t height = round_up(BLOCK / min(s->columns, s->transposed ? 64 : BLOCK), s->transposed ? LANES : 1);
  const int64_t width = round_up(BLOCK / min(s->rows, height), LANES);
  const int64_t down = ceil_div(s->rows, height), across = ceil_div(s->columns, width);
  const int64_t total = s->matrices * down * across, *sizes = s->outer_axes;
  FOR_SHARD(item, total, task, tasks) {
    int64_t matrix = item / (down * across), row = item / across % down * height, column = item % across * width;
    int64_t rows = min(height, s->rows - row), columns = min(width, s->columns - column);
    const float *from = (const float *)call->in[0] + strided_offset(matrix, s->rank, sizes, sizes + s->rank);
    float *to = call->out[0] + strided_offset(matrix, s->rank, sizes, sizes + 2 * s->rank);
    from += row * s->from_stride + column;
    to += s->transposed ? column * s->to_stride + row : row * s->to_stride + column;
    if (s->transposed) transpose_matrix(to, s->to_stride, from, s->from_stride, rows, columns);
    else copy_matrix(to, s->to_stride, from, s->from_stride, rows, columns);
  }
}

void transpose(Call *call) {
  const Params *s = (const Params *)call->params;
  const int64_t size = s->matrices * s->rows * s->columns;
  if (size) call->parallel(call, transpose_task, call, task_count(call, size / 4));
}

/* Widens a packed matrix to float32, for the operators that cannot read it as it is stored. */
#include "gemm/packed_matrix.h"

static void dequantize_task(const void *data, int64_t task, int64_t tasks) {
  const Call *call = data;
  const PackedMatrix m = packed_matrix((const PackedLayout *)call->params, call->in);
  const int64_t width = m.layout.width, first = shard(m.layout.rows, task, tasks);
  widen(call->out[0] + first * width, width, &m, first, shard(m.layout.rows, task + 1, tasks) - first, 0, width);
}

void dequantize(Call *call) {
  const PackedLayout *layout = (const PackedLayout *)call->params;
  call->parallel(call, dequantize_task, call, task_count(call, layout->rows * layout->width / 4));
}

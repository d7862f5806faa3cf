/* GEMM with a packed b. It is its own file, so that other models do not wait for its decoders to compile. */
enum { IS_B_PACKED = 1 };
#include "gemm/matmul.h"

/* The parameters start with the layout of b, which takes three inputs. */
void matmul_packed(Call *call) {
  const PackedMatrix b = packed_matrix((const PackedLayout *)call->params, call->in + 1);
  run(call, call->in[0], call->in[1], &b);
}

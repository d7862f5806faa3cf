/* GEMM of float32 matrices. */
enum { IS_B_PACKED = 0 };
#include "gemm/matmul.h"

void matmul(Call *call) { run(call, call->in[0], call->in[1], NULL); }
void matmul_swapped(Call *call) { run(call, call->in[1], call->in[0], NULL); }

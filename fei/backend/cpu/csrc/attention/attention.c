/* Flash attention. Both passes are one compilation unit, so that the GEMM microkernel is compiled once. */
#include "attention/forward.h"
#include "attention/backward.h"

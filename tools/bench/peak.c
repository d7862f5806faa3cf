/* Independent multiply-adds in registers: all that one core can do. Returns the operations done. */
#include "simd/vector.h"

enum { CHAINS = 12 };

double multiply_add(long rounds, float factor, float *result) {
  typedef float Lanes __attribute__((vector_size(4 * LANES)));
  Lanes chains[CHAINS], sum = {0};
  for (int i = 0; i < CHAINS; i++) chains[i] = sum + (float)i;
  for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + factor;
  }
  for (int i = 0; i < CHAINS; i++) sum += chains[i];
  *result = sum[0];
  return 2.0 * rounds * CHAINS * LANES;
}

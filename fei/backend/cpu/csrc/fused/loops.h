/* What a generated kernel is made of. It handles one tile of rows and columns, always in whole vectors. loops.c cuts
   the work into such tiles. */
#pragma once
#include "simd/vector.h"

enum { MAX_OPERANDS = 40 };

typedef struct {
  float *base;
  int64_t at, row, column; /* the tile's first element, and the strides from there */
} Operand;

typedef struct {
  int64_t rows, columns;
  int32_t lanes; /* of each vector, that a reduction along the rows may count */
  const int64_t *numbers;
  Operand operand[MAX_OPERANDS];
} Tile;

/* The vector from column i of row r. */
INLINE float *cell(Operand x, int64_t r) { return x.base + x.at + r * x.row; }
INLINE vec read_dense(Operand x, int64_t r, int64_t i) {
  __builtin_prefetch(cell(x, r) + i + 512); /* the CPU's own prefetching stops at the end of each page */
  return load(cell(x, r) + i);
}
INLINE vec read_same(Operand x, int64_t r, int64_t i) { return splat(*cell(x, r)); }
INLINE vec read_apart(Operand x, int64_t r, int64_t i) {
  return load_strided(cell(x, r) + i * x.column, x.column, LANES);
}
INLINE void write_dense(Operand x, int64_t r, int64_t i, vec v) { store(cell(x, r) + i, v); }
INLINE vec counted(const Tile *tile, vec v, float rest) { return blend(lane_index() < tile->lanes, v, splat(rest)); }
INLINE vec truth(ivec mask) { return (vec)(mask & (ivec)splat(1)); }
INLINE vec number(const Tile *tile, int64_t i) { return (vec)((uvec){0} + (uint32_t)tile->numbers[i]); }

/* The same hash as Noise.emit in ops/tensor/creation.py. The operand is the key, and its offsets are the positions. */
INLINE vec read_noise(Operand x, int64_t r, int64_t i, vec salt) {
  const uint32_t *key = (const uint32_t *)x.base;
  uvec h = (uvec)lane_index() * (uint32_t)x.column + (uint32_t)(x.at + r * x.row + i * x.column);
  h = h * 0x9E3779B1u + (key[0] ^ (uvec)salt);
  h = (h ^ h >> 16) * 0x7FEB352Du ^ (key[1] ^ (uvec)salt);
  h = (h ^ h >> 15) * 0x846CA68Bu;
  return __builtin_convertvector((ivec)(h >> 8), vec) * 0x1p-24f;
}

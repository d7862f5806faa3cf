/* Building blocks of generated kernels. Each kernel processes one tile of rows and columns, in whole SIMD vectors.
   loops.c does the tiling. */
#pragma once
#include "fused/float64.h"
#include "simd/math.h"
#include "simd/vector.h"

enum { MAX_OPERANDS = 40 };

typedef struct {
  float *base;
  int64_t at, row, column; /* the tile's first element, and the strides from there */
} Operand;

typedef struct {
  int64_t rows, columns;
  int32_t lanes; /* the valid lanes of each vector, for float64 and for reductions along rows */
  const int64_t *scalars;
  Operand operand[MAX_OPERANDS];
} Tile;

/* The vector from column i of row r. */
INLINE float *cell(Operand x, int64_t r) { return x.base + x.at + r * x.row; }
INLINE vec read_dense(Operand x, int64_t r, int64_t i) {
  __builtin_prefetch(cell(x, r) + i + 512); /* the CPU's own prefetching stops at the end of each page */
  return load(cell(x, r) + i);
}
INLINE vec read_repeated(Operand x, int64_t r, int64_t i) { return load(cell(x, 0) + i); } /* the same in every row */
INLINE vec read_broadcast(Operand x, int64_t r, int64_t i) { return splat(*cell(x, r)); }
INLINE vec read_strided(Operand x, int64_t r, int64_t i) {
  return load_strided(cell(x, r) + i * x.column, x.column, LANES);
}
INLINE void write_dense(Operand x, int64_t r, int64_t i, vec v) { store(cell(x, r) + i, v); }
INLINE int differs(Operand x, int64_t r, int64_t i, vec v) { return bits_differ(load(cell(x, r) + i), v); }
INLINE vec mask_lanes(const Tile *tile, vec v, float rest) { return blend(lane_index() < tile->lanes, v, splat(rest)); }
INLINE vec mask_to_float(ivec mask) { return (vec)(mask & (ivec)splat(1)); }
INLINE vec scalar(const Tile *tile, int64_t i) { return (vec)((uvec){0} + (uint32_t)tile->scalars[i]); }

/* A float64 operand is read and written where it lies, even in a tile's last few columns. */
OUTLINE dvec read_64(Frame *frame, const Tile *tile, int k, int64_t r, int64_t i) {
  const Operand *x = &tile->operand[k];
  const double *first = (double *)x->base + x->at + r * x->row + i * x->column;
  if (!x->column) return splat_64(frame, *first);
  return x->column == 1 && tile->lanes == LANES ? first : gather_64(frame, first, x->column);
}
OUTLINE void write_64(const Tile *tile, int k, int64_t r, int64_t i, dvec v) {
  const Operand *x = &tile->operand[k];
  double *first = (double *)x->base + x->at + r * x->row + i;
  if (tile->lanes == LANES) __builtin_memcpy(first, v, LANES * sizeof *v);
  else __builtin_memcpy(first, v, tile->lanes * sizeof *v);
}
OUTLINE dvec scalar_64(Frame *frame, const Tile *tile, int64_t i) {
  return splat_64(frame, (union { int64_t bits; double value; }){tile->scalars[i]}.value);
}

/* Uniform random numbers. The operand is the key, and its offsets are the counters. */
typedef struct {
  uvec counter, salt;
  const uint32_t *key;
} Random;

INLINE Random read_random(Operand x, int64_t r, int64_t i, vec salt) {
  const uvec counter = (uvec)lane_index() * (uint32_t)x.column + (uint32_t)(x.at + r * x.row + i * x.column);
  return (Random){counter, (uvec)salt, (const uint32_t *)x.base};
}

/* Packed rows count from the start of their original `row`. `length` holds an integer's bits. */
INLINE vec uniform(Random x, vec row, vec length) {
  return hash_uniform(x.counter + (uvec) __builtin_convertvector(row, ivec) * (uvec)length, x.key, x.salt);
}

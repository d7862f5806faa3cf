/* GEMM of very few rows with a transposed packed matrix, as in generating a token. It is bound by reading the matrix,
   which is widened in registers. */
#pragma once
#include "gemm/blocking.h"
#include "gemm/small_n.h"

enum { PACKED_GEMV_MAX_M = 6, PREFETCH_BYTES = 4096 };

/* Loading one of these is faster than converting an integer. */
static const float NIBBLES[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

static bool is_packed_gemv(const Shape *f, const PackedLayout *b) {
  const bool whole_vectors = b->storage <= FLOAT16 || b->blocks == 1 || b->block % LANES == 0;
  return f->rows <= PACKED_GEMV_MAX_M && f->transpose_b && !f->transpose_a && whole_vectors;
}

/* `height` rows by DOT_COLUMNS columns of c, over the whole depth, in blocks of `size` that share a scale. */
INLINE void packed_tile(const Shape *f, const Part *part, int64_t row, int64_t column, const int height,
                        const int64_t size, const int storage, const int bits) {
  const PackedMatrix *m = part->packed;
  const int64_t columns = min(DOT_COLUMNS, part->columns - column), depth = f->depth, whole = depth / LANES * LANES;
  const float *a = part->a + row * depth;
  PackedRow b[DOT_COLUMNS];
  vec sums[2][DOT_COLUMNS] = {0};
  UNROLL for (int j = 0; j < DOT_COLUMNS; j++)
    b[j] = packed_row(m, part->first_column + column + min(j, columns - 1), bits);
  const uint8_t *ahead = b[0].codes + DOT_COLUMNS * m->layout.row_bytes + PREFETCH_BYTES;
  for (int64_t k = 0, block = 0; k < whole; block++) {
    vec zero[DOT_COLUMNS], scale[DOT_COLUMNS];
    UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
      const int32_t code = bits == 16 ? 0 : code_at(b[j].zeros, block, storage, bits);
      zero[j] = splat(bits <= 4 ? NIBBLES[code] : code);
      scale[j] = splat(bits == 16 ? 1 : b[j].scales[block]);
    }
    const int64_t end = min(k + size, whole);
#pragma GCC unroll 4
    for (int64_t step = 0; step < size && k < end; step += LANES, k += LANES) {
      UNROLL for (int byte = 0; byte < DOT_COLUMNS * LANES * bits / 8; byte += 64) __builtin_prefetch(ahead + byte);
      ahead += DOT_COLUMNS * LANES * bits / 8;
      UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
        vec v = load_decoded(b[j].codes, k, storage, bits);
        if (bits < 16) v = (v - zero[j]) * scale[j];
#if LANES == 16 /* a vector holds all 16 values of a block, so one shuffle decodes */
        const vec values = (decode(lane_index(), storage) - zero[j]) * scale[j];
        if (bits == 4) v = look_up(values, load_codes(b[j].codes, k, storage, bits));
#endif
        UNROLL for (int i = 0; i < height; i++) sums[i][j] += load(a + i * depth + k) * v;
      }
    }
  }
  UNROLL for (int i = 0; i < height; i++) {
    vec v = lane_sums(sums[i]);
    for (int64_t k = whole; k < depth; k++)
      UNROLL for (int j = 0; j < DOT_COLUMNS; j++) v[j] += a[i * depth + k] * element_at(b[j], k, k / size, storage, bits);
    if (part->bias) v += load_part(part->bias + column, columns);
    store_part(part->c + (row + i) * f->columns + column, clip(v, part->bounds), columns);
  }
}

/* The part must have the whole depth. */
static void gemm_packed_gemv(const Shape *f, const Part *part) {
  const PackedLayout *b = &part->packed->layout;
  const int64_t size = b->storage <= FLOAT16 ? f->depth : b->block;
  /* The usual block size is a constant, so that its loop unrolls. */
#define GEMV_CASE(name, bits)                                                               \
  case name:                                                                                \
    if (row + 1 < part->rows) packed_tile(f, part, row, column, 2, size, name, bits);       \
    else if (bits == 4 && size == 32) packed_tile(f, part, row, column, 1, 32, name, bits); \
    else packed_tile(f, part, row, column, 1, size, name, bits);                            \
    break;
  for (int64_t column = 0; column < part->columns; column += DOT_COLUMNS)
    for (int64_t row = 0; row < part->rows; row += 2)
      switch (b->storage) { EACH_STORAGE(GEMV_CASE) }
}

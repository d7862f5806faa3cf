/* A frozen matrix in half floats or quantized, as the operator Dequantize describes it, and how to widen parts of it. */
#pragma once
#include "simd/copy.h"
#include "simd/prefetch.h"

/* Each storage type and its bits, in the order of STORAGES in ops/math/dequantize.py. */
#define EACH_STORAGE(f) f(BFLOAT16, 16) f(FLOAT16, 16) f(INT8, 8) f(UINT8, 8) f(UINT4, 4) f(UINT2, 2)
#define STORAGE_NAME(name, bits) name,
enum { EACH_STORAGE(STORAGE_NAME) };

/* The parameters that `packed_operand` in kernels/dequantize.py gives. */
typedef struct {
  int64_t storage, rows, width, row_bytes, block, row_block, blocks;
} PackedLayout;

typedef struct {
  PackedLayout layout;
  const uint8_t *codes;
  const float *scales;
  const uint8_t *zeros;
} PackedMatrix;

/* `inputs` are the matrix's three inputs in a call. */
INLINE PackedMatrix packed_matrix(const PackedLayout *layout, const void *const *inputs) {
  return (PackedMatrix){*layout, inputs[0], inputs[1], inputs[2]};
}

/* The start of one row in each of the three arrays. */
typedef struct {
  const uint8_t *codes;
  const float *scales;
  const uint8_t *zeros;
} PackedRow;

INLINE PackedRow packed_row(const PackedMatrix *m, int64_t row, const int bits) {
  const uint8_t *codes = m->codes + row * m->layout.row_bytes;
  if (bits == 16) return (PackedRow){codes};
  const int64_t group = m->layout.row_block == 1 ? row : row / m->layout.row_block, blocks = m->layout.blocks;
  return (PackedRow){codes, m->scales + group * blocks, m->zeros + group * ceil_div(blocks * bits, 8)};
}

INLINE int32_t code_at(const uint8_t *codes, uint64_t i, const int storage, const int bits) {
  if (bits == 16) return codes[2 * i] | codes[2 * i + 1] << 8;
  if (storage == INT8) return (int8_t)codes[i];
  return codes[i / (8 / bits)] >> i % (8 / bits) * bits & ((1 << bits) - 1);
}

/* Floating-point types, so that NEON loads them straight into the low end of a vector register. */
typedef float four_bytes __attribute__((aligned(1), may_alias));
typedef double eight_bytes __attribute__((aligned(1), may_alias));

/* LANES codes from the i-th, which must start a byte. GCC does not find these single instructions by itself. */
INLINE ivec load_codes(const uint8_t *codes, uint64_t i, const int storage, const int bits) {
  const uint8_t *p = codes + i * bits / 8;
  ivec v;
  if (bits < 8) {
    typedef uint64_t words __attribute__((vector_size(4 * LANES)));
    uint64_t word = 0;
    __builtin_memcpy(&word, p, LANES * bits / 8);
    v = (ivec){0} + (int32_t)word;
#define WORD_OF(lane) (lane / 8)
    if (LANES * bits > 32) v = (ivec)((words){0} + word), v = SHUFFLE(v, v, WORD_OF);
    return v >> (lane_index() * bits & 31) & ((1 << bits) - 1);
  }
#if LANES > 4 && !defined(__SANITIZE_ADDRESS__)
  if (bits == 16) __asm__("vpmovzxwd %1, %0" : "=v"(v) : "m"(*(const uint8_t(*)[2 * LANES])p));
  else if (storage == INT8) __asm__("vpmovsxbd %1, %0" : "=v"(v) : "m"(*(const uint8_t(*)[LANES])p));
  else __asm__("vpmovzxbd %1, %0" : "=v"(v) : "m"(*(const uint8_t(*)[LANES])p));
#elif defined(__aarch64__)
  if (bits == 16) v = (ivec)NEON("uxtl %0.4s, %1.4h", *(const eight_bytes *)p);
  else if (storage == INT8) v = (ivec)NEON("sxtl %0.8h, %1.8b\n sxtl %0.4s, %0.4h", *(const four_bytes *)p);
  else v = (ivec)NEON("uxtl %0.8h, %1.8b\n uxtl %0.4s, %0.4h", *(const four_bytes *)p);
#else
  typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
  typedef int8_t signed_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
  if (bits == 16) v = __builtin_convertvector(*(const halves *)p, ivec);
  else v = __builtin_convertvector(*(const signed_bytes *)p, ivec) & (storage == INT8 ? -1 : 255);
#endif
  return v;
}

/* The numbers that codes stand for, before any zero point and scale. */
INLINE vec decode(ivec codes, const int storage) {
  if (storage == BFLOAT16) return (vec)((uvec)codes << 16);
  if (storage != FLOAT16) return __builtin_convertvector(codes, vec);
  const ivec size = codes & 0x7fff, normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & 112 << 23);
  const vec magnitude = blend(size < 0x400, __builtin_convertvector(size, vec) * 0x1p-24f, (vec)normal);
  return (vec)((uvec)magnitude | (uvec)(codes & 0x8000) << 16);
}

INLINE vec load_decoded(const uint8_t *codes, uint64_t i, const int storage, const int bits) {
#if LANES > 4 && defined(__F16C__) && !defined(__SANITIZE_ADDRESS__)
  if (storage == FLOAT16) {
    vec v;
    __asm__("vcvtph2ps %1, %0" : "=v"(v) : "m"(*(const uint8_t(*)[2 * LANES])(codes + 2 * i)));
    return v;
  }
#elif defined(__aarch64__)
  if (storage == FLOAT16) return NEON("fcvtl %0.4s, %1.4h", *(const eight_bytes *)(codes + 2 * i));
#endif
  return decode(load_codes(codes, i, storage, bits), storage);
}

INLINE float element_at(PackedRow row, int64_t i, int64_t block, const int storage, const int bits) {
  const int32_t code = code_at(row.codes, i, storage, bits);
  if (bits == 16) return decode((ivec){code}, storage)[0];
  return (float)(code - code_at(row.zeros, block, storage, bits)) * row.scales[block];
}

INLINE void widen_as(float *to, int64_t stride, const PackedMatrix *m, int64_t first_row, int64_t rows, int64_t first,
                     int64_t count, const int storage, const int bits) {
  enum { AHEAD = 8 }; /* rows to prefetch ahead */
  const bool by_column = bits < 16 && m->layout.block == 1; /* a scale for each column */
  const int64_t size = bits == 16 || by_column ? m->layout.width : m->layout.block, first_block = first / size;
  for (int64_t r = 0; r < rows; r++, to += stride) {
    const PackedRow row = packed_row(m, first_row + r, bits);
    for (int64_t byte = first * bits / 8; byte < (first + count) * bits / 8 + 63; byte += 64)
      __builtin_prefetch(row.codes + AHEAD * m->layout.row_bytes + byte);
    for (int64_t i = first, block = first_block; i < first + count; block++) {
      const int64_t end = min((block + 1) * size, first + count);
      vec zero = {0}, scale = {0};
      if (bits < 16) zero = splat(code_at(row.zeros, block, storage, bits)), scale = splat(row.scales[block]);
      while (i < end) {
        if (i * bits % 8 == 0) {
          for (; i + LANES <= end; i += LANES) {
            const vec v = load_decoded(row.codes, i, storage, bits);
            if (by_column) zero = load_decoded(row.zeros, i, storage, bits), scale = load(row.scales + i);
            store(to + (i - first), bits == 16 ? v : (v - zero) * scale);
          }
        }
        if (i < end) to[i - first] = element_at(row, i, by_column ? i : block, storage, bits), i++;
      }
    }
  }
}

/* to[r * stride + j] = m[first_row + r][first + j], for r below `rows` and j below `count`. */
static __attribute__((unused)) void widen(float *to, int64_t stride, const PackedMatrix *m, int64_t first_row,
                                          int64_t rows, int64_t first, int64_t count) {
#define WIDEN_CASE(name, bits) \
  case name: return widen_as(to, stride, m, first_row, rows, first, count, name, bits);
  switch (m->layout.storage) { EACH_STORAGE(WIDEN_CASE) }
}

/* Widens LANES rows and transposes them, with half the shuffles, since a pair of bfloat16 moves as one float. Returns
   how many of the `count` columns from `first` it did, which is 0 for other types. */
INLINE int64_t transpose_bfloat16(float *to, int64_t stride, const PackedMatrix *m, int64_t first_row, int64_t first,
                                  int64_t count) {
  const int64_t row_bytes = m->layout.row_bytes;
  int64_t done = 0;
  for (; m->layout.storage == BFLOAT16 && done + 2 * LANES <= count; done += 2 * LANES) {
    const uint8_t *codes = m->codes + first_row * row_bytes + 2 * (first + done);
    vec pairs[LANES];
    UNROLL for (int i = 0; i < LANES; i++, codes += row_bytes) __builtin_memcpy(pairs + i, codes, sizeof(vec));
    transpose_vectors(pairs);
    UNROLL for (int i = 0; i < LANES; i++, to += 2 * stride)
      store(to, (vec)((uvec)pairs[i] << 16)), store(to + stride, (vec)((uvec)pairs[i] & 0xffff0000));
  }
  return done;
}

/* Plans the prefetch of a block's codes, to the nearest whole floats. */
INLINE Prefetch prefetch_codes(const PackedMatrix *m, int64_t first_row, int64_t rows, int64_t first, int64_t count,
                               int64_t rounds) {
  const int64_t row_bytes = m->layout.row_bytes, width = m->layout.width;
  const float *start = (const float *)m->codes + (first_row * row_bytes + first * row_bytes / width) / 4;
  return plan_prefetch(start, rows, ceil_div(count * row_bytes, 4 * width), row_bytes / 4, rounds);
}

/* SIMD fill, add, clamp, copy and transpose for rows of floats. Strides count floats. */
#pragma once
#include "runtime/parallel.h"
#include "simd/vector.h"

/* Pins a vector in a register. GCC otherwise tends to reload it for each use. */
INLINE vec in_register(vec v) {
#if LANES > 4
  __asm__("" : "+v"(v));
#endif
  return v;
}

INLINE void clear(float *to, int64_t count) {
  if (count > 0) __builtin_memset(to, 0, count * sizeof(float));
}

INLINE void copy(float *to, const float *from, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES) {
    int64_t n = count - i;
    if (n >= LANES) store(to + i, load(from + i));
    else store_part(to + i, load_part(from + i, n), n);
  }
}

INLINE void add_to(float *to, const float *from, int64_t count) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) store(to + i, load(to + i) + load(from + i));
  store_part(to + i, load_part(to + i, count - i) + load_part(from + i, count - i), count - i);
}

/* The clamp of a kernel's epilogue, as for a fused ReLU. It occupies two parameters. */
typedef struct {
  int64_t apply;
  float low, high;
} Bounds;

/* The clamp for one partial sum: NULL unless there is a clamp and this is the last part. */
INLINE const Bounds *bounds_if(const Bounds *bounds, bool last) {
  return last && bounds && bounds->apply ? bounds : NULL;
}

/* NaN stays NaN. The bounds themselves are never NaN. */
INLINE vec clip_between(vec x, vec low, vec high) { return fast_min(high, fast_max(low, x)); }

INLINE vec clip(vec x, const Bounds *bounds) {
  return bounds ? clip_between(x, splat(bounds->low), splat(bounds->high)) : x;
}

INLINE void clip_row(float *x, int64_t count, const Bounds *bounds) {
  if (!bounds) return;
  const vec low = splat(bounds->low), high = splat(bounds->high);
  for (; count >= LANES; count -= LANES, x += LANES) store(x, clip_between(load(x), low, high));
  if (count) store_part(x, clip_between(load_part(x, count), low, high), count);
}

static __attribute__((unused)) void copy_matrix(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                                                int64_t rows, int64_t columns) {
  if (to_stride == columns && from_stride == columns) copy(to, from, rows * columns);
  else for (int64_t row = 0; row < rows; row++) copy(to + row * to_stride, from + row * from_stride, columns);
}

/* Zips of single lanes inside each group of four, and zips of whole groups. Each is one instruction on every CPU. */
#define INNER_LOW(i) (i / 4 * 4 + i % 4 / 2 + i % 2 * LANES)
#define INNER_HIGH(i) (INNER_LOW(i) + 2)
#define OUTER_LOW(i) (i / 8 * 4 + i % 4 + i / 4 % 2 * LANES)
#define OUTER_HIGH(i) (OUTER_LOW(i) + LANES / 2)

/* Zipping the first half of n rows with the second half, log2(n) times over, transposes them. */
INLINE void transpose_vectors(vec v[LANES]) {
  vec next[LANES];
  UNROLL for (int n = 1; n < 4; n *= 2) {
    UNROLL for (int i = 0; i < LANES; i += 2) {
      int first = i / 4 * 4 + i % 4 / 2;
      next[i] = SHUFFLE(v[first], v[first + 2], INNER_LOW);
      next[i + 1] = SHUFFLE(v[first], v[first + 2], INNER_HIGH);
    }
    UNROLL for (int i = 0; i < LANES; i++) v[i] = next[i];
  }
#if LANES > 4
  UNROLL for (int n = 4; n < LANES; n *= 2) {
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      next[i / 4 * 8 + i % 4] = SHUFFLE(v[i], v[i + LANES / 2], OUTER_LOW);
      next[i / 4 * 8 + i % 4 + 4] = SHUFFLE(v[i], v[i + LANES / 2], OUTER_HIGH);
    }
    UNROLL for (int i = 0; i < LANES; i++) v[i] = next[i];
  }
#endif
}

/* to[column][row] = from[row][column] */
static __attribute__((unused)) void transpose_matrix(float *to, int64_t to_stride, const float *from,
                                                     int64_t from_stride, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += LANES) {
    for (int64_t column = 0; column < columns; column += LANES) {
      int64_t height = min(rows - row, LANES), width = min(columns - column, LANES);
      const float *source = from + row * from_stride + column;
      float *target = to + column * to_stride + row;
      vec v[LANES];
      if (height == LANES && width == LANES) {
        UNROLL for (int i = 0; i < LANES; i++, source += from_stride) v[i] = load(source);
        transpose_vectors(v);
        UNROLL for (int i = 0; i < LANES; i++, target += to_stride) store(target, v[i]);
      } else if (LANES == 16 && height * width > LANES) { /* only AVX-512 has cheap partial stores */
        UNROLL for (int i = 0; i < LANES; i++) v[i] = i < height ? load_part(source + i * from_stride, width) : v[0];
        transpose_vectors(v);
        UNROLL for (int i = 0; i < LANES; i++) if (i < width) store_part(target + i * to_stride, v[i], height);
      } else {
        for (int64_t i = 0; i < height; i++)
          for (int64_t j = 0; j < width; j++) target[j * to_stride + i] = source[i * from_stride + j];
      }
    }
  }
}

/* Portable SIMD at the CPU's native width, using the compiler's vector extensions: + - * / < & work on every lane. */
#pragma once
#include <stdint.h>

#include "runtime/compiler_hints.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32 /* for vectors */
#else
#define REGISTERS 16
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES))); /* a comparison gives -1 where it holds, else 0 */
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float vec4 __attribute__((vector_size(16), aligned(4), may_alias));

#if LANES == 16
#define EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

#ifdef __aarch64__
/* NEON instructions that GCC does not find by itself. <arm_neon.h> has them too, but is slow to compile. */
#define NEON(code, a) ({ vec result; __asm__(code : "=w"(result) : "w"(a)); result; })
#define NEON2(code, a, b) ({ vec result; __asm__(code : "=w"(result) : "w"(a), "w"(b)); result; })
#endif

INLINE vec splat(float x) { return x - (vec){0}; } /* adding would turn -0 into 0 */
INLINE ivec lane_index(void) { return (ivec){EACH_LANE()}; }
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

INLINE vec load(const float *p) { return *(const unaligned_vec *)p; }
INLINE void store(float *p, vec v) { *(unaligned_vec *)p = v; }

/* The first n lanes, for 0 <= n <= LANES. The others read as zero, and their memory is never touched. */
INLINE vec load_strided(const float *p, int64_t stride, int64_t n) {
  vec v = {0};
  for (int64_t i = 0; i < n; i++) v[i] = p[i * stride];
  return v;
}

INLINE void store_strided(float *p, int64_t stride, vec v, int64_t n) {
  for (int64_t i = 0; i < n; i++) p[i * stride] = v[i];
}

#ifdef __SANITIZE_ADDRESS__ /* which does not check masked loads and stores */
static vec load_part(const float *p, int64_t n) { return n == LANES ? load(p) : load_strided(p, 1, n); }
static void store_part(float *p, vec v, int64_t n) { n == LANES ? store(p, v) : store_strided(p, 1, v, n); }
#else
INLINE vec load_part(const float *p, int64_t n) {
#if LANES == 16
  return __builtin_ia32_loadups512_mask(p, (vec){0}, (uint16_t)((1u << n) - 1));
#else
  if (n == LANES) return load(p);
#if LANES == 8
  return __builtin_ia32_maskloadps256((const vec *)p, lane_index() < (int32_t)n);
#else
  return (vec){n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0};
#endif
#endif
}

INLINE void store_part(float *p, vec v, int64_t n) {
#if LANES == 16
  __builtin_ia32_storeups512_mask(p, v, (uint16_t)((1u << n) - 1));
#else
  if (n == LANES) {
    store(p, v);
    return;
  }
  vec4 rest = {v[0], v[1], v[2], v[3]};
#if LANES == 8 /* its masked store is slow on AMD */
  if (n & 4) *(vec4 *)p = rest, p += 4, rest = (vec4){v[4], v[5], v[6], v[7]};
#endif
  if (n & 2) p[0] = rest[0], p[1] = rest[1], p += 2, rest[0] = rest[2];
  if (n & 1) p[0] = rest[0];
#endif
}
#endif

/* Max and min that return b if either is NaN. On x86 each is one instruction, which GCC does not find by itself. */
#if LANES == 16 && !defined(__clang__)
INLINE vec fast_max(vec a, vec b) { return __builtin_ia32_maxps512_mask(a, b, a, -1, 4); }
INLINE vec fast_min(vec a, vec b) { return __builtin_ia32_minps512_mask(a, b, a, -1, 4); }
#elif LANES == 8
INLINE vec fast_max(vec a, vec b) { return __builtin_ia32_maxps256(a, b); }
INLINE vec fast_min(vec a, vec b) { return __builtin_ia32_minps256(a, b); }
#else
INLINE vec fast_max(vec a, vec b) { return blend(a > b, a, b); }
INLINE vec fast_min(vec a, vec b) { return blend(a < b, a, b); }
#endif

/* NaN-propagating max and min, as in NumPy. All bits set is also a NaN. */
#ifdef __aarch64__
INLINE vec vmax(vec a, vec b) { return NEON2("fmax %0.4s, %1.4s, %2.4s", a, b); }
INLINE vec vmin(vec a, vec b) { return NEON2("fmin %0.4s, %1.4s, %2.4s", a, b); }
#else
INLINE vec vmax(vec a, vec b) { return (vec)((ivec)fast_max(a, b) | (a != a)); }
INLINE vec vmin(vec a, vec b) { return (vec)((ivec)fast_min(a, b) | (a != a)); }
#endif
INLINE vec vabs(vec x) { return (vec)((ivec)x & INT32_MAX); }

INLINE int bits_differ(vec a, vec b) {
#if LANES == 16
  return __builtin_ia32_cmpd512_mask((ivec)a, (ivec)b, 4, -1);
#elif LANES == 8
  return __builtin_ia32_movmskps256((vec)((ivec)a == (ivec)b)) != 0xFF;
#elif defined(__aarch64__)
  return ((ivec)NEON("umaxv %s0, %1.4s", (ivec)a ^ (ivec)b))[0];
#else
  const ivec bits = (ivec)a ^ (ivec)b;
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

#ifdef __clang__
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, EACH_LANE(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, (ivec){EACH_LANE(source)})
#endif
#if LANES == 16 && defined(__clang__) /* the lanes of a table that the indices name */
INLINE vec look_up(vec table, ivec indices) { return __builtin_ia32_permvarsf512(table, indices); }
#elif LANES == 16
INLINE vec look_up(vec table, ivec indices) { return __builtin_shuffle(table, indices); }
#endif
#define ZIP_LOW(i) (i / 2 + i % 2 * LANES)
#define ZIP_HIGH(i) (ZIP_LOW(i) + LANES / 2)

/* a0 b0 a1 b1 ..., from the first halves of a and b, or from the second. */
INLINE vec zip_low(vec a, vec b) { return SHUFFLE(a, b, ZIP_LOW); }
INLINE vec zip_high(vec a, vec b) { return SHUFFLE(a, b, ZIP_HIGH); }

INLINE float lane_sum(vec v) {
  UNROLL for (int n = 1; n < LANES; n *= 2) v = zip_low(v, v) + zip_high(v, v);
  return v[0];
}

INLINE float lane_max(vec v) {
  UNROLL for (int n = 1; n < LANES; n *= 2) v = vmax(zip_low(v, v), zip_high(v, v));
  return v[0];
}

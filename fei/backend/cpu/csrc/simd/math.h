/* SIMD elementary functions by range reduction and polynomials, accurate to a few ULP. Denormals count as zero.

   Each polynomial is a minimax fit over the range stated beside it, with the highest power first. */
#pragma once
#include "simd/vector.h"

#define INF __builtin_inff()
#define ROUNDER 0x1.8p23f /* leaves the nearest integer in the low bits of a sum */
#define POLYNOMIAL(x, ...) horner(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

INLINE vec horner(vec x, const float *coefficients, int count) {
  vec sum = splat(coefficients[0]);
  UNROLL for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
  return sum;
}

INLINE vec with_sign_of(vec x, vec magnitude) { return (vec)((ivec)magnitude | ((ivec)x & INT32_MIN)); }
INLINE vec power_of_two(ivec n) { return (vec)(((uvec)n + 127) << 23); }

INLINE vec vsqrt(vec x) {
#if LANES == 16 && !defined(__clang__)
  return __builtin_ia32_sqrtps512_mask(x, x, -1, 4); /* every lane, in the current rounding mode */
#elif LANES == 8 && !defined(__clang__)
  return __builtin_ia32_sqrtps256(x);
#else
#define SQUARE_ROOT(i) __builtin_sqrtf(x[i])
  return (vec){EACH_LANE(SQUARE_ROOT)};
#endif
}

#ifdef __aarch64__
INLINE vec vround(vec x) { return NEON("frintn %0.4s, %1.4s", x); }
INLINE vec vfloor(vec x) { return NEON("frintm %0.4s, %1.4s", x); }
#else
/* Rounds half to even. Floats from 2^23 up have no fraction, so adding 2^23 rounds. */
INLINE vec vround(vec x) {
  vec abs_x = vabs(x);
  return blend(abs_x < 0x1p23f, with_sign_of(x, (abs_x + 0x1p23f) - 0x1p23f), x);
}

INLINE vec vfloor(vec x) {
  vec nearest = vround(x);
  return blend(nearest > x, nearest - 1.0f, nearest);
}
#endif

/* exp(x) = 2^n exp(r), where x = n log(2) + r. This gives exp(r), and n as `exponent`. */
INLINE vec reduced_exp(vec x, ivec *exponent) {
  vec shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f; /* log(2) in two parts, so that the first product is exact */
  *exponent = (ivec)((uvec)shifted - (uvec)splat(ROUNDER));
  return POLYNOMIAL(r, 0.0013814558f, 0.008368736f, 0.04166839f, 0.16666521f, 0.49999994f, 1, 1); /* |r| < 0.347 */
}

INLINE vec vexp(vec x) {
  ivec n;
  vec mantissa = reduced_exp(fast_min(splat(89.0f), fast_max(splat(-104.0f), x)), &n);
  return mantissa * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); /* 2^n alone may not fit */
}

/* Cheaper, for x up to 88. At -88, n is -127, for which `power_of_two` gives 0. */
INLINE vec vexp_of_small(vec x) {
  ivec n;
  vec mantissa = reduced_exp(fast_max(splat(-88.0f), x), &n);
  return mantissa * power_of_two(n);
}

/* log(x) = n log(2) + log(1 + r), where x = 2^n (1 + r) and 1 + r lies between sqrt(1/2) and sqrt(2). */
INLINE vec vlog(vec x) {
  ivec exponent = (ivec)((uvec)x - (uvec)splat(0.70710678f)) >> 23;
  vec n = __builtin_convertvector(exponent, vec), r = (vec)((uvec)x - ((uvec)exponent << 23)) - 1.0f;
  vec tail = POLYNOMIAL(r, -0.07623061f, 0.12905502f, -0.13242981f, 0.14181635f, -0.16609056f, 0.20001985f,
                        -0.25001585f, 0.33333325f, -0.49999988f);
  vec y = (tail * (r * r) - n * 2.12194440e-4f + r) + n * 0.693359375f;
  y = blend(x < 0x1p-126f, blend(x < 0.0f, splat(__builtin_nanf("")), splat(-INF)), y);
  return blend(x < INF, y, x);
}

INLINE vec vtanh(vec x) {
  vec abs_x = vabs(x), s = x * x;
  vec tail = POLYNOMIAL(s, -0.005717037f, 0.020650579f, -0.053743497f, 0.13331491f, -0.33333284f); /* |x| < 0.625 */
  vec growth = vexp_of_small(fast_min(splat(80.0f), abs_x + abs_x));
  return with_sign_of(x, blend(abs_x < 0.625f, tail * s * abs_x + abs_x, 1.0f - 2.0f / (growth + 1.0f)));
}

INLINE vec vsigmoid(vec x) {
  vec decay = vexp_of_small(-vabs(x));
  return blend(x < 0.0f, decay, splat(1.0f)) / (1.0f + decay);
}

/* From 1 on, erf(x) = 1 - 2^power. That part is small, so short polynomials do for both the power and 2^power. */
INLINE vec verf(vec x) {
  const vec abs_x = fast_min(splat(4.0f), vabs(x)); /* erf(4) rounds to 1 */
  vec ratio = POLYNOMIAL(abs_x * abs_x, 7.889119e-05f, -0.0008020841f, 0.005189535f, -0.026854444f, 0.112836f,
                         -0.37612626f, 1.1283791f); /* erf(x) / x, for |x| < 1 */
  vec power = POLYNOMIAL(abs_x, -0.0016597279f, 0.021320483f, -0.1278726f, -0.94422716f, -1.6121236f, -0.0038542594f);
  vec shifted = power + ROUNDER, r = power - (shifted - ROUNDER);
  vec mantissa = POLYNOMIAL(r, 0.0013276488f, 0.009675547f, 0.05550713f, 0.2402212f, 0.69314694f, 1.0000001f); /* 2^r */
  mantissa = (vec)((uvec)mantissa + ((uvec)shifted << 23));
  return with_sign_of(x, blend(abs_x >= 1.0f, 1.0f - mantissa, ratio * abs_x));
}

/* Φ(x) + weight x φ(x), for the standard normal distribution and its density. Both terms have the factor exp(-x² / 2),
   and the rest of the tail Φ(-|x|) is a polynomial in t, for |x| < 13.3. */
INLINE vec normal_terms(vec x, const float weight) {
  const vec abs_x = fast_min(splat(14.0f), vabs(x)), t = abs_x / (3.5f + abs_x);
  vec tail = POLYNOMIAL(t, 0.040639553f, -0.116434015f, 0.03297993f, 0.17800672f, 0.068063885f, -0.9731265f, 1.6662158f,
                        -1.3962982f, 0.5f);
  if (weight) tail -= weight * 0.39894228f * abs_x;
  tail *= vexp_of_small(-0.5f * abs_x * abs_x);
  return blend(x < 0.0f, tail, 1.0f - tail);
}

INLINE vec vnormal_cdf(vec x) { return normal_terms(x, 0); }
INLINE vec vgelu_slope(vec x) { return normal_terms(x, 1); }

/* TanhGeluSlope in ops/nn/activation.py. */
INLINE vec vtanh_gelu_slope(vec x) {
  const float linear = 1.5957691f, cubic = 0.044715f * linear;
  x = fast_min(splat(40.0f), fast_max(splat(-40.0f), x));
  const vec gate = vsigmoid(x * (linear + cubic * x * x));
  return gate + x * gate * (1.0f - gate) * (linear + 3 * cubic * x * x);
}

static __attribute__((noinline, unused)) vec exact_sine(vec x, int quarter_turns) {
  for (int i = 0; i < LANES; i++) x[i] = quarter_turns ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
  return x;
}

/* sin(x + quarter_turns pi / 2), where x = n pi / 2 + r. Near a zero r is tiny, so finding it takes doubles. */
INLINE vec sine(vec x, int quarter_turns) {
  typedef double doubles __attribute__((vector_size(8 * LANES)));
  vec shifted = x * 0.63661977f + ROUNDER;
  doubles n = __builtin_convertvector(shifted - ROUNDER, doubles);
  vec r = __builtin_convertvector(
      (__builtin_convertvector(x, doubles) - n * 1.57079632673412561417) - n * 6.07710050650619224932e-11, vec);
  vec s = r * r; /* |r| < 0.8 */
  vec odd = POLYNOMIAL(s, -0.00019505239f, 0.00833209f, -0.16666654f, 1.0f) * r;
  vec even = POLYNOMIAL(s, 2.4375144e-05f, -0.0013886602f, 0.04166662f, -0.5f, 1.0f);
  uvec quadrant = (uvec)shifted + (uint32_t)quarter_turns;
  vec y = (vec)((uvec)blend((quadrant & 1) == 0, odd, even) ^ (quadrant >> 1 << 31));
  ivec large = vabs(x) > 32768.0f;
  return lane_sum(blend(large, splat(1.0f), splat(0.0f))) > 0 ? blend(large, exact_sine(x, quarter_turns), y) : y;
}

INLINE vec vsin(vec x) { return sine(x, 0); }
INLINE vec vcos(vec x) { return sine(x, 1); }

/* The counter-based RNG of HashUniform in ops/nn/random.py. */
INLINE vec hash_uniform(uvec counter, const uint32_t key[2], uvec salt) {
  uvec h = counter * 0x9E3779B1u + (key[0] ^ salt);
  h = (h ^ h >> 16) * 0x7FEB352Du ^ (key[1] ^ salt);
  h = (h ^ h >> 15) * 0x846CA68Bu;
  return __builtin_convertvector((ivec)(h >> 8), vec) * 0x1p-24f;
}

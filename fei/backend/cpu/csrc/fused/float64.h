/* float64 in generated kernels. A `dvec` has as many lanes as a `vec`, so one loop can mix both and share masks.

   It points to its lanes, and every operation is a call, since compilers are slow on vectors wider than a register.
   So no fused multiply-add is formed either, and coordinates that are computed in float64 round as they are written. */
#pragma once
#include "simd/vector.h"

#define OUTLINE static __attribute__((noinline, unused))
/* For a loop that only makes such calls. Optimizing it would gain little, and take three times as long. */
#ifdef __clang__
#define UNOPTIMIZED __attribute__((optnone))
#else
#define UNOPTIMIZED __attribute__((optimize("O0")))
#endif

typedef const double *dvec;

/* The memory for the results of a pass through a loop's body, which has room for one vector from each operation. */
typedef struct {
  double (*next)[LANES];
  int lanes; /* the valid ones */
} Frame;

#define OPERATION64(name, value, ...)                    \
  OUTLINE dvec name(Frame *frame, __VA_ARGS__) {         \
    double y[LANES];                                     \
    for (int i = 0; i < LANES; i++) y[i] = value;        \
    return __builtin_memcpy(frame->next++, y, sizeof y); \
  }
#define UNARY64(name, value) OPERATION64(name##_64, value, dvec a)
#define BINARY64(name, value) OPERATION64(name##_64, value, dvec a, dvec b)
#define IF_VALID(value) (i < frame->lanes ? value : 0)
#define LIBRARY64(name) UNARY64(name, IF_VALID(__builtin_##name(a[i])))
#define RESULT32(type, name, value, ...)          \
  OUTLINE type name(Frame *frame, __VA_ARGS__) {  \
    type y;                                       \
    for (int i = 0; i < LANES; i++) y[i] = value; \
    return y;                                     \
  }
#define COMPARISON64(name, test) RESULT32(ivec, name##_64, -(a[i] test b[i]), dvec a, dvec b)

BINARY64(add, a[i] + b[i]) BINARY64(subtract, a[i] - b[i]) BINARY64(multiply, a[i] * b[i]) BINARY64(divide, a[i] / b[i])
UNARY64(negative, -a[i]) UNARY64(abs, __builtin_fabs(a[i])) UNARY64(sqrt, __builtin_sqrt(a[i]))
OPERATION64(blend_64, mask[i] ? a[i] : b[i], ivec mask, dvec a, dvec b)
COMPARISON64(equal, ==) COMPARISON64(less, <) COMPARISON64(less_equal, <=)
COMPARISON64(greater, >) COMPARISON64(greater_equal, >=)

/* These pass NaN on, as NumPy does. */
UNARY64(relu, a[i] < 0 ? 0 : a[i])
BINARY64(max, ((a[i] > b[i]) | (a[i] != a[i])) ? a[i] : b[i])
BINARY64(min, ((a[i] < b[i]) | (a[i] != a[i])) ? a[i] : b[i])

LIBRARY64(floor) LIBRARY64(ceil) LIBRARY64(rint) LIBRARY64(erf)
LIBRARY64(exp) LIBRARY64(expm1) LIBRARY64(log) LIBRARY64(log1p) LIBRARY64(log2) LIBRARY64(log10)
LIBRARY64(sin) LIBRARY64(cos) LIBRARY64(tan) LIBRARY64(asin) LIBRARY64(acos) LIBRARY64(atan)
LIBRARY64(sinh) LIBRARY64(cosh) LIBRARY64(tanh) LIBRARY64(asinh) LIBRARY64(acosh) LIBRARY64(atanh)
BINARY64(pow, IF_VALID(__builtin_pow(a[i], b[i]))) BINARY64(atan2, IF_VALID(__builtin_atan2(a[i], b[i])))
UNARY64(sigmoid, IF_VALID(1 / (1 + __builtin_exp(-a[i]))))
UNARY64(normal_cdf, IF_VALID(__builtin_erfc(a[i] * -0.70710678118654752) / 2))

OPERATION64(widen_64, a[i], vec a)
RESULT32(vec, narrow_64, (float)a[i], dvec a)
RESULT32(ivec, nonzero_64, -(a[i] != 0), dvec a)
OPERATION64(splat_64, a, double a)
OPERATION64(gather_64, IF_VALID(a[i * stride]), const double *a, int64_t stride)

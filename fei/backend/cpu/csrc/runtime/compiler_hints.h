/* Hints to the C compiler: inlining, unrolling and an optimization barrier. */
#pragma once

#define INLINE static inline __attribute__((always_inline, unused))

/* An array of vectors stays in registers only if every loop over it is unrolled. */
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

/* An optimization barrier. GCC otherwise rewrites an unrolled loop's addresses until it runs out of registers. */
#define OPAQUE(value) __asm__("" : "+r"(value))

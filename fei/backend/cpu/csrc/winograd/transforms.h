/* The transforms of Winograd's method along one axis. The lanes of a vector are channels.

   Six inputs hold four windows of three taps, or two of five. Their outputs are

       to_outputs(from_taps(taps) * from_inputs(inputs)),

   which takes 6 multiplications instead of 12 or 10. In two dimensions each transform runs along both axes, and 36
   replace 144 or 100. The weight gradient is to_taps(from_outputs(gradients) * from_inputs(inputs)), and the
   input gradient can be had as to_inputs(from_outputs(gradients) * from_taps(taps)).

   The six values stand for polynomials at the points 0, P, -P, Q, -Q and infinity. These P and Q lose less to rounding
   than the textbook's 1 and 2, and their powers are exact in float32. */
#pragma once
#include "simd/vector.h"

enum { INPUTS = 6, OUTPUTS = INPUTS + 1 - TAPS, POINTS = INPUTS * INPUTS, AREA = TAPS * TAPS };

#define P 0.625f
#define Q 1.5f
#define P2 (P * P)
#define Q2 (Q * Q)

/* The polynomial with these n coefficients, at each point. */
INLINE void evaluate(vec to[INPUTS], const vec *terms, const int n) {
  vec at_p[2], at_q[2]; /* of the even and the odd powers, by Horner's rule */
  UNROLL for (int i = n - 1; i >= 0; i--) {
    at_p[i % 2] = i + 2 < n ? terms[i] + P2 * at_p[i % 2] : terms[i];
    at_q[i % 2] = i + 2 < n ? terms[i] + Q2 * at_q[i % 2] : terms[i];
  }
  to[0] = terms[0];
  to[1] = at_p[0] + P * at_p[1], to[2] = at_p[0] - P * at_p[1];
  to[3] = at_q[0] + Q * at_q[1], to[4] = at_q[0] - Q * at_q[1];
  to[5] = terms[n - 1];
}

/* The transpose of evaluate: term i is the sum of the values, each times its point to the power i. */
INLINE void moments(vec *terms, const vec m[INPUTS], const int n) {
  const vec at_p[2] = {m[1] + m[2], m[1] - m[2]}, at_q[2] = {m[3] + m[4], m[3] - m[4]};
  float p = 1, q = 1;
  UNROLL for (int i = 0; i < n; i++, p *= P, q *= Q) {
    const vec first = i == 0 ? m[0] + at_p[0] : i == n - 1 ? m[5] + p * at_p[i % 2] : p * at_p[i % 2];
    terms[i] = first + q * at_q[i % 2];
  }
}

/* Interpolation divides each value by the product of its point's distances to the others. */
INLINE void scale(vec m[INPUTS]) {
  const float by_p = 1 / (2 * P2 * (P2 - Q2)), by_q = 1 / (2 * Q2 * (Q2 - P2));
  m[0] *= 1 / (P2 * Q2), m[1] *= by_p, m[2] *= by_p, m[3] *= by_q, m[4] *= by_q;
}

/* The weights for a point are the coefficients of the polynomial whose roots are all the other points. */
INLINE void from_inputs(vec to[INPUTS], const vec x[INPUTS]) {
  const vec even_p = x[4] - Q2 * x[2], odd_p = x[3] - Q2 * x[1];
  const vec even_q = x[4] - P2 * x[2], odd_q = x[3] - P2 * x[1];
  to[0] = even_p - P2 * (x[2] - Q2 * x[0]);
  to[1] = even_p + P * odd_p, to[2] = even_p - P * odd_p;
  to[3] = even_q + Q * odd_q, to[4] = even_q - Q * odd_q;
  to[5] = x[5] - Q2 * x[3] - P2 * odd_p;
}

/* The transpose of from_inputs. */
INLINE void to_inputs(vec x[INPUTS], const vec m[INPUTS]) {
  const vec even_p = m[1] + m[2] + m[0], odd_p = P * (m[1] - m[2]) - P2 * m[5];
  const vec even_q = m[3] + m[4], odd_q = Q * (m[3] - m[4]);
  x[0] = P2 * Q2 * m[0], x[1] = -Q2 * odd_p - P2 * odd_q;
  x[2] = -Q2 * even_p - P2 * (even_q + m[0]), x[3] = odd_p + odd_q - Q2 * m[5];
  x[4] = even_p + even_q, x[5] = m[5];
}

INLINE void from_taps(vec to[INPUTS], const vec w[TAPS]) { evaluate(to, w, TAPS), scale(to); }
INLINE void to_taps(vec w[TAPS], vec m[INPUTS]) { scale(m), moments(w, m, TAPS); }
INLINE void from_outputs(vec to[INPUTS], const vec y[OUTPUTS]) { evaluate(to, y, OUTPUTS); }
INLINE void to_outputs(vec y[OUTPUTS], const vec m[INPUTS]) { moments(y, m, OUTPUTS); }

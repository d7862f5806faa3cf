/* Depthwise convolution with 5 or 7 adjacent taps along the width, and a stride of 1 there. Neighbouring windows then
   share most of their pixels, so each is loaded once for a whole row of taps. These kernels handle the borders
   themselves, and their segments are plain runs of pixels. */
#define WIDE true
#include "conv/depthwise.h"

/* The sums of a strip, a row of weights and one pixel fill 16 registers, or 24 of NEON's 32. */
enum { STRIP = LANES == 4 && REGISTERS == 32 ? 16 : 8, MAX_TAPS = 7 };

/* Computes n filters of up to STRIP pixels from `pixel`. `column` is the source's under the segment's first tap. */
INLINE void filter_strip(const TapBlock *p, int64_t column, int64_t pixel, int64_t filter, int64_t n, const int taps) {
  const Lines *l = p->lines;
  const int64_t step = l->w->filters, weight_step = l->backward ? -step : step, first = column + pixel;
  const float *weights = p->weights + filter + (l->backward ? (taps - 1) * step : 0);
  const uint64_t width = l->source[WIDTH];
  vec sums[STRIP], held[MAX_TAPS];
  UNROLL for (int i = 0; i < STRIP; i++) sums[i] = load_part(p->start + filter, n);
  for (const Row *row = p->rows, *end = row + p->height; row < end; row++) {
    UNROLL for (int t = 0; t < taps; t++) held[t] = load_part(weights + row->weights + t * weight_step, n);
    const float *source = p->source + row->source + filter;
    int64_t at = first * step;
    UNROLL for (int j = 0; j < STRIP + taps - 1; j++, at += step) {
      OPAQUE(at);
      if (__builtin_expect((uint64_t)at >= width * step, 0)) continue; /* in the padding */
      const vec x = in_register(load_part(source + at, n));
      UNROLL for (int t = 0; t < taps; t++)
        if (j - t >= 0 && j - t < STRIP) sums[j - t] += held[t] * x;
    }
  }
  float *target = p->target + pixel * step + filter;
  const int64_t count = p->pixels - pixel;
  UNROLL for (int i = 0; i < STRIP; i++)
    if (i < count) store_part(target + i * step, sums[i], n);
}

/* Adds a segment to the gradient of one row of taps, for n filters. The window slides through registers in rotation. */
INLINE void sum_row(const TapBlock *p, const Row *row, int64_t column, int64_t filter, int64_t n, const int taps) {
  const int64_t step = p->lines->w->filters;
  const uint64_t width = p->lines->source[WIDTH] * step;
  const float *source = p->source + row->source + filter, *dy = p->target + filter;
  int64_t at = column * step;
  vec sums[MAX_TAPS], window[MAX_TAPS];
  UNROLL for (int t = 0; t < taps; t++) sums[t] = splat(0);
#define NEXT_PIXEL (__builtin_expect((uint64_t)at < width, 1) ? load_part(source + at, n) : splat(0))
  UNROLL for (int t = 0; t < taps - 1; t++, at += step) window[t] = NEXT_PIXEL;
  for (int64_t remaining = p->pixels; remaining > 0; remaining -= taps) {
    UNROLL for (int i = 0; i < taps; i++, at += step, dy += step) {
      if (__builtin_expect(i >= remaining, 0)) continue; /* with a break, Clang does not unroll */
      OPAQUE(at);
      window[(i + taps - 1) % taps] = NEXT_PIXEL;
      const vec gradient = in_register(load_part(dy, n));
      UNROLL for (int t = 0; t < taps; t++) sums[t] += gradient * window[(i + t) % taps];
    }
  }
#undef NEXT_PIXEL
  /* All loads come first: one that is a multiple of 4 KiB past a store would wait for it. */
  float *totals = p->weights + row->weights + filter;
  UNROLL for (int t = 0; t < taps; t++) sums[t] += load_part(totals + t * step, n);
  UNROLL for (int t = 0; t < taps; t++) store_part(totals + t * step, sums[t], n);
}

INLINE void wide_filters(TapBlock *p, int64_t column, bool gradient, const int taps) {
  const int64_t filters = p->lines->w->filters, whole = filters - filters % LANES;
  Cursors cursors = p->cursors;
  for (int64_t row = 0; gradient && row < p->height; row++) {
    for (int64_t filter = 0; filter < filters; filter += LANES) {
      for (int64_t i = row; i < p->pixels; i += p->height) move_cursors(&cursors);
      if (filter < whole) sum_row(p, p->rows + row, column, filter, LANES, taps);
      else sum_row(p, p->rows + row, column, filter, filters % LANES, taps);
    }
  }
  for (int64_t pixel = 0; !gradient && pixel < p->pixels; pixel += STRIP) {
    for (int64_t filter = 0; filter < filters; filter += LANES) {
      for (int64_t i = min(STRIP, p->pixels - pixel); i > 0; i--) move_cursors(&cursors);
      if (filter < whole) filter_strip(p, column, pixel, filter, LANES, taps);
      else filter_strip(p, column, pixel, filter, filters % LANES, taps);
    }
  }
  p->cursors = cursors;
}

static void run_segment(const Depthwise *d, TapBlock *p, const Segment *segment, const Row *rows, const Row *end,
                        float *weights, bool gradient) {
  const Window *w = d->lines.w;
  const int64_t pad = d->lines.backward ? reach(w, WIDTH) - w->pad[WIDTH] : w->pad[WIDTH];
  p->rows = rows, p->height = end - rows, p->source = d->source, p->weights = weights;
  if (w->kernel[WIDTH] == 5) wide_filters(p, segment->target / d->filters - pad, gradient, 5);
  else wide_filters(p, segment->target / d->filters - pad, gradient, 7);
}

static int64_t pass_count(const Window *w) { return 1; }

void depthwise_wide_forward(Call *call) { forward(call); }
void depthwise_wide_input_grad(Call *call) { input_grad(call); }
void depthwise_wide_weight_grad(Call *call) { weight_grad(call); }

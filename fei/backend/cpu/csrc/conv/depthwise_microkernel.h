/* The inner loops of depthwise convolution. A patch is up to 3×3 taps of the window, over one segment of a line. Its
   weights, or their gradients, stay in registers from pixel to pixel. */
#pragma once
#include "conv/depthwise_rows.h"

enum { SIDE = 3 };

/* Addresses to prefetch. They move on by their paces, in bytes, for each vector of each pixel. All 0 for none. */
typedef struct {
  uintptr_t source, target, source_pace, target_pace;
} Cursors;

INLINE void move_cursors(Cursors *cursors) {
  if (!cursors->source_pace) return;
  __builtin_prefetch((void *)cursors->source, 0, 2);
  __builtin_prefetch((void *)(cursors->source + LINE * sizeof(float)), 0, 2);
  __builtin_prefetch((void *)cursors->target, 0, 2);
  cursors->source += cursors->source_pace, cursors->target += cursors->target_pace;
}

typedef struct {
  const Lines *lines;
  const Row *rows;
  int64_t height, width, pixels;
  const float *source, *start; /* the sums start from the bias, or from what earlier patches left in the target */
  int64_t start_step;
  float *target, *weights; /* the weight gradient reads dy as its target, and adds to the weights */
  Cursors cursors;
} Patch;

#define EACH_TAP UNROLL for (int i = 0; i < height; i++) UNROLL for (int j = 0; j < width; j++)

/* Handles n filters. All arguments after `filter` are constants, but for the n of the last few filters. */
INLINE void patch_vector(const Patch *p, Cursors *cursors, int64_t filter, int64_t n, const bool gradient,
                         const int height, const int width) {
  const int64_t source_step = p->lines->source_step, target_step = p->lines->target_step, start_step = p->start_step;
  const int64_t tap_step = p->lines->tap_step;
  const float *x[SIDE], *start = gradient ? NULL : p->start + filter;
  float *target = p->target + filter;
  vec held[SIDE][SIDE];
#define WEIGHTS (p->weights + p->rows[i].weights + j * p->lines->weight_step + filter)
  UNROLL for (int i = 0; i < height; i++) x[i] = p->source + p->rows[i].source + filter;
  EACH_TAP held[i][j] = gradient ? splat(0) : load_part(WEIGHTS, n);
  int64_t left = p->pixels;
  do {
    move_cursors(cursors);
    if (gradient) {
      const vec head = in_register(load_part(target, n));
      EACH_TAP held[i][j] += head * load_part(x[i] + j * tap_step, n);
    } else {
      vec sum = load_part(start, n);
      EACH_TAP sum += held[i][j] * load_part(x[i] + j * tap_step, n);
      store_part(target, sum, n);
      start += start_step;
    }
    target += target_step;
    UNROLL for (int i = 0; i < height; i++) {
      x[i] += source_step;
      KEEP(x[i]);
    }
  } while (--left);
  if (gradient) EACH_TAP store_part(WEIGHTS, load_part(WEIGHTS, n) + held[i][j], n);
#undef WEIGHTS
}

INLINE void patch_filters(Patch *given, const bool gradient, const int height, const int width) {
  const Lines lines = *given->lines;
  Row rows[SIDE];
  UNROLL for (int i = 0; i < height; i++) rows[i] = given->rows[i];
  Patch p = *given; /* the compiler knows that no store changes these copies */
  p.lines = &lines, p.rows = rows;
  const int64_t filters = lines.w->filters;
  int64_t filter = 0;
  for (; filter + LANES <= filters; filter += LANES)
    patch_vector(&p, &p.cursors, filter, LANES, gradient, height, width);
  if (filter < filters) patch_vector(&p, &p.cursors, filter, filters % LANES, gradient, height, width);
  given->cursors = p.cursors;
}

#define EACH_SIZE(f) f(1, 1) f(1, 2) f(1, 3) f(2, 1) f(2, 2) f(2, 3) f(3, 1) f(3, 2) f(3, 3)
#define DEFINE_PATCH(height, width)                                                        \
  static void filter_##height##width(Patch *p) { patch_filters(p, false, height, width); } \
  static void gradient_##height##width(Patch *p) { patch_filters(p, true, height, width); }
#define LIST_PATCH(height, width) {filter_##height##width, gradient_##height##width},
EACH_SIZE(DEFINE_PATCH)

INLINE void run_patch(Patch *p, bool gradient) {
  static void (*const by_size[][2])(Patch *) = {EACH_SIZE(LIST_PATCH)};
  by_size[(p->height - 1) * SIDE + p->width - 1][gradient](p);
}

/* Depthwise convolution with any window. The microkernel applies a block of up to 3×3 taps to one segment of a line,
   keeping the weights, or their gradients, in registers. */
#define WIDE false
#include "conv/depthwise.h"

enum { SIDE = 3 };

#define EACH_TAP UNROLL for (int i = 0; i < height; i++) UNROLL for (int j = 0; j < width; j++)

/* Handles n filters. All arguments after `filter` are constants, but for the n of the last few filters. */
INLINE void tap_block_vector(const TapBlock *p, Cursors *cursors, int64_t filter, int64_t n, const bool gradient,
                             const int height, const int width) {
  const int64_t source_step = p->lines->source_step, target_step = p->lines->target_step, start_step = p->start_step;
  const int64_t tap_step = p->lines->tap_step;
  const float *x[SIDE], *start = gradient ? NULL : p->start + filter;
  float *target = p->target + filter;
  vec held[SIDE][SIDE];
#define WEIGHTS (p->weights + p->rows[i].weights + j * p->lines->weight_step + filter)
  UNROLL for (int i = 0; i < height; i++) x[i] = p->source + p->rows[i].source + filter;
  EACH_TAP held[i][j] = gradient ? splat(0) : load_part(WEIGHTS, n);
  int64_t remaining = p->pixels;
  do {
    move_cursors(cursors);
    if (gradient) {
      const vec dy = in_register(load_part(target, n));
      EACH_TAP held[i][j] += dy * load_part(x[i] + j * tap_step, n);
    } else {
      vec sum = load_part(start, n);
      EACH_TAP sum += held[i][j] * load_part(x[i] + j * tap_step, n);
      store_part(target, sum, n);
      start += start_step;
    }
    target += target_step;
    UNROLL for (int i = 0; i < height; i++) {
      x[i] += source_step;
      OPAQUE(x[i]);
    }
  } while (--remaining);
  if (gradient) EACH_TAP store_part(WEIGHTS, load_part(WEIGHTS, n) + held[i][j], n);
#undef WEIGHTS
}

INLINE void tap_block_filters(TapBlock *source_block, const bool gradient, const int height, const int width) {
  const Lines lines = *source_block->lines;
  Row rows[SIDE];
  UNROLL for (int i = 0; i < height; i++) rows[i] = source_block->rows[i];
  TapBlock p = *source_block; /* local copies, which no store can alias */
  p.lines = &lines, p.rows = rows;
  const int64_t filters = lines.w->filters;
  int64_t filter = 0;
  for (; filter + LANES <= filters; filter += LANES)
    tap_block_vector(&p, &p.cursors, filter, LANES, gradient, height, width);
  if (filter < filters) tap_block_vector(&p, &p.cursors, filter, filters % LANES, gradient, height, width);
  source_block->cursors = p.cursors;
}

#define EACH_SIZE(f) f(1, 1) f(1, 2) f(1, 3) f(2, 1) f(2, 2) f(2, 3) f(3, 1) f(3, 2) f(3, 3)
#define DEFINE_BLOCK(height, width)                                                               \
  static void filter_##height##width(TapBlock *p) { tap_block_filters(p, false, height, width); } \
  static void gradient_##height##width(TapBlock *p) { tap_block_filters(p, true, height, width); }
#define LIST_BLOCK(height, width) {filter_##height##width, gradient_##height##width},
EACH_SIZE(DEFINE_BLOCK)

INLINE void run_tap_block(TapBlock *p, bool gradient) {
  static void (*const by_size[][2])(TapBlock *) = {EACH_SIZE(LIST_BLOCK)};
  by_size[(p->height - 1) * SIDE + p->width - 1][gradient](p);
}

static void run_segment(const Depthwise *d, TapBlock *p, const Segment *segment, const Row *rows, const Row *end,
                        float *weights, bool gradient) {
  const Lines *l = &d->lines;
  for (p->rows = rows; p->rows < end; p->rows += p->height) {
    p->height = min(end - p->rows, SIDE);
    for (int64_t tap = 0; tap < segment->taps; tap += SIDE) {
      p->width = min(segment->taps - tap, SIDE);
      p->source = d->source + segment->source + tap * l->tap_step;
      p->weights = weights + segment->weights + tap * l->weight_step;
      run_tap_block(p, gradient);
      p->start = p->target, p->start_step = l->target_step;
    }
  }
  if (gradient || p->start != d->bias) return;
  copy_matrix(p->target, l->target_step, d->bias, 0, p->pixels, d->filters); /* all padding */
}

static int64_t pass_count(const Window *w) {
  return ceil_div(w->kernel[1] * w->kernel[2], SIDE) * ceil_div(w->kernel[WIDTH], SIDE);
}

void depthwise_forward(Call *call) { forward(call); }
void depthwise_input_grad(Call *call) { input_grad(call); }
void depthwise_weight_grad(Call *call) { weight_grad(call); }

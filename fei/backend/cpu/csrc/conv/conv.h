/* Sizes shared by the implicit-GEMM convolution kernels.

   A group's weights are a matrix with a row for each filter, and a column, or term, for each channel and tap. */
#pragma once
#include "conv/implicit_gemm.h"
#include "gemm/microkernel.h"

enum { BLOCK_PIXELS = 256 };

typedef struct {
  const Window *w;
  int64_t channels, filters, taps, terms; /* of one group */
  int64_t tasks;
} Sizes;

static Sizes group_sizes(const Call *call, const Window *w) {
  Sizes s = {.w = w, .channels = w->channels / w->groups, .filters = w->filters / w->groups, .taps = volume(w->kernel)};
  s.terms = s.channels * s.taps;
  s.tasks = task_count(call, volume(w->output) * w->groups * ceil_div(s.filters, LANES) * (s.terms + 4) / 2);
  return s;
}

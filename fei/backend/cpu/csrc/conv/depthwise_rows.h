/* Border handling for depthwise convolution, which does too little arithmetic to justify a padded copy. Each line is
   split into segments whose windows have the same taps inside the image. Offsets and steps count floats.

   In the backward pass, the target is dx and the source is dy. */
#pragma once
#include "conv/window.h"

enum { SEGMENT_PIXELS = 32 };

/* One line of the window that is inside the source. */
typedef struct {
  int64_t source, weights;
} Row;

/* A segment's offsets are those of its first pixel and tap, in any line. In the backward pass its pixels are a stride
   apart, since only those are reached by the same taps. */
typedef struct {
  int64_t target, pixels, source, weights, taps;
} Segment;

typedef struct {
  const Window *w;
  bool backward;
  const int64_t *source, *target;   /* their sizes */
  int64_t source_step, target_step; /* from pixel to pixel */
  int64_t tap_step, weight_step;    /* from tap to tap */
  int64_t phases, count;            /* in a line: sets of pixels that are a stride apart, and segments */
  Segment *segments;
} Lines;

static Lines new_lines(const Window *w, bool backward) {
  const int64_t one = w->filters, stride = w->stride[WIDTH], dilation = w->dilation[WIDTH];
  if (!backward) return (Lines){w, false, w->input, w->output, stride * one, one, dilation * one, one, 1};
  int64_t period = 1; /* of the taps that reach one pixel */
  while (period * dilation % stride) period++;
  const int64_t columns = period * dilation / stride;
  return (Lines){w, true, w->output, w->input, one, stride * one, -columns * one, period * one, stride};
}

INLINE int64_t line_count(const Lines *l) { return l->target[0] * l->target[1] * l->target[2]; }
INLINE int64_t row_table_size(const Window *w) { return padded_stride(2 * w->kernel[1] * w->kernel[2]); }

/* In each phase, every tap enters the image once and leaves it once. */
INLINE int64_t segment_table_size(const Lines *l) {
  const int64_t count = l->phases * (2 * l->w->kernel[WIDTH] + 2) + l->target[WIDTH] / SEGMENT_PIXELS;
  return padded_stride(count * sizeof(Segment) / sizeof(int64_t));
}

/* Finds the source's position under a tap. False if the tap falls outside the source, or between its positions. */
INLINE bool find_source(const Lines *l, int axis, int64_t target, int64_t tap, int64_t *source) {
  const int64_t shift = tap * l->w->dilation[axis] - l->w->pad[axis], stride = l->w->stride[axis];
  *source = l->backward ? target - shift : target * stride + shift;
  if (l->backward && stride > 1) {
    if (*source % stride) return false;
    *source /= stride;
  }
  return *source >= 0 && *source < l->source[axis];
}

static void list_segments(Lines *l) {
  const int64_t one = l->w->filters;
  for (int64_t phase = 0; phase < l->phases; phase++) {
    Segment *last = NULL;
    for (int64_t pixel = phase; pixel < l->target[WIDTH]; pixel += l->phases) {
      Segment next = {pixel * one, 1};
      for (int64_t tap = 0, column; !WIDE && tap < l->w->kernel[WIDTH]; tap++) /* WIDE kernels need no such splits */
        if (find_source(l, WIDTH, pixel, tap, &column) && !next.taps++)
          next.source = column * one, next.weights = tap * one;
      if (last && last->taps == next.taps && last->weights == next.weights && last->pixels < SEGMENT_PIXELS)
        last->pixels++;
      else *(last = l->segments + l->count++) = next;
    }
  }
}

/* Lists the rows of one line's windows, and returns the end of the list. */
static const Row *list_rows(const Lines *l, int64_t line, Row *rows) {
  const Window *w = l->w;
  const int64_t plane = line / l->target[2], image = plane / l->target[1];
  for (int64_t i = 0, z; i < w->kernel[1]; i++) {
    if (!find_source(l, 1, plane % l->target[1], i, &z)) continue;
    for (int64_t j = 0, y; j < w->kernel[2]; j++) {
      if (!find_source(l, 2, line % l->target[2], j, &y)) continue;
      *rows++ = (Row){pixel_index(l->source, (int64_t[]){image, z, y, 0}) * w->filters,
                      pixel_index(w->kernel, (int64_t[]){0, i, j, 0}) * w->filters};
    }
  }
  return rows;
}

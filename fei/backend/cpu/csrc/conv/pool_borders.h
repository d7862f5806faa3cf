/* Border handling for pooling, which does too little arithmetic to justify a padded copy. It reads the image in place,
   in spans of outputs whose windows have the same taps inside it. */
#pragma once
#include "conv/window.h"

enum {
  SPAN_PIXELS = 64,
  TILE = 4, /* pixels worked on side by side, to hide the latency of each step */
};

/* Pixel i reads from input[i] on, and its result belongs at output[i]. The last one is repeated to fill a tile. */
typedef struct {
  int64_t pixels, input[SPAN_PIXELS], output[SPAN_PIXELS];
  int64_t count, *taps; /* the distance of each tap from the first */
} Span;

typedef void Operation(const void *data, const Span *span);

INLINE int64_t span_table_size(const Window *w) { return padded_stride(volume(w->kernel)); }

/* Lists the taps of the window at `at` that are inside the image. Returns the first one's distance from the origin. */
static int64_t list_taps(const Window *w, const int64_t at[AXES], Span *span) {
  Box inside = box_of(w->kernel);
  for (int axis = 1; axis < AXES; axis++) {
    int64_t start = origin(w, axis, at[axis]), room = w->input[axis] - start, dilation = w->dilation[axis];
    if (start < 0) inside.first[axis] = ceil_div(-start, dilation);
    if (room <= reach(w, axis)) inside.end[axis] = ceil_div(max(room, 0), dilation);
  }
  int64_t count = 0, first = 0;
  FOR_EACH_LINE(tap, inside) {
    int64_t line = (tap[1] * w->dilation[1] * w->input[2] + tap[2] * w->dilation[2]) * w->input[WIDTH];
    for (tap[WIDTH] = inside.first[WIDTH]; tap[WIDTH] < inside.end[WIDTH]; tap[WIDTH]++) {
      int64_t distance = (line + tap[WIDTH] * w->dilation[WIDTH]) * w->channels;
      if (!count) first = distance;
      span->taps[count++] = distance - first;
    }
  }
  span->count = count;
  return first;
}

/* The outputs in `region` must all have the same taps inside the image. */
static void visit_region(const Window *w, const Box *region, Span *span, Operation *operation, const void *data) {
  const int64_t first_tap = list_taps(w, region->first, span), width = length(region, WIDTH);
  const int64_t channels = span->count ? w->channels : 0; /* so that a window without taps points into the image too */
  const int64_t input_step = w->stride[WIDTH] * channels, output_step = w->channels;
  int64_t count = 0;
  span->pixels = SPAN_PIXELS;
  FOR_EACH_LINE(at, *region) {
    const int64_t start[AXES] = {at[0], origin(w, 1, at[1]), origin(w, 2, at[2]), origin(w, WIDTH, at[WIDTH])};
    int64_t input = pixel_index(w->input, start) * channels + first_tap;
    int64_t output = pixel_index(w->output, at) * output_step;
    for (int64_t i = 0; i < width; i++, input += input_step, output += output_step) {
      span->input[count] = input, span->output[count] = output;
      if (++count == SPAN_PIXELS) operation(data, span), count = 0;
    }
  }
  if (!count) return;
  const int64_t last_input = span->input[count - 1], last_output = span->output[count - 1];
  for (int64_t i = count; i < round_up(count, TILE); i++) span->input[i] = last_input, span->output[i] = last_output;
  span->pixels = count;
  operation(data, span);
}

/* Where the run of outputs that starts at `first` ends: a window that crosses a border is a run by itself. */
static int64_t run_end(const Window *w, int axis, int64_t first, int64_t limit) {
  if (first + 1 >= limit || origin(w, axis, first) < 0) return min(first + 1, limit);
  return clamp(first_output(w, axis, w->input[axis] - reach(w, axis)), first + 1, limit);
}

#define FOR_EACH_RUN(w, region, box, axis)                                                                   \
  for (region.first[axis] = (box)->first[axis];                                                              \
       region.end[axis] = run_end(w, axis, region.first[axis], (box)->end[axis]), length(&region, axis) > 0; \
       region.first[axis] = region.end[axis])

/* Calls operation(data, span) until each of the outputs has been in one span. `table` has span_table_size entries. */
static void visit_spans(const Window *w, const Box *outputs, int64_t *table, Operation *operation, const void *data) {
  Span span;
  span.taps = table;
  Box region = *outputs;
  FOR_EACH_RUN(w, region, outputs, 1)
    FOR_EACH_RUN(w, region, outputs, 2)
      FOR_EACH_RUN(w, region, outputs, WIDTH) visit_region(w, &region, &span, operation, data);
}

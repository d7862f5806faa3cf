/* Sliding-window geometry over channels-last images, and their division into blocks of pixels.

   Positions have four axes: image, depth, height and width. The window's size is 1 on the first, and on any spatial
   axis that the images lack. */
#pragma once
#include "simd/prefetch.h"
#include "simd/copy.h"

enum { AXES = 4, WIDTH = 3 };

typedef struct {
  int64_t input[AXES], output[AXES], kernel[AXES], stride[AXES], pad[AXES], dilation[AXES]; /* leading pad */
  int64_t channels, filters, groups, bias;
  Bounds bounds;
} Window;

/* The positions from `first` up to `end`. */
typedef struct {
  int64_t first[AXES], end[AXES];
} Box;

/* Cuts a grid into boxes that are each one run of pixels in memory. */
typedef struct {
  const int64_t *grid;
  int64_t size[AXES], count;
} Blocks;

/* Runs the next statement for each line of a box, with `at` as the line's first position. */
#define FOR_EACH_LINE(at, box)                                                                       \
  for (int64_t at[AXES] = {(box).first[0], 0, 0, (box).first[WIDTH]}; at[0] < (box).end[0]; at[0]++) \
    for (at[1] = (box).first[1]; at[1] < (box).end[1]; at[1]++)                                      \
      for (at[2] = (box).first[2]; at[2] < (box).end[2]; at[2]++)

INLINE int64_t volume(const int64_t size[AXES]) { return size[0] * size[1] * size[2] * size[3]; }
INLINE int64_t length(const Box *box, int axis) { return box->end[axis] - box->first[axis]; }
INLINE int64_t pixels_in(const Box *box) { return length(box, 0) * length(box, 1) * length(box, 2) * length(box, 3); }
INLINE Box box_of(const int64_t size[AXES]) { return (Box){{0}, {size[0], size[1], size[2], size[3]}}; }

INLINE int64_t pixel_index(const int64_t size[AXES], const int64_t at[AXES]) {
  return ((at[0] * size[1] + at[1]) * size[2] + at[2]) * size[3] + at[3];
}

/* The distance from the window's first tap to its last. */
INLINE int64_t reach(const Window *w, int axis) { return (w->kernel[axis] - 1) * w->dilation[axis]; }

/* The input position under the first tap. It is negative in the leading padding. */
INLINE int64_t origin(const Window *w, int axis, int64_t output) { return output * w->stride[axis] - w->pad[axis]; }

/* The first output whose origin is at least `input`, or the number of outputs if none is. */
INLINE int64_t first_output(const Window *w, int axis, int64_t input) {
  return min(ceil_div(max(input + w->pad[axis], 0), w->stride[axis]), w->output[axis]);
}

/* The outputs that have some tap from `taps` inside `inputs`, and with dilation perhaps a few more. */
INLINE Box outputs_touching(const Window *w, const Box *inputs, const Box *taps) {
  Box outputs;
  for (int axis = 0; axis < AXES; axis++) {
    outputs.first[axis] = first_output(w, axis, inputs->first[axis] - (taps->end[axis] - 1) * w->dilation[axis]);
    outputs.end[axis] = first_output(w, axis, inputs->end[axis] - taps->first[axis] * w->dilation[axis]);
  }
  return outputs;
}

/* The inputs under some outputs, padding included. */
INLINE Box inputs_under(const Window *w, const Box *outputs) {
  Box inputs;
  for (int axis = 0; axis < AXES; axis++) {
    inputs.first[axis] = origin(w, axis, outputs->first[axis]);
    inputs.end[axis] = origin(w, axis, outputs->end[axis] - 1) + reach(w, axis) + 1;
  }
  return inputs;
}

/* Plans the prefetch of a box of pixels, unless they are far apart in memory. */
static __attribute__((unused)) Prefetch prefetch_box(const float *images, const int64_t size[AXES], int64_t channels,
                                                     const Box *box, int64_t rounds) {
  int64_t first[AXES], last[AXES];
  for (int axis = 0; axis < AXES; axis++) {
    first[axis] = max(box->first[axis], 0), last[axis] = min(box->end[axis], size[axis]) - 1;
    if (last[axis] < first[axis]) return (Prefetch){0};
  }
  const int64_t start = pixel_index(size, first), pixels = pixel_index(size, last) + 1 - start;
  if (pixels > 2 * pixels_in(box)) return (Prefetch){0};
  return plan_prefetch(images + start * channels, pixels, channels, channels, max(rounds, 1));
}

/* With unit strides, the input gradient is a convolution of dy by this window, with the taps in reverse order. */
INLINE Window reversed(const Window *w) {
  Window reverse = *w;
  for (int axis = 0; axis < AXES; axis++) {
    reverse.input[axis] = w->output[axis];
    reverse.output[axis] = w->input[axis];
    reverse.pad[axis] = reach(w, axis) - w->pad[axis];
  }
  reverse.channels = w->filters;
  reverse.filters = w->channels;
  return reverse;
}

/* Blocks of at most `pixels`, or fewer down to `min_count` if that gives each task several. The grid is not empty. */
static Blocks plan_blocks(const int64_t grid[AXES], int64_t pixels, int64_t min_count, int64_t tasks) {
  Blocks blocks = {.grid = grid, .count = 1};
  if (tasks > 1) pixels = min(pixels, max(volume(grid) / (8 * tasks), min_count));
  for (int axis = WIDTH; axis >= 0; axis--) {
    blocks.size[axis] = even_size(grid[axis], max(pixels, 1));
    blocks.count *= ceil_div(grid[axis], blocks.size[axis]);
    pixels /= grid[axis];
  }
  return blocks;
}

/* The box of block `index`, which wraps around after the last block. */
static Box block_at(const Blocks *blocks, int64_t index) {
  Box box;
  for (int axis = WIDTH; axis >= 0; axis--) {
    int64_t count = ceil_div(blocks->grid[axis], blocks->size[axis]);
    box.first[axis] = index % count * blocks->size[axis];
    box.end[axis] = min(box.first[axis] + blocks->size[axis], blocks->grid[axis]);
    index /= count;
  }
  return box;
}

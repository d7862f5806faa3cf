/* Indirect im2col for implicit GEMM. Offset tables address the pixels under each window, so the im2col matrix is never
   built. To avoid border tests they point into a padded copy of one cache-sized block. */
#pragma once
#include "conv/window.h"

/* Reads the inputs of a block of outputs: pixel i's tap t is at read_block(...) + pixels[i] + taps[t]. */
typedef struct {
  const Window *w;
  Blocks blocks;
  int64_t step[AXES]; /* strides of the copy, or of the input if that can be read in place */
  int64_t copy_size;  /* zero if it can */
  int64_t *pixels, *taps;
} Im2col;

/* With `copies`, blocks are copied even if they have no padding. */
static Im2col plan_im2col(const Window *w, Blocks blocks, bool copies) {
  Im2col im2col = {.w = w, .blocks = blocks};
  for (int axis = 0; axis < AXES; axis++)
    copies |= w->pad[axis] > 0 || origin(w, axis, w->output[axis] - 1) + reach(w, axis) >= w->input[axis];
  int64_t step = w->channels;
  if (copies && step % (4 * LINE) == 0) step += LINE; /* or one channel of all pixels would share a few cache sets */
  for (int axis = WIDTH; axis >= 0; axis--) {
    im2col.step[axis] = step;
    step *= copies ? (blocks.size[axis] - 1) * w->stride[axis] + reach(w, axis) + 1 : w->input[axis];
  }
  im2col.copy_size = copies ? padded_stride(step) : 0;
  return im2col;
}

INLINE int64_t im2col_table_size(const Im2col *r) { return volume(r->blocks.size) + volume(r->w->kernel); }

static int64_t *list_offsets(int64_t *table, const int64_t size[AXES], const int64_t spacing[AXES],
                             const int64_t step[AXES]) {
  FOR_EACH_LINE(at, box_of(size)) {
    int64_t line = at[0] * spacing[0] * step[0] + at[1] * spacing[1] * step[1] + at[2] * spacing[2] * step[2];
    for (int64_t i = 0; i < size[WIDTH]; i++) *table++ = line + i * spacing[WIDTH] * step[WIDTH];
  }
  return table;
}

/* Returns the end of the memory that it used. */
static int64_t *fill_im2col(Im2col *im2col, int64_t *memory) {
  im2col->pixels = memory;
  im2col->taps = list_offsets(im2col->pixels, im2col->blocks.size, im2col->w->stride, im2col->step);
  return list_offsets(im2col->taps, im2col->w->kernel, im2col->w->dilation, im2col->step);
}

static const float *read_block(const Im2col *im2col, const float *x, const Box *block, float *padded) {
  const Window *w = im2col->w;
  const int64_t *step = im2col->step, channels = w->channels;
  const Box box = inputs_under(w, block);
  if (!im2col->copy_size) return x + pixel_index(w->input, box.first) * channels;

  const int64_t width = length(&box, WIDTH), before = clamp(-box.first[WIDTH], 0, width);
  const int64_t inside = clamp(w->input[WIDTH] - box.first[WIDTH], before, width) - before;
  FOR_EACH_LINE(at, box) {
    float *line = padded;
    for (int axis = 0; axis < WIDTH; axis++) line += (at[axis] - box.first[axis]) * step[axis];
    if (!inside || at[1] < 0 || at[1] >= w->input[1] || at[2] < 0 || at[2] >= w->input[2]) {
      clear(line, width * step[WIDTH]);
      continue;
    }
    const float *from = x + (pixel_index(w->input, at) + before) * channels;
    float *to = line + before * step[WIDTH];
    clear(line, before * step[WIDTH]);
    copy_matrix(to, step[WIDTH], from, channels, inside, channels);
    clear(to + inside * step[WIDTH], (width - before - inside) * step[WIDTH]);
  }
  return padded;
}

/* Plans the prefetch of a block's inputs and outputs. */
static void plan_next(Prefetch prefetch[2], const Im2col *im2col, const float *x, const float *y, int64_t index,
                      int64_t rounds) {
  const Window *w = im2col->w;
  const Box outputs = block_at(&im2col->blocks, index), inputs = inputs_under(w, &outputs);
  prefetch[0] = prefetch_box(x, w->input, w->channels, &inputs, rounds);
  prefetch[1] = prefetch_box(y, w->output, w->filters, &outputs, rounds);
}

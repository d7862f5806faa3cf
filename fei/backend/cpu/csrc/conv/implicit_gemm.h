/* How convolutions reach the pixels under their window without testing for borders: through tables of offsets into a
   padded copy of one block at a time, which stays in the cache. */
#pragma once
#include "conv/window.h"

/* Reads the inputs of a block of outputs: pixel i's tap t is at read_block(...) + pixels[i] + taps[t]. */
typedef struct {
  const Window *w;
  Blocks blocks;
  int64_t step[AXES]; /* strides of the copy, or of the input if that can be read in place */
  int64_t copy_size;  /* zero if it can */
  int64_t *pixels, *taps;
} Reader;

static Reader plan_reader(const Window *w, Blocks blocks) {
  Reader reader = {.w = w, .blocks = blocks};
  bool copies = false;
  for (int axis = 0; axis < AXES; axis++)
    copies |= w->pad[axis] > 0 || origin(w, axis, w->output[axis] - 1) + reach(w, axis) >= w->input[axis];
  int64_t step = w->channels;
  if (copies && step % (4 * LINE) == 0) step += LINE; /* or one channel of all pixels would share a few cache sets */
  for (int axis = WIDTH; axis >= 0; axis--) {
    reader.step[axis] = step;
    step *= copies ? (blocks.size[axis] - 1) * w->stride[axis] + reach(w, axis) + 1 : w->input[axis];
  }
  reader.copy_size = copies ? apart(step) : 0;
  return reader;
}

INLINE int64_t reader_table_size(const Reader *r) { return volume(r->blocks.size) + volume(r->w->kernel); }

static int64_t *list_offsets(int64_t *table, const int64_t size[AXES], const int64_t spacing[AXES],
                             const int64_t step[AXES]) {
  FOR_EACH_LINE(at, box_of(size)) {
    int64_t line = at[0] * spacing[0] * step[0] + at[1] * spacing[1] * step[1] + at[2] * spacing[2] * step[2];
    for (int64_t i = 0; i < size[WIDTH]; i++) *table++ = line + i * spacing[WIDTH] * step[WIDTH];
  }
  return table;
}

/* Returns the end of the memory that it used. */
static int64_t *fill_reader(Reader *reader, int64_t *memory) {
  reader->pixels = memory;
  reader->taps = list_offsets(reader->pixels, reader->blocks.size, reader->w->stride, reader->step);
  return list_offsets(reader->taps, reader->w->kernel, reader->w->dilation, reader->step);
}

static const float *read_block(const Reader *reader, const float *x, const Box *block, float *padded) {
  const Window *w = reader->w;
  const int64_t *step = reader->step, channels = w->channels;
  const Box box = inputs_under(w, block);
  if (!reader->copy_size) return x + pixel_index(w->input, box.first) * channels;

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

/* Plans to fetch the inputs and the outputs of a block. */
static void look_ahead(Ahead ahead[2], const Reader *reader, const float *x, const float *y, int64_t index,
                       int64_t rounds) {
  const Window *w = reader->w;
  const Box outputs = block_at(&reader->blocks, index), inputs = inputs_under(w, &outputs);
  ahead[0] = box_ahead(x, w->input, w->channels, &inputs, rounds);
  ahead[1] = box_ahead(y, w->output, w->filters, &outputs, rounds);
}

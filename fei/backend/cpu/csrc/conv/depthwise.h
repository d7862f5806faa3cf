/* Direct depthwise convolution and its gradients. The SIMD lanes are filters, and the weights are packed as one row per
   tap. With a channel multiplier above 1, the channels are first repeated.

   depthwise.c and depthwise_wide.c each add a microkernel to this driver. They define WIDE before they include it. */
#pragma once
#include "conv/depthwise_rows.h"
#include "runtime/work_stealing.h"

enum {
  CACHED_BYTES = 4 << 20, /* below this, prefetching in every tap block costs more than it saves */
  CHUNK_FLOATS = 8192,    /* of the target: a chunk of segments is worked on while the next is prefetched */
  SUMMED_SEGMENTS = 64,   /* blocked summation limits the weight gradient's rounding error */
};

/* Prefetch addresses, which advance by their paces, in bytes, for each vector of each pixel. All 0 for none. */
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
  const float *source, *start; /* the bias, or the partial sums of earlier tap blocks */
  int64_t start_step;
  float *target, *weights; /* the weight gradient reads dy as its target, and adds to the weights */
  Cursors cursors;
} TapBlock;

typedef struct {
  Lines lines;
  int64_t filters, taps, repeats, tasks, chunk, chunks;
  const float *source;
  float *target, *bias, *packed, *repeated;
  int64_t *row_tables;
  WorkQueue *queue;
} Depthwise;

/* Applies the rows of taps from `rows` to `end` to a segment, whose target is in `p`. */
static void run_segment(const Depthwise *d, TapBlock *p, const Segment *segment, const Row *rows, const Row *end,
                        float *weights, bool gradient);

/* How many times run_segment passes over its target. */
static int64_t pass_count(const Window *w);

/* Allocates the scratch memory, with `sets` arrays the size of the weights. The target must not be empty. */
static bool start(Call *call, Depthwise *d, bool backward, int64_t sets) {
  const Window *w = (const Window *)call->params;
  *d = (Depthwise){new_lines(w, backward), w->filters, volume(w->kernel), w->filters / w->channels};
  Lines *l = &d->lines;
  d->tasks = task_count(call, volume(w->output) * ceil_div(w->filters, LANES) * d->taps);
  const int64_t packed_size = sets * padded_stride(d->taps * w->filters), bias_size = round_up(w->filters, LINE);
  const int64_t repeated_size = d->repeats > 1 ? volume(w->input) * w->filters : 0;
  const Scratch scratch = get_scratch(call, segment_table_size(l) + d->tasks * row_table_size(w),
                                      bias_size + packed_size + repeated_size);
  if (!scratch.floats) return false;
  l->segments = (Segment *)scratch.tables, d->row_tables = scratch.tables + segment_table_size(l);
  d->bias = scratch.floats, d->packed = d->bias + bias_size, d->repeated = d->packed + packed_size;
  d->source = call->in[0];
  list_segments(l);
  const int64_t segments = line_count(l) * l->count, line_floats = l->target[WIDTH] * w->filters;
  d->chunk = clamp(CHUNK_FLOATS * l->count / line_floats, 1, min(SUMMED_SEGMENTS, ceil_div(segments, 4 * d->tasks)));
  if (d->chunk > l->count || (line_floats <= 4 * CHUNK_FLOATS && line_count(l) >= 4 * d->tasks))
    d->chunk = round_up(d->chunk, l->count); /* whole lines */
  d->chunks = ceil_div(segments, d->chunk);
  return true;
}

static void repeat_task(const void *data, int64_t task, int64_t tasks) {
  const Depthwise *d = data;
  FOR_SHARD(i, volume(d->lines.w->input) * d->lines.w->channels, task, tasks)
    for (int64_t r = 0; r < d->repeats; r++) d->repeated[i * d->repeats + r] = d->source[i];
}

static void repeat_channels(Call *call, Depthwise *d) {
  if (d->repeats == 1) return;
  call->parallel(call, repeat_task, d, d->tasks);
  d->source = d->repeated;
}

/* Estimates where the chunk after `chunk` starts in both images, since chunks advance at a constant rate. The source is
   needed half a window earlier. */
static Cursors cursors_after(const Depthwise *d, int64_t chunk) {
  const Lines *l = &d->lines;
  const Window *w = l->w;
  const int64_t pixel = d->filters * sizeof(float), lead = ceil_div(reach(w, 2), 2) * l->source[WIDTH] * pixel;
  const double source = volume(l->source) * pixel, target = volume(l->target) * pixel;
  const double done = (chunk + 1.0) * d->chunk / (line_count(l) * l->count);
  if (pass_count(w) > 1 && source + target < CACHED_BYTES) return (Cursors){0};
  const double steps = volume(l->target) * ceil_div(d->filters, LANES) * pass_count(w);
  return (Cursors){(uintptr_t)d->source + (int64_t)(source * done) + lead,
                   (uintptr_t)d->target + (int64_t)(target * done), source / steps + 0.9, target / steps + 0.9};
}

static void run_chunk(const Depthwise *d, int64_t chunk, int64_t task, float *weights, bool gradient) {
  const Lines *l = &d->lines;
  Row *rows = (Row *)(d->row_tables + task * row_table_size(l->w));
  TapBlock block = {.lines = l, .cursors = cursors_after(d, chunk)};
  int64_t line = chunk * d->chunk / l->count, index = chunk * d->chunk % l->count;
  for (int64_t remaining = d->chunk; remaining && line < line_count(l); line++, index = 0) {
    const Row *end = list_rows(l, line, rows);
    for (; remaining && index < l->count; remaining--, index++) {
      block.target = d->target + line * l->target[WIDTH] * d->filters + l->segments[index].target;
      block.pixels = l->segments[index].pixels, block.start = d->bias, block.start_step = 0;
      run_segment(d, &block, l->segments + index, rows, end, weights, gradient);
      if (!gradient) clip_row(block.target, block.pixels * d->filters, bounds_if(&l->w->bounds, true));
    }
  }
}

/* The forward pass, and the input gradient. */

static void filter_task(const void *data, int64_t task, int64_t tasks) {
  const Depthwise *d = data;
  FOR_QUEUE(chunk, d->queue, task, tasks) run_chunk(d, chunk, task, d->packed, false);
}

static void filter_image(Call *call, Depthwise *d, float *target) {
  WorkQueue queue = {d->chunks};
  d->queue = &queue, d->target = target;
  if (d->lines.w->bias) copy(d->bias, call->in[2], d->filters);
  else clear(d->bias, d->filters);
  transpose_matrix(d->packed, d->filters, call->in[1], d->taps, d->filters, d->taps);
  call->parallel(call, filter_task, d, d->tasks);
}

static void forward(Call *call) {
  const Window *w = (const Window *)call->params;
  Depthwise d;
  if (!volume(w->output) || !start(call, &d, false, 1)) return;
  repeat_channels(call, &d);
  filter_image(call, &d, call->out[0]);
}

static void fold_task(const void *data, int64_t task, int64_t tasks) {
  const Depthwise *d = data;
  FOR_SHARD(i, volume(d->lines.w->input) * d->lines.w->channels, task, tasks) {
    float sum = 0;
    for (int64_t r = 0; r < d->repeats; r++) sum += d->repeated[i * d->repeats + r];
    d->target[i] = sum;
  }
}

static void input_grad(Call *call) {
  const Window *w = (const Window *)call->params;
  Depthwise d;
  if (!volume(w->input) || !start(call, &d, true, 1)) return;
  filter_image(call, &d, d.repeats > 1 ? d.repeated : call->out[0]);
  d.target = call->out[0];
  if (d.repeats > 1) call->parallel(call, fold_task, &d, d.tasks);
}

/* The weight gradient: each task has its own sums, which are added in order. */

static void sum_task(const void *data, int64_t task, int64_t tasks) {
  const Depthwise *d = data;
  const int64_t size = d->taps * d->filters, end = shard(d->chunks, task + 1, tasks);
  float *totals = d->packed + 2 * task * padded_stride(size), *partial = totals + padded_stride(size);
  clear(totals, size);
  for (int64_t chunk = shard(d->chunks, task, tasks); chunk < end;) {
    clear(partial, size);
    for (const int64_t last = min(chunk + ceil_div(SUMMED_SEGMENTS, d->chunk), end); chunk < last; chunk++)
      run_chunk(d, chunk, task, partial, true);
    add_to(totals, partial, size);
  }
}

static void weight_grad(Call *call) {
  const Window *w = (const Window *)call->params;
  const int64_t size = volume(w->kernel) * w->filters;
  Depthwise d;
  if (!volume(w->output)) {
    clear(call->out[0], size);
  } else if (start(call, &d, false, 2 * call->threads)) {
    repeat_channels(call, &d);
    d.target = (float *)call->in[1];
    call->parallel(call, sum_task, &d, d.tasks);
    for (int64_t task = 1; task < d.tasks; task++) add_to(d.packed, d.packed + 2 * task * padded_stride(size), size);
    transpose_matrix(call->out[0], d.taps, d.packed, w->filters, d.taps, w->filters);
  }
}

/* Dense and grouped convolution and its gradients, by implicit GEMM. The forward pass is in this file. */
#include "conv/input_grad.h"
#include "conv/weight_grad.h"

/* The forward pass: a row for each output pixel, and a column for each filter. */

typedef struct {
  Sizes s;
  Im2col im2col;
  bool backward; /* the weights belong to the reversed window */
  const float *x, *weights, *bias;
  float *y, *packed, *copies;
  int64_t *terms, *y_rows;
} Forward;

static float *packed_panel(const Forward *f, int64_t group, Panel panel) {
  return f->packed + (group * round_up(f->s.filters, LANES) + panel.first) * f->s.terms;
}

static void pack_task(const void *data, int64_t task, int64_t tasks) {
  const Forward *f = data;
  const Sizes s = f->s;
  const int64_t first = shard(s.channels, task, tasks), end = shard(s.channels, task + 1, tasks);
  for (int64_t group = 0; group < s.w->groups; group++) {
    const float *weights = f->weights + group * s.filters * s.terms;
    for (int64_t index = 0; index < panel_count(s.filters); index++) {
      Panel panel = panel_at(s.filters, index);
      float *packed = packed_panel(f, group, panel);
      if (f->backward) { /* stored as (channel, filter, tap), in this window's terms */
        for (int64_t c = first; c < end; c++) {
          const float *from = weights + (c * s.filters + panel.first) * s.taps;
          transpose_matrix(packed + c * s.taps * panel.width, panel.width, from, s.taps, panel.columns, s.taps);
        }
      } else {
        const float *from = weights + panel.first * s.terms + first * s.taps;
        float *to = packed + first * s.taps * panel.width;
        transpose_matrix(to, panel.width, from, s.terms, panel.columns, (end - first) * s.taps);
      }
    }
  }
}

/* Partial vector stores are slow, which matters when k is small. If c has no other columns, full vectors may spill into
   the next rows, which are overwritten later. */
static void gemm_overlapping(Gemm p) {
  const int64_t exact = min(ceil_div(p.b_stride - p.columns, p.columns), p.rows);
  float bias[PANEL] = {0};
  if (p.bias) copy(bias, p.bias, p.columns);
  Gemm wide = p;
  wide.columns = p.b_stride, wide.rows -= exact, wide.bias = bias;
  gemm_panel(&wide);
  p.a_rows += wide.rows, p.c_rows += wide.rows, p.rows = exact;
  gemm_panel(&p);
}

static void forward_task(const void *data, int64_t task, int64_t tasks) {
  const Forward *f = data;
  const Sizes s = f->s;
  const int64_t panels = panel_count(s.filters), per_block = s.w->groups * panels;
  const int64_t total = f->im2col.blocks.count * per_block, end = shard(total, task + 1, tasks);
  Gemm p = {.a_rows = f->im2col.pixels, .a_steps = f->terms, .c_rows = f->y_rows, .depth = s.terms};
  Prefetch prefetch[2];
  p.bounds = bounds_if(&s.w->bounds, true), p.prefetch = prefetch;
  for (int64_t item = shard(total, task, tasks); item < end;) {
    Box block = block_at(&f->im2col.blocks, item / per_block);
    const float *x = read_block(&f->im2col, f->x, &block, f->copies + task * f->im2col.copy_size);
    p.rows = pixels_in(&block);
    plan_next(prefetch, &f->im2col, f->x, f->y, item / per_block + 1, per_block * ceil_div(p.rows, MAX_TILE_ROWS));
    do {
      int64_t group = item % per_block / panels;
      Panel panel = panel_at(s.filters, item % panels);
      int64_t filter = group * s.filters + panel.first;
      p.a = x + group * s.channels;
      p.b = packed_panel(f, group, panel), p.b_stride = panel.width, p.columns = panel.columns;
      p.c = f->y + pixel_index(s.w->output, block.first) * s.w->filters + filter;
      p.bias = f->bias ? f->bias + filter : NULL;
      if (per_block == 1 && s.filters % LANES && s.terms <= K_BLOCK) gemm_overlapping(p);
      else gemm_panel(&p);
    } while (++item < end && item % per_block);
  }
}

static void convolve(Call *call, const Window *w, bool backward) {
  if (!volume(w->output) || !w->filters) return;
  const Sizes s = group_sizes(call, w);
  Forward f = {.s = s, .backward = backward, .x = call->in[0], .weights = call->in[1], .y = call->out[0]};
  f.bias = w->bias ? call->in[2] : NULL;
  f.im2col = plan_im2col(w, plan_blocks(w->output, BLOCK_PIXELS, 64, s.tasks), false);
  const int64_t pixels = volume(f.im2col.blocks.size);
  const int64_t packed_size = round_up(w->groups * round_up(s.filters, LANES) * s.terms, LINE);
  Scratch scratch = get_scratch(call, im2col_table_size(&f.im2col) + s.terms + pixels,
                                packed_size + s.tasks * f.im2col.copy_size);
  if (!scratch.floats) return;
  f.packed = scratch.floats, f.copies = f.packed + packed_size;
  f.terms = fill_im2col(&f.im2col, scratch.tables), f.y_rows = f.terms + s.terms;
  for (int64_t c = 0; c < s.channels; c++)
    for (int64_t t = 0; t < s.taps; t++) f.terms[c * s.taps + t] = c + f.im2col.taps[backward ? s.taps - 1 - t : t];
  fill_offsets(f.y_rows, pixels, w->filters);
  call->parallel(call, pack_task, &f, task_count(call, packed_size / 2));
  call->parallel(call, forward_task, &f, s.tasks);
}

void conv_forward(Call *call) { convolve(call, (const Window *)call->params, false); }

void conv_input_grad(Call *call) {
  enum { STORE_COST = 12 }; /* of adding a vector to memory, in multiplications */
  const Window *w = (const Window *)call->params, reverse = reversed(w);
  if (!volume(w->input) || !w->channels) return;
  const Sizes s = group_sizes(call, w);
  const int64_t run = w->groups == 1 && w->dilation[WIDTH] == 1 ? w->kernel[WIDTH] : 1;
  const int64_t gather_cost = volume(w->input) * run * ceil_div(s.channels, LANES) * s.filters;
  const int64_t scatter_cost = volume(w->output) * ceil_div(run * s.channels, LANES) * (s.filters + STORE_COST);
  if (volume(w->stride) == 1 && gather_cost <= scatter_cost) convolve(call, &reverse, true);
  else scatter(call, s, run);
}

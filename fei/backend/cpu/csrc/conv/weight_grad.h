/* The convolution's weight gradient by implicit GEMM, with a row per term, a column per filter, and k over pixels.
   Tasks split the pixels (split-K, reduced in a fixed order), and also the terms if pixels are few. */
#pragma once
#include "conv/conv.h"

enum {
  SUMMED_PIXELS = 128,   /* in a block, whose x and dy should stay in the nearest cache */
  CACHED_SUMS = 1 << 17, /* each block reads and writes all the sums, so more than these call for longer blocks */
};

typedef struct {
  Sizes s;
  Im2col im2col;
  int64_t parts, part_size, width; /* width: of a row of sums. Those of one panel of filters are adjacent. */
  const float *x, *dy;
  float *dw, *sums, *copies, *packed;
  int64_t *x_rows, *sum_rows;
} WeightGrad;

static float *sums_of(const WeightGrad *g, int64_t part, int64_t group, int64_t panel) {
  return g->sums + part * g->part_size + (group * panel_count(g->s.filters) + panel) * g->s.terms * g->width;
}

static void weight_task(const void *data, int64_t task, int64_t tasks) {
  const WeightGrad *g = data;
  const Sizes s = g->s;
  const int64_t slices = tasks / g->parts, part = task / slices, slice = task % slices, blocks = g->im2col.blocks.count;
  const int64_t first_row = shard(s.terms, slice, slices), first_block = shard(blocks, part, g->parts);
  const float *dy_end = g->dy + volume(s.w->output) * s.w->filters;
  float *packed = g->packed + task * padded_stride(K_BLOCK * PANEL);
  Gemm p = {.a_rows = g->x_rows + first_row, .a_steps = g->im2col.pixels, .c_rows = g->sum_rows + first_row};
  Prefetch prefetch[2];
  const int64_t products = s.w->groups * panel_count(s.filters);
  p.rows = shard(s.terms, slice + 1, slices) - first_row, p.prefetch = prefetch;
  p.fetch_c = g->part_size > CACHED_SUMS;
  for (int64_t item = first_block; item < shard(blocks, part + 1, g->parts); item++) {
    Box block = block_at(&g->im2col.blocks, item);
    const float *x = read_block(&g->im2col, g->x, &block, g->copies + task * g->im2col.copy_size);
    p.depth = pixels_in(&block);
    p.add = item > first_block;
    plan_next(prefetch, &g->im2col, g->x, g->dy, item + 1, products * ceil_div(p.rows, MAX_TILE_ROWS));
    for (int64_t group = 0; group < s.w->groups; group++) {
      for (int64_t index = 0; index < panel_count(s.filters); index++) {
        Panel panel = panel_at(s.filters, index);
        p.a = x + group * s.channels;
        p.b = g->dy + pixel_index(s.w->output, block.first) * s.w->filters + group * s.filters + panel.first;
        p.b_stride = s.w->filters, p.columns = panel.columns;
        if (worth_packing(p.b_stride, p.rows) || reads_past(&p, dy_end)) pack_b(&p, packed);
        p.c = sums_of(g, part, group, index);
        gemm_panel(&p);
      }
    }
  }
}

static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const WeightGrad *g = data;
  const Sizes s = g->s;
  const int64_t band = 4 * LINE, bands = ceil_div(s.terms, band), panels = panel_count(s.filters);
  FOR_SHARD(item, s.w->groups * panels * bands, task, tasks) {
    const int64_t group = item / bands / panels, index = item / bands % panels;
    const int64_t term = item % bands * band, rows = min(band, s.terms - term);
    const Panel panel = panel_at(s.filters, index);
    float *sums = sums_of(g, 0, group, index) + term * g->width;
    for (int64_t part = 1; part < g->parts; part++)
      add_to(sums, sums_of(g, part, group, index) + term * g->width, rows * g->width);
    float *dw = g->dw + (group * s.filters + panel.first) * s.terms + term;
    transpose_matrix(dw, s.terms, sums, g->width, rows, panel.columns);
  }
}

void conv_weight_grad(Call *call) {
  enum { PART_PIXELS = 512 }; /* the minimum that justifies another set of partial sums */
  const Window *w = (const Window *)call->params;
  const Sizes s = group_sizes(call, w);
  if (!volume(w->output) || !w->filters || !s.terms) {
    clear(call->out[0], w->filters * s.terms);
    return;
  }
  WeightGrad g = {.s = s, .x = call->in[0], .dy = call->in[1], .dw = call->out[0]};
  g.width = even_size(ceil_div(s.filters, LANES), PANEL_VECTORS) * LANES;
  const int64_t slices = ceil_div(s.tasks, clamp(volume(w->output) / PART_PIXELS, 1, s.tasks));
  g.parts = s.tasks / slices;
  g.part_size = padded_stride(w->groups * panel_count(s.filters) * s.terms * g.width);
  const int64_t pixels = g.part_size > CACHED_SUMS ? K_BLOCK : SUMMED_PIXELS;
  /* A tile reads a few channels of every pixel. If those share a few cache sets, many panels repay a padded copy. */
  const bool conflicts = w->channels * w->stride[WIDTH] % (32 * LINE) == 0 && s.filters >= 8 * PANEL;
  g.im2col = plan_im2col(w, plan_blocks(w->output, pixels, pixels / 2, g.parts), conflicts);
  const int64_t tasks = g.parts * slices, sums_size = g.parts * g.part_size;
  Scratch scratch = get_scratch(call, im2col_table_size(&g.im2col) + 2 * s.terms,
                                sums_size + tasks * (g.im2col.copy_size + padded_stride(K_BLOCK * PANEL)));
  if (!scratch.floats) return;
  g.sums = scratch.floats, g.copies = g.sums + sums_size, g.packed = g.copies + tasks * g.im2col.copy_size;
  g.x_rows = fill_im2col(&g.im2col, scratch.tables), g.sum_rows = g.x_rows + s.terms;
  /* Channels vary fastest, so that the rows of a tile read the same cache line. */
  for (int64_t t = 0; t < s.taps; t++) {
    for (int64_t c = 0; c < s.channels; c++) {
      g.x_rows[t * s.channels + c] = g.im2col.taps[t] + c;
      g.sum_rows[t * s.channels + c] = (c * s.taps + t) * g.width;
    }
  }
  call->parallel(call, weight_task, &g, tasks);
  call->parallel(call, merge_task, &g, task_count(call, sums_size / 4));
}

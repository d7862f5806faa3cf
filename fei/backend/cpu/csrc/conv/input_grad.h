/* The convolution's input gradient by GEMM and scatter-add (col2im). A run of taps along the width is contiguous in dx,
   so it forms one GEMM row, which fills the vectors however few the channels. Each task owns whole blocks of dx, and
   accumulates them in a buffer with margins for the runs that cross its edge. */
#pragma once
#include "conv/conv.h"

typedef struct {
  Sizes s;
  Blocks blocks;
  int64_t run, columns; /* taps in a run, and floats */
  int64_t padded[AXES]; /* a block's size with its margins */
  int64_t sums_size, max_rows;
  const float *dy, *weights;
  float *dx, *packed, *sums;
  int64_t *steps, *sources, *row_tables; /* sources: where in a filter each column's weight is */
} Scatter;

static float *packed_run(const Scatter *g, int64_t group, int64_t tap, Panel panel) {
  int64_t run = (group * g->s.taps + tap) / g->run;
  return g->packed + (run * round_up(g->columns, LANES) + panel.first) * g->s.filters;
}

static void pack_runs_task(const void *data, int64_t task, int64_t tasks) {
  const Scatter *g = data;
  const Sizes s = g->s;
  for (int64_t index = 0; index < panel_count(g->columns); index++) {
    Panel panel = panel_at(g->columns, index);
    const int64_t *sources = g->sources + panel.first, end = shard(s.w->filters, task + 1, tasks);
    for (int64_t filter = shard(s.w->filters, task, tasks); filter < end; filter++) {
      for (int64_t tap = 0; tap < s.taps; tap += g->run) {
        const float *from = g->weights + filter * s.terms + tap;
        float *to = packed_run(g, filter / s.filters, tap, panel) + filter % s.filters * panel.width;
        for (int64_t j = 0; j < panel.columns; j++) to[j] = from[sources[j]];
      }
    }
  }
}

/* The taps from `first`, for `run` steps along the width. */
static Box taps_from(const Window *w, int64_t first, int64_t run) {
  Box taps;
  for (int axis = WIDTH; axis >= 0; first /= w->kernel[axis--]) {
    taps.first[axis] = first % w->kernel[axis];
    taps.end[axis] = taps.first[axis] + (axis == WIDTH ? run : 1);
  }
  return taps;
}

/* Lists the outputs whose run from `tap` touches the block: where each is in dy, and where it lands in the sums. */
static int64_t list_rows(const Scatter *g, const Box *block, int64_t tap, int64_t *dy_rows, int64_t *sum_rows) {
  const Window *w = g->s.w;
  const Box taps = taps_from(w, tap, g->run), outputs = outputs_touching(w, block, &taps);
  const int64_t width = length(&outputs, WIDTH), lines = width ? pixels_in(&outputs) / width : 0;
  int64_t line = 0;
  FOR_EACH_LINE(at, outputs) {
    int64_t target[AXES];
    for (int axis = 0; axis < AXES; axis++)
      target[axis] = origin(w, axis, at[axis]) + taps.first[axis] * w->dilation[axis] - block->first[axis];
    int64_t from = pixel_index(w->output, at), to = pixel_index(g->padded, target) + g->run - 1;
    /* Column-major order: neighbours in a line overlap, so each would wait for the previous store. */
    for (int64_t i = 0; i < width; i++) {
      dy_rows[i * lines + line] = (from + i) * w->filters;
      sum_rows[i * lines + line] = (to + i * w->stride[WIDTH]) * w->channels;
    }
    line++;
  }
  return lines * width;
}

static void scatter_task(const void *data, int64_t task, int64_t tasks) {
  const Scatter *g = data;
  const Sizes s = g->s;
  const int64_t channels = s.w->channels, margin = g->run - 1;
  int64_t *dy_rows = g->row_tables + 2 * task * g->max_rows, *sum_rows = dy_rows + g->max_rows;
  Gemm p = {.a_rows = dy_rows, .a_steps = g->steps, .c_rows = sum_rows, .depth = s.filters, .add = true};
  Prefetch prefetch[2];
  const Box all_taps = box_of(s.w->kernel);
  const int64_t products = s.taps / g->run * s.w->groups * panel_count(g->columns);
  p.prefetch = prefetch;
  FOR_SHARD(item, g->blocks.count, task, tasks) {
    const Box block = block_at(&g->blocks, item), next = block_at(&g->blocks, item + 1);
    const Box sources = outputs_touching(s.w, &next, &all_taps);
    const int64_t rounds = products * ceil_div(pixels_in(&block), volume(s.w->stride) * MAX_TILE_ROWS);
    prefetch[0] = prefetch_box(g->dy, s.w->output, s.w->filters, &sources, rounds);
    prefetch[1] = prefetch_box(g->dx, s.w->input, channels, &next, rounds);
    const int64_t width = length(&block, WIDTH), lines = pixels_in(&block) / width;
    float *dx = g->dx + pixel_index(s.w->input, block.first) * channels;
    float *sums = margin ? g->sums + task * g->sums_size : dx;
    clear(sums, lines * (width + 2 * margin) * channels);
    for (int64_t tap = 0; tap < s.taps; tap += g->run) {
      p.rows = list_rows(g, &block, tap, dy_rows, sum_rows);
      for (int64_t group = 0; group < s.w->groups; group++) {
        for (int64_t index = 0; index < panel_count(g->columns); index++) {
          Panel panel = panel_at(g->columns, index);
          p.a = g->dy + group * s.filters;
          p.b = packed_run(g, group, tap, panel), p.b_stride = panel.width, p.columns = panel.columns;
          p.c = sums + group * s.channels + panel.first;
          gemm_panel(&p);
        }
      }
    }
    if (!margin) continue;
    copy_matrix(dx, width * channels, sums + margin * channels, g->padded[WIDTH] * channels, lines, width * channels);
  }
}

static void scatter(Call *call, Sizes s, int64_t run) {
  const Window *w = s.w;
  Scatter g = {.s = s, .run = run, .columns = run * s.channels};
  g.dy = call->in[0], g.weights = call->in[1], g.dx = call->out[0];
  g.blocks = plan_blocks(w->input, BLOCK_PIXELS * min(volume(w->stride), 4), 48, s.tasks);
  for (int axis = 0; axis < AXES; axis++) g.padded[axis] = g.blocks.size[axis] + (axis == WIDTH ? 2 * (run - 1) : 0);
  g.max_rows = padded_stride(volume(g.padded));
  g.sums_size = run > 1 ? padded_stride(volume(g.padded) * w->channels) : 0;
  const int64_t packed_size = round_up(w->filters * s.taps / run * round_up(g.columns, LANES), LINE);
  const int64_t table_size = 2 * s.tasks * g.max_rows + s.filters + g.columns;
  Scratch scratch = get_scratch(call, table_size, packed_size + s.tasks * g.sums_size);
  if (!scratch.floats) return;
  g.packed = scratch.floats, g.sums = g.packed + packed_size;
  g.row_tables = scratch.tables, g.steps = g.row_tables + 2 * s.tasks * g.max_rows, g.sources = g.steps + s.filters;
  fill_offsets(g.steps, s.filters, 1);
  for (int64_t t = 0; t < run; t++)
    for (int64_t c = 0; c < s.channels; c++) g.sources[t * s.channels + c] = c * s.taps + t;
  call->parallel(call, pack_runs_task, &g, task_count(call, packed_size));
  call->parallel(call, scatter_task, &g, s.tasks);
}

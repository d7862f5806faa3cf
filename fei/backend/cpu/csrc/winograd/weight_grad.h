/* Winograd's weight gradient: a batched GEMM of transformed x and dy over the tiles, then the inverse transform to
   taps. If there are fewer slices than tasks, the tiles are split too (split-K), and reduced in a fixed order. */
#pragma once
#include "winograd/winograd.h"

typedef struct {
  Plan plan;
  int64_t parts, size; /* size: of dw */
  const float *x, *dy;
  float *dw, *others; /* the results of the first part, and of the others */
} WeightGrad;

/* Returns whether all the weights were finite. */
static bool write_weights(float *dw, int64_t stride, Batched from, float (*taps)[PANEL], int64_t channels,
                          int64_t filters) {
  vec total = {0};
  for (int64_t c = 0; c < channels; c++) {
    const int64_t held = c % LANES;
    for (int64_t lane = 0; lane < filters; lane += LANES) {
      const float *at = from.at + c * PANEL + lane;
      vec half[INPUTS][TAPS], m[INPUTS], v[TAPS];
      UNROLL for (int i = 0; i < INPUTS; i++) {
        UNROLL for (int j = 0; j < INPUTS; j++, at += from.point) {
          OPAQUE(at);
          m[j] = load(at);
        }
        to_taps(half[i], m);
      }
      UNROLL for (int j = 0; j < TAPS; j++) {
        UNROLL for (int i = 0; i < INPUTS; i++) m[i] = half[i][j];
        to_taps(v, m);
        total += sum_of(v, TAPS);
        UNROLL for (int i = 0; i < TAPS; i++) store(taps[held * AREA + i * TAPS + j] + lane, v[i]);
      }
    }
    if (held == LANES - 1 || c == channels - 1)
      transpose_matrix(dw + (c - held) * AREA, stride, taps[0], PANEL, (held + 1) * AREA, filters);
  }
  return __builtin_isfinite(lane_sum(total));
}

static void weight_slice(const WeightGrad *g, const Plan *p, int64_t channel, int64_t filter, int64_t part) {
  const Window *w = p->w;
  const Images x = {(float *)g->x + channel, w->input, w->channels, min(p->channels, w->channels - channel)};
  const int64_t filters = min(p->filters, w->filters - filter), stride = w->channels * AREA;
  const int64_t first = shard(p->tiles, part, g->parts), end = shard(p->tiles, part + 1, g->parts);
  const Images slice = {(float *)g->dy + filter, w->output, w->filters, filters};
  const int64_t panels = ceil_div(filters, PANEL);
  float *dw = (part ? g->others + (part - 1) * g->size : g->dw) + filter * stride + channel * AREA;
  for (int64_t index = first; index < end; index += p->block) {
    const Tile tile = tile_at(w, index);
    const int64_t count = min(p->block, end - index);
    Prefetch prefetch[PREFETCHES] = {prefetch_pixels(p, x, index + count, panels),
                                     prefetch_pixels(p, slice, index + count, panels)};
    read_inputs(p->inputs, x, p->zeros, w, tile, count);
    for (int64_t k = 0; k < filters; k += PANEL) {
      const Images dy = {(float *)g->dy + filter + k, w->output, w->filters, min(PANEL, filters - k)};
      const Batched sums = panel_of(p, k);
      read_outputs(p->outputs, dy, p->zeros, w, tile, count);
      if (index == first) clear(sums.at, sums.size);
      if (index + count == end)
        prefetch[2] = plan_prefetch(dw + k * stride, dy.channels, x.channels * AREA, stride, POINTS);
      batched_gemm_add(sums, p->inputs, p->outputs, x.channels, dy.channels, count, prefetch);
      if (index + count < end) continue;
      record_finite(p, write_weights(dw + k * stride, stride, sums, p->taps, x.channels, dy.channels));
    }
  }
}

INLINE int64_t slice_count(const Plan *p) {
  return ceil_div(p->w->channels, p->channels) * ceil_div(p->w->filters, p->filters);
}

static void weight_task(const void *data, int64_t task, int64_t tasks) {
  const WeightGrad *g = data;
  const Plan p = for_task(g->plan, task);
  const int64_t slices = slice_count(&p), across = ceil_div(p.w->channels, p.channels);
  FOR_SHARD(item, slices * g->parts, task, tasks)
    weight_slice(g, &p, item % across * p.channels, item % slices / across * p.filters, item / slices);
}

static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const WeightGrad *g = data;
  const int64_t first = shard(g->size, task, tasks), count = shard(g->size, task + 1, tasks) - first;
  for (int64_t part = 1; part < g->parts; part++)
    add_to(g->dw + first, g->others + (part - 1) * g->size + first, count);
}

/* The number of parts with which the busiest task finishes first. */
static int64_t best_parts(const Plan *p) {
  enum { PART_COST = 8, LONGEST = 2048 }; /* in tiles; longer sums would have larger rounding errors */
  const int64_t slices = slice_count(p), more = 2 * p->tasks / slices;
  const int64_t min_count = ceil_div(p->tiles, LONGEST);
  int64_t best = min_count, lowest = INT64_MAX;
  for (int64_t parts = min_count; parts <= min(min_count + more, p->tiles); parts++) {
    const int64_t cost = ceil_div(slices * parts, p->tasks) * (ceil_div(p->tiles, parts) + PART_COST);
    if (cost < lowest) best = parts, lowest = cost;
  }
  return best;
}

static void weight_grad(Call *call) {
  const Window *w = (const Window *)(call->params + 1);
  bool finite = true;
  const int64_t block = w->filters > SLICE_FILTERS / 2 ? 48 : 32; /* each block reads and writes all the sums */
  WeightGrad g = {make_plan(call, w, block, point_major), .x = call->in[0], .dy = call->in[1], .dw = call->out[0]};
  g.parts = best_parts(&g.plan), g.size = w->filters * w->channels * AREA, g.plan.finite = &finite;
  g.plan.tasks = min(g.plan.tasks, slice_count(&g.plan) * g.parts);
  if (!(g.others = allocate(call, &g.plan, (g.parts - 1) * g.size))) return;
  call->parallel(call, weight_task, &g, g.plan.tasks);
  if (!finite) call_fallback(call, g.others);
  else if (g.parts > 1) call->parallel(call, merge_task, &g, task_count(call, g.parts * g.size / 4));
}

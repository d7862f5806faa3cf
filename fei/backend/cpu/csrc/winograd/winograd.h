/* Winograd convolution for dense, unit-stride, square windows of TAPS (see transforms.h).

   A task holds the transformed weights, or their gradient, for a slice of the channels and a slice of the filters. It
   runs the transform, batched GEMM and inverse transform on a few tiles at a time, to stay in the cache.

   The transforms would spread a NaN or an infinity over its whole tile. If a result is not finite, the call is repeated
   by the direct kernel of conv/conv.c, whose address is the first parameter. */
#pragma once
#include "runtime/nested_call.h"
#include "winograd/tile_transform.h"

enum {
  SLICE_CHANNELS = 64, /* longer sums would have larger rounding errors */
  SLICE_FILTERS = 128,
  FEW_TILES = 48,      /* these fit the cache at once */
  SCATTERS = TAPS > 3, /* for 3x3, the gain does not justify the compile time */
};

typedef struct {
  const Window *w;
  int64_t tiles, tasks;
  int64_t block, channels, filters; /* the most in a block of tiles and in the slices */
  int64_t panels;                   /* of weights that a task keeps: one is enough if no second block needs it */
  Batched inputs, outputs, weights; /* the last two for one panel of filters */
  float (*taps)[PANEL];             /* the weights of LANES channels, with filters along the rows */
  float *memory, *zeros;
  int64_t task_size;
  bool *finite;
} Plan;

static Plan make_plan(const Call *call, const Window *w, int64_t block, Batched (*inputs)(int64_t, int64_t)) {
  Plan p = {.w = w, .tiles = tile_count(w)};
  p.tasks = task_count(call, p.tiles * POINTS * w->channels * ceil_div(w->filters, LANES));
  p.block = p.tiles <= FEW_TILES ? p.tiles : block;
  p.channels = round_up(even_size(w->channels, SLICE_CHANNELS), LANES);
  /* Tasks that share a slice each transform its weights, so with few tiles for each they get narrower slices. */
  const int64_t widest = clamp(w->filters * p.tiles / (FEW_TILES * p.tasks), 2 * PANEL, SLICE_FILTERS);
  p.filters = round_up(even_size(w->filters, widest), PANEL);
  p.panels = p.block < p.tiles ? p.filters / PANEL : 1;
  p.inputs = inputs(p.block, p.channels), p.outputs = point_major(p.block, PANEL);
  p.weights = point_major(p.channels, PANEL);
  p.task_size = padded_stride(LANES * AREA * PANEL + p.inputs.size + p.outputs.size + p.panels * p.weights.size);
  return p;
}

/* The memory starts with `extra` floats for the caller. */
static float *allocate(Call *call, Plan *p, int64_t extra) {
  const int64_t zeros = STRIP_COLUMNS * max(p->w->channels, p->w->filters);
  float *memory = shared_scratch(call, padded_stride(extra) + padded_stride(zeros) + p->tasks * p->task_size);
  if (!memory) return NULL;
  p->zeros = memory + padded_stride(extra), p->memory = p->zeros + padded_stride(zeros);
  clear(p->zeros, zeros);
  return memory;
}

static Plan for_task(Plan p, int64_t task) {
  p.taps = (void *)(p.memory + task * p.task_size);
  p.inputs.at = p.taps[LANES * AREA];
  p.outputs.at = p.inputs.at + p.inputs.size;
  p.weights.at = p.outputs.at + p.outputs.size;
  return p;
}

/* The panel that starts at this filter of the slice. */
INLINE Batched panel_of(const Plan *p, int64_t filter) {
  Batched weights = p->weights;
  weights.at += filter / PANEL % p->panels * weights.size;
  return weights;
}

/* The transforms are memory-bound and the GEMMs are not, so the GEMMs of one block prefetch the pixels of the next.
   Tiles advance through the images at a constant rate, to within their height. */
static Prefetch prefetch_pixels(const Plan *p, Images x, int64_t next, int64_t panels) {
  const int64_t pixels = volume(x.size), lead = OUTPUTS * x.size[WIDTH];
  const int64_t first = min(shard(pixels, next, p->tiles) + lead, pixels);
  const int64_t end = min(shard(pixels, next + p->block, p->tiles) + lead, pixels);
  return plan_prefetch(x.at + first * x.pixel, end - first, x.channels, x.pixel, panels * POINTS);
}

INLINE void record_finite(const Plan *p, bool finite) {
  if (!finite) __atomic_store_n(p->finite, false, __ATOMIC_RELAXED);
}

/* The forward pass, and the input gradient, for which x is dy, y is dx, and channels and filters swap roles. */

typedef enum {
  FORWARD,
  GATHER,  /* a forward pass with the reversed window, whose tiles cover dx */
  SCATTER, /* the transpose of the forward pass, whose tiles cover dy. Without padding that takes fewer. */
} Pass;

typedef struct {
  Plan plan;
  Pass pass;
  const int64_t *x_size, *y_size;
  const float *x, *weights, *bias;
  float *y;
} Forward;

static void read_weights(Batched to, float (*taps)[PANEL], const Forward *f, int64_t channel, int64_t channels,
                         int64_t filter, int64_t filters) {
  const Window *w = f->plan.w;
  if (filters % LANES) clear(taps[0], LANES * AREA * PANEL); /* or spare lanes might not be finite */
  for (int64_t c = 0; c < channels; c++) {
    if (f->pass != FORWARD) { /* stored as (channel, filter, tap) */
      const float *from = f->weights + ((channel + c) * w->filters + filter) * AREA;
      const int64_t first = f->pass == GATHER ? AREA - 1 : 0;
      transpose_matrix(taps[c % LANES * AREA + first], first ? -PANEL : PANEL, from, AREA, filters, AREA);
    } else if (c % LANES == 0) {
      const float *from = f->weights + (filter * w->channels + channel + c) * AREA;
      transpose_matrix(taps[0], PANEL, from, w->channels * AREA, filters, min(channels - c, LANES) * AREA);
    }
    for (int64_t lane = 0; lane < filters; lane += LANES) {
      float *at = to.at + c * PANEL + lane;
      vec half[TAPS][INPUTS], line[TAPS], v[INPUTS];
      UNROLL for (int j = 0; j < TAPS; j++) {
        UNROLL for (int i = 0; i < TAPS; i++) line[i] = load(taps[c % LANES * AREA + i * TAPS + j] + lane);
        from_taps(half[j], line);
      }
      UNROLL for (int i = 0; i < INPUTS; i++) {
        UNROLL for (int j = 0; j < TAPS; j++) line[j] = half[j][i];
        from_taps(v, line);
        UNROLL for (int j = 0; j < INPUTS; j++, at += to.point) {
          OPAQUE(at);
          store(at, v[j]);
        }
      }
    }
  }
}

static Prefetch prefetch_weights(const Forward *f, int64_t channel, int64_t channels, int64_t filter, int64_t filters) {
  const Window *w = f->plan.w;
  const int64_t stride = (f->pass != FORWARD ? w->filters : w->channels) * AREA;
  if (f->pass != FORWARD)
    return plan_prefetch(f->weights + channel * stride + filter * AREA, channels, filters * AREA, stride, POINTS);
  return plan_prefetch(f->weights + filter * stride + channel * AREA, filters, channels * AREA, stride, POINTS);
}

/* Computes one slice of the filters for the tiles from `first` to `end`. */
static void forward_slice(const Forward *f, const Plan *p, int64_t filter, int64_t first, int64_t end) {
  const Window *w = p->w;
  const int64_t filters = min(p->filters, w->filters - filter), panels = ceil_div(filters, PANEL);
  const Images slice = {f->y + filter, f->y_size, w->filters, filters};
  const bool scatters = SCATTERS && f->pass == SCATTER;
  for (int64_t channel = 0; channel < w->channels; channel += p->channels) {
    const Images x = {(float *)f->x + channel, f->x_size, w->channels, min(p->channels, w->channels - channel)};
    Epilogue epilogue = {.add = channel > 0, .bounds = bounds_if(&w->bounds, channel + x.channels == w->channels)};
    for (int64_t index = first; index < end; index += p->block) {
      const Tile tile = tile_at(w, index);
      const int64_t count = min(p->block, end - index);
      Prefetch prefetch[PREFETCHES] = {prefetch_pixels(p, x, index + count, panels),
                                       prefetch_pixels(p, slice, index + count, panels)};
      (scatters ? read_outputs : read_inputs)(p->inputs, x, p->zeros, w, tile, count);
      for (int64_t k = 0; k < filters; k += PANEL) {
        const Images y = {f->y + filter + k, f->y_size, w->filters, min(PANEL, filters - k)};
        const Batched weights = panel_of(p, k);
        if (index == first) {
          read_weights(weights, p->taps, f, channel, x.channels, filter + k, y.channels);
          prefetch[2] = prefetch_weights(f, channel, x.channels, filter + k + PANEL, min(PANEL, filters - k - PANEL));
        }
        batched_gemm(p->outputs, p->inputs, weights, count, y.channels, x.channels, prefetch);
        epilogue.bias = f->bias ? f->bias + filter + k : NULL;
        if (scatters) record_finite(p, add_inputs(y, p->outputs, epilogue.add, w, tile, count));
        else record_finite(p, write_outputs(y, p->outputs, epilogue, w, tile, count));
      }
    }
  }
}

/* The tasks share a list of all the tiles for the first slice of filters, then all for the second, and so on. Tiles
   that are scattered overlap, so then each task takes whole images. */
static void forward_task(const void *data, int64_t task, int64_t tasks) {
  const Forward *f = data;
  const Plan p = for_task(f->plan, task);
  const int64_t unit = f->pass == SCATTER ? p.tiles / p.w->output[0] : 1;
  const int64_t units = ceil_div(p.w->filters, p.filters) * p.tiles / unit;
  const int64_t first = shard(units, task, tasks) * unit, end = shard(units, task + 1, tasks) * unit;
  for (int64_t slice = first / p.tiles; slice * p.tiles < end; slice++)
    forward_slice(f, &p, slice * p.filters, max(first - slice * p.tiles, 0), min(end - slice * p.tiles, p.tiles));
}

static void convolve(Call *call, const Window *w, Pass pass) {
  bool finite = true;
  Forward f = {make_plan(call, w, 2 * FULL_ROWS, row_major), pass, .x = call->in[0], .weights = call->in[1]};
  f.x_size = pass == SCATTER ? w->output : w->input, f.y_size = pass == SCATTER ? w->input : w->output;
  f.y = call->out[0], f.bias = w->bias ? call->in[2] : NULL, f.plan.finite = &finite;
  float *memory = allocate(call, &f.plan, 0);
  if (!memory) return;
  call->parallel(call, forward_task, &f, f.plan.tasks);
  if (!finite) call_fallback(call, memory);
}

static void forward(Call *call) { convolve(call, (const Window *)(call->params + 1), FORWARD); }

static void input_grad(Call *call) {
  const Window reverse = reversed((const Window *)(call->params + 1));
  convolve(call, &reverse, GATHER);
}

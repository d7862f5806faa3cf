/* Batch tiling: runs several kernels on one batch tile, on one thread, so that the tile stays in that core's cache.
   fusion/batch_tiling.py forms the groups. Batch reductions are kept per chunk of tiles, and added in a fixed order.
   A scan's body is such a group too, which is repeated for each step (fusion/scan.py). */
#include "simd/copy.h"
#include "runtime/nested_call.h"
#include "runtime/work_stealing.h"

enum { INPUT, OUTPUT, SUM, LOCAL, OLD_CARRY, NEW_CARRY };
enum { CHUNKS_PER_TASK = 8 }; /* enough for work stealing to balance the cores */

/* An operand's location: the index of one of the group's inputs, outputs or tile buffers. */
typedef struct {
  int64_t kind, index;
  int64_t stride, step; /* between rows of the batch, and between a scan's steps */
} Location;

/* Followed by a Location for each input and output, and then by each parameter as a + b * the tile's rows. */
typedef struct {
  Kernel *kernel;
  int64_t inputs, outputs, params;
  Location locations[];
} Stage;

/* Followed by the stages. The first outputs are the batch reductions. */
typedef struct {
  int64_t batch, tiles, steps, reverse, carries, stages, sums, buffers;
  int64_t sizes[]; /* of each reduction, and then of one row of each tile buffer */
} Params;

typedef struct {
  Call *call;
  const Params *s;
  WorkQueue *queue;       /* of chunks */
  const int64_t *offsets; /* of each reduction and tile buffer in a task's memory, and then of its kernels' scratch */
  int64_t task_size;
  float *partials, *memory;
} TiledGroup;

static void run_serially(Call *call, Task *task, const void *data, int64_t count) {
  for (int64_t i = 0; ((Nested *)call)->memory && i < count; i++) task(data, i, count);
}

/* For a single tile, whose kernels need not support the query for their scratch size. */
static void *grow_scratch(Call *call, size_t bytes) {
  Nested *nested = (Nested *)call;
  if (bytes > nested->bytes || !nested->memory)
    nested->memory = nested->outer->scratch(nested->outer, nested->bytes = bytes);
  return nested->memory;
}

/* A carry alternates between its output and a spare, which are the last outputs, so that it ends in the former. */
static float *carry_after(const TiledGroup *g, int64_t index, int64_t step) {
  if (step < 0) return (float *)g->call->in[index];
  return g->call->out[(g->s->steps - step) % 2 ? index : g->call->outputs - g->s->carries + index];
}

static float *locate(const TiledGroup *g, Location at, int64_t first, int64_t step, float *memory) {
  const Params *s = g->s;
  const int64_t offset = first * at.stride + (s->reverse ? s->steps - 1 - step : step) * at.step;
  if (at.kind == INPUT) return (float *)g->call->in[at.index] + offset;
  if (at.kind == OUTPUT || (at.kind == SUM && s->tiles == 1)) return g->call->out[at.index] + offset;
  if (at.kind >= OLD_CARRY) return carry_after(g, at.index, step - (at.kind == OLD_CARRY)) + first * at.stride;
  return memory ? memory + g->offsets[at.index + (at.kind == LOCAL) * s->sums] : NULL;
}

/* Runs the stages on some rows. With no `memory`, it only returns the bytes of scratch that the kernels ask for. */
static size_t run_tile(const TiledGroup *g, int64_t first, int64_t rows, float *memory) {
  const Params *s = g->s;
  Nested inner = {{.threads = 1, .scratch = lend_scratch, .parallel = run_serially}, .outer = g->call};
  if (s->tiles > 1) inner.memory = memory ? memory + g->offsets[s->sums + s->buffers] : NULL;
  else inner.call.threads = g->call->threads, inner.call.scratch = grow_scratch, inner.call.parallel = lend_threads;
  for (int64_t step = 0; step < (memory ? s->steps : 1); step++) {
    const int64_t *next = s->sizes + s->sums + s->buffers;
    for (int64_t i = 0; i < s->stages; i++) {
      const Stage *stage = (const Stage *)next;
      const int64_t count = stage->inputs + stage->outputs;
      float *operands[count];
      for (int64_t k = 0; k < count; k++) operands[k] = locate(g, stage->locations[k], first, step, memory);
      int64_t params[stage->params + 1];
      next = (const int64_t *)(stage->locations + count);
      for (int64_t k = 0; k < stage->params; k++, next += 2) params[k] = next[0] + next[1] * rows;
      inner.call.params = params, inner.call.inputs = stage->inputs, inner.call.outputs = stage->outputs;
      inner.call.in = (const void *const *)operands, inner.call.out = operands + stage->inputs;
      stage->kernel(&inner.call);
    }
  }
  return inner.bytes;
}

static void tile_task(const void *data, int64_t task, int64_t tasks) {
  const TiledGroup *g = data;
  const Params *s = g->s;
  const int64_t sums_size = g->offsets[s->sums];
  float *memory = g->memory + task * g->task_size;
  clear(memory, sums_size); /* for the gaps between them */
  FOR_QUEUE(chunk, g->queue, task, tasks) {
    float *partial = g->partials + chunk * sums_size;
    clear(partial, sums_size);
    FOR_SHARD(tile, s->tiles, chunk, g->queue->items) {
      const int64_t first = shard(s->batch, tile, s->tiles);
      run_tile(g, first, shard(s->batch, tile + 1, s->tiles) - first, memory);
      add_to(partial, memory, sums_size);
    }
  }
}

static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const TiledGroup *g = data;
  for (int64_t i = 0; i < g->s->sums; i++) {
    const int64_t first = shard(g->s->sizes[i], task, tasks), count = shard(g->s->sizes[i], task + 1, tasks) - first;
    const float *sums = g->partials + g->offsets[i] + first;
    copy(g->call->out[i] + first, sums, count);
    for (int64_t chunk = 1; chunk < g->queue->items; chunk++)
      add_to(g->call->out[i] + first, sums + chunk * g->offsets[g->s->sums], count);
  }
}

void run_batch_tiles(Call *call) {
  const Params *s = (const Params *)call->params;
  const int64_t rows = ceil_div(s->batch, s->tiles); /* some tiles may have one fewer */
  int64_t offsets[s->sums + s->buffers + 1];
  offsets[0] = 0;
  for (int64_t i = 0; i < s->sums + s->buffers; i++)
    offsets[i + 1] = offsets[i] + round_up(s->sizes[i] * (i < s->sums ? s->tiles > 1 : rows), LINE);
  WorkQueue queue = {s->sums ? min(s->tiles, CHUNKS_PER_TASK * call->threads) : s->tiles};
  TiledGroup g = {call, s, &queue, offsets};
  size_t scratch = s->tiles > 1 ? run_tile(&g, 0, rows, NULL) : 0;
  if (s->batch % s->tiles) scratch = max(scratch, run_tile(&g, 0, rows - 1, NULL));
  g.task_size = padded_stride(offsets[s->sums + s->buffers] + ceil_div(scratch, sizeof(float)));
  const int64_t tasks = min(call->threads, queue.items), partials = padded_stride(queue.items * offsets[s->sums]);
  if (!(g.partials = get_scratch(call, 0, partials + tasks * g.task_size).floats)) return;
  g.memory = g.partials + partials;
  if (s->tiles == 1) {
    run_tile(&g, 0, rows, g.memory);
    return;
  }
  call->parallel(call, tile_task, &g, tasks);
  call->parallel(call, merge_task, &g, task_count(call, queue.items * offsets[s->sums] / 4));
}

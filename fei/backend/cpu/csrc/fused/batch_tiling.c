/* Batch tiling: runs several kernels on one batch tile, on one thread, so that the tile stays in that core's cache.
   fusion/batch_tiling.py forms the groups. Batch reductions are kept per chunk of tiles, and added in a fixed order. */
#include "simd/copy.h"
#include "runtime/nested_call.h"
#include "runtime/work_stealing.h"

enum { INPUT, OUTPUT, LOCAL };
enum { CHUNKS_PER_TASK = 8 }; /* enough for work stealing to balance the cores */

/* An operand's location: `at` is the index of the group's input or output, or an offset into the locals. */
typedef struct {
  int64_t kind, at, stride; /* the stride is between tiles */
} Location;

/* Followed by a Location for each input and output, and then by the kernel's parameters. */
typedef struct {
  void (*kernel)(Call *call);
  int64_t inputs, outputs, params;
  Location locations[];
} Stage;

/* Followed by the stages. The first outputs are the batch reductions, which are also the first locals. */
typedef struct {
  int64_t tiles, stages, locals, sums;
  int64_t sum_sizes[];
} Params;

typedef struct {
  Call *call;
  const Params *s;
  WorkQueue *queue; /* of chunks */
  int64_t sums_size, task_size;
  float *partials, *memory; /* for each task, its locals and then its kernels' scratch */
} TiledGroup;

static void run_serially(Call *call, Task *task, const void *data, int64_t count) {
  for (int64_t i = 0; ((Nested *)call)->memory && i < count; i++) task(data, i, count);
}

/* Returns the bytes of scratch that the kernels asked for. */
static size_t run_tile(const TiledGroup *g, int64_t tile, float *locals, void *scratch) {
  Nested inner = {{.threads = 1, .scratch = lend_scratch, .parallel = run_serially}, .memory = scratch};
  const int64_t *next = g->s->sum_sizes + g->s->sums;
  for (int64_t i = 0; i < g->s->stages; i++) {
    const Stage *stage = (const Stage *)next;
    float *operands[stage->inputs + stage->outputs];
    for (int64_t k = 0; k < stage->inputs + stage->outputs; k++) {
      const Location location = stage->locations[k];
      if (location.kind == LOCAL) operands[k] = locals ? locals + location.at : NULL;
      else if (location.kind == OUTPUT) operands[k] = g->call->out[location.at] + tile * location.stride;
      else operands[k] = (float *)g->call->in[location.at] + tile * location.stride;
    }
    inner.call.params = (const int64_t *)(stage->locations + stage->inputs + stage->outputs);
    inner.call.in = (const void *const *)operands, inner.call.out = operands + stage->inputs;
    inner.call.inputs = stage->inputs, inner.call.outputs = stage->outputs;
    stage->kernel(&inner.call);
    next = inner.call.params + stage->params;
  }
  return inner.bytes;
}

static void tile_task(const void *data, int64_t task, int64_t tasks) {
  const TiledGroup *g = data;
  float *locals = g->memory + task * g->task_size;
  clear(locals, g->sums_size); /* for the gaps between them */
  FOR_QUEUE(chunk, g->queue, task, tasks) {
    float *partial = g->partials + chunk * g->sums_size;
    clear(partial, g->sums_size);
    FOR_SHARD(tile, g->s->tiles, chunk, g->queue->items) {
      run_tile(g, tile, locals, locals + g->s->locals);
      add_to(partial, locals, g->sums_size);
    }
  }
}

static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const TiledGroup *g = data;
  const float *sums = g->partials;
  for (int64_t i = 0; i < g->s->sums; sums += round_up(g->s->sum_sizes[i++], LINE)) {
    const int64_t first = shard(g->s->sum_sizes[i], task, tasks), end = shard(g->s->sum_sizes[i], task + 1, tasks);
    copy(g->call->out[i] + first, sums + first, end - first);
    for (int64_t chunk = 1; chunk < g->queue->items; chunk++)
      add_to(g->call->out[i] + first, sums + chunk * g->sums_size + first, end - first);
  }
}

void run_batch_tiles(Call *call) {
  const Params *s = (const Params *)call->params;
  WorkQueue queue = {s->sums ? min(s->tiles, CHUNKS_PER_TASK * call->threads) : s->tiles};
  TiledGroup g = {call, s, &queue};
  for (int64_t i = 0; i < s->sums; i++) g.sums_size += round_up(s->sum_sizes[i], LINE);
  g.task_size = padded_stride(s->locals + ceil_div(run_tile(&g, 0, NULL, NULL), sizeof(float)));
  const int64_t tasks = min(call->threads, queue.items), partials = padded_stride(queue.items * g.sums_size);
  if (!(g.partials = get_scratch(call, 0, partials + tasks * g.task_size).floats)) return;
  g.memory = g.partials + partials;
  call->parallel(call, tile_task, &g, tasks);
  call->parallel(call, merge_task, &g, task_count(call, queue.items * g.sums_size / 4));
}

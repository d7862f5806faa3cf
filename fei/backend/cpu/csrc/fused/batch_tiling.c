/* Takes each piece of a batch through several kernels in turn, on one thread, so that it stays in that core's cache.
   chains.py chooses the kernels. Sums over the batch are kept for each group of pieces, and are added up in order. */
#include "simd/copy.h"
#include "runtime/nested_call.h"
#include "runtime/work_stealing.h"

enum { INPUT, OUTPUT, LOCAL };
enum { GROUPS_PER_TASK = 8 }; /* enough for a fast core to take over from a slow one */

/* Where a kernel's operand is: `at` is the number of the chain's input or output, or an offset among the locals. */
typedef struct {
  int64_t kind, at, stride; /* from piece to piece */
} Place;

/* A Place for each input and output follows, and then the kernel's settings. */
typedef struct {
  void (*kernel)(Call *call);
  int64_t inputs, outputs, settings;
  Place places[];
} Link;

/* The links follow. The first outputs are the sums, which are also the first locals. */
typedef struct {
  int64_t pieces, links, locals, sums;
  int64_t sum_sizes[];
} Settings;

typedef struct {
  Call *call;
  const Settings *s;
  Queue *queue; /* of groups */
  int64_t sums_size, task_size;
  float *partials, *memory; /* for each task, its locals and then its kernels' scratch */
} Chain;

static void in_turn(Call *call, Task *task, const void *data, int64_t count) {
  for (int64_t i = 0; ((Nested *)call)->memory && i < count; i++) task(data, i, count);
}

/* Returns the bytes of scratch that the kernels asked for. */
static size_t run_piece(const Chain *c, int64_t piece, float *locals, void *scratch) {
  Nested inner = {{.threads = 1, .scratch = lend_scratch, .parallel = in_turn}, .memory = scratch};
  const int64_t *next = c->s->sum_sizes + c->s->sums;
  for (int64_t i = 0; i < c->s->links; i++) {
    const Link *link = (const Link *)next;
    float *operands[link->inputs + link->outputs];
    for (int64_t k = 0; k < link->inputs + link->outputs; k++) {
      const Place place = link->places[k];
      if (place.kind == LOCAL) operands[k] = locals ? locals + place.at : NULL;
      else if (place.kind == OUTPUT) operands[k] = c->call->out[place.at] + piece * place.stride;
      else operands[k] = (float *)c->call->in[place.at] + piece * place.stride;
    }
    inner.call.settings = (const int64_t *)(link->places + link->inputs + link->outputs);
    inner.call.in = (const void *const *)operands, inner.call.out = operands + link->inputs;
    inner.call.inputs = link->inputs, inner.call.outputs = link->outputs;
    link->kernel(&inner.call);
    next = inner.call.settings + link->settings;
  }
  return inner.bytes;
}

static void chain_task(const void *data, int64_t task, int64_t tasks) {
  const Chain *c = data;
  float *locals = c->memory + task * c->task_size;
  clear(locals, c->sums_size); /* for the gaps between them */
  FOR_QUEUE(group, c->queue, task, tasks) {
    float *partial = c->partials + group * c->sums_size;
    clear(partial, c->sums_size);
    FOR_SHARE(piece, c->s->pieces, group, c->queue->items) {
      run_piece(c, piece, locals, locals + c->s->locals);
      add_to(partial, locals, c->sums_size);
    }
  }
}

static void merge_task(const void *data, int64_t task, int64_t tasks) {
  const Chain *c = data;
  const float *sums = c->partials;
  for (int64_t i = 0; i < c->s->sums; sums += round_up(c->s->sum_sizes[i++], LINE)) {
    const int64_t first = share(c->s->sum_sizes[i], task, tasks), end = share(c->s->sum_sizes[i], task + 1, tasks);
    copy(c->call->out[i] + first, sums + first, end - first);
    for (int64_t group = 1; group < c->queue->items; group++)
      add_to(c->call->out[i] + first, sums + group * c->sums_size + first, end - first);
  }
}

void chain(Call *call) {
  const Settings *s = (const Settings *)call->settings;
  Queue queue = {s->sums ? least(s->pieces, GROUPS_PER_TASK * call->threads) : s->pieces};
  Chain c = {call, s, &queue};
  for (int64_t i = 0; i < s->sums; i++) c.sums_size += round_up(s->sum_sizes[i], LINE);
  c.task_size = apart(s->locals + divide_up(run_piece(&c, 0, NULL, NULL), sizeof(float)));
  const int64_t tasks = least(call->threads, queue.items), partials = apart(queue.items * c.sums_size);
  if (!(c.partials = get_scratch(call, 0, partials + tasks * c.task_size).floats)) return;
  c.memory = c.partials + partials;
  call->parallel(call, chain_task, &c, tasks);
  call->parallel(call, merge_task, &c, task_count(call, queue.items * c.sums_size / 4));
}

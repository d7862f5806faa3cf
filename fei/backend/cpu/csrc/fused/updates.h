/* Runs all the in-place update loops of a step in one parallel region. Included by loops.c.

   The loops are independent and elementwise, so their tiles form one list, of which any thread may take any part. */
#pragma once
#include "runtime/work_stealing.h"

enum { CHUNKS_PER_TASK = 16 }; /* enough for work stealing to even out tiles of different costs */

typedef struct {
  int64_t loops;
  int64_t guard;    /* 1 + the input that cancels the updates if it is 0, or 0 for none. It is passed on to output 0. */
  int64_t starts[]; /* the index of each loop's LoopParams among the call's parameters */
} UpdateParams;

typedef struct {
  Job job;
  int64_t start, end; /* of its work, on a scale that runs through all the loops */
} Update;

typedef struct {
  const Update *updates;
  int64_t work;
  WorkQueue *queue; /* of equal chunks of the work */
} UpdateRegion;

INLINE int64_t work_of(const LoopParams *loop) {
  int64_t work = loop->cost;
  for (int64_t axis = 0; axis < loop->rank; axis++) work *= loop->rest[axis];
  return work;
}

/* The number of a loop's tiles that come before a point of the work. */
INLINE int64_t tiles_before(const Update *x, int64_t point) {
  if (point >= x->end) return x->job.tiles;
  return point <= x->start ? 0 : (double)(point - x->start) / (x->end - x->start) * x->job.tiles + 0.5;
}

static void update_task(const void *data, int64_t task, int64_t tasks) {
  const UpdateRegion *region = data;
  FOR_QUEUE(chunk, region->queue, task, tasks) {
    const int64_t low = shard(region->work, chunk, region->queue->items);
    const int64_t high = shard(region->work, chunk + 1, region->queue->items);
    for (const Update *x = region->updates; x->start < high; x++) {
      const int64_t first = tiles_before(x, low), end = tiles_before(x, high);
      if (first < end) run_tiles(&x->job, task, first, end);
    }
  }
}

void run_updates(Call *call) {
  const UpdateParams *s = (const UpdateParams *)call->params;
  if (!(*call->out[0] = s->guard ? *(const float *)call->in[s->guard - 1] : 1)) return;
  int64_t work = 0, operands = 0;
  for (int64_t i = 0; i < s->loops; i++) {
    const LoopParams *loop = (const LoopParams *)(call->params + s->starts[i]);
    work += work_of(loop), operands = max(operands, loop->operands);
  }
  const int64_t tasks = clamp(work / WORK_PER_TASK, 1, call->threads);
  const int64_t list_size = ceil_div((s->loops + 1) * sizeof(Update), sizeof(int64_t));
  const Scratch scratch = get_scratch(call, list_size, tasks * padded_stride(operands * BUFFER_STRIDE));
  if (!scratch.tables) return;
  Update *updates = (Update *)scratch.tables;
  for (int64_t i = 0, start = 0; i < s->loops; start = updates[i++].end) {
    const LoopParams *loop = (const LoopParams *)(call->params + s->starts[i]);
    updates[i] = (Update){{call, loop, .buffers = scratch.floats}, start, start + work_of(loop)};
    plan(&updates[i].job);
    updates[i].job.buffer_count = operands; /* so that a task's buffers are in the same place in every loop */
  }
  updates[s->loops].start = work; /* ends the list */
  WorkQueue queue = {tasks == 1 ? 1 : min(tasks * CHUNKS_PER_TASK, work / WORK_PER_TASK)};
  call->parallel(call, update_task, &(UpdateRegion){updates, work, &queue}, tasks);
}

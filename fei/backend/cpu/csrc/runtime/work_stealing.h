/* Work stealing, so that a slow or late core does not delay the rest. Each task takes its own shard in order and then
   steals from the others. An item's result must therefore not depend on which task takes it. */
#pragma once
#include "runtime/parallel.h"

enum { MAX_SHARDS = 64 }; /* further tasks start on the same shards */

/* Initialize with all zeros except `items`. */
typedef struct {
  int64_t items;
  struct {
    _Alignas(LINE * sizeof(float)) int64_t taken;
  } shards[MAX_SHARDS];
} WorkQueue;

/* Returns the next item for a task, or -1 if none is left. `drained` counts the shards that it has found empty. */
static __attribute__((unused)) int64_t take_or_steal(WorkQueue *queue, int64_t task, int64_t tasks, int64_t *drained) {
  for (const int64_t count = min(tasks, MAX_SHARDS); *drained < count; ++*drained) {
    const int64_t owner = (task + *drained) % count, first = shard(queue->items, owner, count);
    const int64_t item = first + __atomic_fetch_add(&queue->shards[owner].taken, 1, __ATOMIC_RELAXED);
    if (item < shard(queue->items, owner + 1, count)) return item;
  }
  return -1;
}

#define FOR_QUEUE(item, queue, task, tasks) \
  for (int64_t item, item##_drained = 0; (item = take_or_steal(queue, task, tasks, &item##_drained)) >= 0;)

/* Sharing out items so that a slow or late core does not hold up the rest. Each task goes through its own share in
   order, and then helps the others. So an item's result must not depend on which task takes it. */
#pragma once
#include "runtime/parallel.h"

enum { MAX_SHARES = 32 }; /* further tasks start on the same shares */

/* Starts as all zeros but for `items`. */
typedef struct {
  int64_t items;
  struct {
    _Alignas(LINE * sizeof(float)) int64_t taken;
  } shares[MAX_SHARES];
} Queue;

/* The next item for a task, or -1 if none is left. `helped` counts the shares that it has seen the end of. */
static __attribute__((unused)) int64_t take_item(Queue *queue, int64_t task, int64_t tasks, int64_t *helped) {
  for (const int64_t count = least(tasks, MAX_SHARES); *helped < count; ++*helped) {
    const int64_t owner = (task + *helped) % count, first = share(queue->items, owner, count);
    const int64_t item = first + __atomic_fetch_add(&queue->shares[owner].taken, 1, __ATOMIC_RELAXED);
    if (item < share(queue->items, owner + 1, count)) return item;
  }
  return -1;
}

#define FOR_QUEUE(item, queue, task, tasks) \
  for (int64_t item, item##_helped = 0; (item = take_item(queue, task, tasks, &item##_helped)) >= 0;)

/* Lets one kernel call another. A call has only one piece of scratch memory, so the inner kernel borrows it. */
#pragma once
#include "runtime/parallel.h"

typedef struct {
  Call call; /* as the inner kernel sees it */
  Call *outer;
  void *memory; /* with NULL, the kernel does nothing but ask */
  size_t bytes; /* the most that was asked for */
} Nested;

static void *lend_scratch(Call *call, size_t bytes) {
  Nested *nested = (Nested *)call;
  nested->bytes = most(nested->bytes, bytes);
  return nested->memory;
}

static void lend_threads(Call *call, Task *task, const void *data, int64_t count) {
  Call *outer = ((Nested *)call)->outer;
  outer->parallel(outer, task, data, count);
}

/* Returns the bytes of scratch that the other kernel asked for. Given no memory, it does nothing but ask. */
static size_t fall_back(Call *call, void *memory) {
  Nested fallback = {.call = *call, .outer = call, .memory = memory};
  fallback.call.settings++, fallback.call.scratch = lend_scratch, fallback.call.parallel = lend_threads;
  ((void (*)(Call *))(uintptr_t)call->settings[0])(&fallback.call);
  return fallback.bytes;
}

/* Memory that is enough for either kernel. */
static float *shared_scratch(Call *call, int64_t floats) {
  return call->scratch(call, most(floats * sizeof(float), fall_back(call, NULL)));
}

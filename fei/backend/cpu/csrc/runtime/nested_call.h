/* Nested kernel calls. The inner kernel borrows the outer one's scratch memory and threads. */
#pragma once
#include "runtime/parallel.h"

typedef struct {
  Call call; /* as the inner kernel sees it */
  Call *outer;
  void *memory; /* with NULL, the inner kernel only reports its scratch size */
  size_t bytes; /* the largest request */
} Nested;

static void *lend_scratch(Call *call, size_t bytes) {
  Nested *nested = (Nested *)call;
  nested->bytes = max(nested->bytes, bytes);
  return nested->memory;
}

static void lend_threads(Call *call, Task *task, const void *data, int64_t count) {
  Call *outer = ((Nested *)call)->outer;
  outer->parallel(outer, task, data, count);
}

/* Calls the fallback kernel, whose address is the first parameter, and returns the scratch bytes that it requested. */
static size_t call_fallback(Call *call, void *memory) {
  Nested fallback = {.call = *call, .outer = call, .memory = memory};
  fallback.call.params++, fallback.call.scratch = lend_scratch, fallback.call.parallel = lend_threads;
  ((void (*)(Call *))(uintptr_t)call->params[0])(&fallback.call);
  return fallback.bytes;
}

/* Allocates scratch memory that is large enough for both this kernel and its fallback. */
static float *shared_scratch(Call *call, int64_t floats) {
  return call->scratch(call, max(floats * sizeof(float), call_fallback(call, NULL)));
}

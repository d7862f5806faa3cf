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

/* Calls the kernel whose address is params[0] with the parameters after it, and returns the scratch bytes that it
   requested. With no `memory`, it computes nothing. */
INLINE size_t call_nested(Call *call, const int64_t *params, const void *const *in, float *const *out, void *memory) {
  Nested nested = {.call = *call, .outer = call, .memory = memory};
  nested.call.params = params + 1, nested.call.in = in, nested.call.out = out;
  nested.call.scratch = lend_scratch, nested.call.parallel = lend_threads;
  ((Kernel *)(uintptr_t)params[0])(&nested.call);
  return nested.bytes;
}

/* Calls the fallback kernel, whose address is the first parameter, on the same tensors. */
static size_t call_fallback(Call *call, void *memory) {
  return call_nested(call, call->params, call->in, call->out, memory);
}

/* Allocates scratch memory that is large enough for both this kernel and its fallback. */
static float *shared_scratch(Call *call, int64_t floats) {
  return call->scratch(call, max(floats * sizeof(float), call_fallback(call, NULL)));
}

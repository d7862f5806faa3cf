/* The kernel ABI. Every kernel, hand-written or generated, is a function void name(Call *call). */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct Call Call;
typedef void Task(const void *data, int64_t index, int64_t count);

struct Call {
  const int64_t *params; /* sizes and strides, so that one compiled kernel serves every shape */
  const void *const *in;
  float *const *out;
  int64_t inputs, outputs, threads;
  /* Allocates uninitialized, 64-byte aligned memory that lasts until the kernel returns. At most one request per call.
     On NULL the kernel must return. It must touch no tensor before this, so that callers can query its size. */
  void *(*scratch)(Call *call, size_t bytes);
  /* Runs task(data, index, count) for each index below count on the thread pool, and waits. */
  void (*parallel)(Call *call, Task *task, const void *data, int64_t count);
};

/* What a kernel is given. Every kernel, hand-written or generated, is a function void name(Call *call). */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct Call Call;
typedef void Task(const void *data, int64_t index, int64_t count);

struct Call {
  const int64_t *settings; /* sizes and strides, so that one compiled kernel serves every shape */
  const void *const *in;
  float *const *out;
  int64_t inputs, outputs, threads;
  /* Uninitialised memory, aligned to 64 bytes, until the kernel returns. At most one request a call.
     On NULL the kernel returns at once. It touches no tensor before this, so that a caller can learn its needs. */
  void *(*scratch)(Call *call, size_t bytes);
  /* Runs task(data, index, count) for each index below count on the runtime's threads, and waits. */
  void (*parallel)(Call *call, Task *task, const void *data, int64_t count);
};

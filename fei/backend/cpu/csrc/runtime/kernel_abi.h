/* The kernel ABI. Every kernel, hand-written or generated, is a function void name(Call *call). */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct Call Call;
typedef void Kernel(Call *call);
typedef void Task(const void *data, int64_t index, int64_t count);

struct Call {
  const int64_t *params; /* sizes and strides, so that one compiled kernel serves every shape */
  const void *const *in;
  float *const *out;
  int64_t inputs, outputs, threads;
  /* Allocates uninitialized, 64-byte aligned memory that lasts until the kernel returns. On NULL it must return.
     A kernel that others call makes one request. If it runs on batch tiles or as a fallback, it touches no tensor
     before that, so that its caller can query the size. */
  void *(*scratch)(Call *call, size_t bytes);
  /* Runs task(data, index, count) for each index below count on the thread pool, and waits. */
  void (*parallel)(Call *call, Task *task, const void *data, int64_t count);
};

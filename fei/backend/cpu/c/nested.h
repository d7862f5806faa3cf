/* Lets one kernel call another. A call has only one piece of scratch memory, so the inner kernel borrows it. */
#pragma once
#include "work.h"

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

/* Shadow buffers for AddressSanitizer, which cannot see the boundaries of tensors inside ONNX Runtime's arena. The
   kernel runs on exactly sized copies instead. Included by ort_custom_op.c. */
#pragma once
#include <sanitizer/asan_interface.h>
#include <stdbool.h>
#include <string.h>

/* Filled with NaN, so that a read of uninitialized memory shows in the results. */
static void *shadow_memory(size_t bytes) {
  void *memory;
  return posix_memalign(&memory, ALIGNMENT, bytes) ? NULL : memset(memory, 0xFF, bytes);
}

static void *shadow_scratch(Call *call, size_t bytes) {
  Run *run = (Run *)call;
  void **block = shadow_memory(ALIGNMENT + bytes);
  if (!block) {
    run->status = out_of_memory();
    return NULL;
  }
  *block = run->memory, run->memory = block;
  ASAN_POISON_MEMORY_REGION(block + 1, ALIGNMENT - sizeof(void *));
  return (char *)block + ALIGNMENT;
}

static void call_kernel(const Node *node, Run *run) {
  const int64_t count = node->inputs + node->outputs;
  void *real[count], *copies[count];
  size_t bytes[count];
  for (int64_t i = 0; i < count; i++) {
    real[i] = i < node->inputs ? (void *)run->call.in[i] : run->call.out[i - node->inputs];
    if ((run->status = tensor_bytes(run->values[i], &bytes[i]))) return;
  }
  bool repeated[count]; /* a tensor that is given twice has one copy */
  for (int64_t i = 0; i < count; i++) {
    int64_t first = 0;
    while (real[first] != real[i] || bytes[first] != bytes[i]) first++;
    copies[i] = (repeated[i] = first < i) ? copies[first] : shadow_memory(bytes[i]);
    if (!copies[i]) abort();
    if (i < node->inputs && bytes[i]) memcpy(copies[i], real[i], bytes[i]);
  }

  run->call.in = (const void *const *)copies, run->call.out = (float *const *)copies + node->inputs;
  run->call.scratch = shadow_scratch;
  ((Kernel *)(uintptr_t)node->address)(&run->call);
  for (void **block; (block = run->memory); free(block)) run->memory = *block;

  for (int64_t i = 0; i < count; i++) { /* inputs too, since updates overwrite them */
    if (repeated[i]) continue;
    if (bytes[i] && memcmp(real[i], copies[i], bytes[i])) memcpy(real[i], copies[i], bytes[i]);
    free(copies[i]);
  }
}

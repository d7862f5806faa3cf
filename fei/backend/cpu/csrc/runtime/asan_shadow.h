/* Shadow buffers for AddressSanitizer, which cannot see the boundaries of tensors inside ONNX Runtime's arena. The
   kernel runs on exactly sized copies instead. Included by ort_custom_op.c. */
#pragma once
#include <stdbool.h>
#include <string.h>

/* Filled with NaN, so that a read of uninitialized memory shows in the results. */
static void *shadow_memory(size_t bytes) {
  void *memory;
  return posix_memalign(&memory, ALIGNMENT, bytes) ? NULL : memset(memory, 0xFF, bytes);
}

static void *shadow_scratch(Call *call, size_t bytes) {
  Run *run = (Run *)call;
  if (!(run->memory = shadow_memory(bytes))) run->status = out_of_memory();
  return run->memory;
}

static void call_kernel(const Node *node, Run *run) {
  const int64_t count = node->inputs + node->outputs, *shape = node->shapes;
  void *real[count], *copies[count];
  size_t bytes[count];
  for (int64_t i = 0; i < node->inputs; i++) {
    real[i] = (void *)run->call.in[i];
    if ((run->status = input_bytes(run->context, i, &bytes[i]))) return;
  }
  for (int64_t i = node->inputs; i < count; i++, shape += 1 + shape[0]) {
    real[i] = run->call.out[i - node->inputs], bytes[i] = sizeof(float);
    for (int64_t axis = 1; axis <= shape[0]; axis++) bytes[i] *= shape[axis];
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
  free(run->memory), run->memory = NULL;

  for (int64_t i = 0; i < count; i++) { /* inputs too, since updates overwrite them */
    if (repeated[i]) continue;
    if (bytes[i] && memcmp(real[i], copies[i], bytes[i])) memcpy(real[i], copies[i], bytes[i]);
    free(copies[i]);
  }
}

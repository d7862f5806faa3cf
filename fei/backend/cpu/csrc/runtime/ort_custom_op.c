/* The ONNX Runtime custom operator fei.Kernel, which calls the C function whose address its node carries.
   fei.Kernel64 is the same with float64 outputs.

   The ONNX Runtime wheel ships no headers, and none are needed: its C API is an append-only table of functions. Each
   returns a status, which is NULL on success. tests/backend/cpu/test_ort_api.py exercises every slot used here. */
#include <stdlib.h>

#include "runtime/kernel_abi.h"
#include "runtime/thread_pool.h"

enum { API_VERSION = 18, OP_VERSION = 17, FAIL = 1, VARIADIC = 2, DEFAULT_MEMORY = 0, ALIGNMENT = 64 };
enum { FLOAT32 = 1, FLOAT64 = 11 }; /* ONNX's numbers for the types */

enum { /* slots in OrtApi */
  CREATE_STATUS = 0, CREATE_DOMAIN = 26, DOMAIN_ADD = 27, ADD_DOMAIN = 28, TENSOR_DATA = 51, GET_INT = 86,
  GET_INPUT = 90, GET_OUTPUT = 91, RELEASE_ALLOCATOR = 132, ELEMENT_TYPE = 60, ELEMENT_COUNT = 64, GET_SHAPE = 65,
  RELEASE_SHAPE = 99, GET_ALLOCATOR = 278,
};

typedef struct OrtStatus *Status;
typedef struct Allocator Allocator;
struct Allocator { /* the start of OrtAllocator */
  uint32_t version;
  void *(*allocate)(Allocator *self, size_t bytes);
  void (*release)(Allocator *self, void *memory);
};

static void **api;
#define API(slot, ...) ((Status(*)(__VA_ARGS__))api[slot])
#define TRY(expression)            \
  do {                             \
    Status failure = (expression); \
    if (failure) return failure;   \
  } while (0)

static Status out_of_memory(void) { return API(CREATE_STATUS, int, const char *)(FAIL, "a kernel ran out of memory"); }

/* One node of a graph, read once when its session is made. */
typedef struct {
  int64_t address, inputs, outputs, threads;
  const int64_t *params;
  const int64_t *input_bytes; /* the required size of each input, or 0 for no check */
  const int64_t *shapes;      /* for each output its rank, then its sizes */
  Allocator *arena;
} Node;

/* One run of a node. Kernels see only the first member. */
typedef struct {
  Call call;
  void **values; /* the runtime's tensors: the inputs, then the outputs */
  void **memory; /* the latest scratch block, which starts with a pointer to the one before */
  Allocator *arena;
  uint64_t callers_mode;
  Status status;
} Run;

/* Scratch is not an output of the node, because the runtime keeps an output that nothing reads until the run ends. */
static void *scratch(Call *call, size_t bytes) {
  Run *run = (Run *)call;
  set_float_mode(run->callers_mode); /* the arena may throw, past the line that restores the mode */
  void **block = run->arena->allocate(run->arena, bytes + ALIGNMENT);
  set_float_mode(run->callers_mode | FLUSH_DENORMALS);
  if (!block) {
    run->status = out_of_memory();
    return NULL;
  }
  *block = run->memory, run->memory = block;
  return (char *)block + ALIGNMENT - (uintptr_t)block % ALIGNMENT;
}

static void parallel(Call *call, Task *task, const void *data, int64_t count) {
  if (!((Run *)call)->status) run_region(task, data, count, call->threads);
}

static Status tensor_bytes(void *value, size_t *bytes) {
  static const int sizes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2}; /* by ONNX's number for the type */
  void *shape;
  unsigned type;
  TRY(API(GET_SHAPE, void *, void **)(value, &shape));
  Status status = API(ELEMENT_TYPE, void *, unsigned *)(shape, &type);
  if (!status) status = API(ELEMENT_COUNT, void *, size_t *)(shape, bytes);
  ((void (*)(void *))api[RELEASE_SHAPE])(shape);
  if (!status) *bytes *= type < sizeof sizes / sizeof *sizes ? sizes[type] : 0;
  return status;
}

static Status check_input_size(const Node *node, void *value, int64_t index) {
  size_t bytes;
  TRY(tensor_bytes(value, &bytes));
  if (bytes == (size_t)node->input_bytes[index]) return NULL;
  return API(CREATE_STATUS, int, const char *)(FAIL, "an operator's result does not have the shape inferred for it");
}

#ifdef __SANITIZE_ADDRESS__
#include "runtime/asan_shadow.h"
#else
static void call_kernel(const Node *node, Run *run) { ((Kernel *)(uintptr_t)node->address)(&run->call); }
#endif

/* A node without threads calls Python, in the caller's float mode: see callbacks.py. */
static Status call_python(const Node *node, void **in, float **out) {
  struct { void *in, *out; int succeeded; } request = {in, out, 0};
  ((void (*)(void *))(uintptr_t)node->address)(&request);
  return request.succeeded ? NULL : API(CREATE_STATUS, int, const char *)(FAIL, "a call to Python failed");
}

static Status compute(void *kernel, void *context) {
  const Node *node = kernel;
  void *in[node->inputs], *values[node->inputs + node->outputs];
  float *out[node->outputs];
  for (int64_t i = 0; i < node->inputs; i++) {
    TRY(API(GET_INPUT, void *, size_t, void **)(context, i, &values[i]));
    if (node->input_bytes[i]) TRY(check_input_size(node, values[i], i));
    TRY(API(TENSOR_DATA, void *, void **)(values[i], &in[i]));
  }
  const int64_t *shape = node->shapes;
  for (int64_t i = 0; i < node->outputs; i++, shape += 1 + shape[0]) {
    void **value = &values[node->inputs + i];
    TRY(API(GET_OUTPUT, void *, size_t, const int64_t *, size_t, void **)(context, i, shape + 1, shape[0], value));
    TRY(API(TENSOR_DATA, void *, float **)(*value, &out[i]));
  }
  if (!node->threads) return call_python(node, in, out);
  Run run = {
      .call = {node->params, (const void *const *)in, out, node->inputs, node->outputs, node->threads, scratch,
               parallel},
      .values = values,
      .arena = node->arena,
      .callers_mode = float_mode(),
  };
  set_float_mode(run.callers_mode | FLUSH_DENORMALS);
  call_kernel(node, &run);
  set_float_mode(run.callers_mode);
  for (void **block; (block = run.memory); run.arena->release(run.arena, block)) run.memory = *block;
  return run.status;
}

static Status read_node(void *info, Node *node) {
  int64_t address;
  TRY(API(GET_INT, void *, const char *, int64_t *)(info, "call", &address));
  const int64_t *fields = (const int64_t *)(uintptr_t)address; /* see describe_call in kernel.py */
  node->address = fields[0], node->inputs = fields[1], node->outputs = fields[2], node->threads = fields[3];
  node->params = fields + 5;
  node->input_bytes = node->params + fields[4];
  node->shapes = node->input_bytes + node->inputs;
  return API(GET_ALLOCATOR, void *, int, Allocator **)(info, DEFAULT_MEMORY, &node->arena);
}

static void destroy(void *kernel) {
  Node *node = kernel;
  if (!node) return;
  if (node->arena) ((void (*)(Allocator *))api[RELEASE_ALLOCATOR])(node->arena);
  free(node);
}

static Status create(void *op, void *table, void *info, void **kernel) {
  (void)op, (void)table;
  Node *node = calloc(1, sizeof(Node));
  Status status = node ? read_node(info, node) : out_of_memory();
  if (status) destroy(node);
  *kernel = status ? NULL : node;
  return status;
}

static const char *name32(void) { return "Kernel"; }
static const char *name64(void) { return "Kernel64"; }
static size_t zero(void) { return 0; }
static size_t one(void) { return 1; }
static size_t variadic(void) { return VARIADIC; }
static size_t float32(void) { return FLOAT32; }
static size_t float64(void) { return FLOAT64; }

/* OrtCustomOp: variadic inputs of any type, and variadic outputs of one type. */
#define OPERATOR(name, output_type) {OP_VERSION, {                                            \
  NULL, name, zero,            /* CreateKernel, GetName, GetExecutionProviderType */          \
  zero, one, output_type, one, /* input type and count, output type and count */              \
  NULL, destroy,               /* KernelCompute, KernelDestroy */                             \
  variadic, variadic,          /* input and output characteristic */                          \
  zero,                        /* input memory type */                                        \
  one, zero, one, one,         /* minimum arity and homogeneity of inputs, then of outputs */ \
  create, compute,             /* CreateKernelV2, KernelComputeV2 */                          \
  NULL, one, NULL,             /* InferOutputShapeFn, GetStartVersion, GetEndVersion */       \
}}
static const struct {
  uint32_t version;
  void *methods[21];
} operators[] = {OPERATOR(name32, float32), OPERATOR(name64, float64)};

/* Called for each session, with the GIL held. They all share one domain, which must outlive them. */
Status RegisterCustomOps(void *options, void **base) {
  static void *domain;
  if (!domain) {
    void *created;
    api = ((void **(*)(uint32_t))base[0])(API_VERSION);
    TRY(API(CREATE_DOMAIN, const char *, void **)("fei", &created));
    for (int i = 0; i < 2; i++) TRY(API(DOMAIN_ADD, void *, const void *)(created, &operators[i]));
    domain = created;
  }
  return API(ADD_DOMAIN, void *, void *)(options, domain);
}

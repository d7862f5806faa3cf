// A mock of CUDA's runtime. Memory is allocated and copied, and graphs are captured and replayed, but no kernel runs.
#include <stdlib.h>
#include <string.h>

// What the tests read. `illegal` counts the calls that a capture forbids. `host_copies` counts the captured copies
// from host memory, which each replay would read again after the runtime has reused it.
struct { long captures, replays, illegal, host_copies; } mock_counts;

enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };
static int capturing;

static int synchronous(void) { mock_counts.illegal += capturing; return 0; }

static int allocate(void **out, size_t size) {
  if (posix_memalign(out, 256, size ? size : 1)) return 2;
  memset(*out, 0, size);  // no kernel will write it
  return synchronous();
}

int cudaMalloc(void **out, size_t size) { return allocate(out, size); }
int cudaMallocHost(void **out, size_t size) { return allocate(out, size); }
int cudaHostAlloc(void **out, size_t size) { return allocate(out, size); }
int cudaFree(void *memory) { free(memory); return synchronous(); }
int cudaStreamSynchronize() { return synchronous(); }
int cudaDeviceSynchronize() { return synchronous(); }
int cudaMemcpy(void *to, void *from, size_t size) { memmove(to, from, size); return synchronous(); }

int cudaMemcpyAsync(void *to, void *from, size_t size, int kind) {
  mock_counts.host_copies += capturing && kind == HOST_TO_DEVICE;
  memmove(to, from, size);
  return kind == DEVICE_TO_HOST ? synchronous() : 0;
}

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
int cudaStreamBeginCapture() { capturing = 1; mock_counts.captures++; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) { *graph = &capturing; capturing = 0; return 0; }
int cudaStreamIsCapturing(void *stream, int *out) { *out = capturing; return 0; }
int cudaGraphInstantiate(void **out, void *graph) { *out = graph; return 0; }
int cudaGraphLaunch() { mock_counts.replays++; return 0; }

void *__cudaRegisterFatBinary() { static void *handle; return &handle; }
const char *cudaGetErrorString() { return "mock"; }
const char *cudaGetErrorName() { return "mock"; }
int cudaRuntimeGetVersion(int *out) { *out = 13000; return 0; }
int cudaDriverGetVersion(int *out) { *out = 13000; return 0; }
int cudaGetDeviceCount(int *out) { *out = 1; return 0; }
int cudaGetDevice(int *out) { *out = 0; return 0; }
int cudaDeviceGetAttribute(int *out) { *out = 32; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = 1UL << 33; return 0; }

// Offsets into CUDA 13's cudaDeviceProp: memory sizes, warp and block limits, version, processors.
int cudaGetDeviceProperties(char *properties) {
  int *field = memset(properties, 0, 1000);
  strcpy(properties, "mock");
  *(size_t *)(properties + 288) = 1UL << 33;
  *(size_t *)(properties + 296) = 49152;
  field[77] = 32, field[80] = field[81] = field[82] = 1024, field[83] = 64;
  field[84] = 2147483647, field[85] = field[86] = 65535, field[90] = 8, field[96] = 108;
  for (int i = 140; i <= 160; i++) field[i] = 2048;
  return 0;
}

// CUB picks its algorithms by the PTX version in cudaFuncAttributes.
int cudaFuncGetAttributes(int *field) { field[6] = 1024, field[8] = field[9] = 80; return 0; }

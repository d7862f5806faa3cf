"""Empty CUDA libraries, with which ONNX Runtime's real CUDA provider loads on a machine that has no GPU.

Memory is allocated and copied, but no kernel computes anything. So they show where nodes are placed, and no numbers.
"""

import importlib.util
import re
import subprocess
from collections import defaultdict
from pathlib import Path

PROVIDER = Path(importlib.util.find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"

ALLOCATE = "int F(void **p, size_t n) { return posix_memalign(p, 256, n ? n : 1); }"
FREE = "int F(void *p) { free(p); return 0; }"
COPY = "int F(void *to, void *from, size_t n) { memmove(to, from, n); return 0; }"
HANDLE = "int F(void **handle) { *handle = calloc(1, 64); return 0; }"
TEXT = 'const char *F() { return "fake"; }'
NOTHING = "long F() { return 0; }"
# Offsets into CUDA 13's cudaDeviceProp: memory sizes, warp and block limits, version, processors.
PROPERTIES = """int F(char *p) {
  int *field = (int *)p;
  memset(p, 0, 1000);
  strcpy(p, "fake");
  *(size_t *)(p + 288) = 1UL << 33; *(size_t *)(p + 296) = 49152;
  field[77] = 32; field[80] = field[81] = field[82] = 1024; field[83] = 64;
  field[84] = 2147483647; field[85] = field[86] = 65535; field[90] = 8; field[96] = 108;
  for (int i = 140; i <= 160; i++) field[i] = 2048;
  return 0;
}"""


def writes(value: int) -> str:
    return f"int F(int *out) {{ *out = {value}; return 0; }}"


BODIES = {
    **dict.fromkeys(["cudaMalloc", "cudaMallocHost", "cudaHostAlloc"], ALLOCATE),
    **dict.fromkeys(["cudaFree", "cudaFreeHost"], FREE),
    **dict.fromkeys(["cudaMemcpy", "cudaMemcpyAsync"], COPY),
    **dict.fromkeys(["cudaGetErrorString", "cudaGetErrorName"], TEXT),
    **dict.fromkeys(["cudaRuntimeGetVersion", "cudaDriverGetVersion"], writes(13000)),
    **dict.fromkeys(["cudaStreamCreate", "cudaStreamCreateWithFlags", "cudaGraphInstantiate"], HANDLE),
    **dict.fromkeys(["cudaEventCreate", "cudaEventCreateWithFlags", "cublasCreate_v2", "cublasLtCreate"], HANDLE),
    **dict.fromkeys(["cudaGetDeviceCount", "cuDeviceGetCount"], writes(1)),
    "cudaGetDevice": writes(0),
    "cudaGetDeviceProperties": PROPERTIES,
    "cudaMemGetInfo": "int F(size_t *free, size_t *total) { *free = *total = 1UL << 33; return 0; }",
    "cudaStreamIsCapturing": "int F(void *stream, int *out) { *out = 0; return 0; }",
    "cudaStreamEndCapture": "int F(void *stream, void **graph) { *graph = calloc(1, 8); return 0; }",
    "cudnnGetVersion": "size_t F() { return 91400; }",
    "__cudaRegisterFatBinary": "void *F() { static void *handle; return &handle; }",
}


def wanted_symbols(provider: Path) -> dict[str, set[str]]:
    """Map each library that the provider needs to the functions that it takes from it."""
    libraries: dict[str, set[str]] = defaultdict(set, {"libcurand.so.10": set()})
    libraries["libcuda.so.1"] = {"cuInit", "cuDeviceGetCount"}
    for line in subprocess.check_output(["nm", "-D", "--undefined-only", provider], text=True).splitlines():
        symbol, _, library = line.split()[-1].partition("@")
        if library.startswith("lib"):
            libraries[library].add(symbol)
        elif not library and symbol.startswith("cu"):
            libraries["libcuda.so.1"].add(symbol)
    # cuDNN is opened at run time, so its names appear only as strings.
    names = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())
    libraries["libcudnn.so.9"] |= {name.decode() for name in names}
    return libraries


def define(symbol: str) -> str:
    default = HANDLE if symbol.startswith("cudnnCreate") else NOTHING
    return BODIES.get(symbol, default).replace("F(", f"{symbol}(", 1)


def build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    versions = folder / "versions.map"
    for library, symbols in wanted_symbols(PROVIDER).items():
        source = "\n".join(["#include <stdlib.h>", "#include <string.h>", *map(define, sorted(symbols))])
        versions.write_text(f"{library} {{ global: *; }};")
        stage = [f"-Wl,-soname,{library}", f"-Wl,--version-script,{versions}", "-o", folder / library]
        command = ["gcc", "-shared", "-fPIC", "-w", "-fno-builtin", "-x", "c", "-", *stage]
        subprocess.run(command, input=source, text=True, check=True)

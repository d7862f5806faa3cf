"""Mock CUDA libraries, with which ONNX Runtime's real CUDA provider runs on a machine that has no GPU.

No kernel computes anything. So they show where nodes are placed and whether a step can be captured, and no numbers.
"""

import importlib.util
import re
import subprocess
from collections import defaultdict
from pathlib import Path

PROVIDER = Path(importlib.util.find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
RUNTIME = "libcudart.so.13"

HANDLE = "int F(void **handle) { *handle = calloc(1, 64); return 0; }"
MAKES_HANDLE = re.compile(r"cudnnCreate|cuda(Stream|Event)Create|cublas(Lt)?Create")
DRIVER = {
    "cuInit": "int F() { return 0; }",
    "cuDriverGetVersion": "int F(int *version) { *version = 13000; return 0; }",
    "cuDeviceGetCount": "int F(int *count) { *count = 1; return 0; }",
    "cuDeviceGet": "int F(int *device, int index) { *device = index; return 0; }",
    "cuDeviceGetName": 'int F(char *name) { strcpy(name, "Mock GPU"); return 0; }',
    "cuDeviceGetAttribute": "int F(int *value, int attribute) { *value = attribute == 75 ? 8 : 0; return 0; }",
}
BODIES = DRIVER | {
    "cudnnGetVersion": "size_t F() { return 91400; }",
    "cudnnGetCudartVersion": "size_t F() { return 13000; }",
    "cudnnGetErrorString": 'char *F() { return "mock"; }',
    "cudnnBackendCreateDescriptor": "int F(int type, void **handle) { *handle = calloc(1, 64); return 0; }",
    # One engine, with no knobs (attributes 302, 1302) and no workspace. Type 15 is a descriptor; 3 and 23 are integers.
    "cudnnBackendGetAttribute": """int F(void *descriptor, int name, int type, long room, long *count, void *out) {
      if (count) *count = type == 15 && name != 302 && name != 1302;
      if (out && room) memset(out, 0, type == 3 ? 8 : type == 23 ? 4 : 0);
      return 0;
    }""",
}


def wanted_symbols() -> dict[str, set[str]]:
    """Map each library that the provider needs to the functions that it takes from it."""
    libraries: dict[str, set[str]] = defaultdict(set, {"libcurand.so.10": set(), "libcuda.so.1": set(DRIVER)})
    for line in subprocess.check_output(["nm", "-D", "--undefined-only", PROVIDER], text=True).splitlines():
        symbol, _, library = line.split()[-1].partition("@")
        if library.startswith("libcu") or (not library and symbol.startswith("cu")):
            libraries[library or "libcuda.so.1"].add(symbol)
    # cuDNN is opened at run time, so its names appear only as strings.
    names = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())
    libraries["libcudnn.so.9"] |= {name.decode() for name in names}
    return libraries


def define(symbol: str) -> str:
    default = HANDLE if MAKES_HANDLE.match(symbol) else "long F() { return 0; }"
    return BODIES.get(symbol, default).replace("F(", f"{symbol}(", 1)


def build(folder: Path) -> None:
    versions = folder / "versions.map"
    for library, symbols in wanted_symbols().items():
        source = "#include <stdlib.h>\n#include <string.h>\n"
        source += Path(__file__).with_name("mock_cudart.c").read_text() if library == RUNTIME else ""
        source += "\n".join(define(symbol) for symbol in sorted(symbols) if f"{symbol}(" not in source)
        versions.write_text(f"{library} {{ global: *; }};")
        stage = [f"-Wl,-soname,{library}", f"-Wl,--version-script,{versions}", "-o", folder / library]
        command = ["gcc", "-shared", "-fPIC", "-w", "-fno-builtin", "-x", "c", "-", *stage]
        subprocess.run(command, input=source, text=True, check=True)

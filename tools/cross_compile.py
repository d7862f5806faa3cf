"""Compile and link the runtime, every hand-written kernel and some generated ones for other systems, with Zig.

This shows that they build without a warning, and that each library exports its functions. Nothing is run.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import fei
from fei import sym
from fei.backend.cpu import jit
from fei.backend.cpu.toolchain import zig_toolchain
from fei.backend.device import usable_cores

# Zig's name for a target, `sys.platform` there, and a processor. Together they have every SIMD width.
TARGETS = [
    ("x86_64-windows-gnu", "win32", "x86_64_v3"),
    ("aarch64-windows-gnu", "win32", "baseline"),
    ("aarch64-macos", "darwin", "apple_m1"),
    ("x86_64-macos", "darwin", "x86_64"),
]
# A thread on Windows has a stack of 1 MB, and kernels call each other.
STRICT = ("-Wall", "-Werror", "-Wno-unused-function", "-Wframe-larger-than=65536")


def generated_kernels() -> dict[str, str]:
    """The texts of the kernels of a step that has reductions, updates, and float64 functions of the C library."""
    x = sym.layer_norm(sym.fully_connected(sym.variable("data"), 8))
    loss = sym.mean(sym.gelu(x)) + sym.mean(sym.cast(sym.sin(sym.exp(sym.cast(x, "float64"))), "float32"))
    texts, addresses = {}, jit.addresses

    def record(kernels):
        kernels = list(kernels)
        texts.update((kernel.function, kernel.source) for kernel in kernels if kernel.source)
        return addresses(kernels)

    with patch.object(jit, "addresses", record), patch.dict(os.environ, FEI_KERNELS="1", FEI_REQUIRE_KERNELS="1"):
        fei.Module(x, loss, data={"data": (4, 8)}).train_step({"data": np.eye(4, 8)}, fei.optim.Adam())
    assert any("sin_64" in text for text in texts.values())
    return texts


def build(target: str, system: str, cpu: str, text: str, functions: tuple[str, ...]) -> None:
    zig = zig_toolchain(system)
    assert zig, "ziglang is not installed"
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"kernels{zig.suffix}")
        zig.with_flags("-target", target, f"-mcpu={cpu}", *STRICT).compile(text, library)
        data = library.read_bytes()
    # The library is stripped, so a name is left only if it is exported.
    missing = [function for function in functions if f"{function}\0".encode() not in data]
    assert not missing, f"{missing} are not exported on {target}"


def main() -> None:
    generated = generated_kernels()
    files = {jit.RUNTIME_FILE: ("RegisterCustomOps",), **jit.KERNEL_FILES}
    units = {f"#include <{file}>": functions for file, functions in files.items()}
    units[jit.PRELUDE + "\n".join(generated.values())] = tuple(generated)
    with ThreadPoolExecutor(usable_cores()) as pool:
        for target in TARGETS:
            list(pool.map(partial(build, *target), units, units.values()))
            print(f"{target[0]}: {len(units)} libraries", flush=True)


if __name__ == "__main__":
    main()

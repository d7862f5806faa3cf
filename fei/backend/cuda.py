"""Detects NVIDIA GPUs, and reports what is missing when they cannot be used."""

import contextlib
import ctypes
import functools
import io
import sys

from fei.backend.ort import runtime

PROVIDER = "CUDAExecutionProvider"
INSTALL = "pip install 'fei[cuda]'"


@functools.cache
def gpu_count() -> int:
    """The number of GPUs that the driver exposes to this process."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


@functools.cache
def unavailable_reason() -> str | None:
    """Why no GPU can be used, if none can."""
    if not gpu_count():
        return f"no NVIDIA GPU was found. One needs its driver, and CUDA's libraries from: {INSTALL}"
    ort = runtime()
    if PROVIDER not in ort.get_available_providers():
        return f"this onnxruntime is built for CPUs only. Run: pip uninstall onnxruntime onnxruntime-gpu; {INSTALL}"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        ort.preload_dlls()  # it prints what it cannot load, and raises nothing
    if failures := [line for line in output.getvalue().splitlines() if line.startswith("Failed to load")]:
        return f"CUDA 13 and cuDNN 9 are needed ({failures[0].partition(':')[0]}). Install them with: {INSTALL}"
    return None

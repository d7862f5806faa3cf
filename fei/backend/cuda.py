"""Detects NVIDIA GPUs, and reports what is missing when they cannot be used."""

import contextlib
import ctypes
import functools
import io
import platform
import sys
from typing import NamedTuple

from fei.backend.ort import runtime

PROVIDER = "CUDAExecutionProvider"
INSTALL = "pip install 'fei[cuda]'"
if platform.machine() == "aarch64":  # fei depends on the CPU's wheel there, which an extra cannot replace
    INSTALL = "pip uninstall onnxruntime; pip install 'onnxruntime-gpu[cuda,cudnn]'"

_DRIVER, _CUDNN = ("nvcuda.dll", "cudnn64_9.dll") if sys.platform == "win32" else ("libcuda.so.1", "libcudnn.so.9")
_CAPABILITY_ATTRIBUTES = (75, 76)  # major and minor
_NO_DEVICE = (34, 100)  # cuInit's errors for the toolkit's stub of a driver, and for no GPU
# What a major version of CUDA needs: the driver's release, and the oldest compute capability.
_NEEDS = {12: (525, (5, 0)), 13: (580, (7, 5))}


class Card(NamedTuple):
    """A GPU as its driver describes it. `capability` is the compute capability, or None if the driver gives none."""

    name: str
    capability: tuple[int, int] | None


class Driver(NamedTuple):
    """NVIDIA's driver: the newest CUDA that it supports, the GPUs that it exposes, and its error on starting."""

    cuda_version: tuple[int, int] = (0, 0)
    cards: tuple[Card, ...] = ()
    error: int = 0


@functools.cache
def driver() -> Driver:
    """What the driver reports to this process. With no driver there are no cards."""
    try:
        library = ctypes.CDLL(_DRIVER)
    except OSError:
        return Driver()

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int(0)
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    def card(index: int) -> Card:
        name, major, minor = ctypes.create_string_buffer(256), 0, 0
        with contextlib.suppress(AttributeError):  # these only serve to explain a refusal
            device = ask("cuDeviceGet", index)
            major, minor = (ask("cuDeviceGetAttribute", attribute, device) for attribute in _CAPABILITY_ATTRIBUTES)
            library.cuDeviceGetName(name, len(name), device)
        return Card(name.value.decode(errors="replace") or "NVIDIA GPU", (major, minor) if major else None)

    if error := library.cuInit(0):
        return Driver(error=0 if error in _NO_DEVICE else error)
    return Driver(divmod(ask("cuDriverGetVersion") // 10, 100), tuple(map(card, range(ask("cuDeviceGetCount")))))


def gpu_count() -> int:
    """The number of GPUs that the driver exposes to this process."""
    return len(driver().cards)


def is_absent() -> bool:
    """Whether the machine has no GPU at all, as opposed to one that cannot be used."""
    return not gpu_count() and not driver().error


@functools.cache
def unavailable_reason(gpu: int = 0) -> str | None:
    """Why this GPU cannot be used, if it cannot."""
    found = driver()
    if is_absent():
        return f"no NVIDIA GPU was found. One needs its driver, and CUDA's libraries from: {INSTALL}"
    if found.error:
        return f"NVIDIA's driver failed to start, with CUDA error {found.error}. After a driver's update, reboot."
    ort = runtime()
    if PROVIDER not in ort.get_available_providers():
        return f"this onnxruntime is built for CPUs only. Run: pip uninstall onnxruntime onnxruntime-gpu; {INSTALL}"
    major, (name, capability) = int(ort.cuda_version.partition(".")[0] or max(_NEEDS)), found.cards[gpu]
    release, oldest = _NEEDS[min(major, max(_NEEDS))]
    if capability and capability < oldest:  # first, because no new driver or library would help
        return f"the {name} has compute capability {dotted(capability)}, and CUDA {major} needs {dotted(oldest)}."
    if found.cuda_version[0] < major:
        return (
            f"NVIDIA's driver supports only CUDA {dotted(found.cuda_version)}, and onnxruntime needs CUDA {major}. "
            f"Update the driver to release {release} or later."
        )
    if missing := _missing_library():
        return f"{missing} cannot be loaded. Install CUDA {major} and cuDNN 9 with: {INSTALL}"
    ort.set_default_logger_severity(3)  # or it warns at each session that its CUDA provider is not a plugin
    return None


def dotted(version: tuple[int, ...]) -> str:
    """A version as text."""
    return ".".join(map(str, version))


def _missing_library() -> str | None:
    """Loads CUDA's libraries, and names the first that fails."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runtime().preload_dlls()  # it prints what it cannot load, and raises nothing
    for line in output.getvalue().splitlines():
        if line.startswith("Failed to load "):
            return line.removeprefix("Failed to load ").partition(": ")[0]
    try:
        ctypes.CDLL(_CUDNN)  # the runtime would miss it only at the first convolution or reduction
    except OSError:
        return f"cuDNN ({_CUDNN})"
    return None

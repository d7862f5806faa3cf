"""The JIT compiler: builds kernels with a C compiler, caches them on disk, and loads them.

toolchain.py finds the compiler. `FEI_CACHE_DIR` moves the cache and `FEI_KERNELS=0` disables kernels.
With `FEI_REQUIRE_KERNELS=1`, a compiler failure is an error.
"""

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fei import forking
from fei.backend.cpu.kernel import Kernel, functions_of
from fei.backend.cpu.toolchain import INSTALL_ADVICE, SOURCES, Toolchain, find_toolchains
from fei.backend.device import usable_cores
from fei.errors import BackendError, warn
from fei.filesystem import cache_root, is_private

# With quotes, a file of the same name in the working directory would be compiled instead.
PRELUDE = "#include <runtime/kernel_abi.h>\n#include <simd/vector.h>\n#include <simd/math.h>\n"
CACHE_BYTES = 256 << 20
# The hand-written kernels in each file. A file is compiled only when a model uses one of its kernels.
# The slowest to compile come first, so that the cores finish together.
KERNEL_FILES = {
    "winograd/winograd3.c": ("winograd3_forward", "winograd3_input_grad", "winograd3_weight_grad"),
    "winograd/winograd5.c": ("winograd5_forward", "winograd5_input_grad", "winograd5_weight_grad", "winograd5_scatter"),
    "gemm/matmul_packed.c": ("matmul_packed",),
    "gemm/matmul.c": ("matmul", "matmul_swapped"),
    "all_finite.c": ("finite_probe",),
    "attention/attention.c": ("attention_forward", "attention_backward"),
    "attention/cached.c": ("cached_attention",),
    "attention/rotary.c": ("rotate",),
    "conv/conv.c": ("conv_forward", "conv_input_grad", "conv_weight_grad"),
    "conv/depthwise.c": ("depthwise_forward", "depthwise_input_grad", "depthwise_weight_grad"),
    "conv/depthwise_wide.c": ("depthwise_wide_forward", "depthwise_wide_input_grad", "depthwise_wide_weight_grad"),
    "conv/pool.c": ("pool_max", "pool_max_grad", "pool_sum", "pool_sum_grad"),
    "concatenate.c": ("concatenate",),
    "dequantize.c": ("dequantize",),
    "fused/batch_tiling.c": ("run_batch_tiles",),
    "fused/loops.c": ("run_fused_loop", "run_updates"),
    "gather_scatter.c": ("gather_rows", "scatter_rows"),
    "linear_loss.c": ("linear_cross_entropy", "linear_cross_entropy_weight_grad"),
    "rnn.c": ("rnn_forward", "rnn_backward"),
    "roi_align.c": ("roi_align", "roi_align_grad"),
    "sparse_rows.c": ("merge_rows", "write_rows"),
    "transpose.c": ("transpose",),
}
_FILE_OF = {function: file for file, functions in KERNEL_FILES.items() for function in functions}
RUNTIME_FILE = "runtime/ort_custom_op.c"
_REGISTER = "RegisterCustomOps"
_KERNELS_PER_PROCESS = 4  # the minimum that justifies starting another compiler

_lock = forking.lock()
_warned = False


def required() -> bool:
    """Whether kernels that cannot be built are an error, where the default is to warn and run on plain ONNX."""
    return os.environ.get("FEI_REQUIRE_KERNELS") == "1"


def available() -> bool:
    """Whether kernels can run. Warns once if they are wanted but cannot be built."""
    global _warned
    if os.environ.get("FEI_KERNELS") == "0":
        return False
    with _lock:
        try:
            runtime_path()
        except BackendError as error:
            if required():
                raise
            if not _warned:
                _warned = True
                advice = f"{INSTALL_ADVICE} FEI_KERNELS=0 hides this warning."
                warn(f"fei runs on plain ONNX, which is slower. {advice} {error}")
            return False
    return True


def runtime_path() -> bytes:
    """The library for `SessionOptions.register_custom_ops_library`. It is bytes, since a str would have to be UTF-8."""
    with _lock:
        return os.fsencode(_current_compiler().runtime_path())


def toolchain() -> Toolchain:
    """The compiler that builds the kernels."""
    with _lock:
        return _current_compiler().toolchain


def addresses(kernels: Iterable[Kernel]) -> dict[str, int]:
    """The address of each kernel's function, valid until the process ends. Compiles those that are missing."""
    texts = dict(address for kernel in kernels for address in functions_of(kernel))
    sources = {name: text or SOURCES / _FILE_OF[name] for name, text in texts.items()}
    with _lock:
        loaded = _current_compiler().load(sources)
    return {function: loaded[function].address for function in sources}


@dataclass(frozen=True)
class _Function:
    address: int
    library: Path


class _Cache:
    """The disk cache: libraries named by their content hash, and for each key a small file that names its library.

    The hash detects corruption before the loader crashes on it. No method raises: any failure is a cache miss.
    """

    def __init__(self, folder: Path, suffix: str) -> None:
        self.folder, self.suffix = folder, suffix

    def find(self, key: str) -> Path | None:
        with suppress(OSError, ValueError):
            self._check_private()
            entry = self.folder / key
            digest = entry.read_text("ascii")
            library = self.folder / f"{digest}{self.suffix}"
            if _hash(library.read_bytes()) == digest:
                with suppress(OSError):  # for LRU eviction
                    os.utime(entry)
                    os.utime(library)
                return library
        return None

    def add(self, keys: Iterable[str], library: Path) -> None:
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_private()
            data = library.read_bytes()
            digest = _hash(data)
            with suppress(PermissionError):  # Windows cannot replace a library that another process has loaded
                self._write(f"{digest}{self.suffix}", data)
            for key in keys:
                self._write(key, digest.encode())

    def trim(self) -> None:
        with suppress(OSError):
            self._check_private()
            files = [(path.stat(), path) for path in self.folder.glob("[0-9a-f]" * 32 + "*")]  # only cache entries
            total = 0
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
                total += max(status.st_size, 4096)
                if total > CACHE_BYTES:
                    path.unlink(missing_ok=True)

    def _check_private(self) -> None:
        """Rejects a folder that others can write to, since they could then run code as this user."""
        if not is_private(self.folder):
            raise PermissionError(self.folder)

    def _write(self, name: str, data: bytes) -> None:
        handle, temporary = tempfile.mkstemp(prefix=name, dir=self.folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(data)
            Path(temporary).replace(self.folder / name)
        finally:
            Path(temporary).unlink(missing_ok=True)


class _Compiler:
    """One compiler with its flags, and the functions that it has loaded into this process."""

    def __init__(self, toolchain: Toolchain, cache: Path) -> None:
        self.toolchain = toolchain
        self.cache = _Cache(cache, toolchain.suffix)
        self.loaded: dict[str, _Function] = {}
        self.runtime_error: str | None = None
        headers = [path.read_bytes() for path in sorted(SOURCES.rglob("*.h"))]
        self.identity = _hash(repr((toolchain, _cpu(), headers)).encode())

    def runtime_path(self) -> str:
        if self.runtime_error is None:
            try:
                return str(self.load({_REGISTER: SOURCES / RUNTIME_FILE})[_REGISTER].library)
            except BackendError as error:
                self.runtime_error = error.message
        raise BackendError(self.runtime_error)

    def load(self, sources: dict[str, str | Path]) -> dict[str, _Function]:
        """Loads each function from its generated text or its hand-written file."""
        try:
            missing = {name: source for name, source in sources.items() if not self._find(name, source)}
            if missing:
                self._build(missing)
        except (OSError, AttributeError) as error:
            raise BackendError(f"The kernels cannot be built and loaded: {error}") from error
        return self.loaded

    def _key(self, source: str | Path) -> str:
        return _hash(self.identity.encode() + (source.read_bytes() if isinstance(source, Path) else source.encode()))

    def _find(self, function: str, source: str | Path) -> bool:
        if function not in self.loaded and (library := self.cache.find(self._key(source))):
            with suppress(OSError, AttributeError):  # just evicted, or on a disk that forbids running code
                self._open(function, library)
        return function in self.loaded

    def _open(self, function: str, library: Path) -> None:
        symbol = ctypes.CDLL(str(library))[function]  # ctypes never unloads a library
        self.loaded[function] = _Function(ctypes.cast(symbol, ctypes.c_void_p).value or 0, library)

    def _build(self, sources: dict[str, str | Path]) -> None:
        cores = usable_cores()
        distinct = dict.fromkeys(sources.values())
        texts = sorted((source for source in distinct if isinstance(source, str)), key=len)
        files = [source for source in distinct if isinstance(source, Path)]
        parts = min(cores, -(-len(texts) // _KERNELS_PER_PROCESS))
        units: list[list[str | Path]] = [[source] for source in sorted(files, key=_compile_order)]
        units += [list(texts[part::parts]) for part in range(parts)]
        folder = _workspace()
        with ThreadPoolExecutor(cores) as pool:
            libraries = list(pool.map(lambda unit: self._compile(unit, folder), units))
        for unit, library in zip(units, libraries, strict=True):
            self.cache.add(map(self._key, unit), library)
            for function, source in sources.items():
                if source in unit and not self._find(function, source):
                    self._open(function, library)
        self.cache.trim()

    def _compile(self, unit: list[str | Path], folder: Path) -> Path:
        """Compiles one hand-written file, or several generated functions, into a shared library."""
        first = unit[0]
        text = f"#include <{first.relative_to(SOURCES).as_posix()}>" if isinstance(first, Path) else PRELUDE
        text += "\n".join(source for source in unit if isinstance(source, str))
        folder.mkdir(mode=0o700, exist_ok=True)  # a forked child removes it when it exits
        library = Path(tempfile.mkdtemp(dir=folder), f"kernels{self.toolchain.suffix}")
        self.toolchain.compile(text, library)
        return library


def _compile_order(file: Path) -> int:
    return next((i for i, name in enumerate(KERNEL_FILES) if SOURCES / name == file), 0)


def _current_compiler() -> _Compiler:
    return _find_compiler(*(os.environ.get(name, "") for name in ("CC", "FEI_CFLAGS", "PATH")), cache_root())


@functools.cache
def _find_compiler(cc: str, extra_flags: str, search_path: str, cache: Path) -> _Compiler:
    """The first compiler that can build the runtime, or else the last. The system's may lack the C headers, say."""
    for found in (toolchains := find_toolchains(cc, extra_flags, search_path)):
        compiler = _Compiler(found, cache.absolute() / "kernels")
        with suppress(BackendError):
            if found is toolchains[-1] or compiler.runtime_path():
                break
    return compiler


@functools.cache
def _workspace() -> Path:
    """Where libraries are built, and where they stay for this process if the cache cannot take them."""
    folder = tempfile.TemporaryDirectory(prefix="fei-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return Path(folder.name)


def _cpu() -> list[str]:
    """Identifies the CPU, so that machines with a shared home folder do not share `-march=native` code."""
    fields = ("model name", "flags", "Features", "CPU implementer", "CPU part")
    with suppress(OSError):
        first_cpu = Path("/proc/cpuinfo").read_text("utf-8", "replace").partition("\n\n")[0]
        if lines := [line for line in first_cpu.splitlines() if line.startswith(fields)]:
            return lines
    extensions = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return [platform.machine(), os.environ.get("PROCESSOR_IDENTIFIER", ""), *extensions]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]

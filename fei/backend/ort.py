"""Loads ONNX Runtime and creates its sessions. No other module imports it."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fei.errors import BackendError

# Idle threads spin long enough to bridge the steps of a loop, and then release the cores.
_SPIN_MICROSECONDS = 2000
# A tensor cannot span the arena's regions, so many small ones waste memory. Pages cost nothing until they are used.
_FIRST_REGION = 256 << 20


@functools.cache
def runtime() -> Any:
    """The onnxruntime module, imported on first use."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    # One arena for all of fei's sessions, so that steps for many shapes take no more memory than the largest.
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with contextlib.suppress(Exception):  # the user has registered one already
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"initial_chunk_size_bytes": _FIRST_REGION}))
    return ort


def quantization_tools() -> Any:
    """The onnxruntime.quantization module, imported on first use."""
    return importlib.import_module(f"{runtime().__name__}.quantization")


def session_options(threads: int, profile_folder: str | None = None, spins: bool = True) -> Any:
    """Session options for a training step on any device. Without `spins`, the session's idle threads sleep at once."""
    ort = runtime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors arrive as exceptions
    options.enable_mem_pattern = False  # a pattern is one block for each session, which others cannot reuse
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    # The runtime's rewrites gain little on a training graph, take long on a deep one, and some give wrong results.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # This keeps the nodes in the order they were written, which frees each activation as early as it can be.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if profile_folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(profile_folder, "profile"))
    return options


def open_session(
    model: bytes | str, options: Any, provider: str, provider_options: Mapping[str, str] | None = None
) -> Any:
    """Creates a session on an execution provider for a model's bytes or path. It must be held by a `ThreadOwner`."""
    providers = [(provider, dict(provider_options or {}))]
    with explained("the runtime cannot compute this graph"):
        session = runtime().InferenceSession(model, options, providers=providers, enable_fallback=0)
    if provider not in session.get_providers():  # it falls back to the CPU even when told not to
        raise BackendError(f"the runtime could not start its {provider}.")
    return session


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Converts ONNX Runtime's exceptions, which have no common base class, to `BackendError`."""
    try:
        yield
    except Exception as error:
        raise failure(what, error) from None


def failure(what: str, error: Exception) -> BackendError:
    """The `BackendError` for an ONNX Runtime exception, with the C++ details removed from its message."""
    reason = str(error).rpartition("Status Message: ")[2].rpartition(" : ")[2]
    return BackendError(f"{what}: {reason.strip()[:400]}")

"""How much memory a lowered step needs, and how much the process has."""

import contextlib
import ctypes
import gc
import math
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fei.backend.device import cgroup_folders
from fei.backend.program import Lowered
from fei.graph.onnx import protos
from fei.graph.symbolic_dim import Dim, SizeValues, is_known

_VIEWS = ("Reshape", "Identity")  # ONNX Runtime gives their output the input's memory
# For cgroups v2 and v1: the files of the limit and the usage, and the prefix in memory.stat of counts with subgroups.
_CGROUP_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


class Lifetimes:
    """The size of each tensor of a lowered step, and the first and last node during which it exists."""

    def __init__(self, lowered: Lowered) -> None:
        sizes, nodes = dict(lowered.sizes), lowered.emitter.nodes
        for x, name in lowered.emitter.names.items():
            if name not in sizes and all(map(is_known, x.shape)):
                sizes[name] = math.prod(x.shape) * x.dtype.itemsize
        dims: dict[Dim, int] = {}
        spans: dict[str, list[int]] = {}
        records = []
        for position, node in enumerate(nodes):
            for name in (name for inner in protos.all_nodes([node]) for name in inner.input):
                if name in spans:
                    spans[name][1] = position
            for name in (*node.output, node.name):  # under its own name, a node's scratch memory
                if node.op_type in _VIEWS and node.input[0] in spans:
                    spans[name] = spans[node.input[0]]
                elif node.op_type not in _VIEWS and name in sizes:
                    spans[name] = [position, position, dims.setdefault(sizes[name], len(dims))]
                    records.append(spans[name])
        for name in lowered.types.keys() & spans.keys():
            spans[name][1] = len(nodes)
        self._dims, self._records = list(dims), np.array(records, np.int32).reshape(-1, 3)

    def peak(self, sizes: SizeValues) -> int:
        """The most bytes that exist at once, without the step's inputs."""
        first, last, index = self._records.T
        size = np.array([sizes[dim] for dim in self._dims], float)[index]
        changes = np.bincount(np.concatenate([first, last + 1]), np.concatenate([size, -size]))
        return int(changes.cumsum().max(initial=0))


def release_garbage() -> None:
    """Return unreachable objects' memory to the system. A traced graph has cycles, and glibc keeps what is freed."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def resident_bytes() -> int | None:
    """The memory that this process occupies, or None on a system other than Linux."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text("ascii").split()[1]) * mmap.PAGESIZE
    return None


def available_bytes(root: Path = Path("/")) -> int | None:
    """How much more this process can get, within its cgroups' limits, or None on a system other than Linux."""
    return min(_headrooms(root), default=None)


def _headrooms(root: Path) -> Iterator[int]:
    with contextlib.suppress(OSError, KeyError):
        counts = _counts(root / "proc/meminfo")
        yield 1024 * (counts["MemAvailable:"] + counts["SwapFree:"])
    for folder, is_v1 in cgroup_folders("memory", root):
        *files, prefix = _CGROUP_FILES[is_v1]
        with contextlib.suppress(OSError, ValueError, KeyError):  # v2 writes no limit as "max"
            limit, used = (int((folder / name).read_text("ascii")) for name in files)
            counts = _counts(folder / "memory.stat")
            yield max(limit - used + counts[f"{prefix}active_file"] + counts[f"{prefix}inactive_file"], 0)


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text("ascii").splitlines())}

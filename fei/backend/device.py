"""Device selection, and the number of CPU cores that a process may use."""

import contextlib
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fei import launcher
from fei.backend import cuda
from fei.errors import BackendError, BadArgument
from fei.graph.validation import check_int

CONTEXT = re.compile(r"auto|cpu|cuda|(cpu|cuda):[0-9]{1,4}")
PRECISIONS = ("float32", "tf32")
_is_folder = os.path.isdir  # Path.is_dir raises where the parent may not be read


@dataclass(frozen=True)
class Device:
    """A device: the CPU, or the GPU with index `gpu`. Devices with the same `gpu` can use each other's buffers."""

    threads: int
    gpu: int | None = None
    graphs: bool = False  # whether each step is captured as a CUDA graph
    precision: str = "float32"  # of the matrix products and convolutions on a GPU
    profile_folder: str | None = None  # where the runtime writes the time of each node

    def __str__(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    @classmethod
    def named(cls, context: str = "cpu", threads: int | None = None, precision: str = "float32") -> "Device":
        """The device for a user's `context`, `threads` and `precision`."""
        if not isinstance(context, str) or not CONTEXT.fullmatch(context):
            raise BadArgument(f"context must be 'cpu', 'cuda', 'cuda:N' or 'auto', not {context!r:.80}.")
        if not isinstance(precision, str) or precision not in PRECISIONS:
            raise BadArgument(f"precision must be 'float32' or 'tf32', not {precision!r:.80}.")
        kind, _, number = (_automatic() if context == "auto" else context).partition(":")
        gpu = _gpu(int(number) if number else None) if kind == "cuda" else None
        return cls(usable_cores() if threads is None else check_int(threads, "threads", 1), gpu, precision=precision)

    @classmethod
    def from_contexts(
        cls, context: str | Sequence[str], threads: int | None = None, graphs: bool = False, precision: str = "float32"
    ) -> list["Device"]:
        """The devices for one context or a list of them. The cores, or `threads`, are divided among them."""
        contexts = [context] if isinstance(context, str) or not isinstance(context, Sequence) else context
        if not contexts:
            raise BadArgument("context cannot be an empty list.")
        if graphs and len(contexts) > 1:
            raise BadArgument("cuda_graphs needs a single context. For several GPUs, start one MPI rank for each.")
        devices = [cls.named(name, threads, precision) for name in contexts]
        return [dataclasses.replace(x, threads=max(1, x.threads // len(devices)), graphs=bool(graphs)) for x in devices]


def _gpu(number: int | None) -> int:
    """A validated GPU index."""
    if number is not None and number >= (count := cuda.gpu_count()) > 0:
        raise BackendError(f"there is no cuda:{number}: the last GPU is cuda:{count - 1}.")
    gpu = _default_gpu() if number is None else number
    if reason := cuda.unavailable_reason(gpu):
        raise BackendError(f"cannot use cuda: {reason}")
    return gpu


def _default_gpu() -> int:
    """The ranks on one machine are assigned to its GPUs round-robin."""
    return launcher.local_rank() % max(1, cuda.gpu_count())


@functools.cache
def _automatic() -> str:
    problem = cuda.unavailable_reason(_default_gpu())
    context = "cpu" if problem else f"cuda:{_default_gpu()}"
    reason = "" if not problem else f", since {'no NVIDIA GPU was found' if cuda.is_absent() else problem}"
    if launcher.rank() == 0:
        print(f"fei: auto chose {context}{reason}", file=sys.stderr)
    return context


def usable_cores() -> int:
    """The number of physical cores that this process may use, within its container's limits."""
    if sys.platform != "linux":
        import psutil

        return max(1, (psutil.cpu_count(logical=False) or 1) // launcher.local_size())
    allowed = os.sched_getaffinity(0)
    cores, sharers = physical_cores(allowed), launcher.local_size()
    with contextlib.suppress(OSError):
        # Inequality would not do: MPICH's launcher pins itself to each CPU in turn while it reads the topology.
        if not allowed.issuperset(os.sched_getaffinity(os.getppid())):
            sharers = 1  # the launcher has bound this process to its share already
    return max(1, min([cores // sharers, *(quota // launcher.local_size() for quota in cpu_quotas())]))


def physical_cores(cpus: Iterable[int], root: Path = Path("/")) -> int:
    """The number of cores that these logical CPUs belong to. A core's hyperthreads share its arithmetic units."""

    def siblings(cpu: int) -> bytes | int:
        with contextlib.suppress(OSError):
            return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_bytes().strip() or cpu
        return cpu

    return len(set(map(siblings, cpus)))


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota, in whole cores, of each of this process's cgroups and of their ancestors."""
    for folder, is_v1 in cgroup_folders("cpu", root):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # v2 writes no quota as "max", and v1 as -1
            quota, period = map(int, " ".join((folder / name).read_text("ascii") for name in files).split())
            if quota > 0:
                yield quota // period


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroups and of their ancestors, each with whether it is of version 1."""
    lines = ["0::/", f"1:{controller}:/"]
    with contextlib.suppress(OSError):
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):  # v2 names none
            continue
        mount, parts = root / "sys/fs/cgroup" / controllers, Path(group).parts[1:]
        mount = mount if _is_folder(mount) else mount.with_name(controller)
        # A container may mount its own group as the root, and still be told the host's path to it.
        while parts and not _is_folder(mount.joinpath(*parts)):
            parts = parts[1:]
        for depth in range(len(parts) + 1):
            yield mount.joinpath(*parts[:depth]), bool(controllers)

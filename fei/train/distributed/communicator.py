"""Collective operations over MPI ranks. All ranks must call each method, in the same order."""

import atexit
import contextlib
import functools
import json
import os
import sys
import time
import traceback
import zlib
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

import numpy as np

from fei import launcher
from fei.errors import BackendError, BadArgument, FeiError
from fei.formats.checkpoint import Contents
from fei.graph.types import Array
from fei.terminal_text import printable

_MESSAGE_BYTES = 1 << 26  # far below MPI's limit of 2³¹, and small enough for its own copies


class Communicator:
    """One process alone."""

    rank, size = 0, 1
    is_leaving = False  # all ranks have agreed to stop for a signal

    def add_up(self, vector: Array) -> None:
        """Replace a vector by its sum over all ranks."""

    def largest(self, *numbers: int) -> list[int]:
        """Each number's maximum over all ranks."""
        return list(numbers)

    def agree(self, settings: Mapping[str, object]) -> None:
        """Raise unless all ranks have come here with the same settings."""

    def collect(self, arrays: Mapping[str, Array]) -> list[Mapping[str, Array]]:
        """Every rank's arrays, in the order of the ranks."""
        return [arrays]

    def broadcast(self, contents: Contents) -> Contents:
        """What rank 0 passed."""
        return contents

    def abort_on_error(self) -> contextlib.AbstractContextManager[None]:
        """An exception inside ends every rank, which would otherwise wait for this one for ever."""
        return contextlib.nullcontext()


class MpiCommunicator(Communicator):
    """Only arrays and JSON are sent, since mpi4py's other methods use pickle."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._all = mpi, mpi.COMM_WORLD
        self.rank, self.size = self._all.rank, self._all.size

    def add_up(self, vector: Array) -> None:
        for part in _messages(vector):
            self._all.Allreduce(self._mpi.IN_PLACE, part)

    def largest(self, *numbers: int) -> list[int]:
        vector = np.array(numbers, np.int64)
        self._all.Allreduce(self._mpi.IN_PLACE, vector, self._mpi.MAX)
        return [int(each) for each in vector]

    def agree(self, settings: Mapping[str, object]) -> None:
        if self.largest(0) != [0]:
            raise BackendError("another rank has ended its script. Every rank must call fit_dataset, and as often.")
        sums = [zlib.crc32(repr(each).encode()) for each in settings.values()]
        for name, highest, lowest in zip(settings, self.largest(*sums), self.largest(*(-x for x in sums)), strict=True):
            if highest != -lowest:
                raise BadArgument(f"the ranks differ in {name}. Call fit_dataset in the same way on all of them.")

    def leave(self, process: int) -> None:
        """At exit, answer any rank that waits in `agree`. A forked child is no rank."""
        if os.getpid() == process and not self._mpi.Is_finalized():
            self.largest(1)

    def collect(self, arrays: Mapping[str, Array]) -> list[Mapping[str, Array]]:
        from safetensors.numpy import load, save

        own = np.frombuffer(save({name: np.asarray(each, order="C") for name, each in arrays.items()}), np.uint8)
        sizes = np.zeros(self.size, np.int64)
        self._all.Allgather(np.array([own.size], np.int64), sizes)
        joined = np.empty(sizes.sum(), np.uint8)
        self._all.Allgatherv(own, (joined, sizes))
        return [load(part.tobytes()) for part in np.split(joined, np.cumsum(sizes[:-1]))]

    def broadcast(self, contents: Contents) -> Contents:
        listing = {name: (each.dtype.name, each.shape) for name, each in contents.arrays.items()}
        text = json.dumps([contents.document, listing], default=np.ndarray.tolist).encode() if self.rank == 0 else b""
        document, listing = json.loads(
            self._received(np.frombuffer(text, np.uint8), *self.largest(len(text))).tobytes()
        )
        arrays = {}
        for name, (dtype, shape) in listing.items():
            own = np.ascontiguousarray(contents.arrays[name] if self.rank == 0 else ()).reshape(-1).view(np.uint8)
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            arrays[name] = self._received(own, size).view(dtype).reshape(shape)
        return Contents(document, arrays)

    def _received(self, own: Array, size: int) -> Array:
        data = own.copy() if self.rank == 0 else np.empty(size, np.uint8)
        for part in _messages(data):
            self._all.Bcast(part)
        return data

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.is_leaving:
                raise
            self.abort(type(error), error, error.__traceback__)

    def abort(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Say what went wrong, and end the job."""
        if self.is_leaving and kind is KeyboardInterrupt:
            return sys.__excepthook__(kind, error, trace)
        if self.rank:
            time.sleep(launcher.GRACE_SECONDS)  # if rank 0 has the same error, one message is enough
        text = (
            f"{kind.__name__}: {error}" if isinstance(error, FeiError) else "".join(traceback.format_exception(error))
        )
        sys.stdout.flush()
        print(f"rank {self.rank}: {printable(text)}", file=sys.stderr, flush=True)
        time.sleep(0.1)  # or the launcher may drop that message as it kills us
        self._all.Abort(1)
        os._exit(1)  # MPICH's Abort may return before the launcher has acted on it


def init_communicator() -> Communicator:
    """The processes that this one was started with."""
    expected = launcher.size()
    if expected == 1:
        return Communicator()
    alone = "For separate runs, give each its own folder and set FEI_MPI=0."
    try:
        with contextlib.nullcontext() if "mpi4py.MPI" in sys.modules else launcher.waiting_for_others():
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        message = f"this is one of {expected} processes, but MPI cannot be loaded ({str(error).splitlines()[0]})."
        raise BackendError(f"{message} Install it with: pip install 'fei[mpi]'. {alone}") from None
    if MPI.COMM_WORLD.size != expected:
        library = " ".join(MPI.Get_library_version().split()[:3])
        raise BackendError(
            f"{expected} processes were started, but mpi4py sees {MPI.COMM_WORLD.size}: the launcher is not that of "
            f"its MPI ({library}). Use the mpiexec beside {sys.executable}. {alone}"
        )
    return _started(MPI)


@functools.cache
def _started(mpi: Any) -> MpiCommunicator:
    world = MpiCommunicator(mpi)
    atexit.register(world.leave, os.getpid())
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = world.abort  # from here on, a rank that dies would wait at exit for the others
    return world


def _messages(vector: Array) -> Iterator[Array]:
    step = _MESSAGE_BYTES // vector.itemsize
    return (vector[start : start + step] for start in range(0, vector.size, step))

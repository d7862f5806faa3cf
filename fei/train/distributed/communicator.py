"""Collective operations over MPI ranks: all-reduce, all-gather and broadcast.

All ranks must call each method, in the same order.
"""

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

_MESSAGE_BYTES = 1 << 26  # far below MPI's limit of 2³¹, to keep its internal copies small


class Communicator:
    """The collective operations, implemented for a single process."""

    rank, size = 0, 1
    is_stopping = False  # all ranks have agreed to stop for a signal

    def all_reduce_sum(self, vector: Array) -> None:
        """Replaces `vector` in place with its sum over all ranks."""

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """Returns each number's maximum over all ranks."""
        return list(numbers)

    def all_equal(self, number: int) -> bool:
        """Whether all ranks passed the same number."""
        return self.all_reduce_max(number, -number) == [number, -number]

    def check_same(self, settings: Mapping[str, object]) -> None:
        """Raises unless all ranks call this with equal settings."""

    def all_gather(self, arrays: Mapping[str, Array]) -> list[Mapping[str, Array]]:
        """Returns every rank's arrays, in rank order."""
        return [arrays]

    def broadcast(self, contents: Contents) -> Contents:
        """Returns the contents that rank 0 passed."""
        return contents

    def first_message(self, text: str) -> str:
        """Returns the first non-empty `text` among the ranks, so that all can report one rank's error."""
        gathered = self.all_gather({"text": np.frombuffer(text.encode(errors="replace"), np.uint8)})
        return next((arrays["text"].tobytes().decode() for arrays in gathered if arrays["text"].size), "")

    def abort_on_error(self) -> contextlib.AbstractContextManager[None]:
        """An exception in the block aborts all ranks, which would otherwise wait forever."""
        return contextlib.nullcontext()


class MpiCommunicator(Communicator):
    """The collective operations over MPI_COMM_WORLD. Sends only arrays and JSON, to avoid mpi4py's pickle."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._comm = mpi, mpi.COMM_WORLD
        self.rank, self.size = self._comm.rank, self._comm.size

    def all_reduce_sum(self, vector: Array) -> None:
        for part in _chunks(vector):
            self._comm.Allreduce(self._mpi.IN_PLACE, part)

    def all_reduce_max(self, *numbers: int) -> list[int]:
        vector = np.array(numbers, np.int64)
        self._comm.Allreduce(self._mpi.IN_PLACE, vector, self._mpi.MAX)
        return [int(number) for number in vector]

    def check_same(self, settings: Mapping[str, object]) -> None:
        if self.all_reduce_max(0) != [0]:
            raise BackendError("another rank has ended its script. Every rank must call fit_dataset, and as often.")
        for name, value in settings.items():
            if not self.all_equal(zlib.crc32(repr(value).encode())):
                raise BadArgument(f"the ranks differ in {name}. Call fit_dataset in the same way on all of them.")

    def leave(self, process: int) -> None:
        """At exit, releases any rank that waits in `check_same`. Does nothing in a forked child."""
        if os.getpid() == process and not self._mpi.Is_finalized():
            self.all_reduce_max(1)

    def all_gather(self, arrays: Mapping[str, Array]) -> list[Mapping[str, Array]]:
        from safetensors.numpy import load, save

        local = np.frombuffer(save({name: np.asarray(array, order="C") for name, array in arrays.items()}), np.uint8)
        sizes = np.zeros(self.size, np.int64)
        self._comm.Allgather(np.array([local.size], np.int64), sizes)
        gathered = np.empty(sizes.sum(), np.uint8)
        self._comm.Allgatherv(local, (gathered, sizes))
        return [load(part.tobytes()) for part in np.split(gathered, np.cumsum(sizes[:-1]))]

    def broadcast(self, contents: Contents) -> Contents:
        listing = {name: (array.dtype.name, array.shape) for name, array in contents.arrays.items()}
        text = json.dumps([contents.document, listing], default=np.ndarray.tolist).encode() if self.rank == 0 else b""
        header = self._broadcast_bytes(np.frombuffer(text, np.uint8), *self.all_reduce_max(len(text)))
        document, listing = json.loads(header.tobytes())
        arrays = {}
        for name, (dtype, shape) in listing.items():
            local = np.ascontiguousarray(contents.arrays[name] if self.rank == 0 else ()).reshape(-1).view(np.uint8)
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            arrays[name] = self._broadcast_bytes(local, size).view(dtype).reshape(shape)
        return Contents(document, arrays)

    def _broadcast_bytes(self, local: Array, size: int) -> Array:
        data = local.copy() if self.rank == 0 else np.empty(size, np.uint8)
        for part in _chunks(data):
            self._comm.Bcast(part)
        return data

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.is_stopping:
                raise
            self.abort(type(error), error, error.__traceback__)

    def abort(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Prints the error and aborts the job."""
        if self.is_stopping and kind is KeyboardInterrupt:
            return sys.__excepthook__(kind, error, trace)
        if self.rank:
            time.sleep(launcher.GRACE_SECONDS)  # if rank 0 has the same error, one message is enough
        lines = [f"{kind.__name__}: {error}"] if isinstance(error, FeiError) else traceback.format_exception(error)
        sys.stdout.flush()
        print(f"rank {self.rank}: {printable(''.join(lines))}", file=sys.stderr, flush=True)
        time.sleep(0.1)  # otherwise the launcher may drop the message when it kills this process
        self._comm.Abort(1)
        os._exit(1)  # MPICH's Abort may return before the launcher has acted on it


def init_communicator() -> Communicator:
    """Returns the communicator of the launched processes, initializing MPI if there are several."""
    expected = launcher.size()
    if expected == 1:
        return Communicator()
    advice = "For separate runs, give each its own folder and set FEI_MPI=0."
    try:
        with contextlib.nullcontext() if "mpi4py.MPI" in sys.modules else launcher.waiting_for_others():
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        message = f"this is one of {expected} processes, but MPI cannot be loaded ({str(error).splitlines()[0]})."
        raise BackendError(f"{message} Install it with: pip install 'fei[mpi]'. {advice}") from None
    if MPI.COMM_WORLD.size != expected:
        library = " ".join(MPI.Get_library_version().split()[:3])
        raise BackendError(
            f"{expected} processes were started, but mpi4py sees {MPI.COMM_WORLD.size}: the launcher is not that of "
            f"its MPI ({library}). Use the mpiexec beside {sys.executable}. {advice}"
        )
    return _mpi_communicator(MPI)


@functools.cache
def _mpi_communicator(mpi: Any) -> MpiCommunicator:
    world = MpiCommunicator(mpi)
    atexit.register(world.leave, os.getpid())
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = world.abort  # otherwise a failed rank would block in MPI_Finalize
    return world


def _chunks(vector: Array) -> Iterator[Array]:
    step = _MESSAGE_BYTES // vector.itemsize
    return (vector[start : start + step] for start in range(0, vector.size, step))

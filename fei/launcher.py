"""Reads the rank and the job's size from the environment of mpiexec or srun, without loading MPI."""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

# For MPICH and its relatives, Open MPI, and Slurm: the job's size, this rank, and the ranks on this machine.
_VARIABLES = (
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE"),
)
_LOCAL_RANKS = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
# Its input closes when the parent dies. The parent's id would not tell: on Windows it outlives the process.
_WATCH = """
import os, sys, threading, time
_, seconds, parent, message = sys.argv
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
time.sleep(int(seconds))
print(message, file=sys.stderr, flush=True)
time.sleep(0.1)
os.kill(int(parent), 9)
"""
GRACE_SECONDS = 1.0  # for the other ranks to print their own errors


def size() -> int:
    """How many processes were started together. `FEI_MPI=0` makes each a job of its own."""
    names = next((names for names in _VARIABLES if names[0] in os.environ), None)
    return 1 if names is None or os.environ.get("FEI_MPI") == "0" else _first_number(names[0], default=1)


def rank() -> int:
    """This process's number among those that were started together, from 0."""
    return _first_number(*(names[1] for names in _VARIABLES), default=0) if size() > 1 else 0


def local_size() -> int:
    """How many of them are on this machine."""
    return _first_number(*(names[2] for names in _VARIABLES), default=1)


def local_rank() -> int:
    """This process's number among those."""
    return _first_number(*_LOCAL_RANKS, default=0)


@contextlib.contextmanager
def waiting_for_others() -> Iterator[None]:
    """Kill this process if the block takes too long, since MPI_Init waits for ever for a rank that never calls it.

    MPI_Init holds the GIL, so the watchdog is a separate process.
    """
    seconds = _first_number("FEI_MPI_WAIT", default=120)
    message = (
        f"rank {rank()}: the other ranks did not call fit_dataset within {seconds} s. Every rank must call it. "
        "If they need longer to get there, set FEI_MPI_WAIT to more seconds."
    )
    command = [sys.executable, "-I", "-S", "-c", _WATCH, str(seconds), str(os.getpid()), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watch:
        try:
            yield
        finally:
            watch.kill()


def _first_number(*names: str, default: int) -> int:
    """The first of some variables that holds a number. Slurm writes four tasks on each of two machines as 4(x2)."""
    texts = (os.environ.get(name, "").replace("(", ",").partition(",")[0] for name in names)
    return next((int(text) for text in texts if text.isdecimal()), default)


def _die_loudly_after_an_error() -> None:
    """Exit by a signal, since a launcher does not end the job for a rank that fails before MPI has started."""
    if isinstance(getattr(sys, "last_value", None), Exception):
        sys.stdout.flush()
        time.sleep(GRACE_SECONDS)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


if size() > 1:
    atexit.register(_die_loudly_after_an_error)

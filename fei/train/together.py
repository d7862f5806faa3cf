"""Several modules as one: their locks, and their state in a single checkpoint."""

import contextlib
import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from fei import forking
from fei.errors import BadArgument, CheckpointError
from fei.formats import checkpoint
from fei.formats.checkpoint import Contents
from fei.graph.types import Array
from fei.train import checkpointing
from fei.train.module import Module


class Locks:
    """Takes modules' locks, and raises where two threads would otherwise wait for each other for ever."""

    def __init__(self) -> None:
        self._guard = forking.lock()
        self._owners: dict[int, int] = {}  # lock to thread
        self._wanted: dict[int, int] = {}  # thread to lock

    @contextlib.contextmanager
    def holding(self, modules: Iterable[Module]) -> Iterator[None]:
        """Every thread takes them in the same order, so only nested blocks can clash."""
        with contextlib.ExitStack() as stack:
            for module in sorted(modules, key=lambda each: id(each.binding.lock)):
                stack.enter_context(self._holding(module))
            yield

    @contextlib.contextmanager
    def _holding(self, module: Module) -> Iterator[None]:
        me, lock = threading.get_ident(), id(module.binding.lock)
        if self._owners.get(lock) == me:
            yield
            return
        with self._guard:
            owner = self._owners.get(lock)
            while owner in self._wanted:
                owner = self._owners.get(self._wanted[owner])
            if owner == me:
                advice = "Name all the modules in one use(...), and save outside it."
                raise BadArgument(f"two threads each hold a module that the other is waiting for. {advice}")
            self._wanted[me] = lock
        try:
            with module.binding.lock:
                with self._guard:
                    del self._wanted[me]
                    self._owners[lock] = me
                try:
                    yield
                finally:
                    with self._guard:
                        del self._owners[lock]
        finally:
            with self._guard:
                self._wanted.pop(me, None)


def capture(modules: Mapping[str, Module]) -> Contents:
    """Each module's checkpoint under its number, since a name may hold a slash. Hold their locks."""
    contents = Contents({"modules": {}})
    for number, (name, module) in enumerate(modules.items()):
        part = checkpointing.capture(module)
        contents.add(str(number), part.arrays)
        contents.document["modules"][name] = part.document
    return contents


def read(file: Path) -> Contents:
    """A checkpoint of several modules."""
    contents = checkpoint.read(file)
    if "modules" not in contents.document:
        raise CheckpointError(f"{file} holds one module, not a session. Use that module's own restore.")
    return contents


def restore(modules: Mapping[str, Module], contents: Contents, file: Path) -> None:
    """Restore all modules or none. Values are written in place, so what was shared stays shared. Hold their locks."""
    parts = _parts(contents)
    if parts.keys() != modules.keys():
        raise CheckpointError(f"{file} holds the modules {sorted(parts)}, but the session has {sorted(modules)}.")
    params = {
        name: checkpointing.matching_params(each, parts[name], f"{name!r} in {file}") for name, each in modules.items()
    }
    _check_sharing(modules, params, file)
    before = _parts(copy.deepcopy(capture(modules)))
    try:
        for name, module in modules.items():
            checkpointing.restore(module, parts[name], params[name])
    except BaseException:  # such as Ctrl-C, or no memory for an optimizer's slots
        for name, module in modules.items():
            checkpointing.restore(module, before[name], before[name].group("param"))
        raise


def _parts(contents: Contents) -> dict[str, Contents]:
    documents = contents.document["modules"].items()
    return {name: Contents(each, contents.group(str(number))) for number, (name, each) in enumerate(documents)}


def _check_sharing(modules: Mapping[str, Module], params: Mapping[str, Mapping[str, Array]], file: Path) -> None:
    """One buffer cannot take two values."""
    seen: dict[int, tuple[str, Array]] = {}
    for name, module in modules.items():
        for key, value in params[name].items():
            other, first = seen.setdefault(id(module.binding.parameters[key].buffer), (name, value))
            if first is not value and not np.array_equal(first, value, equal_nan=True):
                raise CheckpointError(f"{other!r} and {name!r} share {key} here, but each has its own in {file}.")

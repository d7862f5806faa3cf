"""`Session`: several named modules with one log, one checkpoint and thread-safe access."""

import contextlib
import copy
import json
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from fei import forking, launcher
from fei.errors import BadArgument, CheckpointError, SessionAlreadyExists, suggest
from fei.filesystem import PathLike, cannot_write
from fei.formats import checkpoint
from fei.formats.checkpoint import Contents
from fei.graph.core import require
from fei.graph.types import Array
from fei.graph.validation import check_int
from fei.keywords import suggests_keywords
from fei.train import checkpointing
from fei.train.callbacks.tracker import TRACKERS, Tracker, outcome_of
from fei.train.module import Module
from fei.train.run import run_dir
from fei.train.run.context import as_scalar, state_keys

CHECKPOINT, MESSAGES = "session.fei", "messages.log"
_OUT_OF_ORDER_SECONDS = 5.0


@suggests_keywords
class Session:
    """A context manager that holds named modules, logs scalars, and saves all modules in one checkpoint.

    Under MPI, only rank 0 writes.

    Args:
        folder: Where session.fei, log.jsonl and messages.log are written.
        modules: Modules by name. `add` takes more.
        trackers: Trackers, or their names, that receive every logged scalar.
        resume: Whether to continue an earlier session in `folder`. This restores `modules` on entry, if anything was
            saved. After adding modules with `add`, call `restore` yourself.

    Attributes:
        state: A dict for the program's own state, which is saved as JSON.
        logger: A `logging.Logger` that writes to messages.log.

    Example:
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> with fei.Session("run", {"model": module}) as session:
        ...     session.state["round"] = 1
        ...     session.save()
        >>> with fei.Session("run", {"model": module}, resume=True) as session:
        ...     session.state
        {'round': 1}
    """

    def __init__(
        self,
        folder: PathLike,
        modules: Mapping[str, Module] | None = None,
        *,
        trackers: Tracker | str | Iterable[Tracker | str] = (),
        resume: bool = False,
    ) -> None:
        self.folder = Path(folder).expanduser().absolute()
        listed = [trackers] if isinstance(trackers, str) or not isinstance(trackers, Iterable) else trackers
        self.trackers = [TRACKERS.build(tracker, {}) if isinstance(tracker, str) else tracker for tracker in listed]
        for tracker in self.trackers:
            require(isinstance(tracker, Tracker), f"expected a tracker, such as 'tensorboard', not {tracker!r:.80}.")
        self.state: dict[str, Any] = {}
        self.logger = logging.Logger("fei.session", logging.INFO)  # unregistered, so it is freed with the session
        self._resume, self._is_writer = resume, launcher.rank() == 0
        self._modules: dict[str, Module] = {}
        self._thread = threading.local()  # `locks`: the module locks that this thread holds
        self._stalled: set[threading.RLock] = set()  # the locks whose holder is waiting for another
        self._guard = forking.lock()  # protects the names and the logs. It is acquired after any module lock.
        self._steps: dict[str, int] = {}
        self._tracker_states: dict[str, dict[str, Any]] = {}
        self._must_restore = False
        self._stack: contextlib.ExitStack | None = None
        require(modules is None or isinstance(modules, Mapping), "modules must be a dict of name to Module.")
        for name, module in (modules or {}).items():
            self.add(name, module)

    def __enter__(self) -> Self:
        require(self._stack is None, "this session is already open.")
        with contextlib.ExitStack() as stack:
            if self._is_writer:
                stack.enter_context(run_dir.locked(self.folder))
                self._prepare_folder()
                self._open_logger(stack)
                self._start_trackers(stack)
            elif self._resume and self._modules and self._file(None).exists():
                self.restore()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        with self._guard:
            stack, self._stack = self._stack, None
        if stack:
            stack.__exit__(*exc_info)

    def __getitem__(self, name: str) -> Module:
        if name not in self._modules:
            raise BadArgument(f"the session has no module named {name!r}. {suggest(name, self)}")
        return self._modules[name]

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._modules))

    def add(self, name: str, module: Module) -> Module:
        """Registers a module under an unused name, and returns it."""
        require(isinstance(name, str) and isinstance(module, Module), "add takes a name and then a Module.")
        with self._guard:
            if name in self._modules:
                raise SessionAlreadyExists(f"the session already has a module named {name!r}. Choose another name.")
            self._modules[name] = module
        return module

    @contextlib.contextmanager
    def use(self, name: str, *others: str) -> Iterator[Any]:
        """Locks the named modules, and any that share their parameters, against other threads.

        Yields the module, or a tuple of several. Name all the modules in one call: that cannot deadlock.
        """
        modules = tuple(self[key] for key in (name, *others))
        with self._locked(modules):
            yield modules if others else modules[0]

    def log(self, key: str, value: float, step: int | None = None) -> None:
        """Logs a scalar to log.jsonl and to every tracker. By default, `step` counts up from 1 for each key."""
        number = as_scalar(key, value)
        with self._guard:
            self._require_open("log")
            if not self._is_writer:
                return
            step = self._steps.get(key, 0) + 1 if step is None else check_int(step, "step", 0)
            run_dir.append_line(self.folder / run_dir.LOG, {"step": step, "key": key, "value": number})
            self._steps[key] = step
            for tracker in self.trackers:
                tracker.write({key: number}, step)

    def save(self, path: PathLike | None = None) -> None:
        """Atomically writes every module and `state` to one file, by default session.fei in the folder."""
        self._require_open("save")
        if not self._is_writer:
            return
        file, modules = self._file(path), dict(self._modules)
        if self._must_restore and file.resolve() == self._file(None).resolve():
            raise CheckpointError(f"saving would replace {file}, which was never restored. Call restore() first.")
        with self._locked(modules.values()), self._guard:
            contents = _capture(modules)
            contents.document |= {"state": _as_json(self.state), "steps": self._steps, "trackers": self._tracker_states}
            checkpoint.write(file, contents)

    def restore(self, path: PathLike | None = None) -> None:
        """Restores every module and `state`. If any module does not match the file, none changes."""
        file = self._file(path)
        self._restore(_read(file), file)

    @contextlib.contextmanager
    def _locked(self, modules: Iterable[Module]) -> Iterator[None]:
        """Acquires the modules' locks in one global order, that of their ids.

        Only a nested block can break the order. It then times out, but only if the lock's holder is waiting too.
        """
        held = vars(self._thread).setdefault("locks", set())
        with contextlib.ExitStack() as stack:
            for lock in sorted({module.binding.lock for module in modules} - held, key=id):
                self._stalled |= held
                try:
                    while not lock.acquire(timeout=_OUT_OF_ORDER_SECONDS):
                        if lock in self._stalled and any(id(other) > id(lock) for other in held):
                            advice = "Name all the modules in one use(...), and save outside it."
                            raise BadArgument(f"two threads each hold a module and wait for another. {advice}")
                finally:
                    self._stalled -= held
                stack.callback(lock.release)
                held.add(lock)
                stack.callback(held.remove, lock)
            yield

    def _restore(self, contents: Contents, file: Path) -> None:
        modules = dict(self._modules)
        with self._locked(modules.values()), self._guard:
            _restore_all(modules, contents, file)
            self.state.clear()
            self.state.update(contents.document["state"])
            self._must_restore = False

    def _prepare_folder(self) -> None:
        """Checks the folder's existing contents, and resumes from its checkpoint if it has one."""
        file, log = self._file(None), self.folder / run_dir.LOG
        if (self.folder / checkpoint.LATEST).exists() or (self.folder / run_dir.METRICS).exists():
            raise BadArgument(f"{self.folder} holds a run of fit_dataset. Choose another folder for the session.")
        if not self._resume and (file.exists() or log.exists()):
            raise BadArgument(f"{self.folder} already holds a session. Pass resume=True, or choose another folder.")
        if not file.exists():
            run_dir.prepare(self.folder, resume=True)
            return
        contents = _read(file)
        self._steps, self._tracker_states = contents.document["steps"], contents.document["trackers"]
        self._must_restore = True
        if self._modules:
            self._restore(contents, file)

    def _start_trackers(self, stack: contextlib.ExitStack) -> None:
        for tracker, key in zip(self.trackers, state_keys(self.trackers), strict=True):
            tracker.start(self.folder, self._tracker_states.setdefault(key, {}))
            stack.push(lambda _, error, __, tracker=tracker: tracker.finish(outcome_of(error)))

    def _open_logger(self, stack: contextlib.ExitStack) -> None:
        try:
            handler = logging.FileHandler(self.folder / MESSAGES, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise cannot_write(self.folder / MESSAGES, error) from None
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        stack.callback(handler.close)
        self.logger.addHandler(handler)
        stack.callback(self.logger.removeHandler, handler)

    def _file(self, path: PathLike | None) -> Path:
        file = self.folder if path is None else Path(path).expanduser()
        return file / CHECKPOINT if path is None or file.is_dir() else file

    def _require_open(self, method: str) -> None:
        require(self._stack, f"the session is not open. Call {method} inside `with fei.Session(...) as session:`.")


def _as_json(state: Mapping[str, Any]) -> Any:
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise BadArgument(f"a session's state must be plain numbers, text, lists and dicts: {error}.") from None


def _capture(modules: Mapping[str, Module]) -> Contents:
    """Stores each module's checkpoint under its index, since a name may hold a slash. Hold the modules' locks."""
    contents = Contents({"modules": {}})
    for index, (name, module) in enumerate(modules.items()):
        part = checkpointing.capture(module)
        contents.add(str(index), part.arrays)
        contents.document["modules"][name] = part.document
    return contents


def _read(file: Path) -> Contents:
    """Reads a checkpoint of several modules."""
    contents = checkpoint.read(file)
    if "modules" not in contents.document:
        raise CheckpointError(f"{file} holds one module, not a session. Use that module's own restore.")
    return contents


def _restore_all(modules: Mapping[str, Module], contents: Contents, file: Path) -> None:
    """Restores all modules or none, in place, so that shared parameters stay shared. Hold their locks."""
    parts = _parts(contents)
    if parts.keys() != modules.keys():
        raise CheckpointError(f"{file} holds the modules {sorted(parts)}, but the session has {sorted(modules)}.")
    params = {key: checkpointing.matching_params(modules[key], parts[key], f"{key!r} in {file}") for key in modules}
    _check_sharing(modules, params, file)
    before = _parts(copy.deepcopy(_capture(modules)))
    try:
        for name, module in modules.items():
            checkpointing.restore(module, parts[name], params[name])
    except BaseException:  # such as Ctrl-C, or no memory for the optimizer state
        for name, module in modules.items():
            checkpointing.restore(module, before[name], checkpointing.matching_params(module, before[name], file))
        raise


def _parts(contents: Contents) -> dict[str, Contents]:
    documents = contents.document["modules"].items()
    return {name: Contents(part, contents.group(str(index))) for index, (name, part) in enumerate(documents)}


def _check_sharing(modules: Mapping[str, Module], params: Mapping[str, Mapping[str, Array]], file: Path) -> None:
    """Raises if a parameter is shared between modules here, but has different values in the file."""
    seen: dict[int, tuple[str, Array]] = {}
    for name, module in modules.items():
        for key, value in params[name].items():
            other, first = seen.setdefault(id(module.binding.parameters[key].buffer), (name, value))
            if first is not value and not np.array_equal(first, value, equal_nan=True):
                raise CheckpointError(f"{other!r} and {name!r} share {key} here, but each has its own in {file}.")

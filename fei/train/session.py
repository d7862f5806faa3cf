"""One owner for a program's modules, records and checkpoint."""

import contextlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from fei import forking, launcher
from fei.errors import BadArgument, CheckpointError, SessionAlreadyExists, suggest
from fei.filesystem import PathLike, cannot_write
from fei.formats import checkpoint
from fei.graph.core import require
from fei.graph.validation import check_int
from fei.train import together
from fei.train.callbacks.tracker import TRACKERS, Tracker, outcome_of
from fei.train.module import Module
from fei.train.run import run_dir as folders
from fei.train.run.context import as_figure

SAVED, MESSAGES = "session.fei", "messages.log"


class Session:
    """Holds named modules, logs their figures, and saves them as one. Use it in a `with` block.

    A folder that holds an earlier session needs `resume`. That restores `modules` on entry, if anything was saved;
    after adding modules one by one, call `restore` yourself. `state` is a dict of your own that is saved as JSON, and
    `logger` writes messages to messages.log. Under MPI, only rank 0 writes.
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
        self.trackers = [TRACKERS.build(each, {}) if isinstance(each, str) else each for each in listed]
        for each in self.trackers:
            require(isinstance(each, Tracker), f"expected a tracker, such as 'tensorboard', not {each!r:.80}.")
        self.state: dict[str, Any] = {}
        self.logger = logging.Logger("fei.session", logging.INFO)  # outside the global tree, so that it dies with us
        self._resume, self._writes = resume, launcher.rank() == 0
        self._modules: dict[str, Module] = {}
        self._locks = together.Locks()
        self._guard = forking.lock()  # of the names and the records. Never wait for a module while holding it.
        self._steps: dict[str, int] = {}
        self._memories: dict[str, dict[str, Any]] = {}
        self._must_restore = False
        self._stack: contextlib.ExitStack | None = None
        require(modules is None or isinstance(modules, Mapping), "modules must be a dict of name to Module.")
        for name, module in (modules or {}).items():
            self.add(name, module)

    def __enter__(self) -> Self:
        require(self._stack is None, "this session is already open.")
        with contextlib.ExitStack() as stack:
            if self._writes:
                stack.enter_context(folders.holding(self.folder))
                self._take_over()
                self._open_logger(stack)
                self._start_trackers(stack)
            elif self._resume and self._modules and self._file(None).exists():
                self.restore()
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._guard:
            stack, self._stack = self._stack, None
        if stack:
            stack.__exit__(kind, error, traceback)

    def __getitem__(self, name: str) -> Module:
        if name not in self._modules:
            raise BadArgument(f"the session has no module named {name!r}. {suggest(name, self)}")
        return self._modules[name]

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._modules))

    def add(self, name: str, module: Module) -> Module:
        """Own a module under a new name, and give it back."""
        require(isinstance(name, str) and isinstance(module, Module), "add takes a name and then a Module.")
        with self._guard:
            if name in self._modules:
                raise SessionAlreadyExists(f"the session already has a module named {name!r}. Choose another name.")
            self._modules[name] = module
        return module

    @contextlib.contextmanager
    def use(self, name: str, *others: str) -> Iterator[Any]:
        """Gives a module, or a tuple of several. Other threads wait for it, and for any that shares its parameters."""
        modules = tuple(self[each] for each in (name, *others))
        with self._locks.holding(modules):
            yield modules if others else modules[0]

    def log(self, key: str, value: float, step: int | None = None) -> None:
        """Record a figure in log.jsonl and in every tracker. By default, `step` counts up from 1 for each key."""
        number = as_figure(key, value)
        with self._guard:
            self._require_open("log")
            if not self._writes:
                return
            step = self._steps.get(key, 0) + 1 if step is None else check_int(step, "step", 0)
            folders.append_line(self.folder / folders.LOG, {"step": step, "key": key, "value": number})
            self._steps[key] = step
            for tracker in self.trackers:
                tracker.write({key: number}, step)

    def save(self, path: PathLike | None = None) -> None:
        """Write every module and `state` to one file, all at once or not at all. By default it is in the folder."""
        self._require_open("save")
        if not self._writes:
            return
        file, modules = self._file(path), dict(self._modules)
        if self._must_restore and file.resolve() == self._file(None).resolve():
            raise CheckpointError(f"saving would replace {file}, which was never restored. Call restore() first.")
        with self._locks.holding(modules.values()), self._guard:
            contents = together.capture(modules)
            contents.document |= {"state": _as_json(self.state), "steps": self._steps, "trackers": self._memories}
            checkpoint.write(file, contents)

    def restore(self, path: PathLike | None = None) -> None:
        """Put every module and `state` back as they were saved. If any module does not fit, none changes."""
        file = self._file(path)
        self._restore(together.read(file), file)

    def _restore(self, contents: checkpoint.Contents, file: Path) -> None:
        modules = dict(self._modules)
        with self._locks.holding(modules.values()), self._guard:
            together.restore(modules, contents, file)
            self.state.clear()
            self.state.update(contents.document["state"])
            self._must_restore = False

    def _take_over(self) -> None:
        """Deal with whatever is in the folder already."""
        file, log = self._file(None), self.folder / folders.LOG
        if (self.folder / checkpoint.LATEST).exists() or (self.folder / folders.METRICS).exists():
            raise BadArgument(f"{self.folder} holds a run of fit_dataset. Choose another folder for the session.")
        if not self._resume and (file.exists() or log.exists()):
            raise BadArgument(f"{self.folder} already holds a session. Pass resume=True, or choose another folder.")
        if not file.exists():
            folders.make_way(self.folder, resume=True)
            return
        contents = together.read(file)
        self._steps, self._memories, self._must_restore = (
            contents.document["steps"],
            contents.document["trackers"],
            True,
        )
        if self._modules:
            self._restore(contents, file)

    def _start_trackers(self, stack: contextlib.ExitStack) -> None:
        seen: Counter[str] = Counter()
        for tracker in self.trackers:
            seen[kind := type(tracker).__qualname__] += 1
            tracker.start(self.folder, self._memories.setdefault(f"{kind} {seen[kind]}", {}))
            stack.push(lambda _, error, __, each=tracker: each.finish(outcome_of(error)))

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
        return file / SAVED if path is None or file.is_dir() else file

    def _require_open(self, method: str) -> None:
        require(self._stack, f"the session is not open. Call {method} inside `with fei.Session(...) as session:`.")


def _as_json(state: Mapping[str, Any]) -> Any:
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise BadArgument(f"a session's state must be plain numbers, text, lists and dicts: {error}.") from None

"""Experiment trackers that write to local files: JSON Lines, TensorBoard and MLflow."""

import contextlib
import importlib.util
import logging
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fei.errors import BadArgument, CannotWrite
from fei.filesystem import PathLike, cannot_write
from fei.graph.core import require
from fei.terminal_text import printable
from fei.train.callbacks.base import CALLBACKS
from fei.train.callbacks.tracker import TRACKERS, Outcome, Tracker
from fei.train.run.run_dir import append_line

__all__ = ["TRACKERS", "JsonLines", "MLflow", "TensorBoard", "Tracker"]


@CALLBACKS.register("json_lines")
@TRACKERS.register("json_lines")
@dataclass
class JsonLines(Tracker):
    """Appends one JSON object per scalar to a file, with its step, key and value.

    Args:
        path: The file. By default, tracked.jsonl in the run's folder.

    Example:
        >>> from pathlib import Path
        >>> with fei.Session("run", trackers=fei.trackers.JsonLines()) as session:
        ...     session.log("loss", 0.5)
        >>> print(Path("run/tracked.jsonl").read_text())
        {"step": 1, "key": "loss", "value": 0.5}
    """

    path: str | Path | None = None

    def open(self, folder: Path | None, memory: dict[str, Any]) -> None:
        self._file, self._memory = _resolve_path(self, self.path, folder, "tracked.jsonl"), memory

    def rewind(self, step: int) -> None:
        size = self._memory.get("size")
        # A file at the user's `path` may hold other runs too, so it is never truncated.
        if self.path is None and size is not None and self._file.exists() and self._file.stat().st_size > size:
            os.truncate(self._file, size)

    def write(self, figures: Mapping[str, float], step: int) -> None:
        for key, value in figures.items():
            size = append_line(self._file, {"step": step, "key": key, "value": value})
            self._memory["size"] = size if self.path is None else None


@CALLBACKS.register("tensorboard")
@TRACKERS.register("tensorboard")
@dataclass
class TensorBoard(Tracker):
    """Writes TensorBoard event files. Needs the extra `tensorboard`.

    Args:
        path: The folder. By default, tensorboard/ in the run's folder.

    Example:
        >>> from pathlib import Path
        >>> with fei.Session("run", trackers=fei.trackers.TensorBoard()) as session:
        ...     session.log("loss", 0.5)
        >>> len(list(Path("run/tensorboard").glob("events.*")))
        1
    """

    path: str | Path | None = None

    def __post_init__(self) -> None:
        _require_extra(self, "tensorboard", "tensorboardX")

    def open(self, folder: Path | None, memory: dict[str, Any]) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._folder = _resolve_path(self, self.path, folder, "tensorboard")
        with _write_errors(self._folder):
            self._folder.mkdir(exist_ok=True)
            # Unlike SummaryWriter, this writes synchronously, so a crash loses nothing. Its file names have a
            # resolution of one second, so without a suffix a quick resume would overwrite the previous file.
            self._writer = EventsWriter(str(self._folder / "events"), f".{time.time_ns()}")

    def rewind(self, step: int) -> None:
        self._add(step + 1, session_log={"status": "START"})  # TensorBoard discards old values from this step on

    def write(self, figures: Mapping[str, float], step: int) -> None:
        values = [{"tag": printable(key), "simple_value": value} for key, value in figures.items()]
        self._add(step, summary={"value": values})

    def close(self, outcome: Outcome) -> None:
        with _write_errors(self._folder):
            self._writer.close()

    def _add(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with _write_errors(self._folder):
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
            self._writer.flush()


@CALLBACKS.register("mlflow")
@TRACKERS.register("mlflow")
@dataclass
class MLflow(Tracker):
    """Writes to a local MLflow store in SQLite. Needs the extra `mlflow`.

    Once it has started, the attributes `uri` and `run_id` locate the MLflow run.

    Args:
        path: The SQLite file. By default, mlflow.db in the run's folder.
        experiment: The name of the MLflow experiment.
        name: The name of the MLflow run. By default, that of the run's folder.

    Example:
        >>> session = fei.Session("run", trackers=fei.trackers.MLflow(experiment="digits"))
        >>> session.trackers
        [MLflow(path=None, experiment='digits', name=None)]
    """

    path: str | Path | None = None
    experiment: str = "fei"
    name: str | None = None

    def __post_init__(self) -> None:
        require("://" not in str(self.path), f"path is a local SQLite file, such as mlflow.db, not {self.path!r:.80}.")
        _require_extra(self, "mlflow", "mlflow", "sqlalchemy", "alembic")

    def open(self, folder: Path | None, memory: dict[str, Any]) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read on import, and again at each call
        from mlflow import MlflowClient

        file = _resolve_path(self, self.path, folder, "mlflow.db")
        self._file = file = file / "mlflow.db" if file.is_dir() else file
        self.uri = f"sqlite:///{file.as_posix()}"
        # MLflow takes the path as it stands, and SQLAlchemy decodes it.
        require(
            not re.search(r"\?|%[0-9a-fA-F]{2}", self.uri), f"MLflow cannot open {file}. Avoid ? and % in its path."
        )
        with self._store_errors(), _quiet("mlflow.store", "alembic"):
            self._client = client = MlflowClient(self.uri, self.uri)
            existing = client.get_experiment_by_name(self.experiment)
            artifacts = (file.parent / "mlflow-artifacts" / quote(self.experiment, safe="")[:100]).as_uri()
            experiment = existing.experiment_id if existing else client.create_experiment(self.experiment, artifacts)
            if "run" in memory and client.search_runs([experiment], f"attributes.run_id = '{memory['run']}'"):
                client.update_run(memory["run"], status="RUNNING")
            else:
                name = self.name or (folder.resolve().name if folder else None)
                memory["run"] = client.create_run(experiment, run_name=name).info.run_id
        self.run_id: str = memory["run"]

    def write(self, figures: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = time.time_ns() // 1_000_000
        metrics = [Metric(_mlflow_key(key), value, now, step) for key, value in figures.items()]
        with self._store_errors():
            self._client.log_batch(self.run_id, metrics, synchronous=True)

    def close(self, outcome: Outcome) -> None:
        status = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}[outcome]
        with self._store_errors():
            self._client.set_terminated(self.run_id, status)

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            yield
        except (MlflowException, SQLAlchemyError, OSError, UnicodeError) as error:
            raise CannotWrite(f"MLflow cannot write to {self._file}: {error}") from None


def _mlflow_key(key: str) -> str:
    """A key that MLflow accepts on any platform. A changed key ends in a checksum, so that keys stay distinct."""
    parts = re.sub(r"[^\w./ -]", "_", key).split("/")
    name = "/".join("_" if part in ("", ".") else re.sub(r"^\.\.", "__", part) for part in parts)
    return name if name == key and len(key) <= 250 else f"{name[:240]}-{zlib.crc32(ascii(key).encode()):08x}"


def _require_extra(tracker: Tracker, extra: str, *libraries: str) -> None:
    for library in libraries:
        if importlib.util.find_spec(library) is None:
            raise BadArgument(f"{type(tracker).__name__} needs {library}. Install it with: pip install 'fei[{extra}]'")


def _resolve_path(tracker: Tracker, path: PathLike | None, folder: Path | None, default: str) -> Path:
    """Returns the absolute path that a tracker writes to, and creates its parent folder."""
    if path is None and folder is not None:
        path = folder / default
    if path is None:
        raise BadArgument(f"{type(tracker).__name__} has nowhere to write. Give it a path, or give the run a run_dir.")
    resolved = Path(path).expanduser().absolute()
    with _write_errors(resolved):
        resolved.parent.mkdir(parents=True, exist_ok=True)
    return resolved


@contextlib.contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from None


@contextlib.contextmanager
def _quiet(*names: str) -> Iterator[None]:
    """Silences the named loggers below WARNING. Creating a store would otherwise log each schema migration."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield

"""The files in a run's folder, and the lock that gives it to one process at a time."""

import contextlib
import itertools
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fei.errors import BadArgument
from fei.filesystem import PathLike, cannot_write, duplicate, remove_drafts, write_text
from fei.formats.checkpoint import LATEST, plain_number

METRICS, LOG, BEST = "metrics.jsonl", "log.jsonl", "best.fei"


@contextlib.contextmanager
def locked(path: PathLike) -> Iterator[Path]:
    """Creates a folder and locks it. The operating system releases the lock if the process dies."""
    from filelock import FileLock, Timeout

    folder = Path(path).expanduser()
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise BadArgument(f"{folder} is in use by another run. Stop that one, or choose another folder.") from None
    except OSError as error:
        raise cannot_write(folder, error) from None
    try:
        remove_drafts(folder)
        yield folder
    finally:
        lock.release()


def numbered_name(step: int) -> str:
    """The file name of the checkpoint at `step`, for `Checkpoint(keep=...)`."""
    return f"step-{step:09}.fei"


def numbered(folder: Path) -> list[Path]:
    """The numbered checkpoints in a folder, oldest first."""
    return sorted(folder.glob(f"step-{'[0-9]' * 9}.fei"))


def prepare(folder: Path, resume: bool) -> None:
    """Raises unless an earlier run in the folder is to be resumed.

    If last.fei is missing, the logs are backed up and the newest other checkpoint takes its place.
    """
    logs = [path for path in (folder / METRICS, folder / LOG) if path.exists() and path.stat().st_size]
    saved = [path for path in (folder / BEST, *numbered(folder), folder / LATEST) if path.exists()]
    if not resume and (saved or folder / METRICS in logs):
        raise BadArgument(f"{folder} already holds a run. Resume it (resume=True, --resume), or choose another folder.")
    if folder / LATEST in saved:
        return
    back_up = shutil.copyfile if saved else shutil.move
    for path in logs:
        names = (path.with_suffix(f".{number}.jsonl") for number in itertools.count(1))
        try:
            back_up(path, next(name for name in names if not name.exists()))
        except OSError as error:
            raise cannot_write(folder, error) from None
    if saved:
        duplicate(saved[-1], folder / LATEST)


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replaces a JSON Lines file."""
    write_text(path, "".join(map(_line, records)))


def append_line(path: Path, record: Mapping[str, Any]) -> int:
    """Appends a record to a JSON Lines file, and returns the file's new size."""
    try:
        with path.open("ab") as file:
            file.write(_line(record).encode())
            return file.tell()
    except OSError as error:
        raise cannot_write(path, error) from None


def _line(record: Mapping[str, Any]) -> str:
    """Serializes a record. NaN and infinity, which JSON lacks, become null."""
    plain = json.loads(json.dumps(record, default=plain_number))
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in plain.items()}
    return json.dumps(finite) + "\n"

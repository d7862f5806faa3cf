"""The folder that a run writes to, which one process holds at a time."""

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
def holding(path: PathLike) -> Iterator[Path]:
    """Create a folder and lock it. The system lifts the lock when its process ends, however that happens."""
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
    """The name of a checkpoint that is kept beside the latest."""
    return f"step-{step:09}.fei"


def numbered(folder: Path) -> list[Path]:
    """The checkpoints with such names, oldest first."""
    return sorted(folder.glob(f"step-{'[0-9]' * 9}.fei"))


def make_way(folder: Path, resume: bool) -> None:
    """Refuse to overwrite an earlier run. To resume one that has lost last.fei, keep a copy of its records first."""
    records = [path for path in (folder / METRICS, folder / LOG) if path.exists() and path.stat().st_size]
    saved = [path for path in (folder / BEST, *numbered(folder), folder / LATEST) if path.exists()]
    if not resume and (saved or folder / METRICS in records):
        raise BadArgument(f"{folder} already holds a run. Resume it (resume=True, --resume), or choose another folder.")
    if folder / LATEST in saved:
        return
    set_aside = shutil.copyfile if saved else shutil.move
    for path in records:
        names = (path.with_suffix(f".{number}.jsonl") for number in itertools.count(1))
        try:
            set_aside(path, next(name for name in names if not name.exists()))
        except OSError as error:
            raise cannot_write(folder, error) from None
    if saved:
        duplicate(saved[-1], folder / LATEST)


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replace a JSON Lines file."""
    write_text(path, "".join(map(_line, records)))


def append_line(path: Path, record: Mapping[str, Any]) -> int:
    """Add to a JSON Lines file, and give its new size."""
    try:
        with path.open("ab") as file:
            file.write(_line(record).encode())
            return file.tell()
    except OSError as error:
        raise cannot_write(path, error) from None


def _line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity."""
    plain = json.loads(json.dumps(record, default=plain_number))
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in plain.items()}
    return json.dumps(finite) + "\n"

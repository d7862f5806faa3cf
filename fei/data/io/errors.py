"""What the sources that read files share: their errors and `like=`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Dataset
from fei.errors import BadArgument, DataError, FeiError, suggest

Like = Dataset | dict[str, Any] | None

_ALWAYS_UNPACKED, _MOST_EXPANSION = 1 << 30, 100


@contextmanager
def reading(what: object, kind: str) -> Iterator[None]:
    """Turn a failure to read a file into a `DataError` that names it."""
    try:
        yield
    except FeiError:
        raise
    except MemoryError as error:
        raise DataError(f"cannot read {what} as {kind}: there is not enough memory. {error}".strip()) from None
    except Exception as error:  # On damaged input, decoders raise errors of nearly every class.
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise DataError(f"cannot read {what} as {kind}: {str(reason).rstrip('.')}.") from None


def check_unpacked_size(unpacked: int, packed: int, advice: str) -> None:
    """Refuse compressed data that would take far more memory than its size suggests. Call it inside `reading`."""
    if unpacked > max(_ALWAYS_UNPACKED, _MOST_EXPANSION * packed):
        limit = f"{_ALWAYS_UNPACKED >> 30} GiB, or {_MOST_EXPANSION} times the packed size if that is more"
        raise ValueError(f"{packed:,} bytes would unpack to {unpacked:,}, and the limit is {limit}. {advice}")


def located(path: str | Path) -> Path:
    """The absolute path, since files are opened again for each batch, perhaps from another working folder."""
    return Path(path).expanduser().absolute()


def steps_of(like: Like) -> dict[str, Any]:
    """The preprocessing that `like=` stands for, which is empty if there is none."""
    if isinstance(like, Dataset):
        return like.preprocessing or {}
    if like is not None and not isinstance(like, dict):
        raise BadArgument(f"like takes a dataset or its `preprocessing`, not {like!r:.80}.")
    return like or {}


def class_ids(names: Sequence[Any], steps: dict[str, Any], path: Path) -> tuple[NDArray[np.int64], list[Any]]:
    """Each name's id, and the classes: those of `steps`, or else the sorted names."""
    classes = list(steps.get("classes") or sorted(set(names)))
    ids = {name: number for number, name in enumerate(classes)}
    if unknown := sorted(set(names) - ids.keys()):
        advice = suggest(unknown[0], map(str, classes))
        raise DataError(f"{path} has the class {unknown[0]!r}, which the training data does not have. {advice}")
    return np.array([ids[name] for name in names], np.int64), classes

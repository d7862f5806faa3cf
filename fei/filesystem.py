"""File system helpers: atomic writes, and the user's cache folder."""

import contextlib
import mmap
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import platformdirs

from fei.errors import CannotWrite

PathLike: TypeAlias = str | os.PathLike[str]

_PARTIAL = ".partial-"
_IN_USE = (5, 32)  # the codes with which Windows refuses to replace or delete a file that is open
_WAITS = (0.01, 0.04, 0.15, 0.3, *[0.5] * 19)  # ten seconds in all


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. If the block ends well, that file is synced and takes the place of `path`."""
    # A folder, so that whatever scratch files a library makes beside its output are swept up too.
    # Not one of `tempfile`'s: on Windows, a file made there stays private to its owner after it is moved.
    folder = path.parent / f"{_PARTIAL}{secrets.token_hex(6)}"
    try:
        folder.mkdir()
        yield (draft := folder / path.name)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        _once_closed(lambda: draft.replace(path))
        _sync_folder(path.parent)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove(path: Path) -> None:
    """Delete a file, if there is one."""
    try:
        _once_closed(lambda: path.unlink(missing_ok=True))
    except OSError as error:
        raise cannot_write(path, error) from None


def write_text(path: Path, text: str) -> None:
    """Replace a file with UTF-8 text."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def duplicate(source: Path, path: Path) -> None:
    """A second name for a file, or a copy on a file system without hard links."""
    with replacing(path) as draft:
        try:
            draft.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, draft)


def remove_drafts(folder: Path) -> None:
    """Clear what killed writers left in a folder that nobody else is writing to."""
    for leftover in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(leftover, ignore_errors=True)


class MappedFile(mmap.mmap):
    """A whole file, mapped read-only."""

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        """Map a file."""
        with path.open("rb") as file:
            return cls(file.fileno(), 0, access=mmap.ACCESS_READ)


def release_pages(array: object) -> None:
    """If an array views a `MappedFile`, drop that file's pages from this process's memory. They load again on use."""
    while array is not None and not isinstance(array, MappedFile):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    if array is not None and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)


def cannot_write(path: Path, error: OSError) -> CannotWrite:
    """The error to raise in place of the system's."""
    advice = " If another program has the file open, close it there." * _may_be_open(error)
    return CannotWrite(f"cannot write to {path}: {str(error.strerror or error).rstrip('.')}.{advice}")


def cache_root() -> Path:
    """The folder for compiled kernels and downloads: `FEI_CACHE_DIR`, or else the user's cache."""
    return Path(os.environ.get("FEI_CACHE_DIR") or platformdirs.user_cache_dir("fei", appauthor=False)).expanduser()


def is_private(folder: Path) -> bool:
    """Whether this user owns the folder and no other user can write to it. Always true on Windows."""
    if sys.platform == "win32":  # it has no modes, and keeps other users out of a profile's folders
        return True
    status = folder.stat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _may_be_open(error: OSError) -> bool:
    return getattr(error, "winerror", None) in _IN_USE


def _once_closed(change: Callable[[], object]) -> None:
    """Replace or delete a file. Windows refuses while anyone reads it, as another command or a virus scanner may."""
    for seconds in (*_WAITS, None):
        try:
            change()
            return
        except OSError as error:
            if seconds is None or not _may_be_open(error):
                raise
            time.sleep(seconds)


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, where the system allows it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

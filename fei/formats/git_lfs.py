"""Checks that every reader of another framework's files makes."""

from fei.errors import ModelFileError
from fei.filesystem import PathLike

_LFS_POINTER = b"version https://git-lfs."


def refuse_lfs_pointer(path: PathLike, head_bytes: bytes) -> None:
    """A clone made without Git LFS holds a few lines of text in place of each large file."""
    if head_bytes[:64].removeprefix(b"\xef\xbb\xbf").startswith(_LFS_POINTER):
        raise ModelFileError(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")

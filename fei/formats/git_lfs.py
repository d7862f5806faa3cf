"""Detects Git LFS pointer files."""

from fei.errors import ModelFileError
from fei.filesystem import PathLike

_LFS_POINTER = b"version https://git-lfs."


def check_not_lfs_pointer(path: PathLike, prefix: bytes) -> None:
    """Reject the text pointer that a clone made without Git LFS holds in place of a large file."""
    if prefix[:64].removeprefix(b"\xef\xbb\xbf").startswith(_LFS_POINTER):
        raise ModelFileError(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")

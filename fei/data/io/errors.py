"""Error reporting for file readers, and the guard against decompression bombs."""

from collections.abc import Iterator
from contextlib import contextmanager

from fei.errors import DataError, FeiError

_ALWAYS_ALLOWED, _MAX_COMPRESSION_RATIO = 1 << 30, 100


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
    """Raise if compressed data would expand past the limit. Call it inside `reading`."""
    if unpacked > max(_ALWAYS_ALLOWED, _MAX_COMPRESSION_RATIO * packed):
        limit = f"{_ALWAYS_ALLOWED >> 30} GiB, or {_MAX_COMPRESSION_RATIO} times the packed size if that is more"
        raise ValueError(f"{packed:,} bytes would unpack to {unpacked:,}, and the limit is {limit}. {advice}")

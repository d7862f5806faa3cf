"""Checksummed downloads into the user's cache."""

from pathlib import Path

from fei.errors import DataError
from fei.filesystem import cache_root


def cache_folder(dataset: str) -> Path:
    """Return a dataset's download folder, under `FEI_CACHE_DIR` or else in the user's cache."""
    return cache_root() / "datasets" / dataset


def download(url: str, sha256: str, folder: Path) -> Path:
    """Download a file into `folder` unless it is there with the right checksum. A mismatch is never kept."""
    import pooch

    name = url.rpartition("/")[2]
    advice = "Fetch the dataset's files yourself, and give their folder as `path`."
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", fname=name, path=folder))
    except OSError as error:  # Network errors are among these.
        raise DataError(f"cannot download {url} into {folder}: {error}\n{advice}") from None
    except ValueError:
        raise DataError(f"the file at {url} does not have the expected SHA-256 checksum.\n{advice}") from None

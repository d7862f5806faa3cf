"""The files of a pretrained model, in a folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fei.errors import BadArgument, ModelFileError
from fei.filesystem import PathLike

_LARGEST_JSON = 1 << 26  # bytes


class Repository:
    """A model's files. Those of a Hub name are downloaded to the standard cache when first asked for.

    `name` is the Hub name or the folder's absolute path. For a name, `revision` is the commit that every file is from.
    """

    def __init__(self, name: PathLike, revision: str | None = None) -> None:
        if not isinstance(name, str | os.PathLike):
            raise BadArgument(f"a pretrained model is a Hugging Face name or a folder, not {name!r:.80}.")
        folder = Path(name).expanduser()
        self.is_local = (
            folder.exists() or not isinstance(name, str) or folder.is_absolute() or name.startswith((".", "~"))
        )
        self.name, self.revision = str(folder.resolve() if self.is_local else name), revision
        if not self.is_local:
            self.revision = self._download("config.json").parent.name
        elif not (folder / "config.json").is_file():
            reason = "it has no config.json" if folder.is_dir() else "it is not a folder"
            raise ModelFileError(f"cannot load {name}: {reason}. Give the folder that holds the model's files.")

    def file(self, name: str) -> Path | None:
        """The local path of one file, or None if the model has no such file."""
        if self.is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            return self._download(name)
        except _MissingFile:
            return None

    def json(self, name: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if the model has no such file."""
        return None if (path := self.file(name)) is None else read_json(path, self.name)

    def has(self, name: str) -> bool:
        """Whether the model has a file, found without downloading it. False if the Hub cannot say."""
        from huggingface_hub import file_exists

        try:
            return (
                Path(self.name, name).is_file()
                if self.is_local
                else file_exists(self.name, name, revision=self.revision)
            )
        except Exception:  # the HTTP client's own errors differ between versions
            return False

    def _download(self, name: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.HFValidationError:
            advice = "it is neither a folder nor a name such as sentence-transformers/all-MiniLM-L6-v2"
        except errors.GatedRepoError:
            advice = "it is gated. Accept its terms on its Hugging Face page, then log in with `hf auth login`"
        except errors.RevisionNotFoundError:
            advice = f"it has no revision {self.revision!r:.80}"
        except Exception as error:  # as in `has`
            status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
            status = getattr(getattr(error, "response", None), "status_code", status)
            if status in (401, 403, 404):
                advice = (
                    "there is no such folder, and the Hugging Face Hub has no such model with a config.json. "
                    "Check the spelling, or log in with `hf auth login` if it is private"
                )
            elif isinstance(error, OSError) and error.errno:
                advice = f"{name} cannot be downloaded ({error.strerror}). Check the connection and the cache's disk"
            else:
                advice = (
                    f"{name} is not in the cache, and the Hugging Face Hub cannot be reached. Check the connection "
                    "and HF_HUB_OFFLINE, or give a folder that holds the model's files"
                )
            if status in (403, 404) or isinstance(error, errors.EntryNotFoundError):
                raise _MissingFile(f"cannot load {self.name}: {advice}.") from None
        raise ModelFileError(f"cannot load {self.name}: {advice}.")


def token_limit(config: Mapping[str, Any]) -> int | None:
    """The most tokens that a text model has positions for, by its config.json. RoBERTa's start after its pad id."""
    positions: int | None = config.get("max_position_embeddings", config.get("n_positions"))
    is_roberta = config.get("model_type") in ("roberta", "xlm-roberta")
    return positions and positions - (config.get("pad_token_id", 1) + 1) * is_roberta


def read_json(path: Path, owner: str) -> dict[str, Any]:
    """The object in one of the JSON files of the model `owner`."""
    try:
        if path.stat().st_size > _LARGEST_JSON:
            raise ValueError(f"it is larger than {_LARGEST_JSON >> 20} MiB")
        if not isinstance(document := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no object")
    except (OSError, ValueError, RecursionError) as error:
        raise ModelFileError(f"cannot read {path.name} of {owner}: {str(error).rstrip('.')}.") from None
    return document


class _MissingFile(ModelFileError):
    """The Hub has no such file, or cannot be asked for one that is not in the cache."""

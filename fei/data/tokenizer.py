"""A pretrained model's tokenizer: found in its files, saved as plain JSON, and applied to texts."""

import array
import base64
import itertools
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.batch import Indices
from fei.data.dataset import Preprocessing
from fei.errors import BadArgument, ModelFileError
from fei.graph.validation import check_int
from fei.hub import Repository, read_json, token_limit

_FILE = "tokenizer.json"
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_USUAL_LENGTH = 512  # for a tokenizer whose model is unknown
_NO_LIMIT = 10**9  # tokenizer_config.json writes no limit as 1e30


def describe_tokenizer(source: Any, max_length: int | None) -> Preprocessing:
    """The part of a `preprocessing` that says how texts become arrays, with the whole tokenizer.json, compressed.

    `source` is a pretrained net, a Hugging Face name, a folder or a tokenizer.json.
    """
    files = TokenizerFiles(source)
    file, config, settings = files.path, files.config, files.json("tokenizer_config.json") if files.config else {}
    try:
        content = file.read_text("utf-8-sig")
        tokenizer = _parse(content)
    except Exception as error:  # `tokenizers` raises no narrower class
        raise ModelFileError(f"cannot read the tokenizer {file}: {str(error).rstrip('.'):.200}.") from None
    if tokenizer.get_vocab_size() > (known := config.get("vocab_size") or _NO_LIMIT):
        raise ModelFileError(f"{file} has {tokenizer.get_vocab_size()} tokens, but the model has only {known}.")

    pad = settings.get("pad_token")
    named = tokenizer.token_to_id((pad.get("content") if isinstance(pad, dict) else pad) or "")
    pad_ids = [named, config.get("pad_token_id"), (tokenizer.padding or {}).get("pad_id")]
    pad_ids += map(tokenizer.token_to_id, ("[PAD]", "<pad>"))
    if hasattr(source, "inputs"):
        inputs = [name for name in _INPUTS if name in source.inputs]
    else:
        tokenizer.no_padding()
        has_types = config.get("type_vocab_size", 2 * (config.get("model_type") == "bert")) > 1
        inputs = list(_INPUTS[: 2 + (has_types if config else _marks_second_text(tokenizer))])
    limit = token_limit(config)
    usual = min(limit or _NO_LIMIT, settings.get("model_max_length") or _NO_LIMIT)
    described = {
        "inputs": inputs,
        "pad_id": next((number for number in pad_ids if number is not None), 0),
        "positions": limit,
        "max_length": int(usual) if usual < _NO_LIMIT else _USUAL_LENGTH,
        "truncation_side": settings.get("truncation_side", "right"),
        "tokenizer": base64.b64encode(zlib.compress(content.encode(), 3)).decode(),
    }
    return with_max_length(described, max_length)


def with_max_length(preprocessing: Preprocessing, max_length: int | None) -> Preprocessing:
    """The preprocessing with another `max_length`, which the model must have positions for."""
    if max_length is None:
        return preprocessing
    if (length := check_int(max_length, "max_length", minimum=1)) > (preprocessing["positions"] or _NO_LIMIT):
        raise BadArgument(f"max_length is {length}, but the model has positions for {preprocessing['positions']}.")
    return preprocessing | {"max_length": length}


class TokenizerFiles:
    """A tokenizer.json, at `path`, and the model's other files. `config` is its config.json, or empty."""

    def __init__(self, source: Any) -> None:
        repository, file = getattr(source, "repository", None), None
        if repository is None:
            if not isinstance(source, str | os.PathLike):
                raise BadArgument(
                    "tokenizer takes a net from load_pretrained, a Hugging Face name, a folder or a tokenizer.json, "
                    f"not {type(source).__name__}."
                )
            path = Path(source).expanduser()
            if path.is_dir() or path.is_file() or path.suffix == ".json":
                file = path / _FILE if path.is_dir() else path
            if file is None or (file.is_file() and file.with_name("config.json").is_file()):
                repository = Repository(source if file is None else file.parent)
        self.name = repository.name if repository else str(source)
        if (file := file or (repository.file(_FILE) if repository else None)) is None or not file.is_file():
            raise ModelFileError(
                f"found no {_FILE} for {self.name}. Give tokenizer= the name or folder of a text model with the same "
                f"vocabulary, or a {_FILE}. transformers' AutoTokenizer can save one."
            )
        self.path: Path = file
        self._repository: Repository | None = repository
        self.config = self.json("config.json")

    def file(self, name: str) -> Path | None:
        """The local path of one file, or None if there is none."""
        if self._repository:
            return self._repository.file(name)
        return path if (path := self.path.with_name(name)).is_file() else None

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if there is no such file."""
        return read_json(path, self.name) if (path := self.file(name)) else {}


def _marks_second_text(tokenizer: Any) -> bool:
    """Whether a pair's special tokens have two token types."""
    from tokenizers import Encoding

    return any(tokenizer.post_process(Encoding.merge([]), Encoding.merge([])).type_ids)


def _parse(content: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(content)


def load_tokenizer(preprocessing: Mapping[str, Any]) -> Any:
    """The saved `tokenizers.Tokenizer`. It neither cuts nor pads, whatever its file said."""
    tokenizer = _parse(zlib.decompress(base64.b64decode(preprocessing["tokenizer"])).decode())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def tokenizer_json(preprocessing: Mapping[str, Any]) -> str:
    """The text of a tokenizer.json that cuts texts and pads batches as in training."""
    tokenizer, pad_id = load_tokenizer(preprocessing), preprocessing["pad_id"]
    tokenizer.enable_truncation(preprocessing["max_length"], direction=preprocessing["truncation_side"])
    tokenizer.enable_padding(pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id) or "")
    return str(tokenizer.to_str())


@dataclass(frozen=True)
class Tokens:
    """The tokens of many rows, end to end."""

    ids: NDArray[np.uint32]
    types: NDArray[np.uint8]
    starts: Indices
    lengths: Indices
    cut: int  # the number of rows that lost tokens

    def padded(self, rows: Indices, width: int, pad_id: int) -> dict[str, NDArray[np.int64]]:
        """All of a model's possible inputs, each of shape (len(rows), width)."""
        mask = np.arange(width) < self.lengths[rows, np.newaxis]
        positions = np.where(mask, self.starts[rows, np.newaxis] + np.arange(width), 0)
        arrays = np.where(mask, self.ids[positions], pad_id), mask, self.types[positions] * mask
        return {name: values.astype(np.int64) for name, values in zip(_INPUTS, arrays, strict=True)}


def tokenize(preprocessing: Mapping[str, Any], rows: Iterable[Iterable[str]]) -> Tokens:
    """Tokenize rows of one or two texts."""
    tokenizer, count, limit = load_tokenizer(preprocessing), len(preprocessing["text"]), preprocessing["max_length"]
    if limit < (least := tokenizer.num_special_tokens_to_add(count == 2) + count):
        raise BadArgument(f"max_length must be at least {least} to leave room beside the special tokens, not {limit}.")
    ids, types, lengths, cut = array.array("I"), array.array("B"), [], 0
    for row in rows:
        # `encode_batch` would start a thread pool that stays for good, and that warns after a fork.
        encoding = tokenizer.encode(*row)
        is_long = len(encoding) > limit
        kept = (
            _kept(encoding.sequence_ids, limit, preprocessing["truncation_side"]) if is_long else itertools.repeat(True)
        )
        ids.extend(itertools.compress(encoding.ids, kept))
        types.extend(itertools.compress(encoding.type_ids, kept))
        lengths.append(min(len(encoding), limit))
        cut += is_long
    ends = np.cumsum(lengths)
    return Tokens(np.frombuffer(ids, np.uint32), np.frombuffer(types, np.uint8), ends - lengths, np.array(lengths), cut)


def _kept(owners: list[int | None], limit: int, side: str) -> list[bool]:
    """Which tokens of a long row stay. `owners` has 0 or 1 for a text's token, and None for a special one.

    The longer text loses tokens first, as in `tokenizers`. Its own truncation also builds every pairing of the
    pieces that were cut off, which takes seconds for one pair of long texts.
    """
    room = limit - owners.count(None)
    shorter = int(owners.count(0) > owners.count(1))
    share = min(owners.count(shorter), room // 2)
    left = {None: limit, shorter: share, 1 - shorter: room - share}
    step, kept = -1 if side == "left" else 1, []
    for owner in owners[::step]:
        left[owner] -= 1
        kept.append(left[owner] >= 0)
    return kept[::step]

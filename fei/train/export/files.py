"""Writes a module's exported network, and for a text model the tokenizer that goes with it."""

import hashlib
from pathlib import Path

from fei.data.tokenizer import load_tokenizer, tokenizer_json
from fei.errors import BadArgument
from fei.filesystem import PathLike, cannot_write, write_text
from fei.formats.onnx_writer import OnnxModel, write
from fei.train.export.raw import with_preparation
from fei.train.language_model import text_settings
from fei.train.state import ModuleState

TOKENIZER = "tokenizer.json"
_DIGEST = "fei.tokenizer_sha256"  # the metadata key by which a model names its tokenizer.json


def write_model(
    path: PathLike, network: OnnxModel, module: ModuleState, raw: bool, external_data: bool | None, past: bool = False
) -> None:
    """Write the network, or with `raw` the network between its preparation and its answers."""
    file, model = Path(path).expanduser(), with_preparation(network, module) if raw else network
    text = tokenizer_for(file, module, past) if raw or past else None
    if text is not None:
        model.proto.metadata_props.add(key=_DIGEST, value=hashlib.sha256(text.encode()).hexdigest())
    write(file, model, external_data)
    if text is not None:
        write_text(file.with_name(TOKENIZER), text)


def tokenizer_for(file: Path, module: ModuleState, past: bool = False) -> str | None:
    """The tokenizer.json to write beside a raw export, if it needs one, or beside an export with a `past`.

    A different one may be replaced only if it was written for the model that `file` holds now, and for no other.
    """
    if past:
        text = str(load_tokenizer(text_settings(module)).to_str())  # which leaves a prompt whole
    elif module.preprocessing and module.preprocessing.get("source") == "texts":
        text = tokenizer_json(module.preprocessing)
    else:
        return None
    if (beside := file.with_name(TOKENIZER)) == file:
        raise BadArgument(f"the tokenizer goes to {beside}. Give the model another name.")
    try:
        old = beside.read_bytes() if beside.exists() else None
    except OSError as error:
        raise cannot_write(beside, error) from None
    if old is not None and old != text.encode() and models_using(beside, file) != [file]:
        raise BadArgument(f"{beside} is another model's tokenizer. Export to another folder, or remove it first.")
    return text


def models_using(tokenizer: Path, *others: Path) -> list[Path]:
    """The models that a tokenizer.json was written for, among the .onnx files beside it and `others`."""
    if not tokenizer.is_file():
        return []
    digest = hashlib.sha256(tokenizer.read_bytes()).hexdigest()
    return sorted(file for file in {*others, *tokenizer.parent.glob("*.onnx")} if _digest_in(file) == digest)


def _digest_in(file: Path) -> str | None:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        metadata = onnx.load(file, "protobuf", load_external_data=False).metadata_props
    except (OSError, DecodeError):
        return None
    return next((entry.value for entry in metadata if entry.key == _DIGEST), None)

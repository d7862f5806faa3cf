"""The public entry: from a file to a `Net`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fei.errors import BadArgument, ModelFileError
from fei.filesystem import PathLike
from fei.formats.from_onnx import node as node  # saved graphs need its operator, even if no file is ever loaded
from fei.formats.git_lfs import refuse_lfs_pointer
from fei.formats.net import Net
from fei.graph.naming import user_line

if TYPE_CHECKING:
    import onnx

_LARGEST_PROTOBUF = 1 << 31


def load_onnx(
    path: PathLike | onnx.ModelProto, *, trainable: str | Iterable[str] = (), constants: str | Iterable[str] = ()
) -> Net:
    """An ONNX model as symbols and arrays, ready to be cut, extended and trained.

    Float arrays become weights, except those that their use, name or values show to be constants: `fei.summary(net)`
    says which, and why. `trainable` and `constants` take names or globs of arrays, and overrule that choice.
    """
    import onnx

    from fei.formats.from_onnx.pipeline import build

    if not isinstance(path, str | os.PathLike | onnx.ModelProto):
        raise BadArgument(f"load_onnx takes a path or a ModelProto, not {path!r:.80}.", location=user_line())
    file = None if isinstance(path, onnx.ModelProto) else Path(path).expanduser()
    source = str(file or "the ONNX model")
    try:
        model = _parse(Path(path).expanduser()) if not isinstance(path, onnx.ModelProto) else path
        return build(model, file, trainable, constants)
    except ModelFileError as error:
        reason = error.message
    except OSError as error:
        reason = error.strerror or str(error)
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError) as error:
        raise ModelFileError(f"cannot load {source}: it is damaged ({error!s:.200}).") from error
    raise ModelFileError(f"cannot load {source}: {reason.rstrip('.')}.")


def _parse(file: Path) -> onnx.ModelProto:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    if not file.is_file():
        raise ModelFileError("it is not a file" if file.exists() else "there is no such file")
    if not 0 < file.stat().st_size < _LARGEST_PROTOBUF:
        raise ModelFileError("it is larger than an ONNX file can be" if file.stat().st_size else "the file is empty")
    data = file.read_bytes()
    refuse_lfs_pointer("it", data)
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise ModelFileError("it is cut short, damaged, or not an ONNX file") from None

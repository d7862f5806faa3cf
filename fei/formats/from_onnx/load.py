"""`load_onnx`: opens an ONNX file and reports every failure as a `ModelFileError`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fei.errors import BadArgument, ModelFileError
from fei.filesystem import PathLike
from fei.formats.base_weights import Base, checksum
from fei.formats.from_onnx import node  # noqa: F401 (registers the operator that saved graphs need)
from fei.formats.git_lfs import check_not_lfs_pointer
from fei.formats.net import Net
from fei.graph.naming import user_line
from fei.keywords import suggests_keywords

if TYPE_CHECKING:
    import onnx

_MAX_PROTOBUF = 1 << 31


@suggests_keywords
def load_onnx(
    path: PathLike | onnx.ModelProto, *, trainable: str | Iterable[str] = (), constants: str | Iterable[str] = ()
) -> Net:
    """Load an ONNX model as symbols and arrays that can be cut, extended and trained.

    Float arrays become weights, unless their use, name or values show them to be constants. `fei.summary(net)` lists
    each decision with its reason.

    Args:
        path: An ONNX file, or an `onnx.ModelProto` that has no external data.
        trainable: Names or globs of arrays that must train.
        constants: Names or globs of arrays that must be constants.

    Returns:
        A `Net` that uses the file's tensor names.

    Raises:
        ModelFileError: If the file is missing or damaged, or no part of it can run.

    Example:
        >>> y = sym.fully_connected(sym.variable("x"), 2, name="fc")
        >>> fei.Module(y, data={"x": (None, 3)}).export_onnx("model.onnx")
        >>> net = fei.load_onnx("model.onnx")
        >>> net.inputs, net.params["fc.weight"].shape
        ({'x': (None, 3)}, (2, 3))
    """
    import onnx

    from fei.formats.from_onnx.pipeline import build_net

    if not isinstance(path, str | os.PathLike | onnx.ModelProto):
        raise BadArgument(f"load_onnx takes a path or a ModelProto, not {path!r:.80}.", location=user_line())
    file = None if isinstance(path, onnx.ModelProto) else Path(path).expanduser()
    source = str(file or "the ONNX model")
    trainable, constants = (
        list(x) if isinstance(x, Iterable) and not isinstance(x, str) else x for x in (trainable, constants)
    )
    try:
        model = _parse(Path(path).expanduser()) if not isinstance(path, onnx.ModelProto) else path
        net = build_net(model, file, trainable, constants)
        return net if file is None else _with_base(net, file, {"trainable": trainable, "constants": constants})
    except ModelFileError as error:
        reason = error.message
    except OSError as error:
        reason = error.strerror or str(error)
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError) as error:
        raise ModelFileError(f"cannot load {source}: it is damaged ({error!s:.200}).") from error
    raise ModelFileError(f"cannot load {source}: {reason.rstrip('.')}.")


def _with_base(net: Net, file: Path, options: dict[str, object]) -> Net:
    checksums = {name: checksum(array) for name, array in net.params.items()}  # now, since the arrays can be written to
    source = {"format": "onnx", "name": str(file.resolve()), "options": options}
    return dataclasses.replace(net, base=Base(source, checksums.get))


def _parse(file: Path) -> onnx.ModelProto:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    if not file.is_file():
        raise ModelFileError("it is not a file" if file.exists() else "there is no such file")
    if not 0 < file.stat().st_size < _MAX_PROTOBUF:
        raise ModelFileError("it is larger than an ONNX file can be" if file.stat().st_size else "the file is empty")
    data = file.read_bytes()
    check_not_lfs_pointer("it", data)
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise ModelFileError("it is cut short, damaged, or not an ONNX file") from None

"""The short texts that describe a layer: its family, its key settings, and large numbers."""

import re
from collections.abc import Sequence
from typing import Any

from fei.graph.core import Node
from fei.ops.nn.convolution import ConvBase
from fei.ops.nn.pooling import PoolBase
from fei.terminal_text import printable

# Matched against a whole title, in lower case and without underscores, so that ONNX's and MXNet's names fit too.
_FAMILIES = {
    "loss": r".*(loss|entropy|error|divergence|output)",
    "convolution": r"(de)?conv(olution|transpose)?",
    "dense": r"fullyconnected|gemm|matmul|(batch)?dot|einsum|embedding",
    "sequence": r".*attention|lstm|gru|rnn",
    "normalization": r".+norm|.*normalization|lrn|dropout",
    "pooling": r".*pool(ing)?|resize|upsampl.*",
    "activation": r".*elu|.*sigmoid|tanh|.*softmax|softplus|softsign|silu|.*swish|mish|clip|(softmax)?activation",
    "shape": r"reshape|flatten|transpose|concat.*|split|(un)?stack|(un)?squeeze|expand.*|slice.*|index|pad|tile"
    r"|swapax.s|moveaxis|broadcastto|identity|cast|gather|take|size|shape",
}


def plain_title(node: Node) -> str:
    """A title in the form that is the same for "FullyConnected" and "fully_connected"."""
    return node.op.title.lower().replace("_", "")


def family(node: Node) -> str:
    """The sort of work that a node does, which picks its colour."""
    title = plain_title(node)
    return next((name for name, pattern in _FAMILIES.items() if re.fullmatch(pattern, title)), "arithmetic")


def one_line(text: str) -> str:
    """A user's text with control characters and line breaks spelled out."""
    return printable(text).replace("\n", "\\n")


def rounded(count: int) -> str:
    """Three figures, such as 4.09 G."""
    value = float(f"{count:.3g}")
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if value >= size:
            return f"{value / size:#.3g}".rstrip(".") + f" {unit}"
    return str(count)


def key_settings(node: Node, primitives: Sequence[Node], shape: Sequence[int | None] | None) -> list[str]:
    """Such as ["3×3/2", "64"]. What a node traces to speaks for it, wherever it came from."""
    sort, settings = family(node), node.op.settings() if node.op.title == node.op.kind else {}
    for each in primitives if sort in ("convolution", "pooling") else ():
        if isinstance(each.op, ConvBase | PoolBase):
            window = each.op.window
            settings = {"kernel": window.kernel, "stride": window.strides, "dilation": window.dilations}
            if isinstance(each.op, ConvBase):
                settings |= {"filters": shape and shape[1], "groups": each.op.groups}
            break
    if sort == "dense" and shape and plain_title(node) in ("gemm", "fullyconnected"):
        settings = {"units": shape[-1]}
    texts = []
    if (kernel := settings.get("kernel")) is not None:
        stride = _once(settings.get("stride", 1))
        size = f"kernel {kernel}" if isinstance(kernel, int) else "×".join(map(str, kernel))
        texts.append(size if stride == "1" else f"{size}/{stride}")
    texts += [str(settings[key]) for key in ("filters", "units", "hidden", "rate") if settings.get(key)]
    if sort == "dense" and {"count", "size"} <= settings.keys():
        texts.append(f"{settings['count']}×{settings['size']}")
    texts += [f"{settings[key]} {key}" for key in ("heads", "layers", "groups") if settings.get(key, 1) != 1]
    texts += [key for key in ("causal", "bidirectional") if settings.get(key)]
    if (dilation := _once(settings.get("dilation", 1))) != "1":
        texts.append(f"dilation {dilation}")
    texts += [f"{key} {settings[key]}" for key in ("axis", "axes", "dtype") if settings.get(key) is not None]
    return texts


def _once(value: Any) -> str:
    """A setting for each axis, written once if they are all alike."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    return "×".join(map(str, values if len(set(values)) > 1 else values[:1]))

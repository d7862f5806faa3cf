"""Short descriptions of a layer: its family, its key attributes, and formatted counts."""

import re
from collections.abc import Sequence
from typing import Any

from fei.graph.core import Node
from fei.ops.nn.convolution import ConvBase
from fei.ops.nn.pooling import PoolBase
from fei.terminal_text import printable

# Matched in full against `op_key`, so that ONNX's and MXNet's operator names match too.
_FAMILIES = {
    "loss": r".*(loss|entropy|error|divergence|output)",
    "convolution": r"(de)?conv(olution|transpose)?",
    "dense": r"fullyconnected|gemm|matmul|(batch)?dot|einsum|embedding",
    "sequence": r".*attention|lstm|gru|rnn",
    "normalization": r".+norm|.*normalization|lrn|dropout",
    "pooling": r".*pool(ing)?|resize|upsampl.*",
    "activation": r".*elu|.*sigmoid|tanh|.*softmax|soft(plus|sign)|silu|swiglu|.*swish|mish|clip|(softmax)?activation",
    "shape": r"reshape|flatten|transpose|concat.*|split|(un)?stack|(un)?squeeze|expand.*|slice.*|index|pad|tile"
    r"|swapax.s|moveaxis|broadcastto|identity|cast|gather|take|size|shape",
}


def op_key(node: Node) -> str:
    """Returns the operator's title, normalized so that "FullyConnected" equals "fully_connected"."""
    return node.op.title.lower().replace("_", "")


def family(node: Node) -> str:
    """Returns the node's layer family, such as "pooling", which determines its colour."""
    title = op_key(node)
    return next((name for name, pattern in _FAMILIES.items() if re.fullmatch(pattern, title)), "arithmetic")


def single_line(text: str) -> str:
    """Escapes the control characters and line breaks in a user's text."""
    return printable(text).replace("\n", "\\n")


def format_count(count: int) -> str:
    """Formats a count to three significant digits, such as 4.09 G."""
    value = float(f"{count:.3g}")
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if value >= size:
            return f"{value / size:#.3g}".rstrip(".") + f" {unit}"
    return str(count)


def key_attributes(node: Node, primitives: Sequence[Node], shape: Sequence[int | None] | None) -> list[str]:
    """Returns a layer's main attributes as text, such as ["3×3/2", "64"].

    Windows are read from the traced primitives, so that imported layers need no rules of their own.
    """
    category, attrs = family(node), node.op.settings() if node.op.title == node.op.kind else {}
    for primitive in primitives if category in ("convolution", "pooling") else ():
        if isinstance(primitive.op, ConvBase | PoolBase):
            window = primitive.op.window
            attrs = {"kernel": window.kernel, "stride": window.strides, "dilation": window.dilations}
            if isinstance(primitive.op, ConvBase):
                attrs |= {"filters": shape and shape[1], "groups": primitive.op.groups}
            break
    if category == "dense" and shape and op_key(node) in ("gemm", "fullyconnected"):
        attrs = {"units": shape[-1]}
    texts = []
    if (kernel := attrs.get("kernel")) is not None:
        stride = _format_per_axis(attrs.get("stride", 1))
        size = f"kernel {kernel}" if isinstance(kernel, int) else "×".join(map(str, kernel))
        texts.append(size if stride == "1" else f"{size}/{stride}")
    texts += [str(attrs[key]) for key in ("filters", "units", "hidden", "rate") if attrs.get(key)]
    if category == "dense" and {"count", "size"} <= attrs.keys():
        texts.append(f"{attrs['count']}×{attrs['size']}")
    texts += [f"{attrs[key]} {key}" for key in ("heads", "layers", "groups") if attrs.get(key, 1) != 1]
    texts += [key for key in ("causal", "bidirectional") if attrs.get(key)]
    if (dilation := _format_per_axis(attrs.get("dilation", 1))) != "1":
        texts.append(f"dilation {dilation}")
    texts += [f"{key} {attrs[key]}" for key in ("axis", "axes", "dtype") if attrs.get(key) is not None]
    return texts


def _format_per_axis(value: Any) -> str:
    """Formats a per-axis attribute, as one value if all axes are equal."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    return "×".join(map(str, values if len(set(values)) > 1 else values[:1]))

"""Classifies a file's variables as parameters, inputs or labels, and converts their attributes."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from fei import init, sym
from fei.errors import FeiError, ModelFileError
from fei.formats.from_mxnet.converters.registry import compute_dtype
from fei.formats.from_mxnet.loss_heads import LOSS_HEAD_INPUTS
from fei.formats.from_mxnet.node import MXNetOp
from fei.formats.from_mxnet.params_file import DTYPES
from fei.formats.from_mxnet.symbol_file import MXNetNode, Reference, literal, upstream
from fei.graph.core import Role, Symbol
from fei.graph.types import Array, PartialShape

_PARAMETER_NAME = re.compile(r"(^|[_.])(weight|bias|gamma|beta|parameters|(moving|running)_(mean|var))$")
_LABEL_NAME = re.compile(r"(^|_)label\d*$")


class Variables:
    """The variables of a symbol file, merged by name. `inputs` and `labels` are in the file's order."""

    def __init__(
        self, nodes: list[MXNetNode], ops: Mapping[MXNetNode, MXNetOp], params: Mapping[str, Array] | None
    ) -> None:
        self.params = params or {}
        self.attrs: dict[str, dict[str, str]] = {}
        for node in nodes:
            if node.op == "null":
                self.attrs[node.name] = node.attrs | self.attrs.get(node.name, {})
        self.slotted = {
            source.name
            for node, op in ops.items()
            for slot, (source, _) in zip(op.slots, node.inputs, strict=False)
            if source.op == "null" and slot and slot.role in (Role.WEIGHT, Role.BIAS, Role.STATISTIC)
        }
        if params is None:
            fed = [name for name in self.attrs if name not in self.slotted and not self.looks_learned(name)]
        else:
            # Some checkpoints hold the last batch too.
            batch = {name for name in params if name == "data" or _LABEL_NAME.search(name)} - self.slotted
            fed = [name for name in self.attrs if name not in params or name in batch]
            self.check_present([name for name in fed if name in self.slotted and self.looks_learned(name)])

        loss_heads = [node for node in ops if node.op in LOSS_HEAD_INPUTS]
        feed_labels = _names_behind([ref for head in loss_heads for ref in head.inputs[1:]])
        only_labels = feed_labels - _names_behind([head.inputs[0] for head in loss_heads])
        has_loss = loss_heads or any(
            node.op != "null" and not node.bodies and node not in ops for node in nodes
        )  # such as WarpCTC
        self.labels = tuple(name for name in fed if name in only_labels or (has_loss and _LABEL_NAME.search(name)))
        self.inputs = {name: self.shape(name) for name in fed if name not in self.labels}

    def looks_learned(self, name: str) -> bool:
        """Whether a variable looks like a parameter. Gluon gives each one a shape and multipliers."""
        attrs = self.attrs[name]
        return bool(_PARAMETER_NAME.search(name)) or "__init__" in attrs or {"__shape__", "__wd_mult__"} <= set(attrs)

    def check_present(self, missing: list[str]) -> None:
        """Reject parameters that have no value, since the model would silently run with random weights."""
        if missing:
            shown = ", ".join(f"{name!r:.80}" for name in missing[:8]) + ", ..." * (len(missing) > 8)
            raise ModelFileError(
                f"the .params file has no value for {shown}. Give the one that was saved with this symbol file "
                "(in Gluon, by export), or give none to start from new weights"
            )

    def shape(self, name: str) -> PartialShape | None:
        """The declared shape, in which 0 and -1 are unknown."""
        shape = literal(self.attrs[name].get("__shape__", "None"))
        shape = (shape,) if isinstance(shape, int) else shape or ()
        if not (isinstance(shape, tuple) and all(type(size) is int and size >= -1 for size in shape)):
            raise ModelFileError(f"{name!r:.80} cannot have the shape {shape!r:.80}")
        return tuple(size if size > 0 else None for size in shape) or None

    def create(self, name: str) -> Symbol:
        """Create the variable, dropping the layer attributes that MXNet copies onto it."""
        attrs, shape, kept = self.attrs[name], self.shape(name), {}
        if name in self.inputs or name in self.labels:
            shape = shape and (None, *shape[1:])  # any batch size will do
        elif name in self.params and name not in self.slotted and self.params[name].size:
            shape = self.params[name].shape  # no layer can infer it
        for key in ("lr_mult", "wd_mult"):
            # Old files copy a layer's attributes onto its variables, even those like `weight_lr_mult`.
            spellings = (f"__{key}__", f"{name.rpartition('_')[2]}_{key}", key)
            if (text := next((attrs[spelling] for spelling in spellings if spelling in attrs), None)) is not None:
                if not (isinstance(value := literal(text), int | float) and 0 <= value < math.inf):
                    raise ModelFileError(f"the {key} of {name!r:.80} cannot be {text!r:.80}")
                kept[f"__{key}__"] = str(float(min(value, 1e30)))
        if initializer := _initializer(attrs.get("__init__", "")):
            kept["__init__"] = initializer
        dtypes = {str(code): compute_dtype(dtype) for code, dtype in enumerate(DTYPES)}
        dtype = dtypes.get(attrs.get("__dtype__", ""), "float32")
        return sym.variable(name, shape=shape, dtype=None if dtype == "float32" else dtype, attrs=kept)


def _names_behind(references: list[Reference]) -> set[str]:
    return {node.name for node in upstream(references) if node.op == "null"}


def _initializer(text: str) -> str | None:
    """Translate an MXNet initializer. None if fei has no equivalent, which leaves the layer's default."""
    try:
        name, arguments = (text, {}) if text.isidentifier() else json.loads(text)
        return init.as_initializer(_translated(name.lower(), arguments)).to_text()
    except (FeiError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        return None


def _translated(name: str, arguments: dict[str, Any]) -> Any:
    if name == "constant" and isinstance(arguments["value"], list):
        return init.Values(arguments["value"])
    if name in ("xavier", "msraprelu"):
        is_he = name == "msraprelu"
        magnitude = 2 / (1 + arguments.get("slope", 0.25) ** 2) if is_he else arguments.get("magnitude", 3)
        distribution = arguments.get("rnd_type", "gaussian" if is_he else "uniform")
        fan = arguments.get("factor_type", "avg").replace("avg", "average")
        # MXNet's magnitude sets a uniform distribution's bound, where fei's gain sets its deviation.
        gain = math.sqrt(magnitude / (3 if distribution == "uniform" else 1))
        return ["xavier", {"distribution": distribution, "fan": fan, "gain": gain}]
    if name == "orthogonal":
        return [name, {"gain": arguments.get("scale", 1.414)}]
    return [name, arguments]

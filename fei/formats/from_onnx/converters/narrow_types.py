"""Rounding to low-precision types. The result holds their values, in the wider type that fei computes in."""

import math

import ml_dtypes
from onnx import TensorProto, helper

from fei.errors import BadArgument
from fei.formats.from_onnx.ir import NodeDef
from fei.formats.from_onnx.reader.tensors import dtype_of
from fei.graph.core import Symbol, lift
from fei.graph.types import FLOAT32, FLOAT64, INT64, DType
from fei.ops.base.elementwise import StraightThrough, cast
from fei.ops.math import arithmetic
from fei.ops.math.arithmetic import clip, floor
from fei.ops.math.exponential import Pow, log
from fei.ops.math.logic import where


def round_to(node: NodeDef, x: Symbol, code: int) -> Symbol:
    """Round x as ONNX's Cast does to the type `code`. Floats in range pass their gradient straight through."""
    narrow, held = helper.tensor_dtype_to_np_dtype(code), dtype_of(code, node.op_type)
    if held.kind != "f":
        return cast(_to_integer(x, narrow), held)
    x = x if x.dtype.kind == "f" else cast(x, FLOAT32)
    info = ml_dtypes.finfo(narrow)  # type: ignore[no-untyped-call]
    rounded = _to_power_of_two(node, x) if code == TensorProto.FLOAT8E8M0 else _to_float(node, x, info)
    return cast(StraightThrough()(cast(rounded, x.dtype), clip(x, -float(info.max), float(info.max))), held)


def _to_integer(x: Symbol, narrow: DType) -> Symbol:
    info = ml_dtypes.iinfo(narrow)  # type: ignore[no-untyped-call]
    low, high = int(info.min), int(info.max)
    if x.dtype.kind == "f":  # the standard leaves a float out of range undefined, and its reference gives 0
        return where((x > low - 1) & (x < high + 1), x, 0)
    return (cast(x, INT64) - low) % (high - low + 1) + low


def _to_float(node: NodeDef, x: Symbol, info: ml_dtypes.finfo) -> Symbol:
    """Round half to even. The logarithm may err beside a power of two, where either spacing gives that power."""
    smallest, largest = float(info.smallest_normal), float(info.max)
    exponent = floor(log(clip(abs(x), smallest, largest)) / math.log(2))
    spacing = Pow()(2, arithmetic.maximum(exponent, info.minexp) - info.nmant)
    rounded = arithmetic.round(x / spacing) * spacing
    if info.bits == 8 and not node.get("saturate", 1):
        overflow = x * math.inf if info.dtype.name == "float8_e5m2" else math.nan  # the others have no infinity
        return where(abs(rounded) > largest, overflow, rounded)
    if info.dtype.name.endswith("fnuz") and node.opset < 24:
        rounded = where(abs(x) == math.inf, math.nan, rounded)
    return clip(rounded, -largest, largest)


def _to_power_of_two(node: NodeDef, x: Symbol) -> Symbol:
    """Round to float8e8m0, which has only an exponent. Its smallest value is a denormal in float32."""
    x, low, high = abs(cast(x, FLOAT64)), 2.0**-127, 2.0**127
    inside = clip(x, low, high)
    nearby = Pow()(2, arithmetic.round(log(inside) / math.log(2)))
    below = where(nearby > inside, nearby / 2, nearby)
    rounds_up = {"up": inside > below, "down": lift(False), "nearest": inside >= 1.5 * below}
    if (mode := node.get("round_mode", "up")) not in rounds_up:
        raise BadArgument(f"there is no round_mode {mode!r:.80}")
    rounded = where(rounds_up[mode], 2 * below, below)
    return rounded if node.get("saturate", 1) else where(x == inside, rounded, math.nan)

"""Quantized operators. Each computes in integers, with the straight-through estimator as its gradient."""

from dataclasses import replace

import numpy as np

from fei.formats.from_onnx.converters.narrow_types import round_to
from fei.formats.from_onnx.converters.passthrough import pass_through
from fei.formats.from_onnx.converters.registry import CONVERTERS, Unconverted, converts
from fei.formats.from_onnx.ir import NodeDef
from fei.formats.from_onnx.reader.low_precision import LOW_PRECISION
from fei.graph.core import Symbol, lift
from fei.graph.types import FLOAT32, is_static, one_axis, static_shape
from fei.ops.base.elementwise import StraightThrough, cast, stop_gradient
from fei.ops.base.reshape import along, broadcast_to, reshape
from fei.ops.base.size import length, lengths
from fei.ops.math import arithmetic
from fei.ops.math.arithmetic import clip
from fei.ops.math.dequantize import Dequantize
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import gather_rows

# ONNX type code -> (storage dtype, bits).
_INT_TYPES = {2: ("uint8", 8), 3: ("int8", 8), 4: ("uint16", 16), 5: ("int16", 16)}
_INT_TYPES |= {21: ("uint8", 4), 22: ("int8", 4), 25: ("uint8", 2), 26: ("int8", 2)}


def _spread(node: NodeDef, setting: Symbol, x: Symbol) -> Symbol:
    """Broadcast a per-tensor, per-axis or per-block scale or zero point against x.

    It gets no gradient even if it is computed from x, since its effects on quantizing and dequantizing cancel.
    """
    setting = stop_gradient(cast(setting, setting.dtype if setting.dtype.kind == "f" else FLOAT32))
    if setting.shape in ((), (1,)):
        return reshape(setting, ())
    axis = one_axis(node.get("axis", 1), x.ndim)
    if block := node.get("block_size"):
        return gather_rows(setting, Iota()(length(x, axis)) // block, axis)
    return along(setting, axis, x.ndim)


@converts("QuantizeLinear")
def _quantize(node: NodeDef, x: Symbol, scale: Symbol, zero: Symbol | None = None) -> Symbol:
    held = "uint8" if zero is None else zero.dtype.name
    code = node.get("output_dtype") or next((code for code, (name, _) in _INT_TYPES.items() if name == held), None)
    if code not in (*_INT_TYPES, *LOW_PRECISION) or node.get("precision", 0) > 1:
        raise Unconverted("a division that is not in float32")
    shift = 0 if zero is None else _spread(node, zero, x)
    if code not in _INT_TYPES:
        return round_to(node, x / _spread(node, scale, x) + shift, code)
    dtype, bits = _INT_TYPES[code]
    lowest = 0 if dtype.startswith("u") else -(1 << bits - 1)
    low, high, steps = lowest - shift, lowest + (1 << bits) - 1 - shift, x / _spread(node, scale, x)
    values = cast(arithmetic.round(clip(steps, low, high)) + shift, dtype)
    return StraightThrough()(values, _saturated(steps, low, high))


def _saturated(steps: Symbol, low: Symbol | int, high: Symbol | int) -> Symbol:
    """Clip so that only values that round into the range have a gradient. The range often acts as a ReLU."""
    return clip(steps, low - 0.5, high + 0.5)


@converts("DequantizeLinear")
def _dequantize(node: NodeDef, x: Symbol, scale: Symbol, zero: Symbol | None = None) -> Symbol:
    if node.get("output_dtype", 0) > 1 or scale.dtype.kind != "f":
        raise Unconverted("a result that is not float32")
    is_stored = not x.node.inputs and x.value is None and x.ndim == 2 and is_static(x.shape) and 0 not in x.shape
    if is_stored and x.dtype.name in ("int8", "uint8") and scale.dtype == FLOAT32:
        return _stored_matrix(node, x, scale, cast(lift(0), x.dtype) if zero is None else zero)
    steps = cast(x, scale.dtype)
    if zero is not None:
        steps -= cast(_spread(node, zero, x), scale.dtype)
    return steps * _spread(node, scale, x)


def _stored_matrix(node: NodeDef, x: Symbol, scale: Symbol, zero: Symbol) -> Symbol:
    """A quantized weight, in the form that matrix products and gathers read without widening it whole."""
    rows, width = static_shape(x.shape)
    blocks = [1, width]
    if scale.shape not in ((), (1,)):
        axis = one_axis(node.get("axis", 1), 2)
        blocks = [1, 1] if node.get("block_size") else [rows, width]
        blocks[axis] = node.get("block_size") or 1
    shape = (-(-rows // blocks[0]), -(-width // blocks[1]))
    settings = (broadcast_to(y, shape) if y.shape in ((), (1,)) else reshape(y, shape) for y in (scale, zero))
    return Dequantize(x.dtype.name, width, blocks[1], blocks[0])(x, *settings)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: NodeDef, x: Symbol) -> tuple[Symbol, ...]:
    values, scale, zero = pass_through(replace(node, outputs=[""] * 3), [stop_gradient(x)])
    return StraightThrough()(values, x / scale), scale, zero


def _dequantized(x: Symbol, zero: Symbol | None, scale: Symbol | None, axis: int) -> Symbol:
    """An operand as floats. A zero point or scale that is a vector lies along `axis`."""

    def spread(setting: Symbol) -> Symbol:
        setting = stop_gradient(cast(setting, FLOAT32))
        return along(setting, axis % x.ndim, x.ndim) if setting.ndim == 1 else setting

    steps = cast(x, FLOAT32) if zero is None else cast(x, FLOAT32) - spread(zero)
    return steps if scale is None else steps * spread(scale)


def _float_form(node: NodeDef, x: Symbol, w: Symbol, zeros: tuple[Symbol | None, ...], *scales: Symbol) -> Symbol:
    op_type, axes = ("Conv", (0, 0)) if "Conv" in node.op_type else ("MatMul", (-2, -1))
    operands = map(_dequantized, (x, w), zeros, scales or (None, None), axes)
    y: Symbol = CONVERTERS[op_type](node, *operands)
    return y


@converts("MatMulInteger", "ConvInteger")
def _integer(node: NodeDef, x: Symbol, w: Symbol, *zeros: Symbol | None) -> Symbol:
    x_zero, w_zero = (*zeros, None, None)[:2]
    if node.op_type == "ConvInteger" and w_zero is not None and w_zero.shape not in ((), (1,)):
        # ONNX Runtime takes one zero point for all filters. Each filter's own multiplies the sum of a window.
        ones = broadcast_to(cast(lift(1), w.dtype), lengths(w))
        (y,), (sums,) = (pass_through(node, [x, filters, x_zero]) for filters in (w, ones))
        y = cast(y - sums * along(w_zero, 1, y.ndim), y.dtype)
    else:
        (y,) = pass_through(node, [x, w, *zeros])
    return StraightThrough()(y, _float_form(node, x, w, (x_zero, w_zero)))


@converts("QLinearMatMul", "QLinearConv")
def _requantized(node: NodeDef, *inputs: Symbol) -> Symbol:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    (y,) = pass_through(node, inputs)
    real = _float_form(node, x, w, (x_zero, w_zero), x_scale, w_scale)
    if bias:
        real += along(bias[0] * x_scale * w_scale, 1, real.ndim)
    limits, shift = np.iinfo(y.dtype), cast(y_zero, FLOAT32)
    return StraightThrough()(y, _saturated(real / y_scale + shift, int(limits.min), int(limits.max)))

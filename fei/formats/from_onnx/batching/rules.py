"""Runs a node that was written for one sample on several, so that each gets what it would get alone.

A rule finds an axis that its operator treats as independent, and runs the node once with the rows on that axis.
Where there is no rule, or the rule gives None, the node runs once for each row, which is always right.
"""

import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fei.errors import ShapeNotAgree
from fei.formats.from_onnx.batching.batched_tensor import Rows, dims
from fei.formats.from_onnx.converters.registry import known
from fei.formats.from_onnx.converters.sequences import Packed
from fei.formats.from_onnx.converters.shape_tensors import elements, lengths_in, vector
from fei.formats.from_onnx.dispatch import run_step
from fei.formats.from_onnx.ir import Step
from fei.graph.core import Symbol, lift
from fei.graph.symbolic_dim import differ
from fei.graph.types import one_axis, some_axes
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.tensor.dims import as_length

Value: TypeAlias = Rows | Symbol  # a symbol is the same for every sample
Values: TypeAlias = Sequence[Value | None]
Results: TypeAlias = Sequence[Value] | None
Rule: TypeAlias = Callable[..., Results]

_RULES: dict[str, Rule] = {}

# Only the first input of these may differ between samples.
_UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Bernoulli BitwiseNot Cast Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp Floor "
    "Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not RandomNormalLike RandomUniformLike "
    "Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu "
    "com.microsoft.Gelu com.microsoft.QuickGelu"
)
_BROADCASTING = (
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min "
    "Mod Mul Or Pow PRelu Sub Sum Where Xor com.microsoft.BiasGelu com.microsoft.FastGelu"
)
_REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
# How many leading inputs have the batch on axis 0.
_BATCH_FIRST = {"GridSample": 2} | dict.fromkeys(
    "AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool "  # noqa: SIM905
    "GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv SpaceToDepth "
    "com.microsoft.FusedConv".split(),
    1,
)
# The default `axis` of the operators that work along one, and of those that work on all the axes from it on.
_ALONG = {"ArgMax": 0, "ArgMin": 0, "Concat": 0, "GatherElements": 0, "ScatterElements": 0, "Split": 0, "TopK": -1}
_ALONG |= {"Hardmax": -1, "LogSoftmax": -1, "LpNormalization": -1, "Softmax": -1}
_FROM = {"LayerNormalization": -1, "RMSNormalization": -1, "SimplifiedLayerNormalization": -1}


def run_rows(step: Step, inputs: Values) -> Sequence[Value]:
    """The outputs of a node, where some of its inputs hold rows."""
    count = _first(inputs).count
    for x in inputs:
        if isinstance(x, Rows) and differ(*dims([x.count, count])):
            raise ShapeNotAgree(f"one of its inputs has {count} samples, and another has {x.count}")
    inputs = [replace(x, count=count) if isinstance(x, Rows) else x for x in inputs]
    rule = _RULES.get(step.op_type)
    return (rule and rule(step, *inputs)) or _row_by_row(step, inputs)


def _row_by_row(step: Step, inputs: Values) -> list[Value]:
    first = _first(inputs)
    columns = [x.split() if isinstance(x, Rows) else [x] * len(first.split()) for x in inputs]
    results: list[Value] = []
    for parts in zip(*(run_step(step, row) for row in zip(*columns, strict=True)), strict=True):
        if isinstance(parts[0].node.op, Packed):
            results.append(Rows(parts[0], first.count, 0, (), parts=parts))
        else:
            rows = Rows.joining(parts, first.count)
            results.append(replace(rows.placed(rows.shape, first.axis if rows.ndim == first.ndim else 0), parts=parts))
    return results


def _rule(op_types: str | Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_types.split() if isinstance(op_types, str) else op_types, rule))
        return rule

    return register


def _first(inputs: Values) -> Rows:
    return next(x for x in inputs if isinstance(x, Rows))


def _shape(x: Value) -> list[DimSize]:
    return list(x.shape) if isinstance(x, Rows) else lengths(x)


def _shared(inputs: Values) -> bool:
    return not any(isinstance(x, Rows) for x in inputs)


def _with(step: Step, **attributes: Any) -> Step:
    return replace(step, attributes={**step.attributes, **attributes})


def _axes(step: Step, given: Symbol | None) -> list[int]:
    return list(step.attributes.get("axes", ())) if given is None else known(given, "axes")


def _stacked(step: Step, inputs: Values, axes: Sequence[int | None], output_axes: Sequence[int]) -> Results:
    """One run, with the rows of the leading inputs on `axes`. The others, and those with None, must be shared."""
    first, tensors = _first(inputs), list[Symbol | None]()
    for x, axis in zip(inputs, [*axes, *[None] * len(inputs)], strict=False):
        if x is None or axis is None:
            if isinstance(x, Rows):
                return None
            tensors.append(x)
        elif axis >= x.ndim:
            return None
        else:
            rows = x.reshaped(x.shape, axis) if isinstance(x, Rows) else Rows.repeating(x, first.count, axis)
            tensors.append(rows.tensor)
    outputs = [Rows.along(y, first.count, axis) for y, axis in zip(run_step(step, tensors), output_axes, strict=False)]
    return [replace(y, before=first.before if y.axis == first.axis else 1).placed(y.shape, y.axis) for y in outputs]


def _on_new_axis(step: Step, inputs: Values, lifted: Sequence[bool], axis: int, rank: int = 0) -> Results:
    """One run, with a new leading axis for the rows of the `lifted` inputs, which are first padded to `rank` axes."""

    def lead(x: Value) -> Value:
        shape = [*[1] * max(1, 1 + rank - x.ndim), *_shape(x)]
        return x.reshaped(shape) if isinstance(x, Rows) else reshape(x, shape)

    axes = [0 if is_lifted else None for is_lifted in lifted]
    inputs = [lead(x) if x is not None and lifted[i : i + 1] == [True] else x for i, x in enumerate(inputs)]
    outputs = _stacked(step, inputs, axes, [0] * len(step.outputs))
    return outputs and [y.placed(y.shape[1:], axis) for y in outputs if isinstance(y, Rows)]


def _in_place(step: Step, inputs: Values, touched: Sequence[int] = ()) -> Results:
    """For a node that keeps the axes of its first input, and mixes elements only along the `touched` ones."""
    x = inputs[0]
    if not isinstance(x, Rows) or x.axis in touched:
        return None
    if not x.ndim:
        return None if touched else _on_new_axis(step, inputs, [True], 0)
    return _stacked(step, inputs, [x.axis], [x.axis] * len(step.outputs))


@_rule(_UNARY)
def _unary(step: Step, *inputs: Value | None) -> Results:
    return _in_place(step, inputs)


@_rule("CastLike")
def _cast_like(step: Step, x: Value, like: Value) -> Results:
    zero = cast(0, (like.tensor if isinstance(like, Rows) else like).dtype)
    return _in_place(step, [x, zero]) if isinstance(x, Rows) else run_step(step, [x, zero])


@_rule("QuantizeLinear DequantizeLinear")
def _quantized(step: Step, x: Value, scale: Value, *rest: Value | None) -> Results:
    if step.attributes.get("block_size"):
        return None
    is_per_axis = any(dim != 1 for dim in dims(_shape(scale)))
    touched = [one_axis(step.attributes.get("axis", 1), x.ndim)] if is_per_axis else []
    return _in_place(step, [x, scale, *rest], touched)


@_rule(_BROADCASTING)
def _broadcast(step: Step, *inputs: Value | None, core: int = 0) -> Results:
    """The last `core` axes do not broadcast."""
    present = [x for x in inputs if x is not None]
    rank = max(x.ndim for x in present)
    main = max((x for x in present if isinstance(x, Rows)), key=lambda x: x.ndim)
    back = main.ndim - main.axis  # the batch axis, counted from the end
    size = dims(main.shape[main.axis :][:1])

    def lines_up(x: Value) -> bool:
        own = dims(_shape(x)[x.ndim - back :][:1]) if x.ndim >= back else ()
        return own == size if isinstance(x, Rows) else own in ((), (1,))

    if back > core and all(map(lines_up, present)):
        axes = [x.ndim - back if isinstance(x, Rows) else None for x in inputs]
        return _stacked(step, inputs, axes, [rank - back])
    return _on_new_axis(step, inputs, [isinstance(x, Rows) for x in inputs], rank - back, rank)


@_rule("MatMul")
def _matmul(step: Step, a: Value, b: Value) -> Results:
    if isinstance(a, Rows) and isinstance(b, Symbol) and b.ndim <= 2:
        if a.axis < a.ndim - 1:
            return _stacked(step, [a, b], [a.axis], [a.axis])
        return _on_new_axis(step, [a, b], [True], 0) if a.ndim else None
    return _broadcast(step, a, b, core=2) if min(a.ndim, b.ndim) >= 2 else None


@_rule("Gemm")
def _gemm(step: Step, a: Value, b: Value, c: Value | None = None) -> Results:
    if step.attributes.get("transA") or a.ndim != 2:
        return None
    has_rows = c is not None and c.ndim == 2 and (isinstance(c, Rows) or c.shape[0] != 1)
    if has_rows and c is not None and dims(_shape(c)[:1]) != dims(_shape(a)[:1]):
        return None
    return _stacked(step, [a, b, c], [0, None, 0 if has_rows else None], [0])


@_rule("Einsum")
def _einsum(step: Step, *inputs: Value) -> Results:
    operands, arrow, result = step.attributes["equation"].replace(" ", "").partition("->")
    letter = next((letter for letter in string.ascii_letters if letter not in operands), None)
    if not (arrow and letter):
        return None
    lifted, terms = [isinstance(x, Rows) for x in inputs], operands.split(",")
    own = terms[lifted.index(True)][_first(inputs).axis :][:1]
    equation = ",".join(letter * is_lifted + term for is_lifted, term in zip(lifted, terms, strict=True))
    return _on_new_axis(_with(step, equation=f"{equation}->{letter}{result}"), inputs, lifted, result.find(own))


@_rule(_BATCH_FIRST)
def _batch_first(step: Step, *inputs: Value | None) -> Results:
    return _stacked(step, inputs, [0] * _BATCH_FIRST[step.op_type], [0]) if len(step.outputs) == 1 else None


@_rule("BatchNormalization")
def _batch_norm(step: Step, x: Value, *parameters: Any) -> Results:
    """In training its statistics are those of all the rows."""
    if isinstance(x, Symbol) or not _shared(parameters):
        return None
    y, *statistics = run_step(step, [x.reshaped(x.shape).tensor, *parameters])
    return [Rows(y, x.count, 0, x.shape), *statistics]


@_rule("Attention")
def _attention(step: Step, *inputs: Value | None) -> Results:
    mask = inputs[3] if len(inputs) > 3 else None
    is_full = mask is not None and mask.ndim == 4 and (isinstance(mask, Rows) or mask.shape[0] != 1)
    if is_full and len({dims(_shape(x)[:1]) for x in inputs[:4] if x is not None}) > 1:
        return None
    return _stacked(step, inputs, [0, 0, 0, 0 if is_full else None, 0, 0, 0], [0] * len(step.outputs))


@_rule("LSTM GRU RNN")
def _recurrent(step: Step, *inputs: Value | None) -> Results:
    axis = 0 if step.attributes.get("layout") else 1
    return _stacked(step, inputs, [axis, None, None, None, 0, axis, axis], [2 * axis, axis, axis])


@_rule([*_ALONG, *_FROM])
def _along_axis(step: Step, *inputs: Value | None) -> Results:
    x, kind = _first(inputs), step.op_type
    is_old_softmax = kind.endswith("max") and step.opset < 13
    axis = one_axis(step.attributes.get("axis", 1 if is_old_softmax else (_ALONG | _FROM)[kind]), x.ndim)
    count = len(inputs) if kind in ("Concat", "GatherElements", "ScatterElements") else 1
    if kind.endswith("Elements") and len({dims(_shape(y)[x.axis :][:1]) for y in inputs if y is not None}) > 1:
        return None  # indices may cover only a corner of the data
    if kind in _FROM and any(y is not None and y.ndim > x.ndim - axis for y in inputs[1:]):
        return None
    if x.axis == axis or (x.axis > axis and (is_old_softmax or kind in _FROM)):
        return _on_new_axis(_with(step, axis=axis + 1), inputs, [True] * count, x.axis)
    is_dropped = kind.startswith("Arg") and not step.attributes.get("keepdims", 1) and axis < x.axis
    return _stacked(step, inputs, [x.axis] * count, [x.axis - is_dropped] * len(step.outputs))


@_rule(_REDUCTIONS)
def _reduce(step: Step, x: Value, given: Value | None = None) -> Results:
    if isinstance(x, Symbol) or isinstance(given, Rows) or not x.ndim:
        return None
    listed = _axes(step, given)
    axes = some_axes(listed if listed or step.attributes.get("noop_with_empty_axes") else None, x.ndim)
    kept = x.axis if step.attributes.get("keepdims", 1) else x.axis - sum(axis < x.axis for axis in axes)
    if x.axis in axes:
        return _on_new_axis(_with(step, axes=[axis + 1 for axis in axes]), [x], [True], kept)
    return _stacked(step, [x, given], [x.axis], [kept])


@_rule("CumSum")
def _running_sum(step: Step, x: Value, axis: Value) -> Results:
    return None if isinstance(axis, Rows) else _in_place(step, [x, axis], some_axes(known(axis, "axis"), x.ndim))


@_rule("Gather")
def _gather(step: Step, x: Value, indices: Value) -> Results:
    axis = one_axis(step.attributes.get("axis", 0), x.ndim)
    if isinstance(indices, Rows):
        return _stacked(step, [x, indices], [None, indices.axis], [axis + indices.axis])
    own = _first([x]).axis
    if own == axis:
        return _on_new_axis(_with(step, axis=axis + 1), [x, indices], [True], axis if indices.ndim else 0)
    return _stacked(step, [x, indices], [own], [own if own < axis else own + indices.ndim - 1])


@_rule("GatherND")
def _gather_nd(step: Step, x: Value, indices: Value) -> Results:
    return _on_new_axis(_with(step, batch_dims=step.attributes.get("batch_dims", 0) + 1), [x, indices], [True, True], 0)


@_rule("Slice")
def _slice(step: Step, x: Value, *settings: Any) -> Results:
    if isinstance(x, Symbol) or not _shared(settings):
        return None
    starts, ends, given, steps = [*settings, *[None] * 4][:4]
    count = len(step.attributes["starts"] if starts is None else elements(starts))
    axes = some_axes(_axes(step, given) or range(count), x.ndim)
    if x.axis not in axes:
        return _in_place(step, [x, *settings])
    shifted = _with(step, axes=[axis + 1 for axis in axes])
    return _on_new_axis(shifted, [x, starts, ends, None, steps], [True], x.axis)


@_rule("Pad")
def _pad(step: Step, x: Value, *settings: Any) -> Results:
    if not _shared(settings):
        return None
    pads, _, given = [*settings, None, None, None][:3]
    amounts = dims(step.attributes.get("pads", ()) if pads is None else lengths_in(pads))
    axes = some_axes(_axes(step, given) or None, x.ndim)
    return _in_place(step, [x, *settings], [axis for axis, pad in zip(axes * 2, amounts, strict=True) if pad != 0])


@_rule("Tile")
def _tile(step: Step, x: Value, repeats: Value) -> Results:
    if isinstance(x, Symbol) or isinstance(repeats, Rows):
        return None
    return _on_new_axis(step, [x, vector([1, *lengths_in(repeats)])], [True], x.axis)


@_rule("Expand")
def _expand(step: Step, x: Value, shape: Value) -> Results:
    if isinstance(x, Symbol) or isinstance(shape, Rows):
        return None
    rank = max(x.ndim, len(lengths_in(shape)))
    return _on_new_axis(step, [x, shape], [True], x.axis + rank - x.ndim, rank)


@_rule("Resize Upsample")
def _resize(step: Step, x: Value, *settings: Any) -> Results:
    attributes = step.attributes
    is_special = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if isinstance(x, Symbol) or not _shared(settings) or is_special:
        return None
    axes = some_axes(attributes.get("axes") or None, x.ndim)
    if x.axis not in axes:
        return _in_place(step, [x, *settings])
    place = axes.index(x.axis)
    if len(settings) == 3 and settings[2] is not None and 0 not in settings[2].shape:
        sizes, policy = lengths_in(settings[2]), attributes.get("keep_aspect_ratio_policy", "stretch")
        if dims(sizes)[place] != dims(x.shape)[x.axis] or policy != "stretch":
            return None
        sizes[place] = length(x.tensor, x.axis)
        return _in_place(step, [x, *settings[:2], vector(sizes)])
    scales = settings[1 if len(settings) > 1 else 0].value if settings else attributes["scales"]
    return _in_place(step, [x, *settings]) if scales is not None and scales[place] == 1 else None


@_rule("Transpose")
def _transpose(step: Step, x: Rows) -> Results:
    order = some_axes(step.attributes.get("perm") or range(x.ndim)[::-1], x.ndim)
    return _stacked(step, [x], [x.axis], [order.index(x.axis)]) if order else [x]


@_rule("Shape")
def _shape_of(step: Step, x: Rows) -> Results:
    return [vector(x.shape[step.attributes.get("start") : step.attributes.get("end")])]


@_rule("Size")
def _size_of(step: Step, x: Rows) -> Results:
    return [lift(product(x.shape))]


@_rule("Reshape")
def _reshape(step: Step, x: Value, shape: Value) -> Results:
    if isinstance(x, Symbol) or isinstance(shape, Rows):
        return None
    wanted = lengths_in(shape)
    if not step.attributes.get("allowzero"):
        wanted = [x.shape[axis] if dim == 0 else wanted[axis] for axis, dim in enumerate(dims(wanted))]
    if -1 in dims(wanted):
        axis = dims(wanted).index(-1)
        wanted[axis] = as_length(lift(product(x.shape) // product([*wanted[:axis], *wanted[axis + 1 :]])))
    return [x.following(wanted)]


@_rule("Flatten")
def _flatten(step: Step, x: Rows) -> Results:
    axis = step.attributes.get("axis", 1)
    return [x.following([product(x.shape[:axis]), product(x.shape[axis:])])]


@_rule("Squeeze")
def _squeeze(step: Step, x: Value, given: Value | None = None) -> Results:
    if isinstance(x, Symbol) or isinstance(given, Rows):
        return None
    axes = some_axes(_axes(step, given) or [axis for axis, dim in enumerate(dims(x.shape)) if dim == 1], x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [x.shape[axis] for axis in kept]
    return [x.placed(shape, kept.index(x.axis)) if x.axis in kept else x.following(shape)]


@_rule("Unsqueeze")
def _unsqueeze(step: Step, x: Value, given: Value | None = None) -> Results:
    if isinstance(x, Symbol) or isinstance(given, Rows):
        return None
    listed = _axes(step, given)
    rank = x.ndim + len(listed)
    kept = np.delete(np.arange(rank), some_axes(listed, rank)).tolist()
    shape = [x.shape[kept.index(axis)] if axis in kept else 1 for axis in range(rank)]
    return [x.placed(shape, kept[x.axis]) if dims(x.shape[x.axis :][:1]) == (1,) else x.following(shape)]

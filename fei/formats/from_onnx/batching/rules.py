"""Batching rules, as in vmap: run a node on several samples, so that each gets the result that it would alone.

A rule finds an axis along which its operator is independent, and runs the node once with the samples on that axis. If
there is no rule, or it returns None, the node runs once per sample, which is slower but always correct.
"""

import itertools
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fei.errors import ShapeError
from fei.formats.from_onnx.batching.batched_tensor import Batched, dims
from fei.formats.from_onnx.converters.registry import static_list
from fei.formats.from_onnx.converters.reshape import listed_axes
from fei.formats.from_onnx.converters.sequences import TensorSequence
from fei.formats.from_onnx.converters.shape_tensors import elements, lengths_in, vector
from fei.formats.from_onnx.dispatch import expand_node
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol, lift
from fei.graph.symbolic_dim import differ
from fei.graph.types import one_axis, some_axes
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.tensor.dims import as_length

Value: TypeAlias = Batched | Symbol  # a plain symbol is unbatched: the same for every sample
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


def run_batched(node: NodeDef, inputs: Values) -> Sequence[Value]:
    """Expand a node that has at least one batched input."""
    count = _first(inputs).count
    for x in inputs:
        if isinstance(x, Batched) and differ(*dims([x.count, count])):
            raise ShapeError(f"one of its inputs has {count} samples, and another has {x.count}")
    inputs = [replace(x, count=count) if isinstance(x, Batched) else x for x in inputs]
    rule = _RULES.get(node.op_type)
    return (rule and rule(node, *inputs)) or _run_per_sample(node, inputs)


def _run_per_sample(node: NodeDef, inputs: Values) -> list[Value]:
    first = _first(inputs)
    columns = [x.split() if isinstance(x, Batched) else [x] * len(first.split()) for x in inputs]
    results: list[Value] = []
    for parts in zip(*(expand_node(node, sample) for sample in zip(*columns, strict=True)), strict=True):
        if isinstance(parts[0].node.op, TensorSequence):
            results.append(Batched(parts[0], first.count, 0, (), parts=parts))
        else:
            y = Batched.from_samples(parts, first.count)
            results.append(replace(y.placed(y.shape, first.axis if y.ndim == first.ndim else 0), parts=parts))
    return results


def _rule(op_types: str | Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_types.split() if isinstance(op_types, str) else op_types, rule))
        return rule

    return register


def _first(inputs: Values) -> Batched:
    return next(x for x in inputs if isinstance(x, Batched))


def _shape(x: Value) -> list[DimSize]:
    return list(x.shape) if isinstance(x, Batched) else lengths(x)


def _shared(inputs: Values) -> bool:
    return not any(isinstance(x, Batched) for x in inputs)


def _with(node: NodeDef, **attributes: Any) -> NodeDef:
    return replace(node, attributes={**node.attributes, **attributes})


def _run_on_axes(node: NodeDef, inputs: Values, axes: Sequence[int | None], output_axes: Sequence[int]) -> Results:
    """Run once, with the samples of the leading inputs on `axes`.

    An input whose axis is None or not given must be unbatched. Otherwise the result is None.
    """
    first, tensors = _first(inputs), list[Symbol | None]()
    for x, axis in zip(inputs, [*axes, *[None] * len(inputs)], strict=False):
        if x is None or axis is None:
            if isinstance(x, Batched):
                return None
            tensors.append(x)
        elif axis >= x.ndim:
            return None
        else:
            batched = x.reshaped(x.shape, axis) if isinstance(x, Batched) else Batched.broadcast(x, first.count, axis)
            tensors.append(batched.tensor)
    outputs = map(Batched.along, expand_node(node, tensors), itertools.repeat(first.count), output_axes)
    return [replace(y, before=first.before if y.axis == first.axis else 1).placed(y.shape, y.axis) for y in outputs]


def _on_new_axis(node: NodeDef, inputs: Values, lifted: Sequence[bool], axis: int, rank: int = 0) -> Results:
    """Run once, with the samples on a new leading axis of the `lifted` inputs, after padding them to `rank`."""

    def lead(x: Value) -> Value:
        shape = [*[1] * max(1, 1 + rank - x.ndim), *_shape(x)]
        return x.reshaped(shape) if isinstance(x, Batched) else reshape(x, shape)

    axes = [0 if is_lifted else None for is_lifted in lifted]
    inputs = [lead(x) if x is not None and lifted[i : i + 1] == [True] else x for i, x in enumerate(inputs)]
    outputs = _run_on_axes(node, inputs, axes, [0] * len(node.outputs))
    return outputs and [y.placed(y.shape[1:], axis) for y in outputs if isinstance(y, Batched)]


def _on_same_axis(node: NodeDef, inputs: Values, touched: Sequence[int] = ()) -> Results:
    """Run a node that keeps the axes of its first input, and mixes elements only along the `touched` axes."""
    x = inputs[0]
    if not isinstance(x, Batched) or x.axis in touched:
        return None
    if not x.ndim:
        return None if touched else _on_new_axis(node, inputs, [True], 0)
    return _run_on_axes(node, inputs, [x.axis], [x.axis] * len(node.outputs))


@_rule(_UNARY)
def _unary(node: NodeDef, *inputs: Value | None) -> Results:
    return _on_same_axis(node, inputs)


@_rule("CastLike")
def _cast_like(node: NodeDef, x: Value, like: Value) -> Results:
    zero = cast(0, (like.tensor if isinstance(like, Batched) else like).dtype)
    return _on_same_axis(node, [x, zero]) if isinstance(x, Batched) else expand_node(node, [x, zero])


@_rule("QuantizeLinear DequantizeLinear")
def _quantized(node: NodeDef, x: Value, scale: Value, *rest: Value | None) -> Results:
    if node.get("block_size"):
        return None
    is_per_axis = any(dim != 1 for dim in dims(_shape(scale)))
    touched = [one_axis(node.get("axis", 1), x.ndim)] if is_per_axis else []
    return _on_same_axis(node, [x, scale, *rest], touched)


@_rule(_BROADCASTING)
def _broadcast(node: NodeDef, *inputs: Value | None, core: int = 0) -> Results:
    """The rule for broadcasting operators. The last `core` axes do not broadcast."""
    present = [x for x in inputs if x is not None]
    rank = max(x.ndim for x in present)
    main = max((x for x in present if isinstance(x, Batched)), key=lambda x: x.ndim)
    back = main.ndim - main.axis  # the batch axis, counted from the end
    size = dims(main.shape[main.axis :][:1])

    def lines_up(x: Value) -> bool:
        x_size = dims(_shape(x)[x.ndim - back :][:1]) if x.ndim >= back else ()
        return x_size == size if isinstance(x, Batched) else x_size in ((), (1,))

    if back > core and all(map(lines_up, present)):
        axes = [x.ndim - back if isinstance(x, Batched) else None for x in inputs]
        return _run_on_axes(node, inputs, axes, [rank - back])
    return _on_new_axis(node, inputs, [isinstance(x, Batched) for x in inputs], rank - back, rank)


@_rule("MatMul")
def _matmul(node: NodeDef, a: Value, b: Value) -> Results:
    if isinstance(a, Batched) and isinstance(b, Symbol) and b.ndim <= 2:
        if a.axis < a.ndim - 1:
            return _run_on_axes(node, [a, b], [a.axis], [a.axis])
        return _on_new_axis(node, [a, b], [True], 0) if a.ndim else None
    return _broadcast(node, a, b, core=2) if min(a.ndim, b.ndim) >= 2 else None


@_rule("com.microsoft.MatMulNBits")
def _quantized_matmul(node: NodeDef, *inputs: Value | None) -> Results:
    return _on_same_axis(node, inputs, [_first(inputs).ndim - 1]) if _shared(inputs[1:]) else None


@_rule("Gemm")
def _gemm(node: NodeDef, a: Value, b: Value, c: Value | None = None) -> Results:
    if node.get("transA") or a.ndim != 2:
        return None
    is_per_row = c is not None and c.ndim == 2 and (isinstance(c, Batched) or c.shape[0] != 1)
    if is_per_row and c is not None and dims(_shape(c)[:1]) != dims(_shape(a)[:1]):
        return None
    return _run_on_axes(node, [a, b, c], [0, None, 0 if is_per_row else None], [0])


@_rule("Einsum")
def _einsum(node: NodeDef, *inputs: Value) -> Results:
    operands, arrow, result = node.attributes["equation"].replace(" ", "").partition("->")
    letter = next((letter for letter in string.ascii_letters if letter not in operands), None)
    if not (arrow and letter):
        return None
    lifted, terms = [isinstance(x, Batched) for x in inputs], operands.split(",")
    label = terms[lifted.index(True)][_first(inputs).axis :][:1]
    equation = ",".join(letter * is_lifted + term for is_lifted, term in zip(lifted, terms, strict=True))
    return _on_new_axis(_with(node, equation=f"{equation}->{letter}{result}"), inputs, lifted, result.find(label))


@_rule(_BATCH_FIRST)
def _batch_first(node: NodeDef, *inputs: Value | None) -> Results:
    return _run_on_axes(node, inputs, [0] * _BATCH_FIRST[node.op_type], [0]) if len(node.outputs) == 1 else None


@_rule("BatchNormalization")
def _batch_norm(node: NodeDef, x: Value, *parameters: Any) -> Results:
    """In training, the statistics are computed over all the samples."""
    if isinstance(x, Symbol) or not _shared(parameters):
        return None
    y, *statistics = expand_node(node, [x.reshaped(x.shape).tensor, *parameters])
    return [Batched(y, x.count, 0, x.shape), *statistics]


@_rule("Attention")
def _attention(node: NodeDef, *inputs: Value | None) -> Results:
    mask = inputs[3] if len(inputs) > 3 else None
    is_full = mask is not None and mask.ndim == 4 and (isinstance(mask, Batched) or mask.shape[0] != 1)
    if is_full and len({dims(_shape(x)[:1]) for x in inputs[:4] if x is not None}) > 1:
        return None
    return _run_on_axes(node, inputs, [0, 0, 0, 0 if is_full else None, 0, 0, 0], [0] * len(node.outputs))


@_rule("LSTM GRU RNN")
def _recurrent(node: NodeDef, *inputs: Value | None) -> Results:
    axis = 0 if node.get("layout") else 1
    return _run_on_axes(node, inputs, [axis, None, None, None, 0, axis, axis], [2 * axis, axis, axis])


@_rule([*_ALONG, *_FROM])
def _along_axis(node: NodeDef, *inputs: Value | None) -> Results:
    x, kind = _first(inputs), node.op_type
    is_old_softmax = kind.endswith("max") and node.opset < 13
    axis = one_axis(node.get("axis", 1 if is_old_softmax else (_ALONG | _FROM)[kind]), x.ndim)
    count = len(inputs) if kind in ("Concat", "GatherElements", "ScatterElements") else 1
    if kind.endswith("Elements") and len({dims(_shape(y)[x.axis :][:1]) for y in inputs if y is not None}) > 1:
        return None  # indices may cover only a corner of the data
    if kind in _FROM and any(y is not None and y.ndim > x.ndim - axis for y in inputs[1:]):
        return None
    if x.axis == axis or (x.axis > axis and (is_old_softmax or kind in _FROM)):
        return _on_new_axis(_with(node, axis=axis + 1), inputs, [True] * count, x.axis)
    is_dropped = kind.startswith("Arg") and not node.get("keepdims", 1) and axis < x.axis
    return _run_on_axes(node, inputs, [x.axis] * count, [x.axis - is_dropped] * len(node.outputs))


@_rule(_REDUCTIONS)
def _reduce(node: NodeDef, x: Value, given: Value | None = None) -> Results:
    if isinstance(x, Symbol) or isinstance(given, Batched) or not x.ndim:
        return None
    listed = listed_axes(node, given)
    axes = some_axes(listed if listed or node.get("noop_with_empty_axes") else None, x.ndim)
    kept = x.axis if node.get("keepdims", 1) else x.axis - sum(axis < x.axis for axis in axes)
    if x.axis in axes:
        return _on_new_axis(_with(node, axes=[axis + 1 for axis in axes]), [x], [True], kept)
    return _run_on_axes(node, [x, given], [x.axis], [kept])


@_rule("CumSum")
def _running_sum(node: NodeDef, x: Value, axis: Value) -> Results:
    if isinstance(axis, Batched):
        return None
    return _on_same_axis(node, [x, axis], some_axes(static_list(axis, "axis"), x.ndim))


@_rule("Gather")
def _gather(node: NodeDef, x: Value, indices: Value) -> Results:
    axis = one_axis(node.get("axis", 0), x.ndim)
    if isinstance(indices, Batched):
        return _run_on_axes(node, [x, indices], [None, indices.axis], [axis + indices.axis])
    old = _first([x]).axis
    if old == axis:
        return _on_new_axis(_with(node, axis=axis + 1), [x, indices], [True], axis if indices.ndim else 0)
    return _run_on_axes(node, [x, indices], [old], [old if old < axis else old + indices.ndim - 1])


@_rule("GatherND")
def _gather_nd(node: NodeDef, x: Value, indices: Value) -> Results:
    return _on_new_axis(_with(node, batch_dims=node.get("batch_dims", 0) + 1), [x, indices], [True, True], 0)


@_rule("Slice")
def _slice(node: NodeDef, x: Value, *settings: Any) -> Results:
    if isinstance(x, Symbol) or not _shared(settings):
        return None
    starts, ends, given, strides = [*settings, *[None] * 4][:4]
    count = len(node.attributes["starts"] if starts is None else elements(starts))
    axes = some_axes(listed_axes(node, given) or range(count), x.ndim)
    if x.axis not in axes:
        return _on_same_axis(node, [x, *settings])
    shifted = _with(node, axes=[axis + 1 for axis in axes])
    return _on_new_axis(shifted, [x, starts, ends, None, strides], [True], x.axis)


@_rule("Pad")
def _pad(node: NodeDef, x: Value, *settings: Any) -> Results:
    if not _shared(settings):
        return None
    pads, _, given = [*settings, None, None, None][:3]
    amounts = dims(node.get("pads", ()) if pads is None else lengths_in(pads))
    axes = some_axes(listed_axes(node, given) or None, x.ndim)
    return _on_same_axis(node, [x, *settings], [axis for axis, pad in zip(axes * 2, amounts, strict=True) if pad != 0])


@_rule("Tile")
def _tile(node: NodeDef, x: Value, repeats: Value) -> Results:
    if isinstance(x, Symbol) or isinstance(repeats, Batched):
        return None
    return _on_new_axis(node, [x, vector([1, *lengths_in(repeats)])], [True], x.axis)


@_rule("Expand")
def _expand(node: NodeDef, x: Value, shape: Value) -> Results:
    if isinstance(x, Symbol) or isinstance(shape, Batched):
        return None
    rank = max(x.ndim, len(lengths_in(shape)))
    return _on_new_axis(node, [x, shape], [True], x.axis + rank - x.ndim, rank)


@_rule("Resize Upsample")
def _resize(node: NodeDef, x: Value, *settings: Any) -> Results:
    attributes = node.attributes
    is_special = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if isinstance(x, Symbol) or not _shared(settings) or is_special:
        return None
    axes = some_axes(attributes.get("axes") or None, x.ndim)
    if x.axis not in axes:
        return _on_same_axis(node, [x, *settings])
    place = axes.index(x.axis)
    if len(settings) == 3 and settings[2] is not None and 0 not in settings[2].shape:
        sizes, policy = lengths_in(settings[2]), attributes.get("keep_aspect_ratio_policy", "stretch")
        if dims(sizes)[place] != dims(x.shape)[x.axis] or policy != "stretch":
            return None
        sizes[place] = length(x.tensor, x.axis)
        return _on_same_axis(node, [x, *settings[:2], vector(sizes)])
    scales = settings[1 if len(settings) > 1 else 0].value if settings else attributes["scales"]
    return _on_same_axis(node, [x, *settings]) if scales is not None and scales[place] == 1 else None


@_rule("Transpose")
def _transpose(node: NodeDef, x: Batched) -> Results:
    order = some_axes(node.get("perm") or range(x.ndim)[::-1], x.ndim)
    return _run_on_axes(node, [x], [x.axis], [order.index(x.axis)]) if order else [x]


@_rule("Shape")
def _shape_of(node: NodeDef, x: Batched) -> Results:
    return [vector(x.shape[node.get("start") : node.get("end")])]


@_rule("Size")
def _size_of(node: NodeDef, x: Batched) -> Results:
    return [lift(product(x.shape))]


@_rule("Reshape")
def _reshape(node: NodeDef, x: Value, shape: Value) -> Results:
    if isinstance(x, Symbol) or isinstance(shape, Batched):
        return None
    wanted = lengths_in(shape)
    if not node.get("allowzero"):
        wanted = [x.shape[axis] if dim == 0 else wanted[axis] for axis, dim in enumerate(dims(wanted))]
    if -1 in dims(wanted):
        axis = dims(wanted).index(-1)
        wanted[axis] = as_length(lift(product(x.shape) // product([*wanted[:axis], *wanted[axis + 1 :]])))
    return [x.reshaped_tracking(wanted)]


@_rule("Flatten")
def _flatten(node: NodeDef, x: Batched) -> Results:
    axis = node.get("axis", 1)
    return [x.reshaped_tracking([product(x.shape[:axis]), product(x.shape[axis:])])]


@_rule("Squeeze")
def _squeeze(node: NodeDef, x: Value, given: Value | None = None) -> Results:
    if isinstance(x, Symbol) or isinstance(given, Batched):
        return None
    axes = some_axes(listed_axes(node, given) or [axis for axis, dim in enumerate(dims(x.shape)) if dim == 1], x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [x.shape[axis] for axis in kept]
    return [x.placed(shape, kept.index(x.axis)) if x.axis in kept else x.reshaped_tracking(shape)]


@_rule("Unsqueeze")
def _unsqueeze(node: NodeDef, x: Value, given: Value | None = None) -> Results:
    if isinstance(x, Symbol) or isinstance(given, Batched):
        return None
    listed = listed_axes(node, given)
    rank = x.ndim + len(listed)
    kept = np.delete(np.arange(rank), some_axes(listed, rank)).tolist()
    shape = [x.shape[kept.index(axis)] if axis in kept else 1 for axis in range(rank)]
    return [x.placed(shape, kept[x.axis]) if dims(x.shape[x.axis :][:1]) == (1,) else x.reshaped_tracking(shape)]

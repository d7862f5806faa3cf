"""Constants, casts, ranges and random numbers."""

import numpy as np
from onnx import TensorProto, helper

from fei.errors import BadArgument
from fei.formats.from_onnx.converters.narrow_types import round_to
from fei.formats.from_onnx.converters.registry import Unconverted, converts
from fei.formats.from_onnx.converters.shape_tensors import lengths_in
from fei.formats.from_onnx.ir import NodeDef
from fei.formats.from_onnx.reader.low_precision import LOW_PRECISION
from fei.graph.core import ConstantOp, Symbol
from fei.graph.types import FLOAT32, FLOAT64, INT64, Array, DType
from fei.ops.base.elementwise import Cast, cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.math.arithmetic import ceil, maximum
from fei.ops.nn.activation import softmax
from fei.ops.nn.random import hash_uniform, normal, uniform
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.cumulative import cumsum
from fei.ops.tensor.dims import as_length, range_length

_LISTED = {"value_float": FLOAT32, "value_floats": FLOAT32, "value_int": INT64, "value_ints": INT64}


def _supported(dtype: DType) -> DType:
    if dtype.name in ("float16", "bfloat16"):
        return FLOAT32
    if dtype.kind not in "iub" and dtype not in (FLOAT32, FLOAT64):
        raise BadArgument(f"fei cannot compute in {'text' if dtype.kind in 'OSU' else dtype}")
    return dtype


def _dtype(code: int | None, default: DType = FLOAT32) -> DType:
    if code is not None and code not in helper.get_all_tensor_dtypes():
        raise BadArgument(f"{code} is not one of ONNX's data types")
    return default if code is None else _supported(helper.tensor_dtype_to_np_dtype(code))


def _constant(value: Array) -> Symbol:
    return ConstantOp(value.astype(_supported(value.dtype), order="C", copy=False))()


@converts("Identity")
def _identity(node: NodeDef, x: Symbol) -> Symbol:
    return x


@converts("Cast")
def _cast_to(node: NodeDef, x: Symbol) -> Symbol:
    code = node.get("to", TensorProto.UNDEFINED)
    return round_to(node, x, code) if code in LOW_PRECISION else cast(x, _dtype(code))


@converts("CastLike")
def _cast_like(node: NodeDef, x: Symbol, like: Symbol) -> Symbol:
    return cast(x, like.dtype)


@converts("Constant")
def _constant_node(node: NodeDef) -> Symbol:
    for key, value in node.attributes.items():
        if key in _LISTED or isinstance(value, np.ndarray):
            return _constant(np.asarray(value, _LISTED.get(key)))
    raise Unconverted


@converts("ConstantOfShape")
def _constant_of_shape(node: NodeDef, shape: Symbol) -> Symbol:
    return broadcast_to(_constant(np.reshape(node.get("value", np.float32(0)), ())), lengths_in(shape))


def _as_integer(x: Symbol) -> DimSize | None:
    """A bound of Range as an integer, even if it is stored as a float. None if it may have a fraction."""
    if x.dtype.kind != "f":
        return lengths_in(x)[0]
    if x.value is not None:
        return int(x.value.item()) if x.value.item().is_integer() else None
    is_cast_integer = isinstance(x.node.op, Cast) and x.node.inputs[0].dtype.kind == "i"
    return lengths_in(x.node.inputs[0])[0] if is_cast_integer else None


@converts("Range")
def _arange(node: NodeDef, start: Symbol, limit: Symbol, delta: Symbol) -> Symbol:
    start, limit, delta = (reshape(bound, ()) for bound in (start, limit, delta))
    first, last, step = map(_as_integer, (start, limit, delta))
    if isinstance(step, int) and step == 0:
        raise BadArgument("its step cannot be 0")
    if first is not None and last is not None and isinstance(step, int):
        count = range_length(first, last, step)
    else:
        count = as_length(maximum(cast(ceil(cast(limit - start, FLOAT64) / cast(delta, FLOAT64)), INT64), 0))
    return cast(Iota()(count) * delta + start, start.dtype)


@converts("EyeLike")
def _eye_like(node: NodeDef, x: Symbol) -> Symbol:
    rows, columns = length(x, 0), length(x, 1)
    ones = Iota()(columns) == reshape(Iota()(rows), [rows, 1]) + node.get("k", 0)
    return cast(ones, _dtype(node.get("dtype"), x.dtype))


@converts("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(node: NodeDef, like: Symbol | None = None) -> Symbol:
    # Uses fei's seed, not the node's, so that a resumed run is reproducible.
    shape = list(node.get("shape", ())) if like is None else lengths(like)
    dtype = _dtype(node.get("dtype"), FLOAT32 if like is None else like.dtype)
    if "Uniform" in node.op_type:
        return cast(uniform(shape, node.get("low", 0.0), node.get("high", 1.0)), dtype)
    return cast(normal(shape, node.get("mean", 0.0), node.get("scale", 1.0)), dtype)


@converts("Bernoulli")
def _bernoulli(node: NodeDef, chance: Symbol) -> Symbol:
    return cast(hash_uniform(lengths(chance)) < chance, _dtype(node.get("dtype"), chance.dtype))


@converts("Multinomial")
def _multinomial(node: NodeDef, logits: Symbol) -> Symbol:
    rows, classes = lengths(logits)
    ends = reshape(cumsum(softmax(logits), 1), [rows, 1, classes])
    # Inverse CDF sampling, scaled by the total, which rounding may leave below 1.
    draws = hash_uniform([rows, node.get("sample_size", 1), 1]) * ends[:, :, -1:]
    return cast((ends <= draws).sum(2), _dtype(node.get("dtype"), np.dtype("int32")))

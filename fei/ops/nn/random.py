"""Random tensors and dropout, from a counter-based random number generator."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from fei.graph.core import ConstantOp, Op, Operand, Symbol, function, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.tracer import tracer
from fei.graph.types import FLOAT32, TensorType
from fei.graph.validation import check_number
from fei.ops.base.elementwise import ShapePreserving, cast
from fei.ops.base.reshape import broadcast_to
from fei.ops.base.rng_key import emit_hash, with_constant
from fei.ops.base.size import DimSize, as_lengths, dim_of, lengths
from fei.ops.math.exponential import log, sqrt
from fei.ops.math.logic import where
from fei.ops.math.trigonometric import cos
from fei.ops.tensor.dims import as_length


class HashUniform(Op):
    """Counter-based RNG: uniform float32 in [0, 1), from a hash of the RNG key, the salt and each element's index.

    ONNX Runtime's random operators restart with every session, so a resumed run could not reproduce them.
    """

    salt: int

    def infer(self, key: Symbol, *sizes: Symbol) -> TensorType:
        return TensorType(tuple(dim_of(size) for size in sizes), FLOAT32)

    def emit(self, onnx: Emitter, key: Symbol, *sizes: Symbol) -> str:
        key0, key1 = (
            with_constant(onnx, "BitwiseXor", onnx.node("Gather", key, np.array(i)), self.salt) for i in (0, 1)
        )
        if all(isinstance(size.node.op, ConstantOp) for size in sizes):  # ONNX Runtime runs ReduceProd on the CPU
            count = onnx.name(np.array([size.value for size in sizes], np.int64).prod())
        else:
            count = onnx.node("ReduceProd", [1, *sizes], keepdims=0)
        x = emit_hash(onnx, onnx.node("Range", np.array(0), count, np.array(1)), key0, key1)
        x = onnx.node("Cast", with_constant(onnx, "BitShift", x, 8, direction="RIGHT"), to=FLOAT32)
        return onnx.node("Reshape", onnx.node("Mul", x, np.array(2**-24, FLOAT32)), sizes, allowzero=1)


class HashUniformRows(HashUniform):
    """Some rows of a `HashUniform`, for a fused loop. After the key comes each row's number, as a float."""

    def infer(self, key: Symbol, *inputs: Symbol) -> TensorType:
        return super().infer(key, *inputs[1:])

    def emit(self, onnx: Emitter, key: Symbol, *inputs: Symbol) -> str:
        raise NotImplementedError


def hash_uniform(shape: Sequence[DimSize], stream: int = 0) -> Symbol:
    """Uniform random numbers, salted with the current layer's name. Each `stream` is an independent draw."""
    return HashUniform(layer_salt(stream))(tracer().key, *shape)


def layer_salt(stream: int = 0) -> int:
    """The salt of the current layer's random numbers."""
    return zlib.crc32(f"{stream} {tracer().layer}".encode(errors="surrogatepass"))


class RandomUniform(Op, kind="uniform"):
    operands, promoted = "float", slice(2)

    def expand(self, low: Symbol, high: Symbol, *sizes: Symbol) -> Symbol:
        shape = [as_length(size) for size in sizes]
        return broadcast_to(low + (high - low) * cast(hash_uniform(shape), low.dtype), shape)


class RandomNormal(Op, kind="normal"):
    operands, promoted = "float", slice(2)

    def expand(self, mean: Symbol, std: Symbol, *sizes: Symbol) -> Symbol:
        shape = [as_length(size) for size in sizes]
        # The Box-Muller transform. A uniform sample can be 0 but never 1, so the logarithm is finite.
        standard = sqrt(-2 * log(1 - hash_uniform(shape))) * cos(2 * math.pi * hash_uniform(shape, 1))
        return broadcast_to(mean + std * cast(standard, mean.dtype), shape)


class Dropout(ShapePreserving, kind="dropout"):
    rate: float
    pretrained: bool = False  # part of a pretrained model, and so off while that model is frozen
    operands = "float"

    def expand(self, x: Symbol) -> Symbol:
        if not tracer().trains_layer or self.rate == 0:
            return x
        return where(hash_uniform(lengths(x)) >= self.rate, x * (1 / (1 - self.rate)), 0)


@function
def uniform(
    shape: DimSize | Sequence[DimSize], low: Operand = 0.0, high: Operand = 1.0, *, name: str | None = None
) -> Symbol:
    """Uniform random numbers. They depend on the seed, and are redrawn at each run, in training and inference.

    Args:
        shape: The shape, whose dimensions may be `sym.size` symbols.
        low: The lower bound. It may be a symbol that broadcasts to `shape`.
        high: The upper bound, likewise.

    Example:
        >>> sym.uniform((2, 3), -1, 1).shape
        (2, 3)
    """
    return RandomUniform()(low, high, *as_lengths(shape, "a shape"), name=name)


@function
def normal(
    shape: DimSize | Sequence[DimSize], mean: Operand = 0.0, std: Operand = 1.0, *, name: str | None = None
) -> Symbol:
    """Gaussian random numbers. They depend on the seed, and are redrawn at each run, in training and inference.

    Args:
        shape: The shape, whose dimensions may be `sym.size` symbols.
        mean: The mean. It may be a symbol that broadcasts to `shape`.
        std: The standard deviation, likewise. Gradients flow to both (the reparameterization trick).

    Example:
        >>> mean = sym.variable("mean", shape=(8, 2))
        >>> sym.normal((sym.size(mean, 0), 2), mean, 0.1).shape
        (8, 2)
    """
    if isinstance(std, int | float):
        check_number(std, "std", 0)
    return RandomNormal()(mean, std, *as_lengths(shape, "a shape"), name=name)


@function
def dropout(x: Operand, rate: float, *, name: str | None = None) -> Symbol:
    """Inverted dropout: in training, zero each element with probability `rate` and scale up the rest.

    Args:
        x: Any float tensor.
        rate: The probability of zeroing an element, in [0, 1). The others are divided by 1 - rate.

    Returns:
        The shape of x. In inference, x itself.

    Example:
        >>> fei.evaluate(lambda x: sym.dropout(x, 0.5))(np.ones(3))  # inference
        array([1., 1., 1.])
    """
    require(check_number(rate, "rate", 0, 1) < 1, "rate must be below 1, or nothing would be left.")
    return Dropout(float(rate))(x, name=name)

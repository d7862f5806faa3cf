"""Chooses the kernels in `csrc/attention/attention.c`."""

import math
from functools import partial

import numpy as np

from fei.backend.cpu.kernel import Kernel, floats
from fei.backend.cpu.registry import Choice, kernel_for, shape_of
from fei.graph.core import Symbol
from fei.ops.nn.attention import AttentionGrad, FusedAttention


@kernel_for(FusedAttention, AttentionGrad)
def _attention(op: FusedAttention | AttentionGrad, *inputs: Symbol) -> Choice:
    q, _, v, mask, bias = map(shape_of, inputs[:5])
    (batch, queries, heads, width), (_, keys, _, value_width) = q, v
    numbers = np.array([op.scale, -math.inf if op.fill is None else op.fill], np.float32).view(np.int32).tolist()
    flags = (op.causal, op.fill is None and bool(mask), op.nan_to_zero)
    settings = (batch, heads, queries, keys, width, value_width, *numbers, *flags, *_overlay(mask), *_overlay(bias))
    qkv = (q, (batch, keys, heads, width), (batch, keys, heads, value_width))
    results = ((batch, queries, heads, value_width), (batch, heads, queries), (batch, heads, queries))
    scores = (batch, heads, queries, keys)
    read = floats(*qkv, _spanned(mask, scores), _spanned(bias, scores))
    if isinstance(op, FusedAttention):
        return Choice(partial(Kernel, "attend", tuple(map(int, settings)), results, inputs=read), inputs)
    read += floats(results[0], *results)
    return Choice(partial(Kernel, "attend_back", tuple(map(int, settings)), qkv, inputs=read), inputs)


def _overlay(shape: tuple[int, ...]) -> list[int]:
    """The `Overlay` for a mask or a bias."""
    padded = (1,) * (4 - len(shape)) + shape
    return [bool(shape), *(0 if size == 1 else math.prod(padded[axis + 1 :]) for axis, size in enumerate(padded))]


def _spanned(shape: tuple[int, ...], scores: tuple[int, ...]) -> tuple[int]:
    """How many elements the kernel's strides cover in a mask or a bias."""
    strides = _overlay(shape)[1:]
    return (1 + sum((size - 1) * stride for size, stride in zip(scores, strides, strict=True)) if shape else 0,)

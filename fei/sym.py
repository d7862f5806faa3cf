"""Everything that graphs are built from. Tensor operators take NumPy's names and meaning."""

from fei.graph.core import Symbol
from fei.graph.graph_methods import Group
from fei.graph.naming import scope, shared
from fei.graph.serialize import from_json
from fei.ops.adaptive_pooling import adaptive_avg_pool, adaptive_max_pool
from fei.ops.base.elementwise import cast, identity, stop_gradient
from fei.ops.base.reshape import broadcast_to, flatten, reshape, transpose
from fei.ops.base.size import size
from fei.ops.base.variables import constant, group, variable
from fei.ops.clipping import clip
from fei.ops.conv_transpose import conv_transpose
from fei.ops.hyperbolic import arccosh, arcsinh, arctanh, cosh, sinh
from fei.ops.indexing import at, index
from fei.ops.math.arithmetic import (
    abs,
    add,
    ceil,
    divide,
    floor,
    floor_divide,
    maximum,
    minimum,
    mod,
    multiply,
    negative,
    round,
    sign,
    subtract,
)
from fei.ops.math.exponential import exp, expm1, log, log1p, log2, log10, sqrt
from fei.ops.math.logic import (
    equal,
    greater,
    greater_equal,
    isfinite,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    where,
)
from fei.ops.math.matmul import fully_connected, matmul
from fei.ops.math.reduction import all, any, logsumexp, max, mean, min, sum
from fei.ops.math.special import erf
from fei.ops.math.trigonometric import arccos, arcsin, arctan, arctan2
from fei.ops.nn.activation import gelu, log_softmax, relu, sigmoid, silu, softmax, softplus
from fei.ops.nn.attention import attention, multi_head_attention
from fei.ops.nn.convolution import convolution
from fei.ops.nn.losses import (
    huber_loss,
    kl_divergence,
    mean_absolute_error,
    mean_squared_error,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
)
from fei.ops.nn.normalization import group_norm, instance_norm, layer_norm, rms_norm
from fei.ops.nn.pooling import avg_pool, global_avg_pool, global_max_pool, max_pool
from fei.ops.nn.resize import resize
from fei.ops.nn.rnn import gru, lstm, rnn
from fei.ops.normalization import batch_norm
from fei.ops.power import power, reciprocal, square
from fei.ops.rectifiers import elu, hard_sigmoid, hard_swish, leaky_relu, prelu, selu
from fei.ops.repeating import flip, repeat, roll, tile
from fei.ops.statistics import norm, std, var
from fei.ops.tensor.creation import (
    arange,
    dropout,
    full,
    full_like,
    normal,
    ones,
    ones_like,
    uniform,
    zeros,
    zeros_like,
)
from fei.ops.tensor.cumulative import cumsum, prod
from fei.ops.tensor.einsum import einsum
from fei.ops.tensor.gather_scatter import embedding, one_hot, take, take_along_axis
from fei.ops.tensor.manipulation import expand_dims, moveaxis, split, squeeze, stack, swapaxes, unstack
from fei.ops.tensor.padding import pad, tril, triu
from fei.ops.tensor.slicing import concatenate
from fei.ops.tensor.sorting import argmax, argmin, top_k
from fei.ops.trigonometry import cos, sin, tan, tanh
from fei.passes.grad_ops import custom_gradient, grad

__all__ = [
    "Group",
    "Symbol",
    "abs",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "add",
    "all",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "at",
    "attention",
    "avg_pool",
    "batch_norm",
    "broadcast_to",
    "cast",
    "ceil",
    "clip",
    "concatenate",
    "constant",
    "conv_transpose",
    "convolution",
    "cos",
    "cosh",
    "cumsum",
    "custom_gradient",
    "divide",
    "dropout",
    "einsum",
    "elu",
    "embedding",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "flatten",
    "flip",
    "floor",
    "floor_divide",
    "from_json",
    "full",
    "full_like",
    "fully_connected",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "grad",
    "greater",
    "greater_equal",
    "group",
    "group_norm",
    "gru",
    "hard_sigmoid",
    "hard_swish",
    "huber_loss",
    "identity",
    "index",
    "instance_norm",
    "isfinite",
    "isnan",
    "kl_divergence",
    "layer_norm",
    "leaky_relu",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "lstm",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "mean_absolute_error",
    "mean_squared_error",
    "min",
    "minimum",
    "mod",
    "moveaxis",
    "multi_head_attention",
    "multiply",
    "negative",
    "norm",
    "normal",
    "not_equal",
    "one_hot",
    "ones",
    "ones_like",
    "pad",
    "power",
    "prelu",
    "prod",
    "reciprocal",
    "relu",
    "repeat",
    "reshape",
    "resize",
    "rms_norm",
    "rnn",
    "roll",
    "round",
    "scope",
    "selu",
    "shared",
    "sigmoid",
    "sigmoid_cross_entropy",
    "sign",
    "silu",
    "sin",
    "sinh",
    "size",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tile",
    "top_k",
    "transpose",
    "tril",
    "triu",
    "uniform",
    "unstack",
    "var",
    "variable",
    "where",
    "zeros",
    "zeros_like",
]

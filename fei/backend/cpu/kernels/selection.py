"""Chooses the hand-written kernels for products, convolutions and pooling."""

from collections.abc import Callable, Sequence
from typing import Any

from fei.backend.cpu.kernel import Kernel
from fei.backend.cpu.kernels import gemm_conv_pool
from fei.backend.cpu.passes.channels_last import IMAGE_INPUTS, ChannelsLast
from fei.backend.cpu.registry import Choice, Cut, kernel_for, shape_of
from fei.graph.core import Symbol
from fei.graph.types import static_shape
from fei.ops.math.matmul import Gemm
from fei.ops.nn.convolution import Conv, ConvBase, ConvInputGrad, ConvWeightGrad
from fei.ops.nn.pooling import MaxPoolGrad, PoolBase, ReduceWindowMax, ReduceWindowSum, SumPoolGrad

_POOLING: dict[type, Callable[..., Kernel]] = {
    ReduceWindowMax: gemm_conv_pool.max_pool,
    MaxPoolGrad: gemm_conv_pool.max_pool_grad,
    ReduceWindowSum: gemm_conv_pool.sum_pool,
    SumPoolGrad: gemm_conv_pool.sum_pool_grad,
}


@kernel_for(Gemm)
def _product(op: Gemm, a: Symbol, b: Symbol) -> Choice:
    cut = None
    if b.ndim == 2 and not op.transpose_a:
        cut = Cut(shape_of(a)[0], inputs=1)
    elif a.ndim == b.ndim == 2 and not op.transpose_b:  # a weight's gradient
        cut = Cut(shape_of(a)[0], inputs=2, sums=True)

    def make(pieces: int = 1, **finish: Any) -> Kernel:
        shapes = _shapes_of_piece((a, b), cut, pieces)
        return gemm_conv_pool.matmul(*shapes, transpose_a=op.transpose_a, transpose_b=op.transpose_b, **finish)

    return Choice(make, (a, b), takes_bias=True, cut=cut)


@kernel_for(ChannelsLast)
def _sliding(wrapper: ChannelsLast, *inputs: Symbol) -> Choice:
    op, whole = wrapper.op, static_shape(wrapper.shape)
    assert isinstance(op, ConvBase | PoolBase)
    cut = Cut(shape_of(inputs[0])[0], IMAGE_INPUTS[type(op)], sums=isinstance(op, ConvWeightGrad))

    def make(pieces: int = 1, **options: Any) -> Kernel:
        shapes, output = _shapes_of_piece(inputs, cut, pieces), (cut.rows // pieces, *whole[1:])
        options |= {"strides": op.window.strides, "pads": op.window.pads, "dilations": op.window.dilations}
        if isinstance(op, PoolBase):
            image = output if isinstance(op, SumPoolGrad) else shapes[0]
            return _POOLING[type(op)](image, kernel=op.window.kernel, **options)
        options |= {"groups": op.groups, "direct": wrapper.direct}
        if isinstance(op, Conv):
            return gemm_conv_pool.conv(*shapes, **options)
        if isinstance(op, ConvInputGrad):
            return gemm_conv_pool.conv_input_grad(output, shapes[1], **options)
        return gemm_conv_pool.conv_weight_grad(shapes[0], whole, **options)

    return Choice(make, inputs, takes_bias=isinstance(op, Conv), cut=cut)


def _shapes_of_piece(inputs: Sequence[Symbol], cut: Cut | None, pieces: int) -> list[tuple[int, ...]]:
    shapes = enumerate(map(shape_of, inputs))
    return [(cut.rows // pieces, *shape[1:]) if cut and i < cut.inputs else shape for i, shape in shapes]

"""Max and sum pooling, forward and backward: the dispatch rule and parameters for `csrc/conv/pool.c`."""

from fei.backend.cpu.kernel import Dims, Kernel, epilogue_params, float_kernel
from fei.backend.cpu.kernels.window import Ints, Pads, window_params
from fei.backend.cpu.passes.channels_last import IMAGE_INPUTS, ChannelsLast
from fei.backend.cpu.registry import Selection, TilingSpec, kernel_for
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import Dim
from fei.ops.nn.pooling import MaxPoolGrad, PoolBase, ReduceWindowMax, ReduceWindowSum, SumPoolGrad

_FUNCTIONS = {ReduceWindowMax: "max", MaxPoolGrad: "max_grad", ReduceWindowSum: "sum", SumPoolGrad: "sum_grad"}


@kernel_for(ChannelsLast)
def _select(wrapper: ChannelsLast, *inputs: Symbol) -> Selection:
    op = wrapper.op
    assert isinstance(op, PoolBase)
    batch, *image = wrapper.shape if isinstance(op, SumPoolGrad) else inputs[0].shape
    kind, window = _FUNCTIONS[type(op)], op.window

    def make(rows: Dim = batch) -> Kernel:
        return pool(kind, (rows, *image), window.kernel, window.strides, window.pads, window.dilations)

    return Selection(make, inputs, tiling=TilingSpec(batch, IMAGE_INPUTS[type(op)]))


def pool(kind: str, x: Dims, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints) -> Kernel:
    """A pooling kernel for images of shape `x`.

    "max" and "sum" take `x`. "max" ignores the padding, and gives minus infinity for a window of only padding.
    "max_grad" takes `(x, dy)`, and routes each window's gradient to its first maximum, or its first NaN.
    "sum_grad" takes `dy`.
    """
    geometry, pixels = window_params(x, kernel, strides, pads, dilations)
    y = (*pixels, x[-1])
    inputs: list[Dims] = [x, y] if kind == "max_grad" else [y] if kind == "sum_grad" else [x]
    result = x if kind.endswith("grad") else y
    return float_kernel(f"pool_{kind}", (*geometry, x[-1], x[-1], x[-1], *epilogue_params()), inputs, result)

"""With a shape rule that lets anything through, an ill-matched operand still does not reach C."""

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BackendError, ShapeNotAgree
from fei.graph.core import Op
from fei.graph.types import TensorType
from fei.ops.math.arithmetic import Add
from fei.ops.nn.attention import AttentionGrad, FusedAttention
from fei.ops.nn.convolution import ConvWeightGrad
from fei.ops.nn.pooling import MaxPoolGrad
from fei.ops.nn.rnn import FusedRNN, RNNGrad
from fei.ops.nn.window import Window
from fei.ops.tensor.gather_scatter import ScatterRows

WINDOW = Window((2,), (1,), ((0, 0),), (1,))
QKV, RESULTS = [(2, 3, 2, 4), (2, 5, 2, 4), (2, 5, 2, 6)], [(2, 3, 2, 6), (2, 2, 3), (2, 2, 3)]
# Shapes that fit. These operators leave the checks to the layers that use them.
FITTING = [
    (FusedRNN("lstm"), [(4, 3, 20), (20, 5), (20,), (4, 3, 1), (3, 5), (3, 5)]),
    (RNNGrad("gru"), [(15, 5), (4, 3, 1), (4, 3, 20), (4, 3, 5), (4, 3, 5), (3, 5), (), ()]),
    (AttentionGrad(1.0), [*QKV, (2, 1, 3, 5), (3, 5), RESULTS[0], *RESULTS]),
    (FusedAttention(1.0), [*QKV, (2, 1, 3, 5), (3, 5)]),
    (ConvWeightGrad(WINDOW, 1), [(3, 2, 6), (3, 4, 5)]),
    (MaxPoolGrad(WINDOW), [(3, 2, 6), (3, 2, 5)]),
]


@pytest.fixture(autouse=True)
def tuned(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "1")


def run(build, *shapes, dtypes=()):
    """Applies `build` while the step is written, where no earlier pass can expand an operator."""
    arrays = {f"x{i}": np.ones(shape, dict(dtypes).get(i, "float32")) for i, shape in enumerate(shapes)}

    def build_step(step):
        step.tracer.keep = lambda op, inputs: True
        inputs = [step.tracer.input(name, TensorType(x.shape, x.dtype)) for name, x in arrays.items()]
        step.output("y", build(*inputs))

    return fei.bind(sym.constant(0.0))._binding.run("test", (), arrays, build_step)[0]["y"]


@pytest.mark.parametrize(("op", "shapes"), FITTING, ids=[type(op).__name__ for op, _ in FITTING])
def test_each_operand_that_is_too_short_is_refused(op, shapes):
    run(op, *shapes)
    for position, shape in enumerate(shapes):
        if shape:
            short = (
                (*shape[:-1], shape[-1] - 1)
                if position in (3, 4) and isinstance(op, FusedAttention | AttentionGrad)
                else (2 - (shape[0] == 2), *shape[1:])
            )
            with pytest.raises(ShapeNotAgree, match="the kernel"):
                run(op, *shapes[:position], short, *shapes[position + 1 :])


def test_an_operand_of_another_dtype_is_refused():
    with pytest.raises(ShapeNotAgree, match="would be given uint8"):
        run(FITTING[0][0], *FITTING[0][1], dtypes={4: "uint8"})


def test_more_ids_than_rows_are_refused():
    with pytest.raises(ShapeNotAgree, match="scatter_rows needs 15 elements"):
        run(lambda rows, ids: ScatterRows(0)(rows, ids, 7), (4, 3), (5,), dtypes={1: "int64"})


def test_a_loop_cannot_read_past_a_tensor(monkeypatch):
    monkeypatch.setattr(Add, "infer", lambda self, a, b: a.type)
    with pytest.raises(ShapeNotAgree, match=r"a loop over \(4, 3\) cannot read float32 of the shape \(2, 3\)"):
        run(Add(), (4, 3), (2, 3))


class Overstated(Op):
    """Claims all of x, but gives as many elements as `count` says."""

    def infer(self, x, count):
        return x.type

    def emit(self, onnx, x, count):
        return onnx.node("Slice", x, [0], count)


def test_a_fallback_nodes_result_is_checked_at_each_run():
    y = sym.exp(Overstated()(sym.variable("x"), sym.variable("count", dtype="int64")))
    executor = fei.bind({"y": y}, data={"x": (4,), "count": (1,)})
    np.testing.assert_array_equal(executor.forward({"x": np.zeros(4), "count": [4]})["y"], np.ones(4))
    with pytest.raises(BackendError, match="does not have the shape inferred"):
        executor.forward({"x": np.zeros(4), "count": [3]})

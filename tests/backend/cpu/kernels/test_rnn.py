"""The kernels that loop over time, against NumPy. Complex steps give the derivatives."""

import numpy as np
import pytest

import fei
from fei import sym
from fei.backend.cpu.kernels import rnn  # noqa: F401 (registers the kernels)
from fei.backend.cpu.registry import select_kernel
from fei.graph.tracer import Tracer
from fei.graph.types import TensorType
from fei.ops.nn.rnn import FusedRNN, RNNGrad
from tests.backend.cpu.kernel_runner import run

BLOCKS = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
ABSENT = np.zeros((), np.float32)
# Steps, rows, hidden units and threads. The last four are cut by rows, by rows and units, and twice by units.
SIZES = [(1, 1, 1, 1), (4, 3, 7, 2), (2, 101, 18, 1), (5, 50, 33, 3), (2, 23, 397, 64), (3, 2, 261, 5), (2, 1, 430, 3)]


def apply(op, *arrays, threads=1):
    tracer = Tracer()
    values = {tracer.input("", TensorType(array.shape, array.dtype)): array for array in arrays}
    with tracer.active():
        selection = select_kernel(op, list(values))
    return run(selection.make(), *(values[array].astype(np.float32) for array in selection.inputs), threads=threads)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def reference(cell, xs, offsets, weight, running, *first):
    """Every step's output, and the last state. `offsets` holds what is added to h @ weight.T at each step."""
    state, ys = first, []
    for x, offset, flag in zip(xs, offsets, np.broadcast_to(running, (*xs.shape[:2], 1)), strict=True):
        u = state[0] @ weight.T + offset
        if cell == "lstm":
            i, f, g, o = np.split(x + u, 4, 1)
            c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
            new = [sigmoid(o) * np.tanh(c), c]
        elif cell == "gru":
            (xr, xz, xn), (ur, uz, un) = np.split(x, 3, 1), np.split(u, 3, 1)
            new = [(1 - sigmoid(xz + uz)) * np.tanh(xn + sigmoid(xr + ur) * un) + sigmoid(xz + uz) * state[0]]
        else:
            new = [np.tanh(x + u) if cell == "tanh" else np.where((x + u).real < 0, 0, x + u)]
        state = [np.where(flag, a, b) for a, b in zip(new, state, strict=True)]
        ys.append(np.where(flag, new[0], 0))
    return np.stack(ys), *state


def make_case(rng, cell, steps, rows, hidden):
    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    width = BLOCKS[cell] * hidden
    bias = normal(width) if rng.random() < 0.5 else ABSENT
    running = rng.random((steps, rows, 1)) < 0.7 if rng.random() < 0.6 else np.array(True)
    first = [normal(rows, hidden) for _ in range(1 + (cell == "lstm"))]
    return normal(steps, rows, width), normal(width, hidden) / hidden**0.5, bias, running, *first


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("cell", BLOCKS)
def test_values_and_gradients(cell):
    rng = np.random.default_rng(list(BLOCKS).index(cell))
    for *sizes, threads in SIZES:
        xs, weight, bias, running, *first = inputs = make_case(rng, cell, *sizes)
        outputs = apply(FusedRNN(cell), *(array.copy() for array in inputs), threads=threads)
        shown, kept = outputs[: 1 + len(first)], outputs[1 + len(first) :]
        grads = [rng.standard_normal(y.shape, np.float32) if rng.random() < 0.7 else ABSENT for y in shown]
        given = [array.copy() for array in (*grads, *[ABSENT] * len(kept))]
        gradients = apply(RNNGrad(cell), weight, running, *kept, *given, threads=threads)
        if cell != "gru":
            gradients.insert(0, gradients[0])

        points = [xs, np.broadcast_to(bias, xs.shape), *first]
        moves = [rng.standard_normal(array.shape) for array in points]
        moved = [point + 1e-20j * move for point, move in zip(points, moves, strict=True)]
        expected = reference(cell, *moved[:2], weight, running, *moved[2:])
        for actual, wanted in zip(shown, expected, strict=True):
            np.testing.assert_allclose(actual, wanted.real, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(
            sum(sum_per_row(gradient * move) for gradient, move in zip(gradients, moves, strict=True)),
            sum(sum_per_row(grad * y.imag * 1e20) for grad, y in zip(grads, expected, strict=True)),
            rtol=1e-5,
            atol=1e-4,
        )


def sum_per_row(x):
    return x.sum(tuple(axis for axis in range(x.ndim) if axis != x.ndim - 2))


@pytest.mark.parametrize("cell", BLOCKS)
def test_nan_and_infinity_stay_in_their_rows(cell):
    xs, weight, bias, _, *first = make_case(np.random.default_rng(0), cell, 3, 5, 11)
    running = np.ones((3, 5, 1), bool)
    xs[1, 0, 3], xs[2, 1, 4], xs[2, 2, 10], xs[1, 3], running[1, 3] = np.nan, np.inf, -np.inf, np.nan, False
    with np.errstate(invalid="ignore"):
        expected = reference(cell, xs, np.broadcast_to(bias, xs.shape), weight, running, *first)
    for actual, wanted in zip(apply(FusedRNN(cell), xs, weight, bias, running, *first), expected, strict=False):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)
        assert np.isnan(actual[..., 0, :]).any() and np.isfinite(actual[..., 3:, :]).all()


@pytest.mark.parametrize("layer", [sym.lstm, sym.gru])
def test_a_short_table_is_projected_before_its_rows_are_copied(layer, path):
    rng = np.random.default_rng(0)
    batch = {"ids": rng.integers(0, 3, (4, 3)), "n": np.array([3, 1, 0, 2])}
    batch["ids"][1, 1:] = 3  # padding, whose row is NaN, as is that of the id that never comes
    table = np.concatenate([rng.standard_normal((3, 2)), np.full((2, 2), np.nan)])
    x, results = sym.embedding(sym.variable("ids"), 5, 2, name="e"), []
    for given in (x, x * 2 / 2):
        y = layer(given, 3, bidirectional=True, lengths=sym.variable("n"), name="r")
        module = fei.Module({"y": y}, (y * y).sum(), data={"ids": (4, 3), "n": (4,)}, seed=0)
        module.set_params({"e.weight": table})
        results.append(dict(module.fit(batch)) | module.get_gradients())
    for name, expected in results[1].items():
        np.testing.assert_allclose(results[0][name], expected, atol=1e-5, equal_nan=False)

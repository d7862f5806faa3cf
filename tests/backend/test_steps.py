"""What the backend promises about state, random numbers, special values and its own source."""

import types
import weakref
from unittest import mock

import numpy as np
import pytest

import fei
from fei import sym
from fei.backend.buffers import HostBuffer
from fei.backend.cpu import jit
from fei.backend.cpu import step as cpu_step
from fei.backend.device import Device
from fei.errors import BackendError
from fei.graph.symbolic_dim import SymbolicDim
from fei.graph.types import FLOAT32
from fei.runtime.step_builder import StepBuilder


def run_once(starts, write, guard=True):
    """Run a step over some buffers, and give what they hold afterwards."""
    buffers = [HostBuffer(start.shape, FLOAT32, start) for start in starts]
    step = StepBuilder(HostBuffer((2,), np.dtype("uint32")), train=True, float_type=FLOAT32)
    with step.tracer.active():
        state = [step.read(buffer) for buffer in buffers]
        for buffer, value in zip(buffers, write(*state), strict=True):
            step.update(buffer, value)
        step.output("old", state[0])
        step.require(state[0].sum() < (np.inf if guard else -np.inf))
        compiled = step.compile(Device(3))
    actual, passed = compiled.run({})
    assert passed == guard
    np.testing.assert_array_equal(actual["old"], starts[0])
    return [buffer.read() for buffer in buffers]


@pytest.mark.parametrize(
    "write",
    [
        lambda a, b: (b, a),
        lambda a, b: (a + b, a - b),
        lambda a, b: (a.T, b.T + a),
        lambda a, b: (a - a.mean(0), b + a.reshape(-1).reshape(a.shape)),
        lambda a, b: (a @ b / 300, a * 2),
    ],
)
def test_every_update_reads_the_old_state(write, path):
    starts = list(np.random.default_rng(0).standard_normal((2, 300, 300)).astype("float32"))
    np.testing.assert_allclose(run_once(starts, write), write(*starts), atol=1e-5)
    np.testing.assert_array_equal(run_once(starts, write, guard=False), starts)


def test_updates_of_any_sizes_are_each_made_once(path):
    rng = np.random.default_rng(0)
    shapes = [(700, 33), (1,), (3, 0), (100_003,), (900, 3), (5, 7, 11), *[(17,)] * 40, (40, 9000)]
    starts = [rng.standard_normal(shape).astype("float32") for shape in shapes]
    rows = [rng.standard_normal(shape[-1]).astype("float32") * (rng.random(shape[-1]) < 0.1) for shape in shapes]

    def write(*state):
        return [x + row for x, row in zip(state, rows, strict=True)]

    np.testing.assert_equal(run_once(starts, write), write(*starts))


def test_an_update_may_change_only_the_sign_of_zero(path):
    assert np.signbit(run_once([np.zeros(100, "float32")], lambda x: [-x])).all()


def test_both_paths_draw_the_same_random_numbers(monkeypatch):
    x = np.ones((3, 5, 40, 70), "float32")
    weight = np.eye(5).reshape(5, 5, 1, 1)
    y = sym.dropout(sym.convolution(sym.variable("x"), 5, 1, weight=weight, bias=False), 0.3)
    actual = []
    for kernels in "01":
        monkeypatch.setenv("FEI_KERNELS", kernels)
        executor = fei.bind(y, data={"x": x.shape})
        actual.append([executor.forward({"x": x}, train=True)["output"] for _ in range(2)])
    np.testing.assert_array_equal(*actual)
    first, second = (y.ravel() == 0 for y in actual[0])
    assert abs(first.mean() - 0.3) < 0.01
    for other in (second, np.roll(first, 1), np.roll(first, 70)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("place", [0, 7, 36])
def test_nan_is_never_swallowed(place, dtype, path):
    x = np.ones(37, dtype)
    x[place] = np.nan
    calls = [sym.relu, sym.max, sym.softmax, sym.log_softmax, sym.tanh, sym.sigmoid, lambda x: sym.maximum(0, x)]
    calls += [lambda x: sym.minimum(x, 0), lambda x: sym.max(sym.reshape(x, (37, 1)) + np.zeros(3), 0)]
    for i, result in enumerate(fei.evaluate(lambda x: [call(x) for call in calls])(x)):
        assert np.isnan(result).any(), i


def test_long_sums_stay_accurate(path):
    x = np.random.default_rng(0).uniform(1, 2, (500_000, 3)).astype("float32")
    total, columns = fei.evaluate(lambda x: (x.sum(), x.sum(0)))(x)
    np.testing.assert_allclose(total, x.sum(dtype="float64"), rtol=2e-6)
    np.testing.assert_allclose(columns, x.sum(0, dtype="float64"), rtol=2e-5)


def test_sigmoid_keeps_its_tail(path):
    x = np.array([-80, -30, -18, 30], "float32")
    np.testing.assert_allclose(fei.evaluate(sym.sigmoid)(x), 1 / (1 + np.exp(-x.astype("float64"))), rtol=1e-5)


def test_kernels_hold_no_names_or_sizes(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "1")
    batches, addresses = [], jit.addresses

    def spy(kernels):
        batches.append(list(kernels))
        return addresses(batches[-1])

    monkeypatch.setattr(jit, "addresses", spy)
    logits = sym.fully_connected(sym.variable("*/ secret"), 3, name="secret")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module(logits, loss, data={"*/ secret": (None, 4)}, labels=["label"])
    for rows in (6, 23):
        module.fit_and_eval((np.ones((rows, 4)), np.zeros(rows, int)), fei.optim.Adam())
    first, second = ({kernel.source for kernel in kernels} for kernels in batches)
    assert first == second
    assert len(first) > 3
    assert not any("secret" in source for source in first)


def test_a_failing_compiler_falls_back(monkeypatch):
    monkeypatch.delenv("FEI_REQUIRE_KERNELS")

    def fail(kernels):
        raise BackendError("out of disk")

    monkeypatch.setenv("FEI_KERNELS", "1")
    monkeypatch.setattr(jit, "addresses", fail)
    with pytest.warns(UserWarning, match="out of disk"):
        assert fei.evaluate(lambda x: x * 2)(np.float32(4)) == 8


class Nonzero(fei.extend.Op):
    def infer(self, x):
        return fei.extend.TensorType((1, SymbolicDim("count")), np.dtype("int64"))

    def emit(self, onnx, x):
        return onnx.node("NonZero", x)


def test_a_length_that_depends_on_values(path):
    x = sym.variable("x")
    chosen = sym.tanh(sym.take(x * 2, Nonzero()(sym.relu(x))[0]))
    executor = fei.bind({"first": x + 1, "chosen": chosen, "total": chosen.sum()}, data={"x": (4,)}, input_grads="x")
    for values in (np.float32([1, -1, 0.5, 0]), np.float32([1, 2, 3, -4])):
        actual, expected = executor.forward({"x": values}), np.tanh(values[values > 0] * 2)
        np.testing.assert_allclose(actual["chosen"], expected, rtol=1e-6)
        np.testing.assert_allclose(executor.backward()["x"], (values > 0) * 2 / np.cosh(values * 2) ** 2, atol=1e-6)


def test_onnx_runtime_still_has_the_private_binding():
    executor = fei.bind(sym.relu(sym.variable("x")), data={"x": (2,)})
    with mock.patch.object(cpu_step, "_input_binder", wraps=cpu_step._input_binder) as spy:
        executor.forward({"x": [1, 2]})
    assert hasattr(getattr(spy.call_args.args[0], "_iobinding", None), "bind_input"), (
        "ONNX Runtime no longer has IOBinding._iobinding.bind_input, so small predictions take the slower public call. "
        "Remove the private path from _input_binder in fei/backend/cpu/step.py."
    )


@pytest.fixture(params=["direct", "by address"])
def feeding(request, monkeypatch):
    """Both ways to bind an input. The second is for a runtime that hides its C++ binding."""
    if request.param == "by address":
        binder = cpu_step._input_binder
        monkeypatch.setattr(
            cpu_step, "_input_binder", lambda io: binder(types.SimpleNamespace(bind_input=io.bind_input))
        )


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(), (1,), (3, 5)])
def test_each_run_reads_the_array_it_is_given(path, feeding, dtype, shape):
    x = sym.variable("x", dtype=dtype)
    executor = fei.bind({"y": x.astype("float32") * 2 + 1}, data={"x": shape})
    rng = np.random.default_rng(0)
    for fill in (0, 1, 5):
        values = np.array(rng.integers(fill + 1, size=shape) + fill, dtype)
        read_only = np.frombuffer(values.tobytes(), dtype).reshape(shape)
        for given in (values, read_only, values.T.copy().T, np.stack([values, values], -1)[..., 0]):
            np.testing.assert_array_equal(executor.forward({"x": given})["y"], values.astype("float32") * 2 + 1)


def test_a_cached_step_does_not_keep_the_data_alive(path, feeding):
    module = fei.Module(fei.sym.fully_connected(fei.sym.variable("x"), 2), data={"x": (None, 3)})
    data = np.ones((10, 3), np.float32)
    module.predict(data[:4])
    alive = weakref.ref(data)
    del data
    assert alive() is None


def test_the_guard_sees_an_embedding_gradient_that_overflows_only_when_summed(path):
    rows = sym.embedding(sym.variable("ids"), 1000, 4, weight=sym.variable("table", init=0))
    loss = (rows * 3e38).sum()
    module, optimizer = fei.Module(loss, loss, data={"ids": (2,)}), fei.optim.SGD(1e-38 * 4)
    with pytest.raises(fei.errors.Diverged, match="gradient of table"):
        module.train_step({"ids": [7, 7]}, optimizer)
    assert not module.get_params()["table"].any()
    module.train_step({"ids": [7, 999]}, optimizer)
    assert np.flatnonzero(module.get_params()["table"][:, 0]).tolist() == [7, 999]

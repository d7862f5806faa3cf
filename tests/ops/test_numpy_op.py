import traceback

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fei
from fei import sym
from fei.errors import BackendError, GraphError, NoGradient, ShapeError
from fei.extend import NumpyOp, TensorType

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 3)).astype("float32")


class Sine(NumpyOp, kind="test_numpy_sine"):
    frequency: float = 1.0

    def forward(self, x):
        x *= self.frequency  # it owns its arrays
        return np.sin(x)

    def backward(self, cotangent, y, x):
        return cotangent * self.frequency * np.cos(self.frequency * x)


class Pick(NumpyOp):
    """Each row's chosen element times a scale, the row's sum, and large integers."""

    output_count = 3

    def infer(self, x, columns, scale):
        return TensorType(x.shape[:1], x.dtype), TensorType([x.shape[0]], x.dtype), TensorType(columns.shape, "int64")

    def forward(self, x, columns, scale):
        return x[np.arange(len(x)), columns] * scale, x.sum(1), (columns - 1) * (2**62 + 1)

    def backward(self, cotangents, outputs, x, columns, scale):
        chosen = np.arange(x.shape[1]) == columns[:, None]
        return chosen * (cotangents[0] * scale)[:, None] + cotangents[1][:, None], None, cotangents[0] @ x[chosen]


def classifier(activation, **options):
    hidden = activation(sym.batch_norm(sym.fully_connected(sym.variable("x"), 4, name="fc"), name="norm"))
    logits = sym.fully_connected(hidden, 3, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return fei.Module(logits, loss, data={"x": (None, 3)}, labels=["label"], **options)


def step(module, rows=5):
    return module.train_step((X[:rows], X[:rows].argmax(1)), fei.optim.SGD(0.1, momentum=0.9, ema_decay=0.5))


@pytest.mark.parametrize("context", ["cpu", ["cpu", "cpu"]])
def test_it_trains_as_the_same_symbols_do(path, context):
    ours, theirs = (classifier(f, context=context) for f in (Sine(2.0), lambda x: sym.sin(2 * x)))
    for rows in (5, 4, 5):
        assert step(ours, rows) == pytest.approx(step(theirs, rows), rel=1e-5)
    for name, expected in theirs.get_params().items():
        assert_allclose(ours.get_params()[name], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_several_inputs_and_outputs_keep_their_dtypes(path, dtype):
    x, columns, scale = RNG.normal(size=(4, 3)).astype(dtype), np.array([2, 0, 1, 2]), np.array(1 / 3, dtype)
    results = fei.evaluate(Pick().apply)(x, columns, scale)
    for result, expected in zip(results, Pick().forward(x, columns, scale), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    _, (dx, d_scale) = fei.value_and_grad(lambda x, scale: Pick()(x, columns, scale).sum())(x, scale)
    assert_equal(dx, np.eye(3, dtype=dtype)[columns] * scale)
    assert_allclose(d_scale, x[np.arange(4), columns].sum(), rtol=1e-6)


@pytest.mark.parametrize(
    "value",
    [X > 0, np.float32([np.nan, -np.inf, 1e-42]), np.float64(5e-324), np.int64([-(2**63), -1])],
)
def test_any_value_passes_through_exactly(path, value):
    class Copy(NumpyOp):
        def forward(self, x):
            return x * x.dtype.type(1)

    np.testing.assert_array_equal(fei.evaluate(Copy())(value), value, strict=True)
    assert fei.evaluate(lambda x: Copy()(x[None][:0]))(value).shape == (0, *value.shape)


@pytest.mark.parametrize("rule", ["forward", "backward"])
@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_an_exception_arrives_as_it_is_and_changes_nothing(path, rule, kind):
    faults = []

    def faulty(self, *arrays):
        if faults:
            raise faults.pop()
        return getattr(Sine, rule)(self, *arrays)

    module, twin = classifier(type("Faulty", (Sine,), {rule: faulty})()), classifier(Sine())
    step(module), step(twin)
    faults.append(fault := kind("mine"))
    with pytest.raises(kind) as caught:
        step(module)
    assert caught.value is fault
    assert fault.__context__ is None
    assert traceback.extract_tb(fault.__traceback__)[-1].name == "faulty"
    assert step(module) == step(twin)
    assert_equal(module.get_params(), twin.get_params())
    assert_equal(module.averaged().get_params(), twin.averaged().get_params())


@pytest.mark.parametrize(
    ("rule", "result", "message"),
    [
        ("forward", X[0], r"output 0 of Wrong.forward is float32 of the shape \(3,\), but .* \(5, 3\)"),
        ("forward", X.astype(float), r"Wrong.forward is float64 .* but `infer` says float32"),
        ("forward", None, r"Wrong.forward is None"),
        ("forward", (X, X), r"Wrong.forward gave 2 results, but the operator has 1 outputs"),
        ("backward", X.T, r"gradient 0 of Wrong.backward is float32 of the shape \(3, 5\), but its input"),
        ("infer", (5, 3), r"Wrong.infer must give a TensorType"),
    ],
)
def test_a_wrong_result_is_named(rule, result, message):
    op = type("Wrong", (Sine,), {rule: lambda self, *arrays: result})()
    with pytest.raises(ShapeError, match=message):
        fei.value_and_grad(lambda x: op(x).sum())(X)


def test_a_gradient_on_symbols_has_a_gradient_and_one_in_numpy_has_none():
    class Exp(NumpyOp):
        def forward(self, x):
            return np.exp(x)

    class SmoothExp(Exp):
        def gradient(self, cotangent, y, x):
            return cotangent * y

    def second(op):
        return fei.value_and_grad(lambda x: sym.grad(op(2 * x), x))(0.5)[1][0]

    assert second(SmoothExp()) == pytest.approx(4 * np.e)
    with pytest.raises(NoGradient, match=r"test_numpy_sine\.backward .* cannot be differentiated again"):
        second(Sine())
    with pytest.raises(NoGradient, match="Exp has no gradient"):
        second(Exp())


def test_it_is_saved_by_its_kind_and_never_exported(tmp_path):
    module = classifier(Sine(3.0))
    step(module)
    module.save(tmp_path / "a.fei")
    loaded = fei.Module.load(tmp_path / "a.fei")
    assert step(loaded) == step(module)
    for export in (module.export_onnx, module.export_gradients):
        with pytest.raises(BackendError, match=r"test_numpy_sine is written in NumPy.*rule.\n  at .*test_numpy_op"):
            export(tmp_path / "a.onnx")
    with pytest.raises(GraphError, match="Unnamed cannot be saved"):
        classifier(type("Unnamed", (Sine,), {})()).save(tmp_path / "b.fei")
    assert [file.name for file in tmp_path.iterdir()] == ["a.fei"]


def test_predict_does_not_split_the_rows_that_it_may_mix():
    class Center(NumpyOp):
        def forward(self, x):
            return x - x.mean()

    x = np.arange(600, dtype="float32")
    assert_equal(fei.Module(Center()(sym.variable("x")), data={"x": (None,)}).predict(x), x - x.mean())


def test_it_sees_images_channels_first_also_when_recomputed(path):
    class Flip(NumpyOp):
        def forward(self, x):
            return x[:, ::-1]

        def backward(self, cotangent, y, x):
            return cotangent[:, ::-1]

    gradients, images = [], RNG.normal(size=(2, 3, 5, 4))
    for flip in (Flip(), lambda x: x[:, ::-1]):
        block = sym.recompute(lambda x, flip=flip: sym.convolution(flip(sym.convolution(x, 4, 3)), 2, 1))
        y = block(sym.variable("x"))
        module = fei.Module(y, sym.mean(y * y), data={"x": (None, 3, 5, 4)})
        module.forward_backward({"x": images})
        gradients.append(module.get_gradients())
    for name, expected in gradients[1].items():
        assert_allclose(gradients[0][name], expected, atol=1e-5)


def test_it_runs_and_fails_inside_loops_and_branches(path, tmp_path):
    class Picky(Sine):
        def forward(self, x):
            if np.abs(x).max() > 100:
                raise OverflowError("too large")
            return super().forward(x)

    def looping(sine):
        def cell(state, row):
            state = sine(state * 0.5 + sym.fully_connected(row, 3, name="fc"))
            return state, sym.cond(row.sum() > 0, lambda: sine(state), lambda: -state)

        x = sym.variable("x")
        y = sym.scan(cell, sym.zeros_like(x[0]), x)[1]
        return fei.Module(y, sym.mean((y - 1) ** 2), data={"x": (None, 2, 3)})

    ours, theirs, sgd = looping(Picky()), looping(sym.sin), fei.optim.SGD(0.5)
    with pytest.raises(OverflowError, match="too large"):
        ours.train_step({"x": np.arange(24).reshape(4, 2, 3) ** 3}, sgd)
    for steps in (4, 6, 4):
        batch = {"x": RNG.normal(size=(steps, 2, 3))}
        assert ours.train_step(batch, sgd) == pytest.approx(theirs.train_step(batch, sgd), rel=1e-5)
    assert_allclose(ours.get_params()["fc.weight"], theirs.get_params()["fc.weight"], atol=1e-5)
    with pytest.raises(BackendError, match="Picky is written in NumPy"):
        ours.export_onnx(tmp_path / "a.onnx")


def test_without_a_compiler_the_error_says_so(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    monkeypatch.setenv("CC", "/no/such/compiler")
    with pytest.raises(BackendError, match="test_numpy_sine is written in NumPy, and calling it needs a C compiler"):
        fei.evaluate(Sine())(X)

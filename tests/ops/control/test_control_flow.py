"""What the rows in `rows/control_flow.py` cannot show: layers, side effects, varying lengths, errors and export."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fei
from fei import sym
from fei.backend import lower_onnx
from fei.errors import BadArgument, BadInput, GraphError, NoGradient, ShapeError
from fei.graph.onnx.protos import all_nodes
from tests.backend.cpu.kernel_runner import batch_tiling_at_any_size
from tests.runtime.test_step_cache import compiled  # noqa: F401
from tests.train.export.test_graphs import opened

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def lstm_cell(state, x):
    h, c = state
    i, f, g, o = sym.split(sym.fully_connected(sym.concatenate([x, h], 1), 20, name="gates"), 4, 1)
    c = sym.sigmoid(f) * c + sym.sigmoid(i) * sym.tanh(g)
    return (h := sym.sigmoid(o) * sym.tanh(c), c), h[:, 1:4]


def unrolled(step, carry, xs, steps):
    step, ys = sym.shared(step), []
    for i in range(steps):
        carry, y = step(carry, xs[i])
        ys.append(y)
    return carry, sym.stack(ys)


def recurrent_module(loop=sym.scan, **options):
    xs = sym.variable("xs")
    (h, _), ys = loop(lstm_cell, (sym.zeros((sym.size(xs, 1), 5)),) * 2, xs)
    loss = (h * h).mean() + sym.sin(ys).mean()
    return fei.Module({"h": h, "ys": ys}, loss, data={"xs": (None, None, 3)}, **options)


def op_types(step):
    return [node.op_type for node in all_nodes(onnx.load_from_string(step.step._model).graph.node)]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_cell_equals_its_unrolled_form_at_any_length_in_one_compiled_step(threads, compiled, monkeypatch):  # noqa: F811
    module, batches = recurrent_module(threads=threads), [{"xs": floats(t, n, 3)} for t, n in [(4, 7), (9, 2), (2, 16)]]
    assert {name: x.shape for name, x in module.get_params().items()} == {"gates.weight": (20, 8), "gates.bias": (20,)}
    with batch_tiling_at_any_size():
        found = [module.forward_backward(batch) | module.get_gradients() for batch in batches]
    (step,) = compiled
    assert "Scan" not in op_types(step), "the loops are kernels"
    monkeypatch.setenv("FEI_KERNELS", "0")
    for batch, ours in zip(batches, found, strict=True):
        steps = len(batch["xs"])
        other = recurrent_module(lambda *args, steps=steps: unrolled(*args, steps), params=module.get_params())
        for key, expected in (other.forward_backward(batch) | other.get_gradients()).items():
            assert_allclose(ours[key], expected, atol=1e-6)


@pytest.mark.parametrize("build", [recurrent_module, lambda: lstm_layer()])
def test_the_plain_graph_has_two_loops_and_one_size_for_any_length(build, compiled, monkeypatch):  # noqa: F811
    monkeypatch.setenv("FEI_KERNELS", "0")
    module = build()
    for steps in (3, 300):
        module.forward_backward({"xs": floats(steps, steps, 3)})
    short, long = map(op_types, compiled)
    assert short.count("Scan") == 2 and len(long) <= len(short) + 5 < 200


def lstm_layer():
    y = sym.lstm(sym.variable("xs"), 2)
    return fei.Module(y, y.mean(), data={"xs": (None, None, 3)})


def test_unrolled_for_cuda_graphs(compiled, monkeypatch):  # noqa: F811
    monkeypatch.setenv("FEI_KERNELS", "0")
    batch, lower = {"xs": floats(4, 2, 3)}, lower_onnx.lower
    expected = (module := recurrent_module()).forward_backward(batch) | module.get_gradients()
    monkeypatch.setattr(lower_onnx, "lower", lambda program: lower(program, unroll=True))
    for key, found in ((module := recurrent_module()).forward_backward(batch) | module.get_gradients()).items():
        assert_allclose(found, expected[key], atol=1e-6)
    assert "Scan" not in op_types(compiled[1])


def test_a_body_may_hold_kernels_that_cannot_be_tiled():
    def step(h, x):
        y = sym.lstm(sym.attention(x, x, x + h, 2), 4, name="lstm")
        return sym.tanh(y - y.mean(0)), y

    xs, found = sym.variable("xs"), []
    for loop in (sym.scan, lambda *args: unrolled(*args, 3)):
        ys = loop(step, xs[0], xs)[1]
        module = fei.Module(ys, sym.sin(ys).sum(), data={"xs": (3, 2, 5, 4)})
        module.forward_backward({"xs": np.sin(np.arange(120)).reshape(3, 2, 5, 4)})
        found.append(module.get_gradients())
    for name, expected in found[1].items():
        assert_allclose(found[0][name], expected, atol=1e-5)


def test_no_steps(path):
    carry, ys = fei.evaluate(lambda xs: sym.scan(lambda t, x: (t + x.sum(), x * 2), 7.0, xs[2:]))(floats(2, 3))
    assert carry == 7 and ys.shape == (0, 3)
    value, (slope,) = fei.value_and_grad(lambda x: sym.while_loop(lambda x: x > 9, sym.sin, x, max_steps=3))(2.0)
    assert (value, slope) == (2, 1)


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_the_length_may_be_a_value(steps, path):
    n, x = sym.variable("n", dtype="int64"), sym.variable("x")
    y, ys = sym.scan(lambda h, _: (h * x, h), 1.0, None, length=n)
    found = fei.bind({"y": y, "ys": ys, "dx": sym.grad(y, x)}, {"n": (), "x": ()}).forward({"n": steps, "x": 2.0})
    assert (found["y"], found["dx"]) == (2**steps, steps * 2 ** (steps - 1))
    assert_array_equal(found["ys"], 2.0 ** np.arange(steps))


def test_dropout_is_fresh_in_each_step_and_the_same_in_the_backward_pass(monkeypatch):
    x, found = sym.variable("x"), []
    _, ys = sym.scan(lambda _, rows: sym.scan(lambda _, row: (None, sym.dropout(row, 0.5)), None, rows), None, x)
    for kernels in "01":
        monkeypatch.setenv("FEI_KERNELS", kernels)
        executor = fei.bind({"ys": ys, "dx": sym.grad(ys.sum(), x)}, {"x": (4, 5, 400)})
        found += [executor.forward({"x": np.ones((4, 5, 400))}, train=True) for _ in range(2)]
        assert_array_equal(found[-1]["dx"], found[-1]["ys"])
    assert_array_equal(found[0]["ys"], found[2]["ys"])
    masks = np.concatenate([found[0]["ys"], found[1]["ys"]]).reshape(40, 400)
    assert abs(np.corrcoef(masks) - np.eye(40)).max() < 0.25 and abs(masks.mean() - 1) < 0.05


def test_noise_that_reads_no_carry_is_fresh_too(path):
    draws = sym.scan(lambda _, x: (None, sym.uniform(3)), None, None, length=50)[1]

    def body(carry):
        return carry[0] + 1, carry[1] + sym.normal(500)

    walk = sym.while_loop(lambda carry: carry[0] < 100, body, (0, sym.zeros(500)))[1]
    found = fei.bind({"draws": draws, "walk": walk}, {}).forward({})
    assert len(np.unique(found["draws"])) == 150 and 9 < found["walk"].std() < 11  # one repeated draw would give 100


def test_running_statistics_are_updated_by_each_step_that_runs(path):
    norm, xs = sym.shared(lambda x: sym.batch_norm(x, name="norm")), floats(5, 6, 2)
    _, ys = sym.scan(lambda _, x: (None, sym.cond(x[0, 0] > 0, norm, sym.tanh, x)), None, sym.variable("xs"))
    xs[:, 0, 0] = [1, -1, 1, 1, -1]
    y = ys + norm(sym.variable("last"))
    module = fei.Module(y, (y * y).mean(), data={"xs": xs.shape, "last": (6, 2)})
    module.train_step({"xs": xs, "last": xs[1]}, fei.optim.SGD(0.1))
    expected = 0
    for x in xs[[0, 2, 3, 1]]:
        expected = 0.9 * expected + 0.1 * x.mean(0)
    assert_allclose(module.get_params()["norm.running_mean"], expected, atol=1e-6)


def test_a_bad_id_in_any_step_is_reported_and_changes_nothing(path):
    ids = sym.variable("ids")
    total, _ = sym.scan(lambda t, i: (sym.tanh(t + sym.embedding(i, 5, 2).sum()), None), 0.0, ids.T)
    module = fei.Module(total, total * total, data={"ids": (None, None)})
    before = module.get_params()
    with pytest.raises(BadInput, match="the id 7 is not"):
        module.train_step({"ids": np.array([[1, 7, 2], [0, 1, 2]])}, fei.optim.SGD(0.1))
    assert_array_equal(*(params["embedding0.weight"] for params in (before, module.get_params())))


def test_a_branch_that_is_not_taken_neither_fails_nor_spoils_the_gradient(path):
    def pick(x, i):
        return sym.cond(i < 3, lambda: sym.log(x[i]) + sym.sqrt(x).sum(), lambda: x.sum())

    x, i = sym.variable("x"), sym.variable("i", dtype="int64")
    executor = fei.bind({"dx": sym.grad(pick(x, i), x)}, {"x": (3,), "i": ()})
    assert_array_equal(executor.forward({"x": [0, -1, 2], "i": 9})["dx"], [1, 1, 1])
    with pytest.raises(BadInput, match="the index -8 is not"):
        executor.forward({"x": [1, 1, 2], "i": -8})


def test_a_while_loop_that_reads_past_the_end_stops(path):
    x = sym.variable("x")
    executor = fei.bind({"i": sym.while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0)}, {"x": (3,)})
    assert executor.forward({"x": [1, 1, -1]})["i"] == 2
    with pytest.raises(BadInput, match="the index 3 is not"):
        executor.forward({"x": [1, 1, 1]})


def test_shapes_are_inferred_through_bodies_and_tied_weights():
    table = sym.variable("table")

    def step(h, x):
        return sym.fully_connected(
            sym.cond(x.sum() > 0, lambda: sym.fully_connected(h, 6, weight=table.T), lambda: x), 4, name="out"
        ), h

    last, ys = sym.scan(step, sym.variable("h", shape=(2, 4)), sym.variable("xs", shape=(9, 2, 6)))
    shapes = sym.from_json(last.to_json()).infer_shape({}).arguments
    assert (shapes["table"], shapes["out.weight"], ys.shape) == ((4, 6), (4, 6), (9, 2, 4))


@pytest.mark.parametrize("context", ["cpu", ["cpu", "cpu"]])
def test_neither_batches_nor_replicas_split_the_axis_that_is_scanned(context):
    _, sums = sym.scan(lambda t, x: (t + x, t + x), 0.0, sym.variable("x"))
    module = fei.Module(sums, data={"x": (None,)}, context=context)
    assert_array_equal(module.predict({"x": np.ones(1000)}), np.arange(1, 1001))


def test_internals_can_be_bound_and_a_body_can_be_edited():
    _, ys = sym.scan(lambda t, x: (t + sym.identity(x * x, name="term"), t), 0.0, sym.variable("x"))
    internals = ys.get_internals()
    assert "term" not in internals
    assert_array_equal(fei.bind(internals, {"x": (3,)}).forward({"x": [1, 2, 3]})["scan0:1"], [0, 1, 5])
    edited = ys.substitute({"term": 10.0})
    assert_array_equal(fei.bind({"y": edited}, {"x": (3,)}).forward({"x": [1, 2, 3]})["y"], [0, 10, 20])


X = sym.variable("x", shape=(4, 3))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda: sym.scan(lambda c, x: ({"h": x, "n": c["n"]}, x), {"n": 0, "h": 0.0}, X)[1],
            ShapeError,
            r"carry\['h'\] must keep its shape.* from \(\) to \(3,\)",
        ),
        (
            lambda: sym.while_loop(lambda c: True, lambda c: (c[0], c[1][1:]), (0, X))[1],
            ShapeError,
            r"carry\[1\] must keep",
        ),
        (
            lambda: sym.scan(lambda c, x: ((c, c), x), 0.0, X),
            BadArgument,
            r"starts as carry, but a step returns carry\[0\], carry\[1\]",
        ),
        (lambda: sym.scan(lambda c, x: c + x, 0.0, X), BadArgument, r"must return a pair \(carry, y\)"),
        (lambda: sym.scan(lambda c, x: (c, x[0]), 0.0, (X, X.T))[1], ShapeError, "needs 4 rows"),
        (lambda: sym.scan(lambda c, x: (c, x), 0.0, None), BadArgument, "needs xs, or else a length"),
        (lambda: sym.cond(X > 0, lambda: X, lambda: X), ShapeError, "must be one value"),
        (
            lambda: sym.cond(X[0, 0], lambda: X, lambda: X.T),
            ShapeError,
            r"\(4, 3\) if the condition is true, but \(3, 4\)",
        ),
        (lambda: sym.cond(True, lambda: X, lambda: (X, X)), BadArgument, "the same structure"),
        (lambda: sym.cond(True, X, -X), BadArgument, "if_true must be a function"),
        (lambda: sym.grad(sym.while_loop(lambda x: x.sum() > 1, sym.sin, X).sum(), X), NoGradient, "max_steps"),
        (
            lambda: (seen := [], sym.scan(lambda c, x: (c, seen.append(x)), 0.0, X))[0][0] + 1,
            GraphError,
            "Return that value",
        ),
    ],
)
def test_mistakes_are_named(build, error, message):
    with pytest.raises(error, match=message) as caught:
        fei.bind({"y": build()}, {"x": (4, 3)}).forward({"x": np.ones((4, 3))})
    assert "test_control_flow.py" in caught.value.location


def test_exports_hold_loops_of_any_length(tmp_path):
    module = recurrent_module()
    module.export_onnx(tmp_path / "m.onnx")
    module.export_gradients(tmp_path / "g.onnx")
    for xs in (floats(3, 2, 3), floats(11, 4, 3)):
        expected = module.forward_backward({"xs": xs}) | {f"grad/{k}": x for k, x in module.get_gradients().items()}
        for file in ("m.onnx", "g.onnx"):
            for key, found in opened(tmp_path / file)({"xs": xs}).items():
                assert_allclose(found, expected[key], atol=1e-6)


def test_exports_hold_nested_branches_and_noise(tmp_path):
    def collatz(carry):
        n, count, noise = carry
        return sym.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1, noise + sym.normal(300)

    n = sym.variable("n", dtype="int64")
    _, (_, counts, noise) = sym.scan(
        lambda _, n: (None, sym.while_loop(lambda c: c[0] > 1, collatz, (n, 0, sym.zeros(300)))), None, n
    )
    fei.Module({"counts": counts, "noise": noise}, data={"n": (None,)}).export_onnx(tmp_path / "m.onnx")
    assert {"Scan", "If", "Loop"} <= {node.op_type for node in all_nodes(onnx.load(tmp_path / "m.onnx").graph.node)}
    found = opened(tmp_path / "m.onnx")({"n": np.array([1, 6, 27])})
    assert found["counts"].tolist() == [0, 8, 111] and 8 < found["noise"][2].std() < 13

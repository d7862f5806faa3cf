"""Sparse embeddings, against lazy optimizers written in NumPy. As a script, it trains under mpiexec."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fei
from fei import launcher, optim, sym
from fei.backend import buffers
from fei.errors import BadArgument, BadInput, Diverged, GraphError
from fei.graph.core import walk
from tests.backend.gpu.conftest import gpus  # noqa: F401
from tests.runtime.test_step_cache import compiled  # noqa: F401

COUNT, WIDTH = 23, 5
INPUTS = {"data": {"a": (None,), "b": (None, 3), "target": (None,)}}


def build(sparse=True, count=COUNT, dtype="float32", **options):
    """One table that is looked up twice, and a dense vector."""
    table, v = sym.variable("table", dtype=dtype), sym.variable("v", dtype=dtype)
    a, b = (sym.embedding(sym.variable(x), count, WIDTH, weight=table, sparse=sparse) for x in "ab")
    y = (a * b.sum(1) * v).sum(1)
    rng = np.random.default_rng(0)
    params = {"table": rng.standard_normal((count, WIDTH)), "v": rng.standard_normal(WIDTH)}
    return fei.Module(y, sym.mean((y - sym.variable("target")) ** 2), **INPUTS, params=params, **options)


def batches(*sizes):
    """Ids repeat within a lookup and between the two. Row 1 is never used, and the last row sometimes."""
    rng = np.random.default_rng(1)
    ids = [0, *range(2, COUNT)]
    return [{"a": rng.choice(ids, n), "b": rng.choice(ids, (n, 3)), "target": rng.standard_normal(n)} for n in sizes]


def gradients(params, batch):
    table, v = params["table"], params["v"]
    a, b = table[batch["a"]], table[batch["b"]].sum(1)
    dy = 2 * ((a * b) @ v - batch["target"])[:, None] / len(a)
    dtable = np.zeros_like(table)
    np.add.at(dtable, batch["a"], dy * b * v)
    np.add.at(dtable, batch["b"], (dy * a * v)[:, None])
    return {"table": dtable, "v": (dy * a * b).sum(0)}


def rule(o, w, g, m, v, t, is_sparse):
    if type(o) is optim.AdamW:
        w = w * (1 - o.lr * o.weight_decay)
    else:
        g = g + o.weight_decay * w
    if type(o) is optim.SGD:
        m = o.momentum * m + g
        return w - o.lr * m, m, v
    if type(o) is optim.Adagrad:
        v = v + g * g
        return w - o.lr / (1 + (t - 1) * o.lr_decay) * g / (np.sqrt(v) + o.eps), m, v
    m, v, correction = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, np.sqrt(1 - 0.999**t)
    denominator = (np.sqrt(v) + o.eps) / correction if is_sparse else np.sqrt(v) / correction + o.eps
    return w - o.lr * m / (1 - 0.9**t) / denominator, m, v


def expected(optimizer, steps):
    params = {name: x.astype("float64") for name, x in build().get_params().items()}
    state = {name: np.zeros((2, *x.shape)) for name, x in params.items()}
    for t, batch in enumerate(steps, 1):
        grads = gradients(params, batch)
        norm = np.sqrt(sum((g * g).sum() for g in grads.values()))
        scale = min(1, (optimizer.clip_norm or np.inf) / norm)
        for name, at in {"table": np.union1d(batch["a"], batch["b"]), "v": slice(None)}.items():
            w, (m, v) = params[name], state[name]
            w[at], m[at], v[at] = rule(optimizer, w[at], grads[name][at] * scale, m[at], v[at], t, name == "table")
    return params


def assert_trained(module, optimizer, steps):
    for name, values in expected(optimizer, steps).items():
        assert_allclose(module.get_params()[name], values, rtol=2e-5, atol=2e-6, err_msg=name)


ADAM = optim.Adam(0.05, eps=0.01, clip_norm=2.0)  # an epsilon large enough for its place to matter


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.SGD(0.01),
        optim.SGD(0.01, momentum=0.9, weight_decay=0.1),
        optim.Adagrad(0.1, lr_decay=0.1),
        ADAM,
        optim.AdamW(0.05, weight_decay=0.3),
    ],
    ids=lambda optimizer: optimizer.kind,
)
def test_only_the_used_rows_and_their_state_change(path, optimizer):
    module, steps = build(), batches(5, 5, 6, 5)
    for batch in steps:
        module.train_step(batch, optimizer)
    assert_trained(module, optimizer, steps)
    assert_equal(module.get_params()["table"][1], build().get_params()["table"][1])


@pytest.mark.parametrize(("dtype", "context"), [("float64", "cpu"), ("float32", ["cpu"] * 3)])
def test_float64_and_replicas(path, dtype, context):
    module, steps = build(dtype=dtype, context=context), batches(6, 2, 6)
    for batch in steps:
        module.train_step(batch, ADAM)
    assert_trained(module, ADAM, steps)


@pytest.mark.parametrize("devices", [[0], [0, 1], [2, 1]])
def test_a_gpu_gives_the_same_numbers_and_copies_no_table(gpus, devices, monkeypatch):  # noqa: F811
    module, steps = build(context=[[*gpus, "cpu"][i] for i in devices]), batches(4, 4, 4, 4)
    module.train_step(steps[0], ADAM)
    with monkeypatch.context() as patch:
        for name in ("view", "write"):

            def only_small(buffer, *args, method=getattr(buffers.GpuBuffer, name)):  # noqa: B008
                assert buffer.type.shape != (COUNT, WIDTH)
                return method(buffer, *args)

            patch.setattr(buffers.GpuBuffer, name, only_small)
        for batch in steps[1:]:
            module.train_step(batch, ADAM)
    assert_trained(module, ADAM, steps)
    module.set_params(build().get_params())  # which the replicas must see whole
    assert_allclose(module.predict(steps[0]), build().predict(steps[0]), rtol=1e-5)


def test_separate_calls_accumulate_and_give_dense_gradients(path):
    module, steps = build(), batches(6, 6, 6)
    for batch in steps:
        params = module.get_params()
        module.forward_backward({name: x[:3] for name, x in batch.items()})
        module.forward_backward({name: x[3:] for name, x in batch.items()}, accumulate=True)
        assert_allclose(module.get_gradients()["table"], 2 * gradients(params, batch)["table"], rtol=1e-4, atol=1e-5)
        module.update(optim.Adam(0.05, eps=0.01, clip_norm=2.0, rescale_grad=0.5))
    assert_trained(module, ADAM, steps)
    before = module.get_params()
    module.update(ADAM, skip="table")
    assert_equal(module.get_params()["table"], before["table"])


def test_a_custom_parallel_loop(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    module, steps = build(), batches(4, 4)
    replicas = fei.parallel.replicate(module, ["cpu", "cpu"])
    for batch in steps:
        fei.parallel.reduce(fei.parallel.gradients(replicas, fei.parallel.scatter(batch, 2)), onto=module)
        module.update(ADAM)
    assert_trained(module, ADAM, steps)


def joined(steps):
    return {name: np.concatenate([batch[name] for batch in steps]) for name in steps[0]}


def test_a_run_resumes_exactly_from_the_middle_of_an_update(path, tmp_path):
    straight, resumed, steps = build(), build(), batches(5, 5, 5, 5)
    for i, batch in enumerate(steps):
        for module in (straight, resumed):
            module.forward_backward(batch, accumulate=True)
            if i % 2:
                module.update(ADAM)
        resumed.save(tmp_path / "m.fei")
        if i == 2:
            (dense := build(sparse=False)).restore(tmp_path / "m.fei")
            assert_equal(dense.get_gradients(), resumed.get_gradients())
        resumed = fei.Module.load(tmp_path / "m.fei")
    assert_equal(resumed.get_params(), straight.get_params())


def fit(module):
    """Two updates, each from two batches. With several ranks, the last batch leaves one without a row."""
    module.fit_dataset(batches(4, 4, 4, 1), optimizer=ADAM, epochs=1, accumulate=2, progress=False)


def test_ranks_and_groups_of_batches_equal_one_large_batch(tmp_path, monkeypatch):
    from tests.train.distributed.test_mpi import ROOT, launch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEI_KERNELS", "0")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = launch(2, __file__)
    assert result.returncode == 0, result.stderr
    assert_equal(dict(np.load("0.npz")), dict(np.load("1.npz")))
    steps = batches(4, 4, 4, 1)
    (module := build()).set_params(dict(np.load("0.npz")))
    assert_trained(module, ADAM, [joined(steps[:2]), joined(steps[2:])])


@pytest.mark.parametrize("context", ["cpu", ["cpu", "cpu"]])
def test_a_failed_step_changes_nothing(path, context):
    module, steps = build(context=context), batches(6, 6)
    module.train_step(steps[0], ADAM)
    with pytest.raises(Diverged, match="the loss is nan"):
        module.train_step(steps[1] | {"target": np.full(6, np.nan)}, ADAM)
    with pytest.raises(BadInput, match=f"the id {COUNT} is not"):
        module.train_step(steps[1] | {"a": np.full(6, COUNT)}, ADAM)
    module.train_step(steps[1], ADAM)
    assert_trained(module, ADAM, steps)


def lookup(**options):
    return sym.embedding(sym.variable("ids"), 4, 2, sparse=True, name="items", **options)


@pytest.mark.parametrize("context", ["cpu", ["cpu", "cpu"]])
def test_a_gradient_that_is_not_finite_is_named(monkeypatch, context):
    monkeypatch.setenv("FEI_KERNELS", "0")
    y, params = sym.sqrt(lookup()), {"items.weight": np.arange(8).reshape(4, 2)}
    module = fei.Module(y, y.mean(), data={"ids": (None,)}, params=params, context=context)
    with pytest.raises(Diverged, match=r"gradient of items\.weight is not finite"):
        module.train_step({"ids": [1, 0]}, ADAM)
    module.forward_backward({"ids": [1, 2]})
    module.forward_backward({"ids": [1, 0]}, accumulate=True)
    with pytest.raises(Diverged, match=r"gradient of items\.weight is not finite"):
        module.update(ADAM)
    assert_equal(module.get_params(), params)


def test_one_step_serves_many_batch_sizes_and_computes_nothing_as_large_as_the_table(compiled, monkeypatch):  # noqa: F811
    count, programs, compile = 100_000, [], fei.runtime.step_builder.StepBuilder.compile
    monkeypatch.setattr(
        fei.runtime.step_builder.StepBuilder,
        "compile",
        lambda *args: programs.append(args[0].program) or compile(*args),
    )
    for module in (build(count=count), build(count=count, context=["cpu", "cpu"])):
        for i, batch in enumerate(batches(10, 12, 14, 16)):
            if i == 1:
                steps = len(compiled)
                tracemalloc.start()
            module.train_step(batch, ADAM)
            module.forward_backward(batch)
            module.update(ADAM)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(compiled) == steps and peak < count
    shapes = {x.shape for program in programs for node in walk(program.roots()) if node.inputs for x in node.outputs}
    assert not any(count in shape for shape in shapes)


def test_padding_counts_as_a_use_on_both_paths(path):
    """The tuned path skips the positions that the loss ignores, which must not change the rows that are updated."""
    logits = sym.fully_connected(sym.embedding(sym.variable("ids"), 9, 128, sparse=True, name="e"), 256)
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"), ignore_label=-1)
    module = fei.Module(logits, loss, data={"ids": (None, None)}, labels=["label"])
    before, ids = module.get_params()["e.weight"], np.array([[1, 2, 2, 0, 0], [3, 0, 0, 0, 0]])
    module.train_step((ids, ids - 1), optim.SGD(0.5, weight_decay=1.0))
    assert_equal(module.get_params()["e.weight"][[0, 4]], before[[0, 4]] * [[0.5], [1]])


def test_a_lookup_that_the_loss_does_not_differentiate_uses_no_row(path):
    table, ids = sym.variable("table"), sym.variable("ids")
    used = sym.recompute(lambda ids, w: sym.embedding(ids, 4, 2, weight=w, sparse=True))(ids, table)
    stopped = sym.stop_gradient(sym.embedding([3], 4, 2, weight=table, sparse=True))
    outputs = {"all": used @ table.T, "other": sym.embedding(ids, 4, 2, sparse=True, name="items")}
    params = {"table": np.ones((4, 2)), "items.weight": np.ones((4, 2))}
    module = fei.Module(outputs, (used * stopped).sum(), data={"ids": (None,)}, params=params)
    module.forward_backward({"ids": [2, 2]})
    module.update(optim.SGD(0.25, weight_decay=1.0))
    assert_equal(module.get_params(), params | {"table": [[1, 1], [1, 1], [0.25, 0.25], [1, 1]]})


def train(loss, optimizer=ADAM):
    fei.Module(loss, loss, data={"ids": (None,)}).train_step({"ids": [1, 2]}, optimizer)


def test_what_cannot_be_updated_sparsely_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("FEI_KERNELS", "0")
    table = sym.variable("table", shape=(4, 2))
    rows = lookup(weight=table)
    with pytest.raises(GraphError, match=r"table is the table of a sparse embedding, but head \(fully_connected\)"):
        train(sym.fully_connected(rows, 4, weight=table, name="head").sum())
    with pytest.raises(GraphError, match=r"but dense \(embedding\) gives it a gradient for every row"):
        train(rows.sum() + sym.embedding([0], 4, 2, weight=table, name="dense").sum())
    with pytest.raises(GraphError, match=r"table is the table of a sparse embedding, but .* every row"):
        train(rows.sum() + table.sum())
    with pytest.raises(GraphError, match="the table of items is computed from table"):
        train(lookup(weight=table * 2).sum())
    with pytest.raises(BadArgument, match=r"items\.weight is .* but LAMB has no lazy form"):
        train(lookup().sum(), optim.LAMB())
    with pytest.raises(BadArgument, match=r"items\.weight is .* but ema_decay"):
        train(lookup().sum(), optim.Adam(ema_decay=0.9))
    with pytest.raises(BadArgument, match="table is the table of a sparse embedding, and an ONNX graph"):
        build().export_training_step(tmp_path / "step.onnx", ADAM)


def test_a_loop_takes_rows_that_are_looked_up_before_it(path):
    ids, params = sym.variable("ids"), {"items.weight": np.ones((4, 2))}
    inside, _ = sym.scan(lambda total, i: (total + sym.embedding(i, 4, 2, sparse=True).sum(), None), 0.0, ids)
    with pytest.raises(GraphError, match=r"embedding0\.weight is .* \(scan\) gives .* Look the rows up outside"):
        train(inside)
    before, _ = sym.scan(lambda total, row: (2 * total + row.sum(), None), 0.0, lookup())
    module = fei.Module(before, before, data={"ids": (None,)}, params=params)
    module.train_step({"ids": [3, 0, 3]}, optim.SGD(1))
    assert_equal(module.get_params()["items.weight"][:, 0], [1 - 2, 1, 1, 1 - 4 - 1])


def test_a_config_makes_a_table_sparse(monkeypatch, tmp_path):
    monkeypatch.setenv("FEI_KERNELS", "0")
    monkeypatch.chdir(tmp_path)
    layers = "[{embedding: {count: 4, size: 2, sparse: true, name: items}}]"
    np.savez(tmp_path / "rows.npz", data=[2, 2], label=np.full((2, 2), 9.0))
    (tmp_path / "c.yaml").write_text(
        "data: {train: {npz: {path: rows.npz}}}\ntrain: {optimizer: adamw, epochs: 1}\n"
        f"model: {{inputs: {{data: [null]}}, layers: {layers}, loss: mean_squared_error}}"
    )
    experiment = fei.load_config(tmp_path / "c.yaml")
    before = experiment.module.get_params()["items.weight"]
    experiment.run(progress=False)
    assert_equal((experiment.module.get_params()["items.weight"] != before).all(1), [False, False, True, False])


def test_other_uses_of_the_graph_are_those_of_a_dense_embedding(monkeypatch, tmp_path):
    monkeypatch.setenv("FEI_KERNELS", "0")
    assert "sparse" not in sym.embedding(sym.variable("ids"), 4, 2).to_json()
    assert sym.from_json(lookup().to_json()).node.op.sparse
    executor = fei.bind(lookup().sum(), data={"ids": (None,)})
    executor.forward({"ids": [3, 0, 3]}, train=True)
    assert_equal(executor.backward()["items.weight"], [[1, 1], [0, 0], [0, 0], [2, 2]])
    module, (batch,) = build(fixed="table"), batches(4)
    module.train_step(batch, optim.LAMB())
    module.export_onnx(tmp_path / "m.onnx")
    assert_equal(module.get_params()["table"], build().get_params()["table"])


if __name__ == "__main__":
    fit(trainee := build())
    np.savez(f"{launcher.rank()}.npz", **trainee.get_params())

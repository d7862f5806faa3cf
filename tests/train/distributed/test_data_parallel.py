import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fei
from fei import parallel, sym
from fei.errors import BadInput, Diverged, ShapeNotAgree
from tests.train.ranks import ROWS, build, fit

THREE = ["cpu"] * 3


def first(count):
    return {name: rows[:count] for name, rows in ROWS.items()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert np.shape(actual[name]) == np.shape(expected[name])
        assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("rows", [7, 1])
def test_three_replicas_give_the_whole_batchs_results(rows, path):
    one, three = build(), build(THREE)
    for _ in range(2):
        assert_same(
            three.forward_backward(first(rows), accumulate=True), one.forward_backward(first(rows), accumulate=True)
        )
    assert_same(three.get_gradients(), one.get_gradients())
    assert_same(three.predict(first(rows)), one.predict(first(rows)))


def test_epochs_on_four_replicas_count_each_row_once(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    one, four = build(), build(["cpu"] * 4)
    for actual, expected in zip(fit(four, 2, progress=False), fit(one, 2, progress=False), strict=True):
        assert_same(actual, expected)
    assert_same(four.get_params(), one.get_params())


@pytest.mark.parametrize("bad", [{"label": [0, 1, 2, 7]}, {"amount": [0, 0, 0, np.nan]}])
def test_a_bad_row_on_the_last_replica_changes_nothing(bad):
    module = build(THREE)
    before = module.get_params()
    with pytest.raises((BadInput, Diverged)):
        module.train_step(first(4) | bad, fei.optim.SGD(0.1))
    assert_equal(module.get_params(), before)


def test_replicas_draw_their_own_masks_and_repeat_after_loading(tmp_path):
    y = sym.dropout(sym.variable("x") * sym.variable("w", shape=(), init="one"), 0.5)
    module, x = fei.Module(y, y.mean(), data={"x": (None, 64)}, context=THREE), np.ones((3, 64))
    masks = [*module.forward_backward(x)["output"], *module.forward_backward(x)["output"]]
    assert len({mask.tobytes() for mask in masks}) == 6
    module.save(tmp_path / "m.fei")
    assert_equal(fei.Module.load(tmp_path / "m.fei", context=THREE).forward_backward(x), module.forward_backward(x))


def test_batch_norm_averages_the_replicas_statistics_by_their_rows():
    y = sym.batch_norm(sym.variable("x"), momentum=0.5, name="n")
    module, x = fei.Module(y, y.mean(), data={"x": (None, 4)}, context=["cpu"] * 2), ROWS["x"][:5]
    module.forward_backward(x)
    assert_allclose(module.get_params()["n.running_mean"], x.mean(0) / 2, atol=1e-6)
    assert_allclose(
        module.get_params()["n.running_var"], 0.5 + (0.6 * x[:3].var(0) + 0.4 * x[3:].var(0)) / 2, rtol=1e-5
    )


def test_outputs_are_joined_on_their_own_batch_axis():
    x, table = sym.variable("x"), sym.variable("table")
    outputs = {"turned": table @ x.T, "mean": x.mean(0), "same": table * 2}
    batch, data = {"x": ROWS["x"][:4], "table": ROWS["x"][4:8]}, {"x": (None, 4), "table": (4, 4)}
    assert_same(*(fei.Module(outputs, data=data, context=context).predict_batch(batch) for context in (THREE, "cpu")))
    with pytest.raises(ShapeNotAgree, match="pairs the rows"):
        fei.Module(x @ x.T, data={"x": (None, 4)}, context=THREE).predict(ROWS["x"])


def test_the_primitives_give_the_same_step():
    one, module = build(), build()
    replicas, shards = parallel.replicate(module, THREE), parallel.scatter(first(7), 3)
    assert [len(shard["x"]) for shard in shards] == [3, 2, 2]
    parallel.reduce(parallel.gradients(replicas, shards), onto=module)
    module.update(fei.optim.SGD(0.1))
    one.train_step(first(7), fei.optim.SGD(0.1))
    assert_same(module.get_params(), one.get_params())
    for train in (False, True):
        assert_same(parallel.gather(parallel.forward(replicas, shards, train=train)), one.predict(first(7)))

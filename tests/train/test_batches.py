"""`predict` and `score` take every batch that training takes, and mistakes in reusing values get a warning."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fei
from fei import sym
from fei.train.batch_analysis import INFERENCE_BATCH_SIZE

RNG = np.random.default_rng(0)
MANY = INFERENCE_BATCH_SIZE + 44


def batch_count(module, batch):
    return len(module.steps.predict_splitter.batches(batch))


@pytest.mark.parametrize("rows", [3, MANY])
def test_scalars_and_a_shared_mask_go_whole_to_every_batch(path, rows):
    x, mask = RNG.normal(size=(rows, 3)), np.array([[True, False, True]])
    y = sym.where(sym.variable("mask"), sym.variable("x"), 0) * sym.variable("scale")
    module = fei.Module(y, sym.mean(y**2), data={"mask": (1, 3), "scale": (), "x": (None, 3)})
    for batch in ({"mask": mask, "scale": 2, "x": x}, (mask, np.float32(2), x)):
        assert_allclose(module.predict(batch), 2 * x * mask, rtol=1e-6)
        assert_allclose(module.score(batch)["loss"], np.mean((2 * x * mask) ** 2), rtol=1e-5)
        assert batch_count(module, batch) == 1 + (rows == MANY)


@pytest.mark.parametrize("context", ["cpu", ["cpu", "cpu"]], ids=str)
@pytest.mark.parametrize(("nodes", "edges"), [(3, 5), (MANY, 7), (MANY, MANY)])
def test_nodes_stay_with_their_edges(context, nodes, edges):
    x, source, target = map(sym.variable, ("x", "source", "target"))
    y = sym.zeros_like(x).at[target].add(x[source] * sym.variable("w", shape=(), init=fei.init.Ones()))
    module = fei.Module(y, sym.mean(y**2), data={"x": (None, 2), "source": (None,), "target": (None,)}, context=context)
    batch = RNG.normal(size=(nodes, 2)), *RNG.integers(3, size=(2, edges))  # ids that any share would accept
    expected = np.zeros((nodes, 2))
    np.add.at(expected, batch[2], batch[0][batch[1]])
    assert_allclose(module.predict(batch), expected, rtol=1e-4, atol=1e-5)
    assert_allclose(module.score(batch)["loss"], np.mean(expected**2), rtol=1e-4)
    assert_allclose(module.forward_backward(batch)["loss"], np.mean(expected**2), rtol=1e-4)


@pytest.mark.parametrize(
    "build", [lambda x: x.sum(), lambda x: x - x.mean(0), lambda x: x.T, lambda x: x @ x.T @ x], ids=range(4)
)
def test_outputs_that_pool_the_rows_see_them_all(build):
    x = RNG.uniform(size=(MANY, 2))
    module = fei.Module(build(sym.variable("x")), data={"x": (None, 2)})
    assert_allclose(module.predict(x), build(x), rtol=1e-5, atol=1e-6)


def test_a_scalar_input_alone_and_a_scalar_output_of_each_batch():
    module = fei.Module(sym.variable("x").sum() * 2, data={"x": ()})
    assert module.predict(1.5) == module.predict(np.float32(1.5)) == 3
    assert module.predict([{"x": 1.0}, {"x": 2.0}]).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("network", "shape"),
    [(lambda x: fei.zoo.resnet(x, 3, depth=8), (3, 8, 8)), (lambda x: fei.zoo.gpt(x, 9, context=4, layers=1), (4,))],
)
def test_ordinary_networks_still_take_a_few_rows_at_a_time(network, shape):
    module = fei.Module(network(sym.variable("x")), data={"x": (None, *shape)})
    assert batch_count(module, np.zeros((MANY, *shape))) == 2


def block(x):
    return sym.fully_connected(sym.fully_connected(x, 2), 2)


def bound(y, **options):
    return fei.Module(y, data={"x": (None, 2)}, **options)


def test_params_warns_of_renumbered_layers():
    x, decoder = sym.variable("x"), sym.shared(block)
    code = block(x)
    params = bound(decoder(code)).get_params()
    for y in (decoder(x), block(x), block(block(block(x)))):
        with pytest.warns(UserWarning, match="4 unnamed fully_connected layers.*fully_connected0 may get"):
            bound(y, params=params)
    with warnings.catch_warnings(action="error"):
        bound(code, params=params)
        bound(block(block(x)), params=params)
        bound(sym.fully_connected(decoder(code), 3), params=params)


def test_sharing_nothing_warns():
    x = sym.variable("x")
    first = bound(y := block(x))
    with pytest.warns(UserWarning, match="shares nothing") as caught:
        bound(block(x), share=first)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        bound(block(y), share=first)


def test_batch_norm_over_one_value_warns():
    y = sym.batch_norm(sym.variable("x"), name="norm")
    module = bound(y, loss=y.mean())
    with warnings.catch_warnings(action="error"):
        module.forward_backward(np.ones((2, 2)))
        module.predict(np.ones((1, 2)))
    with pytest.warns(UserWarning, match=r"norm at .*test_batches\.py.* normalizes single values"):
        module.forward_backward(np.ones((1, 2)))

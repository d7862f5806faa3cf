"""Gradients that are not finite, and models that cannot get one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fei
from fei import sym
from fei.errors import Diverged, NoGradient
from fei.optim import SGD, Adam
from fei.train import checkpointing

RNG = np.random.default_rng(0)
GOOD = RNG.uniform(1, 2, (6, 3))
BAD = GOOD * [[1], [1], [1], [1], [1], [-1]]  # only the last replica has the bad row
CONTEXTS = ["cpu", ["cpu", "cpu"]]


def guarded_root(context="cpu"):
    """Its loss is finite on BAD, but its gradient is not."""
    scaled = sym.variable("x") * sym.variable("w", shape=(3,), init=fei.init.Ones())
    hidden = sym.where(scaled > 0, sym.sqrt(scaled, name="root"), 0.0)
    y = sym.fully_connected(sym.dropout(sym.batch_norm(hidden), 0.2), 1, name="fc")
    return fei.Module(y, sym.mean(y * y), data={"x": (None, 3)}, context=context)


def state(module):
    contents = checkpointing.capture(module)
    arrays = {name: values.copy() for name, values in contents.arrays.items() if not name.startswith("gradient")}
    return arrays, repr(contents.document)


def first_line(module, batch, optimizer):
    with pytest.raises(Diverged) as caught:
        module.train_step(batch, optimizer)
    return str(caught.value).splitlines()[0]


@pytest.mark.parametrize("context", CONTEXTS, ids=str)
@pytest.mark.parametrize("way", ["fused", "apart", "accumulated"])
def test_a_bad_gradient_changes_no_state(path, context, way):
    module, optimizer = guarded_root(context), Adam(0.1)
    module.train_step(GOOD, optimizer)
    if way == "accumulated":
        module.forward_backward(GOOD)
    before = state(module)
    if way != "fused":
        assert np.isfinite(module.forward_backward(BAD, accumulate=way == "accumulated")["loss"])
        assert np.isnan(module.get_gradients()["w"]).all()
    with pytest.raises(Diverged, match=r"gradient of w is not finite at step 2.* root \(sqrt, .*py:\d+ +hidden = "):
        module.train_step(BAD, optimizer) if way == "fused" else module.update(optimizer)
    assert_equal(state(module), before)
    module.forward_backward(GOOD, accumulate=True)
    module.update(optimizer)
    assert module.num_updates == 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_update_finds_one_bad_element_anywhere_and_takes_the_largest_finite_ones(path, dtype):
    sizes = {"a": 1, "b": 37, "c": 200_003}
    loss = sum(sym.variable(name, shape=(size,), dtype=dtype).sum() for name, size in sizes.items())
    module = fei.Module(loss, loss, data={}, threads=2)
    for name, size in sizes.items():
        for place in {0, size // 2, size - 1}:
            for value in (np.nan, np.inf, -np.inf):
                gradients = {key: np.ones(count) for key, count in sizes.items()}
                gradients[name][place] = value
                fei.parallel.reduce([gradients], onto=module)
                with pytest.raises(Diverged, match=f"gradient of {name} "):
                    module.update(SGD(1))
    assert not any(values.any() for values in module.get_params().values())
    fei.parallel.reduce([{name: np.full(size, 3e38) for name, size in sizes.items()}], onto=module)
    module.update(SGD(1))
    assert_allclose(module.get_params()["c"], -3e38, rtol=1e-6)


def test_a_variance_that_overflows_is_not_kept(path):
    y = sym.batch_norm(sym.variable("x"), name="norm")
    module = fei.Module(y, sym.mean(y), data={"x": (None, 3)})
    assert "running statistic is not finite" in (line := first_line(module, GOOD * 1e25, SGD(0.1)))
    assert "output of norm" in line
    assert_equal(module.get_params()["norm.running_var"], 1)


@pytest.mark.parametrize(
    ("layers", "scale", "words"),
    [
        (lambda x: sym.log(-abs(x), name="culprit"), 1, "NaN is in the output of culprit (log"),
        (lambda x: sym.sqrt(x * 0, name="culprit"), 1, "infinity is in the gradient of culprit (sqrt"),
        (lambda x: sym.exp(abs(x) + 90, name="culprit") * 0, 1, "infinity is in the output of culprit (exp"),
        (lambda x: sym.square(x, name="culprit"), 1e30, "The input x reaches"),
        (lambda x: x, np.nan, "The input x holds NaN"),
        (  # the mask's infinity and the discarded NaN come earlier, but do no harm
            lambda x: sym.log(
                -sym.softmax(sym.where(sym.isnan(sym.log(-abs(x))) & [True, False], x, -np.inf)), name="culprit"
            ),
            1,
            "NaN is in the output of culprit (log",
        ),
    ],
)
def test_the_first_bad_tensor_is_named_and_the_rate_is_not_blamed(path, layers, scale, words):
    y = sym.fully_connected(layers(sym.fully_connected(sym.variable("x"), 2)), 1)
    line = first_line(fei.Module(y, sym.mean(y * y), data={"x": (None, 3)}), GOOD * scale, SGD(0.1))
    assert words in line
    assert "test_divergence.py:" in line
    assert "learning rate" not in line


def test_the_rate_is_blamed_once_the_weights_have_grown_but_not_for_a_late_bad_batch():
    y = sym.fully_connected(sym.variable("x"), 1)
    with pytest.raises(Diverged, match="lower learning rate"):
        module = fei.Module(y, sym.mean(y * y), data={"x": (None, 3)})
        module.fit_dataset([GOOD], optimizer=SGD(10), epochs=50, progress=False)
    module = guarded_root()
    module.train_step(GOOD, SGD(0.01))
    assert "learning rate" not in first_line(module, BAD, SGD(0.01))


def test_validation_names_its_bad_input():
    with pytest.raises(Diverged, match=r"validation loss is (nan|inf) after step 1\. The input x holds infinity"):
        guarded_root().fit_dataset([GOOD], [GOOD, GOOD * np.inf], optimizer=SGD(0.01), epochs=1, progress=False)


@pytest.mark.parametrize("context", CONTEXTS, ids=str)
@pytest.mark.parametrize(
    ("after", "fixed", "reason"),
    [(sym.identity, "*", "all are fixed"), (sym.stop_gradient, (), "fc.weight"), (sym.round, (), "fc.weight")],
)
def test_training_nothing_is_an_error(context, after, fixed, reason):
    y = after(sym.fully_connected(sym.variable("x"), 2000, name="fc"))
    module = fei.Module(y, sym.mean(y * y), data={"x": (None, 3)}, fixed=fixed, context=context)
    with pytest.raises(NoGradient, match=f"no parameter can get a gradient.*{reason}"):
        module.train_step(GOOD, SGD(0.1))
    assert module.num_updates == 0
    assert np.isfinite(module.score(GOOD)["loss"])


def test_running_statistics_can_be_fitted_alone():
    y = sym.batch_norm(sym.variable("x"), momentum=0, name="norm")
    module = fei.Module(y, sym.mean(y), data={"x": (None, 3)}, fixed="*", freeze_statistics=False)
    module.train_step(GOOD, SGD(0.1))
    assert_allclose(module.get_params()["norm.running_mean"], GOOD.mean(0), rtol=1e-6)

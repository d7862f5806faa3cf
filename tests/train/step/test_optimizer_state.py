import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fei
from fei import sym
from fei.errors import BadArgument, NoGradient
from fei.optim import SGD, Adam

START = np.array([1.0, -2.0, 0.5])
GRADIENTS = np.random.default_rng(0).normal(size=(4, 3))


def linear(**options):
    """A module whose input is the gradient of both its weights."""
    loss = ((sym.variable("w", init=START, **options) + sym.variable("v", init=START)) * sym.variable("g")).sum()
    return fei.Module(loss, loss, data={"g": (3,)})


def adam(gradients, decay=0.0):
    w, mean, square = START, 0, 0
    for t, g in enumerate(gradients, 1):
        g = g + decay * w
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
        w = w - 0.1 * mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
    return w


def after(optimizer, gradients=GRADIENTS, **options):
    module = linear(**options)
    for g in gradients:
        module.train_step({"g": g}, optimizer)
    return module.get_params()["w"]


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.9, False), (0.9, True)])
def test_sgd(path, momentum, nesterov):
    w, velocity = START, 0
    for g in GRADIENTS:
        g = g + 0.2 * w
        velocity = momentum * velocity + g
        w = w - 0.1 * (g + momentum * velocity if nesterov else velocity)
    assert_allclose(after(SGD(0.1, momentum=momentum, nesterov=nesterov, weight_decay=0.2)), w, atol=1e-6)


def test_adam(path):
    assert_allclose(after(Adam(0.1, weight_decay=0.2)), adam(GRADIENTS, 0.2), atol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "options", "step"),
    [
        (SGD(1), {"lr_mult": 0.1}, [0.3, -0.4, 0]),
        (SGD(1, weight_decay=1), {"wd_mult": 0}, [3, -4, 0]),
        (SGD(1, rescale_grad=0.5, clip_value=1.75), {}, [1.5, -1.75, 0]),
        (SGD(1, clip_norm=2**0.5), {}, [0.6, -0.8, 0]),
    ],
)
def test_multipliers_and_clipping(optimizer, options, step):
    assert_allclose(START - after(optimizer, [[3, -4, 0]], **options), step, atol=1e-6)


def test_a_schedule_is_given_the_updates_so_far():
    assert_allclose(after(SGD(lambda done: 0.1 * done)), START - [0, 0.1, 0.2, 0.3] @ GRADIENTS, atol=1e-6)


def test_a_skipped_weight_keeps_its_optimizer_state_and_its_count(path):
    module = linear()
    for i, g in enumerate(GRADIENTS):
        module.forward_backward({"g": g})
        module.update(Adam(0.1), skip=["w"] if i == 1 else [])
    assert_allclose(module.get_params()["w"], adam(GRADIENTS[[0, 2, 3]]), atol=1e-6)
    assert_allclose(module.get_params()["v"], adam(GRADIENTS), atol=1e-6)
    assert module.num_updates == 4


def test_accumulation_ends_at_an_update(path):
    module = linear()
    for part in (GRADIENTS[:3], GRADIENTS[3:]):
        for g in part:
            module.forward_backward({"g": g}, accumulate=True)
        assert_allclose(module.get_gradients()["w"], part.sum(0), atol=1e-6)
        module.update(SGD(0.1))
    assert_allclose(module.get_params()["w"], START - 0.1 * GRADIENTS.sum(0), atol=1e-6)


def test_a_failed_step_under_another_optimizer_keeps_the_optimizer_state():
    module = linear()
    for g in GRADIENTS:
        module.train_step({"g": g}, Adam(0.1))
        with pytest.raises(fei.errors.Diverged):
            module.train_step({"g": g * np.nan}, SGD(0.1, momentum=0.9))
    assert_allclose(module.get_params()["w"], adam(GRADIENTS), atol=1e-6)


def test_train_step_is_forward_backward_then_update(path):
    x = sym.relu(sym.batch_norm(sym.convolution(sym.variable("x"), 4, 3, bias=False)))
    logits = sym.fully_connected(sym.dropout(sym.flatten(sym.max_pool(x, 2)), 0.25), 3)
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    fused, apart = (fei.Module(logits, loss, data={"x": (None, 2, 6, 6)}, labels=["label"]) for _ in range(2))
    optimizer = SGD(0.1, momentum=0.9, weight_decay=0.01)
    for images in np.random.default_rng(0).normal(size=(3, 6, 2, 6, 6)):
        batch = (images, np.arange(6) % 3)
        assert fused.train_step(batch, optimizer)["loss"] == pytest.approx(
            apart.forward_backward(batch)["loss"], rel=1e-5
        )
        apart.update(optimizer)
    for name, value in fused.get_params().items():
        assert_allclose(value, apart.get_params()[name], atol=1e-6)


def test_update_errors_change_nothing():
    module = linear()
    with pytest.raises(NoGradient, match="Call fit first"):
        module.update(SGD(0.1))
    module.forward_backward({"g": GRADIENTS[0]})
    with pytest.raises(BadArgument, match="'u' in skip"):
        module.update(SGD(0.1), skip=["u"])
    with pytest.raises(BadArgument, match="expected an optimizer"):
        module.update("sgd")
    assert_array_equal(module.get_params()["w"], START)
    assert module.num_updates == 0

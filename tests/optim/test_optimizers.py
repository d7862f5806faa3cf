import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fei
from fei import optim, sym
from fei.errors import BadArgument, ShapeError

RNG = np.random.default_rng(0)
INITIAL = {"w": RNG.normal(size=(3, 7)), "v": RNG.normal(size=5)}
STEPS = [{f"g{k}": RNG.normal(size=x.shape) * size for k, x in INITIAL.items()} for size in (2, 0.1, 1, 0.05, 3)]
MULTIPLIERS = {"w": (1, 1), "v": (0.5, 2)}


@optim.from_function(slots={"trend": 0.5}, lr=0.01)
def signed(update, *, beta: float = 0.9):
    trend = update.slots["trend"] * beta + update.decayed_gradient
    return update.weight - update.lr * trend / (abs(trend) + 1), {"trend": trend}


# Each formula takes the weight, the gradient, its slots, the step from 1, the rate and the decay.
def signed_formula(w, g, s, t, lr, decay, beta):
    s["m"] = s.get("m", 0.5) * beta + g + decay * w
    return w - lr * s["m"] / (abs(s["m"]) + 1)


def sgd(w, g, s, t, lr, decay, momentum=0, dampening=0, nesterov=False):
    g = g + decay * w
    s["b"] = g if t == 1 else momentum * s["b"] + (1 - dampening) * g
    return w - lr * (g + momentum * s["b"] if nesterov else s["b"])


def adam(w, g, s, t, lr, decay, betas=(0.9, 0.999), eps=1e-8, amsgrad=False):
    g, (a, b) = g + decay * w, betas
    s["m"], s["v"] = a * s.get("m", 0) + (1 - a) * g, b * s.get("v", 0) + (1 - b) * g**2
    s["top"] = np.maximum(s.get("top", 0), s["v"])
    return w - lr * s["m"] / (1 - a**t) / (np.sqrt(s["top" if amsgrad else "v"] / (1 - b**t)) + eps)


def adamw(w, g, s, t, lr, decay, **hyperparameters):
    return adam(w * (1 - lr * decay), g, s, t, lr, 0, **hyperparameters)


def lamb(w, g, s, t, lr, decay):
    direction = w - adam(w, g, s, t, 1, 0, eps=1e-6) + decay * w
    return w - lr * np.linalg.norm(w) / np.linalg.norm(direction) * direction


def adamax(w, g, s, t, lr, decay):
    g = g + decay * w
    s["m"], s["u"] = 0.9 * s.get("m", 0) + 0.1 * g, np.maximum(0.999 * s.get("u", 0), abs(g) + 1e-8)
    return w - lr / (1 - 0.9**t) * s["m"] / s["u"]


def rmsprop(w, g, s, t, lr, decay, alpha=0.99, momentum=0, centered=False):
    g = g + decay * w
    s["m"], s["v"] = alpha * s.get("m", 0) + (1 - alpha) * g, alpha * s.get("v", 0) + (1 - alpha) * g**2
    s["b"] = momentum * s.get("b", 0) + g / (np.sqrt(s["v"] - centered * s["m"] ** 2) + 1e-8)
    return w - lr * s["b"]


def adagrad(w, g, s, t, lr, decay, lr_decay, initial_accumulator_value):
    g = g + decay * w
    s["v"] = s.get("v", initial_accumulator_value) + g**2
    return w - lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(s["v"]) + 1e-10)


def adadelta(w, g, s, t, lr, decay, eps):
    g = g + decay * w
    s["v"] = 0.9 * s.get("v", 0) + 0.1 * g**2
    delta = np.sqrt(s.get("u", 0) + eps) / np.sqrt(s["v"] + eps) * g
    s["u"] = 0.9 * s.get("u", 0) + 0.1 * delta**2
    return w - lr * delta


CASES = [
    (optim.SGD, sgd, {"momentum": 0.9, "dampening": 0.3}),
    (optim.Adam, adam, {"amsgrad": True, "betas": (0.8, 0.5)}),
    (optim.AdamW, adamw, {}),
    (optim.Adamax, adamax, {}),
    (optim.LAMB, lamb, {}),
    (optim.RMSprop, rmsprop, {}),
    (optim.RMSprop, rmsprop, {"alpha": 0.8, "momentum": 0.7, "centered": True}),
    (optim.Adagrad, adagrad, {"lr_decay": 0.2, "initial_accumulator_value": 0.3}),
    (optim.Adadelta, adadelta, {"eps": 1e-2}),
    (signed, signed_formula, {"beta": 0.7}),
]


def linear(start=INITIAL):
    """A module whose inputs are the gradients of its weights."""
    weights = {k: sym.variable(k, shape=INITIAL[k].shape, lr_mult=a, wd_mult=b) for k, (a, b) in MULTIPLIERS.items()}
    loss = sum((x * sym.variable(f"g{k}")).sum() for k, x in weights.items())
    return fei.Module(loss, loss, data={k: x.shape for k, x in STEPS[0].items()}, params=start)


@pytest.mark.parametrize(("kind", "formula", "hyperparameters"), CASES, ids=[case[0].__name__ for case in CASES])
def test_update_rules(path, kind, formula, hyperparameters):
    optimizer = kind(0.05, weight_decay=0.1, rescale_grad=0.5, clip_value=0.8, clip_norm=2.5, **hyperparameters)
    fused, unfused, weights, slots = linear(), linear(), dict(INITIAL), {"w": {}, "v": {}}
    for t, batch in enumerate(STEPS, 1):
        fused.train_step(batch, optimizer)
        unfused.forward_backward(batch)
        unfused.update(optimizer)
        clipped = {k: np.clip(batch[f"g{k}"] * 0.5, -0.8, 0.8) for k in INITIAL}
        scale = min(1, 2.5 / np.sqrt(sum((g**2).sum() for g in clipped.values())))
        for k, (lr_mult, wd_mult) in MULTIPLIERS.items():
            weights[k] = formula(
                weights[k], clipped[k] * scale, slots[k], t, 0.05 * lr_mult, 0.1 * wd_mult, **hyperparameters
            )
            assert_allclose(fused.get_params()[k], weights[k], atol=3e-6)
            assert_allclose(unfused.get_params()[k], weights[k], atol=3e-6)


def test_lamb_moves_a_weight_of_zeros_and_leaves_one_without_gradient():
    module = linear({"w": np.zeros((3, 7)), "v": np.ones(5)})
    module.train_step({"gw": np.ones((3, 7)), "gv": np.zeros(5)}, optim.LAMB(0.1))
    assert_allclose(module.get_params()["w"], -0.1, rtol=1e-5)
    assert_array_equal(module.get_params()["v"], 1)


def test_by_name_or_as_an_object_and_lr_mult():
    for optimizer in (optim.SGD(0.1), optim.OPTIMIZERS.build("sgd", {"lr": 0.1})):
        module = linear()
        module.train_step(STEPS[0], optimizer)
        assert_allclose(INITIAL["v"] - module.get_params()["v"], 0.05 * STEPS[0]["gv"], atol=1e-6)


def test_changing_the_rate_never_recompiles():
    traced = []

    @optim.from_function
    def plain(update):
        traced.append(update)
        return update.weight - update.lr * update.gradient

    module, rates = linear(), [0.1, 0.3, optim.Cosine(0.4, 4), optim.Warmup(0.4, 6), lambda done: done / 100]
    for batch, rate in zip(STEPS, rates, strict=True):
        module.train_step(batch, plain(rate))
    assert len(traced) == len(INITIAL)
    moved = np.tensordot([0.1, 0.3, 0.2, 0.2, 0.04], [batch["gw"] for batch in STEPS], 1)
    assert_allclose(module.get_params()["w"], INITIAL["w"] - moved, atol=1e-6)


def test_each_function_is_a_kind_of_its_own():
    kinds = [optim.from_function(f)().kind for f in (lambda u: u.weight * 2, lambda u: u.weight * 3)]
    assert len({*kinds, signed().kind, optim.Adam().kind, optim.AdamW().kind}) == 5
    assert signed(0.3, beta=0.1).kind == signed().kind
    assert signed().lr == 0.01


@pytest.mark.parametrize(
    ("rule", "error"), [(lambda update: None, BadArgument), (lambda update: update.weight, ShapeError)]
)
def test_a_rule_must_return_its_slots(rule, error):
    with pytest.raises(error, match="trend"):
        linear().train_step(STEPS[0], optim.from_function(rule, slots=["trend"])())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(momentum=0.9, dampening=0.1, nesterov=True), "dampening"),
        (lambda: optim.RMSprop(alpha=2), "alpha"),
        (lambda: optim.AdamW(betas=(0.9, 1)), "below 1"),
        (lambda: optim.from_function(lambda update, lr: update.weight), "'lr'"),
    ],
)
def test_bad_hyperparameters(make, message):
    with pytest.raises(BadArgument, match=message):
        make()

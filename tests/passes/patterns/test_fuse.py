"""Spelled-out patterns become one operator, and near misses do not. Values and gradients stay as they were."""

import math

import numpy as np
import pytest

import fei
from fei import sym
from fei.graph.core import walk
from fei.passes.patterns import fuse
from fei.runtime.step_builder import StepBuilder

LOWEST = float(np.finfo("float32").min)
PADDING = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0]], bool).reshape(2, 1, 1, 5)
EARLIER = np.tri(5, dtype=bool)


def t(x):
    return sym.swapaxes(x, -1, -2)


def guarded(weights):
    return sym.where(sym.isnan(weights), 0, weights)


def norm(x, over_root, axis=-1, other_axis=-1, power=2):
    centred = x - x.mean(axis, keepdims=True)
    return over_root(centred, (centred**power).mean(other_axis, keepdims=True) + 1e-3)


def cubic(x, factor=0.044715):
    return math.sqrt(2 / math.pi) * (x + factor * x**3)


def attend(scores):
    return lambda q, k, v: sym.softmax(scores(q, k, v)) @ v


# The operator that each should become, if any.
CASES = {
    "scaled scores": ("FusedAttention", attend(lambda q, k, v: q @ t(k) / 1.7)),
    "scaled inputs": (
        "FusedAttention",
        attend(lambda q, k, v: (q * 0.6) @ (0.6 * t(k)) + np.where(PADDING, 0, LOWEST)),
    ),
    "keys swapped in three axes": (
        "FusedAttention",
        attend(lambda q, k, v: q @ t(k.reshape((6, 5, 4))).reshape((2, 3, 4, 5))),
    ),
    "trained bias": ("FusedAttention", attend(lambda q, k, v: v.sum((0, 1)) @ t(k).sum((0, 1)) + q @ t(k))),
    "selected": ("FusedAttention", attend(lambda q, k, v: sym.where(EARLIER, q @ t(k), -np.inf) + ~PADDING * -2.0)),
    "filled": ("FusedAttention", attend(lambda q, k, v: sym.where(~PADDING, -1e9, q @ t(k) * 0.5))),
    "guarded": ("FusedAttention", lambda q, k, v: guarded(sym.softmax(q @ t(k) + np.where(EARLIER, 0, -np.inf))) @ v),
    "three axes": (
        "FusedAttention",
        lambda q, k, v: sym.softmax(q[0] @ t(k[0]) + PADDING[0, 0] * 2.0) @ t(t(v[1]) * 2),
    ),
    "softmax over queries": (None, lambda q, k, v: sym.softmax(q @ t(k), 2) @ v),
    "transposed weights": (None, lambda q, k, v: t(sym.softmax(q @ t(k))) @ v),
    "shared keys": (None, attend(lambda q, k, v: q @ t(k[:, :1]))),
    "scaled mask": (None, attend(lambda q, k, v: sym.where(EARLIER, q @ t(k), -1) * 2)),
    "divided by a root": ("Standardize", lambda q, k, v: norm(q, lambda a, b: a / sym.sqrt(b))),
    "times a power": ("Standardize", lambda q, k, v: norm(q, lambda a, b: b**-0.5 * a, (1, 3), (1, 3))),
    "times a reciprocal": ("Standardize", lambda q, k, v: norm(q, lambda a, b: a * (1 / sym.sqrt(b)))),
    "two axes": (None, lambda q, k, v: norm(q, lambda a, b: a / sym.sqrt(b), other_axis=2)),
    "fourth power": (None, lambda q, k, v: norm(q, lambda a, b: a / sym.sqrt(b), power=4)),
    "erf": ("gelu", lambda q, k, v: q * (sym.erf(q / math.sqrt(2)) + 1) * 0.5),
    "tanh": ("gelu", lambda q, k, v: 0.5 * q * (1 + sym.tanh(cubic(q)))),
    "factored": ("gelu", lambda q, k, v: q * ((1 + sym.tanh(q * 0.7978845608 * (1 + 0.044715 * q * q))) / 2)),
    "other cubic": (None, lambda q, k, v: 0.5 * q * (1 + sym.tanh(cubic(q, 0.0447)))),
    "gate of another": (None, lambda q, k, v: 0.5 * k * (1 + sym.erf(q / math.sqrt(2)))),
    "not halved": (None, lambda q, k, v: q * (1 + sym.erf(q / math.sqrt(2)))),
}


def run(build, monkeypatch, order=1):
    """The result with its derivatives, and which of the whole operators the step holds."""
    rng, kinds, finish = np.random.default_rng(0), set(), StepBuilder.compile
    arrays = {name: rng.standard_normal((2, 3, 5, 4), "float32") for name in "qkv"}
    inputs = [sym.variable(name) for name in arrays]
    outputs = [y := build(*inputs)]
    for _ in range(order):
        outputs += sym.grad(sym.sin(y).sum(), inputs)
        y = sum(outputs[-3:])

    def watched(step, device):
        kinds.update(node.op.kind for node in walk(step.program.roots()))
        return finish(step, device)

    with monkeypatch.context() as patch:
        patch.setattr(StepBuilder, "compile", watched)
        found = fei.bind({f"y{i}": x for i, x in enumerate(outputs)}, data={}, params=arrays, threads=1).forward({})
    return list(found.values()), kinds & {"FusedAttention", "Standardize", "gelu"}


def compare(build, monkeypatch, order=1):
    found, kinds = run(build, monkeypatch, order)
    monkeypatch.setenv("FEI_KERNELS", "0")
    monkeypatch.setattr(fuse, "_RULES", {})
    expected, before = run(build, monkeypatch, order)
    assert not before
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max(initial=1), equal_nan=False)
    return kinds


@pytest.mark.parametrize("name", CASES)
def test_a_pattern_keeps_its_values_and_derivatives(name, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    kind, build = CASES[name]
    assert compare(build, monkeypatch, order=2 if kind else 0) == {kind} - {None}


@pytest.mark.parametrize("name", ["scaled inputs", "trained bias", "filled"])
def test_the_kernels_agree(name, monkeypatch):
    assert compare(CASES[name][1], monkeypatch) == {"FusedAttention"}


@pytest.mark.parametrize("guard", [guarded, lambda weights: weights])
def test_a_query_with_no_keys_gives_zeros_only_behind_a_guard(guard, path, monkeypatch):
    (y,), kinds = run(lambda q, k, v: guard(sym.softmax(q @ t(k) + np.where(PADDING, 0, -np.inf))) @ v, monkeypatch, 0)
    assert kinds == {"FusedAttention"}
    assert np.isfinite(y[0]).all()
    np.testing.assert_array_equal(y[1], 0 if guard is guarded else np.nan)

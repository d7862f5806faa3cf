"""scan, cond and while_loop beside `jax.lax`, with first and second derivatives."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import fei
from fei import sym


def bounded_while(condition, body, init, max_steps):
    """JAX cannot differentiate its own while_loop in reverse mode."""
    return jax.lax.fori_loop(0, max_steps, lambda _, c: jax.lax.cond(condition(c), body, lambda c: c, c), init)


LAX = {"scan": jax.lax.scan, "cond": jax.lax.cond, "while_loop": bounded_while}
JAX = SimpleNamespace(**vars(jnp), **LAX, sigmoid=jax.nn.sigmoid)


def lstm(ops, xs, h, w):
    def step(state, x):
        i, f, g, o = ops.split(ops.concatenate([x, state["h"]], 1) @ w, 4, 1)
        c = ops.sigmoid(f) * state["c"] + ops.sigmoid(i) * ops.tanh(g)
        return {"c": c, "h": ops.sigmoid(o) * ops.tanh(c)}, c[:, :2]

    state, ys = ops.scan(step, {"h": h, "c": h * 2}, xs, reverse=True)
    return ops.sin(ys).sum() + (state["h"] ** 2).sum()


def nested(ops, xs, h, w):
    def inner(h, x):
        return ops.cond(x[0] > 0, lambda h: ops.tanh(h @ w[:8, :8]) * ops.sqrt(x[0]), lambda h: h / 2 + x[1], h), None

    def outer(h, rows):
        h, _ = ops.scan(inner, h, rows)
        return h, h.mean(0)

    return (ops.scan(outer, h, xs)[1] ** 2).sum()


def fixed_point(ops, xs, h, w):
    def body(carry):
        return ops.tanh(carry[0] @ w[:8, :8] / 2 + xs[0, :, :1]), carry[0]

    last, _ = ops.while_loop(lambda carry: abs(carry[0] - carry[1]).max() > 0.01, body, (h, h + 1), max_steps=30)
    return (last**3).sum()


def check_programs():
    rng = np.random.default_rng(0)
    arrays = [
        rng.standard_normal(shape, np.float32) * scale
        for shape, scale in [((40, 6, 3), 1), ((6, 8), 1), ((11, 32), 0.3)]
    ]
    for program in (lstm, nested, fixed_point):

        def ours(*inputs, program=program):
            y = program(sym, *inputs)
            first = sym.grad(y, inputs)
            return y, *first, *sym.grad(sum((g * g).sum() for g in first), inputs)

        first = jax.grad(lambda inputs, program=program: program(JAX, *inputs))
        second = jax.grad(lambda inputs, first=first: sum((g * g).sum() for g in first(inputs)))
        given = [jnp.array(x) for x in arrays]
        labels = ["value", *(f"{order} derivative for {x}" for order in ("first", "second") for x in ("xs", "h", "w"))]
        theirs = [program(JAX, *given), *first(given), *second(given)]
        for label, *pair in zip(labels, fei.evaluate(ours)(*arrays), theirs, strict=True):
            yield f"{program.__name__}, {label}", *pair

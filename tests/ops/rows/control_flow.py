"""Each program runs on `sym`, and on NumPy with Python's own loops and branches."""

import functools
from types import SimpleNamespace

import numpy as np

from fei import sym
from tests.ops.table import Row, distinct, integers, normal, uniform


def scan(step, carry, xs, reverse=False, length=None):
    count = length or len(xs[0] if isinstance(xs, tuple) else xs)
    ys = [None] * count
    for i in range(count)[:: -1 if reverse else 1]:
        carry, ys[i] = step(carry, None if xs is None else tuple(x[i] for x in xs) if isinstance(xs, tuple) else xs[i])
    return carry, None if ys[0] is None else np.stack(ys)


def while_loop(condition, body, carry, max_steps=10**6):
    for _ in range(max_steps):
        if not condition(carry):
            break
        carry = body(carry)
    return carry


NUMPY = SimpleNamespace(
    **vars(np), scan=scan, while_loop=while_loop, cond=lambda p, yes, no, *xs: yes(*xs) if p else no(*xs)
)


def cell(ops, xs, h, w, u, b):
    def step(h, x):
        gate = ops.tanh(h @ u + x @ w + b)
        return h + gate * (ops.tanh(h @ u.T) - h), gate * 2

    return ops.scan(step, h, xs)


def pytrees(ops, a, b):
    def step(carry, x):
        return {"count": carry["count"] + 1, "sum": ops.sin(carry["sum"]) + x[0] * x[1]}, carry["sum"]

    last, ys = ops.scan(step, {"sum": b[0], "count": 0}, (a, b), reverse=True)
    return last["sum"] / last["count"], ys


def swapped(ops, a, b, xs):
    (a, b), ys = ops.scan(lambda pair, x: ((pair[1], pair[0] * x), x), (a, b), xs)
    return a, ys


def lookups(ops, ids, table):
    def step(carry, i):
        h, last = carry
        return (ops.tanh(h + ops.take(table, i, 0) * ops.take(table, last, 0)), (last + i) % 2), h

    (h, _), ys = ops.scan(step, (ops.take(table, ids[0], 0), ids[0]), ids)
    return h, ys


def nested(ops, xs, w):
    def outer(total, row):
        total, ys = ops.scan(lambda t, x: (ops.cos(t * w) + x * row[0], t), total, row)
        return total, ys * w

    return ops.scan(outer, 0.5, xs)


def branches(ops, x, w):
    roots = [ops.cond(y.max() > 0, lambda y: ops.sqrt(y) * w, lambda y: y * y, y) for y in (x, -x)]
    return *roots, ops.cond(x.max() < 0, lambda: ops.log(-x) + w, lambda: x * 2 + w)


def branch_in_scan(ops, xs, w):
    return ops.scan(lambda t, x: (ops.cond(x > 0, lambda: t * ops.sqrt(x), lambda: ops.sin(t + w)), t), 1.0, xs)


def shrink(ops, x, w, max_steps=9):
    def body(carry):
        return carry[0] * w, carry[1] + ops.sin(carry[0]).sum()

    return ops.while_loop(lambda carry: carry[0].max() > 0.4, body, (x, 0), max_steps=max_steps)


def collatz(ops, n):
    def body(carry):
        return ops.cond(carry[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, carry[0]), carry[1] + 1

    return ops.while_loop(lambda carry: carry[0] != 1, body, (n, 0))


def row(name, program, *inputs, **options):
    return Row(name, functools.partial(program, sym), functools.partial(program, NUMPY), list(inputs), **options)


ROWS = [
    row("scan cell", cell, normal(5, 2, 3), normal(2, 4), normal(3, 4), uniform(-0.5, 0.5, 4, 4), normal(4)),
    row("scan pytrees", pytrees, normal(4, 3), normal(4, 3)),
    row("scan swapped", swapped, normal(2), normal(2), normal(3, 2)),
    row("scan lookups", lookups, integers(0, 2, 4, 3), normal(5, 6)),
    row("scan length", lambda ops, x: ops.scan(lambda h, _: (ops.sin(h), h), x, None, length=3), normal(2)),
    row("scan nested", nested, normal(3, 4), normal()),
    row("cond", branches, uniform(0.5, 2, 3), normal(3)),
    row("cond in scan", branch_in_scan, distinct(6), normal()),
    row("while_loop", shrink, uniform(2, 3, 3), uniform(0.5, 0.6, 3)),
    row("while_loop cut short", functools.partial(shrink, max_steps=2), uniform(2, 3, 3), uniform(0.5, 0.6, 3)),
    row("while_loop integers", collatz, np.array(27)),
]

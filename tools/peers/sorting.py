"""`sort`, `argsort` and the segment reductions, against JAX and PyTorch."""

import jax
import numpy as np
import torch

import fei
from fei import sym
from peers.linalg import compare


def check_sort():
    x = np.random.default_rng(0).integers(-20, 20, (4, 50, 30)).astype("float32")  # with many ties
    for axis in 0, 1, -1:
        yield from compare(
            f"sort along {axis}",
            lambda x, axis=axis: sym.sort(x, axis),
            lambda x, axis=axis: jax.numpy.sort(x, axis),
            lambda x, axis=axis: torch.sort(x, dim=axis, stable=True).values,
            x,
        )


def check_argsort():
    x = np.random.default_rng(1).choice(np.array([-np.inf, -1, 0, 2, np.inf, np.nan], "float32"), (20, 300))
    for axis in 0, 1:
        ours = fei.evaluate(lambda x, axis=axis: sym.argsort(x, axis))(x)
        yield f"argsort along {axis}, JAX", ours, jax.numpy.argsort(x, axis)
        yield f"argsort along {axis}, PyTorch", ours, torch.argsort(torch.tensor(x), dim=axis, stable=True)


def check_segments():
    rng, count = np.random.default_rng(2), 12
    x, ids = rng.standard_normal((200, 3, 5), "float32"), rng.choice([0, 1, 3, 4, 5, 8, 10], 200)
    sizes = np.maximum(np.bincount(ids, minlength=count), 1)[:, None, None]

    def by_torch(reduce, empty):
        index, start = torch.tensor(ids)[:, None, None].expand(x.shape), torch.full((count, *x.shape[1:]), empty)
        return lambda x: start.scatter_reduce(0, index, x, reduce, include_self=False)

    peers = {
        sym.segment_sum: (lambda x: jax.ops.segment_sum(x, ids, count), by_torch("sum", 0.0)),
        sym.segment_mean: (lambda x: jax.ops.segment_sum(x, ids, count) / sizes, by_torch("mean", 0.0)),
        sym.segment_max: (lambda x: jax.ops.segment_max(x, ids, count), by_torch("amax", -np.inf)),
    }
    for ours, theirs in peers.items():
        yield from compare(ours.__name__, lambda x, ours=ours: ours(x, ids, count), *theirs, x)

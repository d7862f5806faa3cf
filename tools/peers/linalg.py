"""`solve`, `cholesky` and `slogdet`, against JAX and PyTorch in float32."""

import jax
import numpy as np
import torch

import fei
from fei import sym


def compare(label, ours, by_jax, by_torch, *arrays):
    """The values of three functions, and the gradients in every array for one random cotangent."""
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = by_torch(*tensors)
    dy = np.random.default_rng(0).standard_normal(expected.shape, "float32")
    from_torch = [expected.detach(), *torch.autograd.grad(expected, tensors, torch.tensor(dy))]
    value, pullback = jax.vjp(by_jax, *arrays)
    found = fei.evaluate(lambda *xs: [y := ours(*xs), *sym.grad((y * dy).sum(), list(xs))])(*arrays)
    for peer, results in ("JAX", [value, *pullback(dy)]), ("PyTorch", from_torch):
        for i, pair in enumerate(zip(found, results, strict=True)):
            yield f"{label}, {f'gradient {i}' if i else 'value'}, {peer}", *pair


def matrices(rng, *shape):
    """Random square matrices whose singular values are from 1 to 10."""
    left, _, right = np.linalg.svd(rng.standard_normal(shape))
    return ((left * rng.uniform(1, 10, (*shape[:-2], 1, shape[-1]))) @ right).astype("float32")


def check_solve():
    rng = np.random.default_rng(0)
    for a, b in ((1, 1), (1,)), ((6, 6), (6,)), ((3, 1, 9, 9), (4, 9, 2)), ((100, 100), (5, 100, 7)):
        arrays = matrices(rng, *a), rng.standard_normal(b, "float32")
        yield from compare(f"solve {a} {b}", sym.solve, jax.numpy.linalg.solve, torch.linalg.solve, *arrays)


def check_cholesky():
    rng = np.random.default_rng(1)
    for shape in (1, 1), (2, 3, 7, 7), (100, 100):
        a = (root := matrices(rng, *shape)) @ root.mT
        yield from compare(f"cholesky {shape}", sym.cholesky, jax.numpy.linalg.cholesky, torch.linalg.cholesky, a)


def check_slogdet():
    rng = np.random.default_rng(2)
    for shape in (4, 1, 1), (20, 5, 5), (3, 100, 100):
        # The product shows a wrong sign too.
        functions = [lambda a, m=m: (pair := m.slogdet(a))[0] * pair[1] for m in (sym, jax.numpy.linalg, torch.linalg)]
        yield from compare(f"slogdet {shape}", *functions, matrices(rng, *shape))

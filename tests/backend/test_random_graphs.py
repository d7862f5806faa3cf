"""Random graphs give the same values on the tuned path, on plain ONNX and in NumPy, and the same gradients."""

import itertools
import os
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fei
from fei import sym
from tests.backend.cpu.kernel_runner import batch_tiling_at_any_size

UNARY = [
    lambda m, x: m.tanh(x),
    lambda m, x: m.sin(x) * 2,
    lambda m, x: m.exp(m.cos(x)),
    lambda m, x: m.sqrt(x * x + 1),
    lambda m, x: m.log(x * x + 2) - x,
    lambda m, x: m.maximum(x, 0.1),
    lambda m, x: m.arctan(x) ** 3,
    lambda m, x: m.log1p(m.square(x)),
    lambda m, x: m.clip(x, -0.7, 0.9) + m.arcsinh(x),
]
BINARY = [
    lambda m, a, b: a + b,
    lambda m, a, b: m.tanh(a) * b,
    lambda m, a, b: a / (b * b + 1),
    lambda m, a, b: m.where((a > 0.2) | (b < -0.3), a, b * 0.5),
]


def broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


def random_step(rng, shapes):
    """A function of a module (`sym` or NumPy) and of all the values so far."""
    i = len(shapes) - 1 - min(int(rng.geometric(0.4)) - 1, len(shapes) - 1)
    shape, kind = shapes[i], rng.choice(["unary", "binary", "binary", "reduce", "view", "join", "matmul"])
    axis = int(rng.integers(len(shape))) if shape else None
    if kind == "binary":
        partners = [j for j, other in enumerate(shapes) if broadcasts(shape, other)]
        j = rng.choice([j for j in partners if np.prod(np.broadcast_shapes(shape, shapes[j])) < 400_000])
        apply = BINARY[rng.integers(len(BINARY))]
        return lambda m, values: apply(m, values[i], values[j])
    if kind == "reduce" and shape:
        axes = tuple(int(axis) for axis in rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)])
        name, keep = rng.choice(["mean", "max", "min", "var"]), bool(rng.random() < 0.8)
        return lambda m, values: getattr(m, name)(values[i], axes, keepdims=keep)
    if kind == "view" and shape:
        order = [int(axis) for axis in rng.permutation(len(shape))]
        views = [
            lambda m, values: m.transpose(values[i], order),
            lambda m, values: m.reshape(values[i], [shape[axis] for axis in order]),
            lambda m, values: m.reshape(values[i], (-1, shape[-1])),
            lambda m, values: m.flip(values[i], axis)[..., ::2],
            lambda m, values: m.take(values[i], np.array([0, -1, 0]), axis),
            lambda m, values: m.pad(values[i], [(int(other == axis), 0) for other in range(len(shape))], "edge"),
            lambda m, values: m.broadcast_to(values[i], (2, *shape)[-4:]),
        ]
        return views[rng.integers(len(views))]
    if kind == "join" and shape and np.prod(shape) < 100_000:
        return lambda m, values: m.concatenate([values[i], values[i] * -0.5], axis)
    if kind == "matmul" and len(shape) > 1 and np.prod(shape[:-1]) * shape[-2] < 400_000:
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        return lambda m, values: m.sin(values[i]) @ m.transpose(values[i], order) / shape[-1]
    apply = UNARY[rng.integers(len(UNARY))]
    return lambda m, values: apply(m, values[i])


def run(outputs, arrays, kernels, threads):
    with mock.patch.dict(os.environ, FEI_KERNELS=kernels):
        data = {name: array.shape for name, array in arrays.items()}
        return fei.bind(outputs, data=data, threads=threads).forward(arrays)


@settings(
    max_examples=int(os.environ.get("FEI_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers(0, 2**32 - 1), length=st.integers(3, 16), threads=st.integers(1, 5))
def test_random_graph(seed, length, threads):
    rng = np.random.default_rng(seed)
    full = tuple(int(n) for n in rng.choice([1, 2, 3, 7, 16, 33, 50], rng.integers(1, 4)))
    full = (*full[:-1], int(rng.choice([full[-1], 130, 5000 if np.prod(full[:-1]) < 60 else 17])))
    shapes = [full, tuple(n if rng.random() < 0.5 else 1 for n in full), full[-1:], full]
    arrays = {f"x{i}": rng.standard_normal(shape).astype("float32") for i, shape in enumerate(shapes)}
    inputs = {name: sym.variable(name) for name in arrays}
    numbers, symbols = [array.astype("float64") for array in arrays.values()], list(inputs.values())
    for _ in range(length):
        step = random_step(rng, [np.shape(array) for array in numbers])
        numbers.append(step(np, numbers))
        symbols.append(step(sym, symbols))

    shown = {len(numbers) - 1, *(int(i) for i in rng.integers(len(numbers), size=2))}
    outputs = {f"y{i}": symbols[i] for i in shown}
    total = sum(sym.sum(sym.sin(x)) for x in symbols[len(arrays) :: 2])
    outputs |= {f"d{name}": grad for name, grad in sym.grad(total, inputs).items()}
    tuned, plain = run(outputs, arrays, "1", threads), run(outputs, arrays, "0", threads)
    with batch_tiling_at_any_size():
        tiled = run(outputs, arrays, "1", threads)
    for i, actual in itertools.product(shown, (tuned, tiled, plain)):
        np.testing.assert_allclose(actual[f"y{i}"], numbers[i], rtol=1e-4, atol=1e-5)
    for name, actual in itertools.product(inputs, (tuned, tiled)):
        difference = np.linalg.norm(actual[f"d{name}"] - plain[f"d{name}"])
        assert difference <= 1e-3 * max(np.linalg.norm(plain[f"d{name}"]), 1)

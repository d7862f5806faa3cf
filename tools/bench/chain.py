"""How the time to bind and differentiate grows with the depth of a graph."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from unittest import mock

import numpy as np

import fei
from fei import sym


def chain_seconds(nodes: int) -> float:
    """From building a chain of so many nodes to having its gradient."""
    started = time.perf_counter()
    y = sym.variable("x")
    for _ in range(nodes // 2):
        y = sym.tanh(y) + y
    executor = fei.bind(y.sum(), data={"x": (8,)}, input_grads=["x"])
    executor.forward({"x": np.ones(8)})
    executor.backward()
    return time.perf_counter() - started


def float64_seconds(functions: Sequence[Callable[[fei.Symbol], fei.Symbol]], count: int) -> float:
    """The same for so many float64 functions, drawn at random, with an empty kernel cache."""

    def chain(x: fei.Symbol) -> fei.Symbol:
        for choice in np.random.default_rng(0).integers(len(functions), size=count):
            x = functions[choice](x)
        return x.sum()

    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FEI_CACHE_DIR=cache):
        started = time.perf_counter()
        fei.value_and_grad(chain)(np.linspace(0.1, 1, 8))
        return time.perf_counter() - started


def report() -> None:
    """Print the times."""
    chain_seconds(500)  # the imports and the kernels are no part of the growth
    for nodes in (2_500, 5_000, 10_000):
        print(f"a chain of {nodes:,} nodes binds and differentiates in {chain_seconds(nodes):.1f} s")
    for name, functions in {"sines": [sym.sin], "mixed functions": [sym.sin, sym.tanh, sym.erf, sym.arctan]}.items():
        print(f"5,000 float64 {name} take {float64_seconds(functions, 5_000):.1f} s with an empty kernel cache")

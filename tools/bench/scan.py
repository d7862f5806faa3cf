"""A training step of a custom recurrent cell, beside `jax.lax.scan`, and the time to build a long loop."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fei
from bench.worker import seconds_of
from bench.workloads import Array, Step
from fei import sym

STEPS, CLASSES, LR = 200, 10, 0.01
SIZES = [(1, 8, 16), (8, 16, 32), (32, 32, 128), (64, 128, 512)]  # batch, features, hidden


def weights_for(features: int, hidden: int) -> dict[str, Array]:
    """The cell is a minimal gated unit, with a dense layer for each of its two gates and two sources."""
    rng = np.random.default_rng(0)
    shapes = {"fx": features, "fh": hidden, "cx": features, "ch": hidden, "head": hidden}
    weights = {}
    for name, columns in shapes.items():
        rows = CLASSES if name == "head" else hidden
        weights[f"{name}.weight"] = rng.uniform(-1, 1, (rows, columns)).astype("float32") / columns**0.5
        weights[f"{name}.bias"] = np.zeros(rows, "float32")
    return weights


def with_fei(weights: dict[str, Array]) -> Step:
    """A step on (time, batch, features)."""
    hidden, features = weights["fx.weight"].shape

    def dense(x: sym.Symbol, name: str) -> sym.Symbol:
        return sym.fully_connected(x, len(weights[f"{name}.bias"]), name=name)

    def cell(h: sym.Symbol, x: sym.Symbol) -> tuple[sym.Symbol, None]:
        gate = sym.sigmoid(dense(x, "fx") + dense(h, "fh"))
        return h + gate * (sym.tanh(dense(x, "cx") + dense(gate * h, "ch")) - h), None

    xs = sym.variable("xs")
    logits = dense(sym.scan(cell, sym.zeros((sym.size(xs, 1), hidden)), xs)[0], "head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module(logits, loss, data={"xs": (None, None, features)}, labels=["label"], params=weights)
    optimizer = fei.optim.SGD(LR)
    return lambda xs, labels: float(module.train_step({"xs": xs, "label": labels}, optimizer)["loss"])


def with_jax(weights: dict[str, Array]) -> Step:
    """The same step, jitted, with the inputs projected before the loop, which is JAX's fastest form."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    params = {name: jnp.array(weight.T) for name, weight in weights.items()}

    def compute_loss(params: dict[str, jax.Array], xs: jax.Array, labels: jax.Array) -> jax.Array:
        def dense(x: jax.Array, name: str) -> jax.Array:
            return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

        def cell(h: jax.Array, x: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            gate = jax.nn.sigmoid(x[0] + dense(h, "fh"))
            return h + gate * (jnp.tanh(x[1] + dense(gate * h, "ch")) - h), None

        h, _ = jax.lax.scan(cell, jnp.zeros((len(labels), len(params["fx.bias"]))), (dense(xs, "fx"), dense(xs, "cx")))
        return optax.softmax_cross_entropy_with_integer_labels(dense(h, "head"), labels).mean()

    @jax.jit
    def train(params: dict[str, jax.Array], xs: jax.Array, labels: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
        loss, gradients = jax.value_and_grad(compute_loss)(params, xs, labels)
        return jax.tree.map(lambda weight, gradient: weight - LR * gradient, params, gradients), loss

    def step(xs: Array, labels: Array) -> float:
        nonlocal params
        params, loss = train(params, xs, labels)
        return float(loss)

    return step


def batch_of(steps: int, batch: int, features: int) -> tuple[Array, Array]:
    """Random sequences and labels."""
    rng = np.random.default_rng(1)
    return rng.standard_normal((steps, batch, features), "float32"), rng.integers(0, CLASSES, batch)


def median_seconds(step: Step, batch: tuple[Array, Array]) -> float:
    """One turn: as many steps as fit in a fifth of a second."""
    times = []
    while sum(times) < 0.2:
        times.append(seconds_of(lambda: step(*batch)))
    return statistics.median(times)


def report() -> None:
    """Print the times."""
    for rows, features, hidden in SIZES:
        weights, batch = weights_for(features, hidden), batch_of(STEPS, rows, features)
        steps = with_fei(weights), with_jax(weights)
        np.testing.assert_allclose(*([step(*batch) for _ in range(3)] for step in steps), rtol=1e-4)
        ours, theirs = np.median([[median_seconds(step, batch) for step in steps] for _ in range(5)], axis=0) * 1e3
        print(f"batch {rows}, {hidden} units: fei {ours:.2f} ms, JAX {theirs:.2f} ms, {theirs / ours:.2f}×")
    started = time.perf_counter()
    with_fei(weights_for(32, 128))(*batch_of(5000, 8, 32))
    print(f"5,000 steps: built, compiled and run once in {time.perf_counter() - started:.2f} s")

"""Sparse embeddings, beside PyTorch's sparse gradients and optimizers."""

from collections.abc import Iterator

import numpy as np
import torch

import fei
from fei import optim, sym

COUNT, WIDTH, STEPS = 200, 6, 12
Comparisons = Iterator[tuple[str, np.ndarray, np.ndarray]]

# Each of fei's optimizers, with PyTorch's for the table and for the dense vector, and their settings.
CASES = {
    "SGD": (optim.SGD, torch.optim.SGD, torch.optim.SGD, {"lr": 0.3}),
    "Adagrad": (optim.Adagrad, torch.optim.Adagrad, torch.optim.Adagrad, {"lr": 0.1, "lr_decay": 0.05}),
    "Adam": (optim.Adam, torch.optim.SparseAdam, torch.optim.Adam, {"lr": 0.05}),
    "Adam, eps=0.1": (optim.Adam, torch.optim.SparseAdam, torch.optim.Adam, {"lr": 0.05, "eps": 0.1}),
    # PyTorch's momentum also moves the rows of earlier batches, so here every batch has the same ids.
    "SGD, momentum": (optim.SGD, torch.optim.SGD, torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.1}),
}


def compare(name: str, clip_norm: float | None) -> Comparisons:
    """Trains one table that is looked up twice, with repeated ids, and a dense vector."""
    rng, (ours, for_table, for_vector, settings) = np.random.default_rng(0), CASES[name]
    start = {"table": rng.standard_normal((COUNT, WIDTH), "f"), "vector": rng.standard_normal(WIDTH, "f")}
    weight = sym.variable("table")
    a, b = (sym.embedding(sym.variable(ids), COUNT, WIDTH, weight=weight, sparse=True) for ids in "ab")
    y = sym.sum(a * sym.tanh(b).mean(1) * sym.variable("vector"), 1)
    loss = sym.mean_squared_error(y, sym.variable("target"))
    module = fei.Module(y, loss, data={"a": (None,), "b": (None, 3)}, labels=["target"], params=start)

    table, vector = (torch.tensor(x, requires_grad=True) for x in start.values())
    theirs = for_table([table], **settings), for_vector([vector], **settings)
    for step in range(STEPS):
        if step == 0 or "momentum" not in settings:
            ids = [rng.integers(COUNT // 2, size=shape) for shape in ((17 + step,), (17 + step, 3))]
        target = rng.standard_normal(len(ids[0]), "f")
        module.train_step((*ids, target), ours(**settings, clip_norm=clip_norm))

        table.grad = vector.grad = None
        first, second = (torch.nn.functional.embedding(torch.tensor(x), table, sparse=True) for x in ids)
        ((first * second.tanh().mean(1) * vector).sum(1) - torch.tensor(target)).square().mean().backward()
        gradient = table.grad.to_dense()
        if clip_norm:  # clip_grad_norm_ takes no sparse gradient
            scale = (clip_norm / (torch.cat([gradient.ravel(), vector.grad]).norm() + 1e-6)).clamp(max=1)
            table.grad, vector.grad = table.grad * scale, vector.grad * scale
        for optimizer in theirs:
            optimizer.step()

    label = f"{name}{', clipped' if clip_norm else ''}"
    yield f"{label}: the last gradient", module.get_gradients()["table"], gradient.numpy()
    for key, tensor in zip(start, (table, vector), strict=True):
        change = module.get_params()[key] - start[key]
        yield f"{label}: the {key}'s change in {STEPS} steps", change, tensor.detach().numpy() - start[key]


def check_optimizers() -> Comparisons:
    for name in CASES:
        for clip_norm in (None, 0.5):
            yield from compare(name, clip_norm)

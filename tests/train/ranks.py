"""A model whose loss is hard to shard, and a script that trains it under mpiexec."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np

import fei
from fei import launcher, sym

RNG = np.random.default_rng(0)
ROWS = {"x": RNG.standard_normal((15, 4)), "label": RNG.integers(3, size=15), "amount": RNG.standard_normal(15)}
ROWS["label"][[0, 1, 2, 9]] = -1  # so that a whole share has no label that counts


def build(context="cpu", seed=0):
    """Three terms with three different counts, one of which has a gradient, and a term with none."""
    weight = sym.variable("w")
    hidden = sym.tanh(sym.fully_connected(sym.variable("x"), 5, weight=weight, name="fc"))
    logits, amount = sym.fully_connected(hidden, 3, name="logits"), sym.fully_connected(hidden, 1, name="guess")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"), ignore_label=-1, class_weights=[1, 2, 3])
    loss += 0.5 * sym.mean_squared_error(amount, sym.variable("amount"), row_weights=sym.exp(hidden[:, 0]))
    loss += sym.mean(abs(hidden)) + 0.01 * sym.sum(weight * weight)
    outputs = {"logits": logits, "guess": amount}
    return fei.Module(outputs, loss, data={"x": (None, 4)}, labels=["label", "amount"], context=context, seed=seed)


def fit(module, epochs, as_list=False, ema_decay=None, **options):
    """Batches of 7, 7 and 1, and 11 rows to validate on."""
    train = fei.data.ArrayDataset(ROWS, batch_size=7, shuffle=not as_list)
    val = fei.data.ArrayDataset({name: rows[:11] for name, rows in ROWS.items()}, batch_size=9)
    metrics = [
        fei.metrics.Accuracy(output="logits"),
        fei.metrics.AUC(output="logits"),
        fei.metrics.RMSE(output="guess"),
    ]
    train, val = (list(train), list(val)) if as_list else (train, val)
    optimizer = fei.optim.SGD(0.1, momentum=0.5, ema_decay=ema_decay)
    return module.fit_dataset(train, val, optimizer=optimizer, epochs=epochs, metrics=metrics, **options)


class Mishap(fei.callbacks.Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_batch_end(self, run):
        if run.rank == 1 and (run.epoch, run.batch) == (2, 1):
            if self.kind == "raise":
                raise ValueError("a fault")
            os.kill(os.getpid(), getattr(signal, self.kind))


if __name__ == "__main__":
    mode, rank = sys.argv[1], launcher.rank()
    module = build(seed=rank)  # ranks must take rank 0's weights
    if mode == "unequal":
        ROWS["x"][8] += rank
    if mode == "bad_gradient":
        scaled = sym.variable("x") * sym.variable("w", shape=(), init=fei.init.Ones())
        root = sym.sqrt(scaled, name="root")
        module = fei.Module(root, sym.mean(root), data={"x": (None,)})
        module.fit_dataset([np.array([1.0, 0.0])], optimizer=fei.optim.SGD(0.1), epochs=1)  # the 0 is rank 1's
    faults = [Mishap(mode)] if mode in ("raise", "SIGKILL", "SIGTERM") else []
    if mode == "fail_early" and rank:
        raise ValueError("a fault")
    if mode == "absent":
        os.environ["FEI_MPI_WAIT"] = "1"
        if rank:
            sys.exit()
    if mode == "leave":
        fit(module, 1)
        if rank:
            sys.exit()
    epochs, folder = 3 + rank * (mode == "longer"), None if rank and mode == "list" else "run"
    options = {"run_dir": folder, "resume": True, "callbacks": faults, "accumulate": int(os.getenv("ACCUMULATE", "1"))}
    options["ema_decay"] = 0.8 if mode == "averaged" else None
    with fei.Session("session", {"only": module}) if mode == "list" else contextlib.nullcontext() as session:
        history = fit(module, epochs, mode in ("list", "unequal"), **options)
        if session:
            session.log("rank", rank)
            session.save()
    Path(f"{rank}.json").write_text(json.dumps({"history": history, "threads": module.binding.device.threads}))
    np.savez(f"{rank}.npz", **module.get_params())

"""A small run with everything that makes resuming hard. As a script, it injects a fault: `FOLDER FAULT STEP`."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import fei
from fei import sym
from fei.callbacks import Callback, Checkpoint, LearningRate
from fei.data import ArrayDataset

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = X.argmax(1)


def build(units=4, head="head"):
    hidden = sym.batch_norm(sym.fully_connected(sym.variable("x"), units, name="fc"), name="norm")
    logits = sym.fully_connected(sym.dropout(hidden, 0.3), 3, name=head)
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return fei.Module(logits, loss, data={"x": (None, 3)}, labels=["label"], threads=1)


def adam():
    return fei.optim.Adam(fei.optim.Cosine(0.05, 16))


def fit(module, folder, *callbacks, train=None, epochs=4, progress=False, **options):
    """Four steps an epoch."""
    return module.fit_dataset(
        ArrayDataset((X, Y), batch_size=4, shuffle=True) if train is None else train,
        ArrayDataset((X[:4], Y[:4])),
        optimizer=adam(),
        epochs=epochs,
        metrics=["accuracy"],
        callbacks=[LearningRate(every=1), *callbacks],
        progress=progress,
        run_dir=folder,
        **options,
    )


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class At(Callback):
    """Calls a function of the run after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_batch_end(self, run):
        if run.step == self.step:
            self.action(run)


def wait_for_a_signal(run):
    print("waiting", flush=True)
    sys.stdin.readline()


def die_in_the_next_save(run):
    def half_written(descriptor):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = half_written


def fill_the_disk(run):
    import resource  # not on Windows

    size = (run.folder / "last.fei").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def interrupt(run):
    """Press Ctrl-C, after checking that a worker such as a dataset may fork can still be ended."""
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    worker = context.Process(target=lambda: (ready.set(), time.sleep(20)))
    worker.start()
    ready.wait()
    worker.terminate()
    worker.join()
    assert worker.exitcode == -signal.SIGTERM
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    folder, fault, step = sys.argv[1:]
    fit(build(), Path(folder), At(int(step), globals()[fault]), Checkpoint(every=3), resume=True, progress=True)

"""Each case forks in a process of its own, which an alarm ends if it hangs."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

START = """
import gc, os, signal, sys, threading
import numpy as np
import fei
from fei import forking, sym

x = np.random.default_rng(0).normal(size=(512, 256)).astype("f")
batch = (x, x[:, :4].argmax(1))

def trained(**options):
    logits = sym.fully_connected(sym.variable("data"), 64, name="fc")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module(logits, loss, data={"data": (None, 256)}, labels=["label"], threads=2, **options)
    module.fit_and_eval(batch, fei.optim.SGD(0.1))
    module.predict(x)
    return module

def predicts_right():
    params = module.get_params()
    np.testing.assert_allclose(module.predict(x), x @ params["fc.weight"].T + params["fc.bias"], atol=1e-4)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, work
"""


def run(program):
    result = subprocess.run([sys.executable, "-c", START + textwrap.dedent(program)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_child_uses_and_frees_its_parents_steps(path):
    run("""
        def frees():
            global module
            del module
            gc.collect()

        def trains():
            before = module.get_params()["fc.bias"]
            module.fit_and_eval(batch, fei.optim.SGD(0.1))
            module.fit_and_eval(batch, fei.optim.Adam(0.1))
            assert not np.array_equal(module.get_params()["fc.bias"], before)
            predicts_right()
            in_child(predicts_right)

        module = trained()
        for work in (lambda: None, frees, trains):
            in_child(work)
        predicts_right()
    """)


def test_a_child_uses_its_parents_replicas():
    run("""
        module = trained(context=["cpu", "cpu"])
        in_child(predicts_right)
    """)


def test_a_fork_while_another_thread_trains():
    run("""
        def train():
            started.set()
            while True:
                module.fit_and_eval(batch, fei.optim.SGD(0.1))

        module, started = trained(), threading.Event()
        threading.Thread(target=train, daemon=True).start()
        started.wait()
        for _ in range(5):
            in_child(predicts_right)
        os._exit(0)
    """)


def test_a_child_finds_only_other_threads_locks_free():
    run("""
        mine, theirs = forking.lock(), forking.lock()
        thread = threading.Thread(target=lambda: (theirs.acquire(), held.set(), threading.Event().wait()), daemon=True)
        held = threading.Event()
        thread.start(), held.wait(), mine.acquire()
        in_child(lambda: (theirs.acquire(), mine.release()))
        assert not theirs.acquire(blocking=False)
    """)


def test_a_child_cannot_wait_for_its_parents_prefetching():
    run("""
        import pytest

        def reads():
            with pytest.raises(fei.FeiError, match="parent process"):
                list(batches)
            assert len(list(dataset)) == 16

        dataset = fei.data.ArrayDataset({"data": x}, batch_size=32).prefetch()
        next(batches := iter(dataset))
        in_child(reads)
        assert len(list(batches)) == 15
    """)

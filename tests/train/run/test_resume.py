import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

import fei
from fei.callbacks import Checkpoint, Run
from fei.data import ArrayDataset
from fei.errors import BadArgument, CannotWrite, CheckpointError, Diverged
from tests.train import trainee
from tests.train.trainee import At, X, Y, adam, build, fit, lines


@pytest.fixture(scope="module")
def same_as_straight(tmp_path_factory):
    straight, expected = build(), tmp_path_factory.mktemp("straight")
    history = fit(straight, expected)

    def resume_and_compare(folder):
        module = build()
        assert fit(module, folder, resume=True) == history == lines(folder / "metrics.jsonl")
        assert_equal(module.get_params(), straight.get_params())
        assert lines(folder / "log.jsonl") == lines(expected / "log.jsonl")
        for name in ("best.fei", "last.fei"):
            assert_equal(fei.Module.load(folder / name).get_params(), fei.Module.load(expected / name).get_params())
        assert not list(folder.glob(".partial*"))

    return resume_and_compare


def start(folder, fault, step, stdout=subprocess.PIPE):
    env = {key: value for key, value in os.environ.items() if not re.search("COLOR|^TTY_", key)}
    env |= {"TERM": "xterm", "PYTHONUTF8": "1", "PYTHONPATH": str(Path(fei.__file__).parent.parent)}
    command = [sys.executable, trainee.__file__, folder, fault, str(step)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, stderr=subprocess.PIPE, text=True, env=env)


def saved_step(folder):
    return fei.Module.load(folder).num_updates


def test_one_run_survives_every_fault_in_turn(tmp_path, same_as_straight):
    # SIGTERM within epoch 2, with the output redirected. Until then the folder is taken.
    with start(tmp_path, "wait_for_a_signal", 5) as process:
        first = process.stdout.readline()
        assert process.stdout.readline() == "waiting\n"
        with pytest.raises(BadArgument, match="in use by another run"):
            fit(build(), tmp_path, resume=True)
        process.terminate()
        rest, errors = process.communicate("\n")
    assert (process.returncode, errors, saved_step(tmp_path)) == (143, "", 5)
    assert re.fullmatch(r"epoch 1/4  train_loss [ -~]+ val_accuracy [ -~]+\n", first)
    assert re.fullmatch(r"stopped after step 5, [ -~]+\n", rest)

    # Ctrl-C on the last batch of epoch 2, at a terminal.
    screen, terminal = os.openpty()
    with start(tmp_path, "interrupt", 8, terminal) as process, os.fdopen(screen, "rb", 0) as reader:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end is closed
            while chunk := reader.read(4096):
                shown += chunk
        assert "KeyboardInterrupt" in process.communicate()[1]
    assert saved_step(tmp_path) == 8
    assert "━" in shown.decode() and b"epoch 2/4" in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor is left hidden"

    # SIGKILL in the save after step 12, which leaves that after step 9.
    with start(tmp_path, "die_in_the_next_save", 10) as process:
        process.communicate()
    assert (process.returncode, saved_step(tmp_path)) == (-signal.SIGKILL, 9)
    assert list(tmp_path.glob(".partial*"))

    with start(tmp_path, "fill_the_disk", 13) as process:
        assert re.search(r"CannotWrite: cannot write to \S+last.fei: File too large", process.communicate()[1])
    assert saved_step(tmp_path) == 12
    same_as_straight(tmp_path)


def test_two_epochs_and_two_more(tmp_path, same_as_straight):
    assert len(fit(build(), tmp_path, epochs=2, resume=True)) == 2
    same_as_straight(tmp_path)
    same_as_straight(tmp_path)  # a finished run stays as it is


def test_without_last_the_newest_other_checkpoint_is_resumed(tmp_path, same_as_straight):
    history = fit(build(), tmp_path, Checkpoint(keep=2), epochs=3)
    (tmp_path / "last.fei").unlink()
    assert fit(build(), tmp_path, At(1, lambda run: pytest.fail("started afresh")), epochs=3, resume=True) == history
    assert lines(tmp_path / "metrics.1.jsonl") == history
    same_as_straight(tmp_path)


@pytest.mark.parametrize("name", ["last.fei", "best.fei", "step-000000004.fei", "metrics.jsonl"])
def test_an_earlier_run_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("precious")
    with pytest.raises(BadArgument, match="already holds a run"):
        fit(build(), tmp_path)
    assert (tmp_path / name).read_text() == "precious"


def test_an_unwritable_folder_fails_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    module = build()
    with pytest.raises(CannotWrite, match="file"):
        fit(module, tmp_path / "file" / "run")
    assert module.num_updates == 0


def test_a_run_that_does_not_fit_is_refused(tmp_path):
    fit(build(), tmp_path, At(2, Run.stop))
    with pytest.raises(CheckpointError, match="same data"):
        fit(build(), tmp_path, train=ArrayDataset((X, Y), batch_size=8), resume=True)
    with pytest.raises(CheckpointError, match="mismatched"):
        fit(build(units=5), tmp_path, resume=True)
    assert saved_step(tmp_path) == 2


def test_any_iterable_is_replayed_with_a_warning(tmp_path):
    batches = list(ArrayDataset((X, Y), batch_size=4))
    fit(build(), tmp_path, At(6, Run.stop), train=batches)
    with pytest.warns(UserWarning, match="resuming on a list") as caught:
        history = fit(build(), tmp_path, train=batches, resume=True)
    assert caught[0].filename == trainee.__file__
    assert history == fit(build(), None, train=batches)


@pytest.mark.parametrize(("step", "message"), [(6, "at step 7.*learning rate"), (8, "after step 8.*learning rate")])
def test_divergence_keeps_the_last_good_checkpoint(tmp_path, step, message):
    ruin = At(step, lambda run: run.module.set_params({"head.weight": np.full((3, 4), np.inf)}))
    with pytest.raises(Diverged, match=message):
        fit(build(), tmp_path, ruin)
    assert saved_step(tmp_path) == 4
    assert np.isfinite(fei.Module.load(tmp_path).predict(X)).all()


def test_non_finite_weights_are_never_saved(tmp_path):
    ruin = At(2, lambda run: run.module.set_params({"fc.bias": np.full(4, np.nan)}))
    with pytest.raises(Diverged, match=r"fc\.bias holds NaN or infinity after step 2"):
        fit(build(), tmp_path, ruin, Checkpoint(every=1))
    assert saved_step(tmp_path) == 1


def test_a_metric_that_cannot_compare_leaves_no_update():
    module, untouched, batch = build(), build(), (X[:4], Y[:4])
    for trained in (module, untouched):
        trained.train_step(batch, adam())
    with pytest.raises(fei.FeiError, match="accuracy"):
        module.train_step(batch, adam(), fei.metrics.Accuracy(label="x"))
    assert module.train_step(batch, adam()) == untouched.train_step(batch, adam())
    assert_equal(module.get_params(), untouched.get_params())


def test_class_sorted_data_trains_on_every_class():
    labels = np.repeat(np.arange(5), 10)
    train, val = ArrayDataset((np.eye(5)[labels], labels), batch_size=10, shuffle=True).split(0.2)
    logits = fei.sym.fully_connected(fei.sym.variable("x"), 5)
    loss = fei.sym.softmax_cross_entropy(logits, fei.sym.variable("label"))
    module = fei.Module(logits, loss, data={"x": (None, 5)}, labels=["label"])
    module.fit_dataset(train, val, optimizer=fei.optim.SGD(2), epochs=5, progress=False)
    assert_equal(module.predict(np.eye(5)).argmax(1), np.arange(5))

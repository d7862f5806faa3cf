import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import CheckpointError, SessionAlreadyExists
from fei.train import checkpointing

BATCH = {"x": np.arange(6).reshape(3, 2) / 6}


def module(units=2, seed=0, share=None):
    y = sym.fully_connected(sym.dropout(sym.variable("x"), 0.3), units, name="fc")
    return fei.Module(y, sym.mean(y * y), data={"x": (None, 2)}, seed=seed, share=share)


def sharing():
    first = module()
    return {"a": first, "a/param": module(seed=1, share=first)}


def train(session):
    for name in session:
        session[name].train_step(BATCH, fei.optim.Adam(0.1))
        session.log(name, session[name].scores["loss"])


def values(session):
    return {name: (session[name].get_params(), session[name].num_updates) for name in session}


def logged(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_names(tmp_path):
    with fei.Session(tmp_path) as session:
        first = session.add("critic", module())
        with pytest.raises(SessionAlreadyExists, match="critic"):
            session.add("critic", module())
        assert session["critic"] is first and "critic" in session
        with pytest.raises(fei.FeiError, match="Did you mean 'critic'"):
            session["critc"]


def test_resuming_is_exact_and_keeps_sharing(tmp_path):
    with fei.Session(tmp_path / "whole", sharing()) as uninterrupted:
        train(uninterrupted)
        train(uninterrupted)
    with fei.Session(tmp_path / "parts", sharing()) as session:
        train(session)
        session.state["round"] = 1
        session.save()
    with fei.Session(tmp_path / "parts", sharing(), resume=True) as session:
        assert session.state == {"round": 1}
        train(session)
    np.testing.assert_equal(values(session), values(uninterrupted))
    np.testing.assert_equal(session["a"].get_params(), session["a/param"].get_params())
    assert logged(tmp_path / "parts/log.jsonl") == logged(tmp_path / "whole/log.jsonl")


@pytest.mark.parametrize("fault", ["shape", "names", "sharing", "interruption"])
def test_a_restore_that_fails_changes_nothing(fault, tmp_path, monkeypatch):
    with fei.Session(tmp_path / "saved", {"a": module(), "b": module(seed=1)}) as session:
        train(session)
        session.save()
    first = module(seed=5)
    second = module(3 if fault == "shape" else 2, seed=6, share=first if fault == "sharing" else None)
    restore, calls = checkpointing.restore, []

    def interrupted(*arguments):
        calls.append(restore(*arguments))
        if len(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpointing, "restore", interrupted)
    with fei.Session(tmp_path / "other", {"a": first, "c" if fault == "names" else "b": second}) as session:
        before = values(session)
        with pytest.raises(KeyboardInterrupt if fault == "interruption" else CheckpointError):
            session.restore(tmp_path / "saved")
        np.testing.assert_equal(values(session), before)


def test_an_earlier_session_is_never_overwritten(tmp_path):
    with fei.Session(tmp_path, {"a": module()}) as session:
        session.save()
        with pytest.raises(fei.FeiError, match="in use"), fei.Session(tmp_path, resume=True):
            pass
    with pytest.raises(fei.FeiError, match="resume=True"), fei.Session(tmp_path):
        pass
    with fei.Session(tmp_path, resume=True) as later:
        later.add("a", module(seed=1))
        with pytest.raises(CheckpointError, match="never restored"):
            later.save()
        later.restore()
        later.save()
    np.testing.assert_equal(values(later), values(session))


def test_everything_closes_after_an_error(tmp_path):
    outcomes = []

    class Closing(fei.trackers.JsonLines):
        def close(self, outcome):
            outcomes.append(outcome)
            if self.path:
                raise OSError("cannot close")

    trackers = [Closing(), Closing(tmp_path / "other.jsonl")]
    with pytest.raises(OSError, match="cannot close"), fei.Session(tmp_path, trackers=trackers) as session:
        session.log("x", np.float32(0.5))
        session.log("x", 2, step=10)
        session.logger.info("halfway")
        raise KeyError
    expected = [{"step": 1, "key": "x", "value": 0.5}, {"step": 10, "key": "x", "value": 2}]
    assert logged(tmp_path / "log.jsonl") == logged(tmp_path / "tracked.jsonl") == expected
    assert outcomes == ["failed"] * 2 and not session.logger.handlers
    assert "halfway" in (tmp_path / "messages.log").read_text()
    with pytest.raises(fei.FeiError, match="not open"):
        session.log("x", 1)
    with fei.Session(tmp_path, resume=True):
        assert logged(tmp_path / "log.1.jsonl") == expected


def test_use_is_exclusive_and_released_by_errors(tmp_path):
    def count(name):
        for _ in range(50):
            with pytest.raises(KeyError), session.use(name) as owned:
                bias = owned.get_params()["fc.bias"]
                session.log("count", bias[0])  # a write, during which other threads run
                owned.set_params({"fc.bias": bias + 1})
                raise KeyError

    with fei.Session(tmp_path, sharing()) as session, ThreadPoolExecutor(4) as pool:
        session["a"].set_params({"fc.bias": np.zeros(2)})
        list(pool.map(count, list(session) * 2))
    assert [line["value"] for line in logged(tmp_path / "log.jsonl")] == list(range(200))


def test_threads_that_wait_for_each_other_get_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("fei.train.session._OUT_OF_ORDER_SECONDS", 0.01)
    both_hold_one = threading.Barrier(2, timeout=20)

    def cross(first, second):
        with session.use(first):
            both_hold_one.wait()
            with session.use(second, first):
                session.save()

    with fei.Session(tmp_path, {"a": module(), "b": module()}) as session, ThreadPoolExecutor(2) as pool:
        errors = [future.exception(20) for future in (pool.submit(cross, "a", "b"), pool.submit(cross, "b", "a"))]
    assert {type(error) for error in errors} == {type(None), fei.errors.BadArgument}


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_nested_block_waits_for_a_busy_module_in_either_order(names, tmp_path, monkeypatch):
    monkeypatch.setattr("fei.train.session._OUT_OF_ORDER_SECONDS", 0.001)

    def nest(outer, inner):
        with session.use(outer), session.use(inner) as locked:
            return locked

    with fei.Session(tmp_path, {"a": module(), "b": module()}) as session, ThreadPoolExecutor(1) as pool:
        with session.use(names[1]) as busy:
            future = pool.submit(nest, *names)
            with pytest.raises(TimeoutError):
                future.result(0.1)
        assert future.result(20) is busy

"""Keeps a forked child from waiting for threads that only its parent has."""

import contextlib
import ctypes
import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_owners: "weakref.WeakSet[ThreadOwner]" = weakref.WeakSet()
_registering = threading.RLock()
_during_fork = contextlib.ExitStack()
_kept: list[dict[str, Any]] = []


def lock() -> threading.RLock:
    """A reentrant lock. A forked child finds it free, unless the thread that forked holds it."""
    with _registering:
        _locks.add(made := threading.RLock())
    return made


class ThreadOwner:
    """Base of an object whose attributes own native threads, as ONNX Runtime's sessions do.

    A fork waits until `busy` is free, so that no native lock is copied while held. In the child `is_inherited` is true,
    and the attributes' values are never freed, since their destructors would join threads that do not exist there.
    """

    def __init__(self) -> None:
        self.busy, self.is_inherited = threading.RLock(), False
        with _registering:
            _owners.add(self)


def _before_fork() -> None:
    _registering.acquire()
    _during_fork.callback(_registering.release)
    _during_fork.callback(_kept.clear)
    # The references are taken now, because the child frees other threads' frames before it runs any hook.
    for owner in list(_owners):
        _during_fork.enter_context(owner.busy)
        _kept.append({**vars(owner), "owner": owner})


def _in_child() -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept.copy()))  # a module's global would be freed at exit
    for owner in _owners:
        owner.is_inherited = True
    for inherited in _locks:
        if inherited.acquire(blocking=False):
            inherited.release()
        else:
            inherited._at_fork_reinit()  # as `logging` does. Python has no public way.
    _in_parent()


def _in_parent() -> None:
    _during_fork.pop_all().close()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)

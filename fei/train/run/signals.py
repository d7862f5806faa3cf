"""Defers Ctrl-C and SIGTERM until the training loop is between two steps."""

import os
import signal
import threading
from types import FrameType
from typing import Any, NoReturn, Self

# Windows cannot catch SIGTERM from another process. Its polite request to end is Ctrl-Break.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


class DeferredSignals:
    """A context manager that records SIGINT and SIGTERM, and delivers them on exit.

    `pending` is the signal that has arrived, or 0. A second Ctrl-C takes effect at once.
    """

    def __init__(self) -> None:
        self.pending = 0
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python allows handlers nowhere else
            self._previous = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.pending and error_type is None:
            self._deliver(self.pending, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process and number == signal.SIGTERM:
            # A dataset's forked worker inherits this handler, and its pool waits for SIGTERM to end it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # A scheduler may send SIGTERM more than once, which must not interrupt the checkpoint.
        if self.pending and number == signal.SIGINT:
            self._deliver(number, frame)
        self.pending = number

    def _deliver(self, number: int, frame: FrameType | None) -> NoReturn:
        if callable(handler := self._previous.get(number)):
            handler(number, frame)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

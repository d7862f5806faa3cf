"""Prefetching in a background thread, so that loading overlaps with training."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from fei.errors import DataError

T = TypeVar("T")
Results = SimpleQueue[tuple[Any, BaseException | None]]


class PrefetchIterator(Iterator[T]):
    """An iterator that buffers items and errors in order. Its thread stops when it is closed or dropped."""

    def __init__(self, items: Iterable[T], ahead: int) -> None:
        self._requests: SimpleQueue[None] = SimpleQueue()
        self._results: Results = SimpleQueue()
        for _ in range(ahead):
            self._requests.put(None)
        # The thread must not refer to `self`, or an abandoned iterator would never be collected.
        stopped = threading.Event()
        arguments = (iter(items), self._requests, self._results, stopped)
        self._thread = threading.Thread(target=_worker, args=arguments, name="fei-prefetch", daemon=True)
        self._stop = weakref.finalize(self, _stop, self._thread, self._requests, stopped)

    def start(self) -> Self:
        """Start the background thread, if the first `next` has not done so."""
        if self._thread.ident is None:
            self._process = os.getpid()
            self._thread.start()
        return self

    def __next__(self) -> T:
        if not self._stop.alive:
            raise StopIteration
        self.start()
        if self._process != os.getpid():
            raise DataError("a thread of the parent process reads these batches. Iterate over the dataset anew.")
        item, error = self._results.get()
        if error is not None:
            self.close()
            raise error
        self._requests.put(None)
        return item  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop the background thread."""
        self._stop()


def map_in_threads(function: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """Call a function on each item, in parallel. The results, and the first error, are those of a plain loop.

    Unlike a `ThreadPoolExecutor`, this leaves no threads for a fork to lose, and no queued work to finish at exit.
    """
    count = min(threads, len(items))
    shares = [PrefetchIterator(map(function, items[first::count]), len(items)).start() for first in range(count)]
    try:
        return [next(shares[index % count]) for index in range(len(items))]
    finally:
        for share in shares:
            share.close()


def _worker(items: Iterator[Any], requests: SimpleQueue[None], results: Results, stopped: threading.Event) -> None:
    try:
        while True:
            requests.get()
            if stopped.is_set():
                raise StopIteration
            results.put((next(items), None))
    except BaseException as error:  # This includes StopIteration, which marks the end.
        results.put((None, error))


def _stop(thread: threading.Thread, requests: SimpleQueue[None], stopped: threading.Event) -> None:
    stopped.set()
    requests.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(timeout=1)  # Do not wait indefinitely for a blocked source.

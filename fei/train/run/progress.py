"""Shows training as it goes: a bar on a terminal, and one plain line for each epoch anywhere."""

import contextlib
import operator
import time
from collections.abc import Callable, Iterator, Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from fei.terminal_text import encodable, printable

_REFRESH_SECONDS = 0.1


def _pairs(scores: Mapping[str, float]) -> list[str]:
    """Trailing zeros are kept, so that the epochs line up."""
    return [f"{printable(name)} {value:#.4g}".removesuffix(".") for name, value in scores.items()]


def _length(dataset: object) -> int | None:
    try:
        return operator.length_hint(dataset) or None
    except NotImplementedError:  # how some streams say that they have no length
        return None


class Display:
    """Prints nothing unless `enabled`."""

    def __init__(self, epochs: int, enabled: bool) -> None:
        self.epochs = epochs
        self._wraps = False
        self.console = Console(quiet=not enabled, highlight=False, markup=False, emoji=False, soft_wrap=True)

    @contextlib.contextmanager
    def bar(
        self, epoch: int, dataset: object, done: int, scores: Callable[[], Mapping[str, float]]
    ) -> Iterator[Callable[[], None]]:
        """Gives a function to call after each batch."""
        if self.console.quiet or not (self.console.is_terminal or self.console.is_jupyter):
            yield lambda: None
            return
        cropped = Column(no_wrap=True, overflow="crop")  # the default's ellipsis is not in every encoding
        columns = (
            TextColumn(f"epoch {epoch}/{self.epochs}", table_column=cropped),
            BarColumn(),
            MofNCompleteColumn(table_column=cropped),
            TimeRemainingColumn(table_column=cropped),
            TextColumn("{task.fields[scores]}", markup=False, table_column=cropped),
        )
        # Drawing from the training thread, and seldom, keeps a second thread from competing for the cores.
        with Progress(*columns, console=self.console, transient=True, auto_refresh=False) as progress:
            task = progress.add_task("", total=_length(dataset), completed=done, scores="")
            shown = time.monotonic()

            def advance() -> None:
                nonlocal done, shown
                done += 1
                if time.monotonic() - shown > _REFRESH_SECONDS:
                    text = encodable("  ".join(_pairs(scores())), self.console.encoding)
                    progress.update(task, completed=done, scores=text, refresh=True)
                    shown = time.monotonic()

            yield advance

    def epoch_done(self, record: Mapping[str, float], seconds: float) -> None:
        """One line that stays, or on a narrow screen one for training and one for validation."""
        title, took = f"epoch {record['epoch']}/{self.epochs}", f"{seconds:.1f}s"
        train = _pairs({name: x for name, x in record.items() if name != "epoch" and not name.startswith("val_")})
        val = _pairs({name: x for name, x in record.items() if name.startswith("val_")})
        line = "  ".join([title, *train, *val, took])
        # Once wrapped, always wrapped. A log keeps one line, which suits grep.
        self._wraps |= self.console.is_terminal and len(line) > self.console.width
        if self._wraps and val:
            below = [each.rjust(len(above)) for each, above in zip(val, train, strict=False)] + val[len(train) :]
            line = "  ".join([title, *train]) + "\n" + "  ".join([" " * len(title), *below, took])
        self.say(line)

    def say(self, message: str) -> None:
        """Any line that stays."""
        self.console.print(encodable(printable(message), self.console.encoding))

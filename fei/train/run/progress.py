"""Progress output: a bar on a terminal, and one plain line per epoch anywhere."""

import contextlib
import operator
import time
from collections.abc import Callable, Iterator, Mapping

from fei.terminal_text import encodable, printable

_REFRESH_SECONDS = 0.1


def _format_scores(scores: Mapping[str, float]) -> list[str]:
    """Formats each name and value. Trailing zeros are kept, so that the epochs' lines align."""
    return [f"{printable(name)} {value:#.4g}".removesuffix(".") for name, value in scores.items()]


def _length(dataset: object) -> int | None:
    try:
        return operator.length_hint(dataset) or None
    except NotImplementedError:  # raised by some streams that have no length
        return None


class ProgressDisplay:
    """The console output of a run. It prints nothing unless `enabled`."""

    def __init__(self, epochs: int, enabled: bool) -> None:
        from rich.console import Console  # slow to import, and not needed for inference

        self.epochs, self._wraps = epochs, False
        self.console = Console(quiet=not enabled, highlight=False, markup=False, emoji=False, soft_wrap=True)

    @contextlib.contextmanager
    def bar(
        self, title: str, dataset: object, completed: int, scores: Callable[[], Mapping[str, float]]
    ) -> Iterator[Callable[[], None]]:
        """Shows a bar, and yields a function to call after each batch."""
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
        from rich.table import Column

        if self.console.quiet or not (self.console.is_terminal or self.console.is_jupyter):
            yield lambda: None
            return
        cropped = Column(no_wrap=True, overflow="crop")  # the default's ellipsis is not in every encoding
        columns = (
            TextColumn(title, table_column=cropped),
            BarColumn(),
            MofNCompleteColumn(table_column=cropped),
            TimeRemainingColumn(table_column=cropped),
            TextColumn("{task.fields[scores]}", markup=False, table_column=cropped),
        )
        # The training thread redraws the bar, because rich's refresh thread would compete for the cores.
        with Progress(*columns, console=self.console, transient=True, auto_refresh=False) as progress:
            task = progress.add_task("", total=_length(dataset), completed=completed, scores="")
            shown = time.monotonic()

            def advance() -> None:
                nonlocal completed, shown
                completed += 1
                if time.monotonic() - shown > _REFRESH_SECONDS:
                    text = encodable("  ".join(_format_scores(scores())), self.console.encoding)
                    progress.update(task, completed=completed, scores=text, refresh=True)
                    shown = time.monotonic()

            yield advance

    def epoch_done(self, record: Mapping[str, float], seconds: float) -> None:
        """Prints an epoch's line, or on a narrow terminal one for training and one for validation."""
        title, elapsed = f"epoch {record['epoch']}/{self.epochs}", f"{seconds:.1f}s"
        train = _format_scores({key: x for key, x in record.items() if key != "epoch" and not key.startswith("val_")})
        val = _format_scores({name: x for name, x in record.items() if name.startswith("val_")})
        line = "  ".join([title, *train, *val, elapsed])
        # After one line wraps, all later ones do. Redirected output never wraps, which suits grep.
        self._wraps |= self.console.is_terminal and len(line) > self.console.width
        if self._wraps and val:
            below = [cell.rjust(len(above)) for cell, above in zip(val, train, strict=False)] + val[len(train) :]
            line = "  ".join([title, *train]) + "\n" + "  ".join([" " * len(title), *below, elapsed])
        self.message(line)

    def message(self, text: str) -> None:
        """Prints a line that stays above the bar."""
        self.console.print(encodable(printable(text), self.console.encoding))

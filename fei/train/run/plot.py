"""Plots curves and residuals as SVG. Curves are drawn after every epoch, so this uses no plotting library."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.terminal_text import printable

Floats = NDArray[np.float64]

_WIDTH, _HEIGHT, _PER_ROW = 420, 280, 3  # of a panel
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 400, 44, 232  # its plot area
_COLOURS = {"train": "#2a6fbb", "val": "#e07b1a", "": "#4b5563"}  # colour-blind safe
_MAX_DOTS = 30
_LARGEST, _SMALLEST = 1e300, 1e-300  # so that the span of an axis, and its inverse, stay finite


@dataclass
class _Axis:
    """A linear scale from the data range [low, high] to the pixels [start, end], with ticks at multiples of `step`."""

    low: float
    high: float
    step: float
    start: int
    end: int

    @classmethod
    def for_scores(cls, values: Floats) -> "_Axis":
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
        if high - low < max(abs(high) * 1e-5, _SMALLEST):  # the tick labels would all be equal
            margin = abs(high) / 10 if abs(high) > _SMALLEST else 1
            low, high = low - margin, high + margin
        step = _round_step(high - low)
        return cls(math.floor(low / step) * step, math.ceil(high / step) * step, step, _BOTTOM, _TOP)

    @classmethod
    def for_epochs(cls, epochs: Floats) -> "_Axis":
        low, high = float(epochs.min()), float(epochs.max())
        margin = (high - low) / 40 or 0.5
        return cls(low - margin, high + margin, max(1, _round_step(high - low or 1)), _LEFT, _RIGHT)

    def to_pixels(self, values: Any) -> Any:
        return self.start + (values - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self) -> Iterator[tuple[float, str]]:
        for count in range(math.ceil(self.low / self.step - 1e-6), math.floor(self.high / self.step + 1e-6) + 1):
            yield self.to_pixels(count * self.step), f"{count * self.step:.7g}"


def _round_step(span: float) -> float:
    """The tick spacing, 1, 2 or 5 times a power of ten, that divides `span` into about five parts."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * 6.001 >= span)


def draw(epochs: Floats, columns: Mapping[str, Floats]) -> str:
    """Returns an SVG with one panel per metric, holding both `train_<name>` and `val_<name>`. NaN leaves a gap."""
    panels: dict[str, dict[str, Floats]] = {}
    for name, values in columns.items():
        split, _, score = name.partition("_")
        split, score = (split, score) if split in ("train", "val") and score else ("", name)
        panels.setdefault(score, {})[split] = np.where(np.abs(values) < _LARGEST, values, np.nan)
    rows = max(1, math.ceil(len(panels) / _PER_ROW))
    panel_columns = max(1, math.ceil(len(panels) / rows))
    width, height = panel_columns * _WIDTH, rows * _HEIGHT
    parts = _canvas(width, height)
    for index, (score, lines) in enumerate(panels.items()):
        transform = f"translate({index % panel_columns * _WIDTH} {index // panel_columns * _HEIGHT})"
        parts += [f'<g transform="{transform}">', *_panel(score, epochs, lines), "</g>"]
    if not panels:
        parts.append(_text(width / 2, height / 2, "no scores yet", "middle"))
    return "\n".join([*parts, "</svg>\n"])


def residuals(name: str, predictions: Floats, errors: Floats) -> str:
    """Returns an SVG of the residuals `errors` of the label `name` against its predictions."""
    x_axis, y_axis = (
        replace(_Axis.for_scores(predictions), start=_LEFT, end=_RIGHT),
        _Axis.for_scores(np.append(errors, 0)),
    )
    parts = [*_canvas(_WIDTH, _HEIGHT), *_frame(f"residuals of {name}", x_axis, y_axis, "prediction")]
    parts.append(f'<path d="M{_LEFT} {y_axis.to_pixels(0):.1f}H{_RIGHT}" stroke="{_COLOURS[""]}"/>')
    parts.append(f'<g fill="{_COLOURS["train"]}" fill-opacity="0.45">')
    points = zip(x_axis.to_pixels(predictions), y_axis.to_pixels(errors), strict=True)
    return "\n".join([*parts, *(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2"/>' for x, y in points), "</g></svg>\n"])


def _canvas(width: int, height: int) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="11" fill="#4b5563">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]


def _frame(title: str, x_axis: _Axis, y_axis: _Axis, x_name: str) -> Iterator[str]:
    name = printable(title)
    short = name if len(name) <= 26 else f"{name[:25]}…"
    yield f"<title>{escape(name)}</title>"
    yield f'<text x="{_LEFT}" y="28" font-size="14" font-weight="bold" fill="#111827">{escape(short)}</text>'
    for y, label in y_axis.ticks():
        yield f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#e5e7eb"/>' + _text(_LEFT - 8, y + 4, label, "end")
    for x, label in x_axis.ticks():
        yield f'<path d="M{x:.1f} {_BOTTOM}v4" stroke="#9ca3af"/>' + _text(x, _BOTTOM + 17, label, "middle")
    yield f'<path d="M{_LEFT} {_BOTTOM}H{_RIGHT}" stroke="#9ca3af"/>'
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 35, x_name, "middle")


def _panel(score: str, epochs: Floats, lines: Mapping[str, Floats]) -> Iterator[str]:
    values = np.concatenate(list(lines.values()))
    x_axis, y_axis = _Axis.for_epochs(epochs), _Axis.for_scores(values[~np.isnan(values)])
    yield from _frame(score, x_axis, y_axis, "epoch")
    for index, split in enumerate(reversed([split for split in lines if split])):
        x = _RIGHT - 36 - 56 * index
        yield f'<path d="M{x} 24h14" stroke="{_COLOURS[split]}" stroke-width="3"/>' + _text(x + 18, 28, split, "start")
    for split, line in lines.items():
        yield from _curve(x_axis.to_pixels(epochs), y_axis.to_pixels(line), _COLOURS[split])


def _curve(xs: Floats, ys: Floats, colour: str) -> Iterator[str]:
    known = ~np.isnan(ys)
    points = np.stack([xs, ys], axis=1)[known]
    for piece in np.split(points, np.flatnonzero(np.diff(np.flatnonzero(known)) > 1) + 1):
        if len(piece) > 1:
            style = f'fill="none" stroke="{colour}" stroke-width="1.8" stroke-linejoin="round"'
            yield f'<polyline points="{_format_points(piece.ravel().tolist())}" {style}/>'
        if len(piece) == 1 or len(xs) <= _MAX_DOTS:
            yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"/>' for x, y in piece.tolist())


def _format_points(numbers: Sequence[float]) -> str:
    """Formats a flat list of coordinates. One format call is several times faster than one per point."""
    return " ".join(["%.1f,%.1f"] * (len(numbers) // 2)) % tuple(numbers)


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'

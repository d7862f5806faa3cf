"""The report's HTML. Every text passes through `_text`, and the page's policy forbids scripts and requests."""

import base64
import html
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fei.cli.evaluation.figures import Figures
from fei.cli.evaluation.importance import Importance
from fei.cli.evaluation.mistakes import Mistake
from fei.cli.evaluation.predictions import Predictions
from fei.cli.evaluation.result import Evaluation
from fei.cli.evaluation.tables import Table, number, shorten
from fei.cli.terminal import pluralize
from fei.terminal_text import printable
from fei.train.run import plot
from fei.train.run.history import History

_MAX_POINTS, _MAX_PLOTS, _MAX_COLUMNS = 1000, 6, 50
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111827; background: white; max-width: 66rem; margin: auto;
  padding: 1rem 1rem 4rem; }
h1, p, figcaption { overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin-bottom: 0; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #e5e7eb; }
h3 { font-size: 1rem; margin: 1.4rem 0 .3rem; }
p { color: #4b5563; margin: .5rem 0; }
.finding { color: inherit; background: #fff7ed; border-left: 4px solid #e07b1a; padding: .5rem .8rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #e5e7eb; }
th { font-weight: 600; }
tr > :first-child, .rows th, .rows td { text-align: left; }
.rows td, .rows th { vertical-align: top; }
td.long { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 16rem; }
.bar { width: min(14rem, 18vw); }
.bar div { height: .8rem; background: #2a6fbb; }
.plots, .pictures { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(20rem, 100%), 1fr)); }
.plots svg { width: 100%; height: auto; }
.pictures { grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr)); }
.pictures img { width: 8rem; height: 8rem; object-fit: contain; image-rendering: pixelated; }
figure { margin: 0; font-size: .85rem; }
.drawing { max-width: 100%; }
pre { background: #f3f4f6; padding: .8rem; font-size: .85rem; white-space: pre-wrap; overflow-wrap: anywhere; }
@media (max-width: 30rem) { table { font-size: .75rem; } th, td { padding: .25rem .3rem; } }
"""


def page(title: str, parts: Iterable[str]) -> str:
    """The whole document, given the HTML of its sections."""
    head = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{element('title', title)}<style>{_STYLE}</style></head><body>",
    ]
    return "\n".join([*head, element("h1", title), *parts, "</body></html>\n"])


def _text(text: str) -> str:
    return html.escape(printable(text))


def element(tag: str, text: str, attributes: str = "") -> str:
    """An element that holds only text."""
    return f"<{f'{tag} {attributes}'.strip()}>{_text(text)}</{tag}>"


def image(content: bytes, kind: str, description: str, attributes: str = "") -> str:
    """An embedded picture. As an `img`, an SVG can neither run nor restyle the page."""
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img src="{source}" alt="{_text(description)}" {attributes}>'


def _table(header: Sequence[str], rows: Iterable[Iterable[str]], style: str = "") -> str:
    """A table that scrolls sideways. The header is text, and the rows are cells of HTML."""
    lines = [[element("th", name) for name in header], *rows]
    body = "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in lines)
    return f'<div class="scroll {style}"><table>{body}</table></div>'


def _figures(table: Table, is_matrix: bool = False) -> str:
    header, *rows = table.rows
    cells = [[element("th", row[0]), *(element("td", cell) for cell in row[1:])] for row in rows]
    for index, row in enumerate(rows if is_matrix else ()):  # shaded by its share of the label's rows
        counts = [int(cell.replace(",", "")) for cell in row[1:]]
        for column, count in enumerate(counts):
            colour = f"{'42 111 187' if column == index else '224 123 26'} / {0.6 * count / (sum(counts) or 1):.2f}"
            cells[index][column + 1] = element("td", row[column + 1], f'style="background: rgb({colour})"')
    return (element("h3", table.title) if table.title else "") + _table(header, cells)


def scores(evaluation: Evaluation) -> Iterator[str]:
    """The findings, and the tables that `fei eval` prints."""
    figures, found = evaluation.figures, evaluation.predictions
    yield from (element("p", finding, 'class="finding"') for finding in figures.findings)
    yield element("h2", "Scores") + _figures(figures.score_table) + element("p", figures.baseline)
    yield from map(_figures, figures.tables)
    if figures.matrix:
        yield _figures(figures.matrix, is_matrix=not figures.matrix.rows[0][0])
    if found and found.kind == "numbers":
        yield f'<div class="plots">{"".join(_residual_plots(found))}</div>'
        if len(found.values) > _MAX_POINTS:
            yield element("p", f"The plot shows a random {_MAX_POINTS:,} of the rows.")


def saved_scores(values: Mapping[str, float]) -> Iterator[str]:
    """The scores in a checkpoint, which have no baseline."""
    yield element("h2", "Scores") + _figures(Figures({name: (x, None) for name, x in values.items()}).score_table)


def _residual_plots(found: Predictions) -> Iterator[str]:
    rows = np.random.default_rng(0).permutation(len(found.values))[:_MAX_POINTS]
    for index, name in enumerate(found.names[:_MAX_PLOTS]):
        predicted = found.values[rows, index]
        yield plot.residuals(name, predicted, found.labels[rows, index] - predicted)


def curves(history: History) -> Iterator[str]:
    """A plot for each metric, so that they wrap on a narrow screen."""
    epochs, columns = history._curves()
    panels: dict[str, dict[str, plot.Floats]] = {}
    for name, values in columns.items():
        panels.setdefault(name.removeprefix("train_").removeprefix("val_"), {})[name] = values
    yield element("h2", "Curves")
    yield f'<div class="plots">{"".join(plot.draw(epochs, lines) for lines in panels.values())}</div>'


def mistakes(worst: Sequence[Mistake]) -> Iterator[str]:
    """The mistakes, as pictures or as a table."""
    yield element("h2", "Worst mistakes")
    if not worst:
        yield element("p", "Every row is right.")
    elif worst[0].picture:
        yield '<div class="pictures">'
        for row in worst:
            caption = f"label {element('b', row.label)}<br>predicted {element('b', row.prediction)}"
            picture = image(row.picture or b"", "png", row.place)
            yield f"<figure>{picture}<figcaption>{caption}<br>{_text(row.place)}</figcaption></figure>"
        yield "</div>"
    else:
        header = ["", "label", "predicted", *(shorten(name, 40) for name, _ in worst[0].cells)]
        texts = [[row.place, row.label, row.prediction, *(text for _, text in row.cells)] for row in worst]
        rows = [[element("td", text, 'class="long"' * (len(text) > 40)) for text in row] for row in texts]
        yield _table(header, rows, "rows")


def importance(found: Importance) -> Iterator[str]:
    """The columns by their permutation importance, with bars."""
    yield element("h2", "Importance of the columns")
    method = f"The rise in the loss, from {number(found.loss)}, when one column is shuffled"
    caveat = "Columns that repeat each other share their importance."
    yield element("p", f"{method} among {pluralize(found.rows, 'row')}. {caveat}")
    largest, rows = max((float(np.mean(rises)) for rises in found.rises.values()), default=0), []
    for name, rises in list(found.rises.items())[:_MAX_COLUMNS]:
        mean = float(np.mean(rises))
        bar = f'<td class="bar"><div style="width: {mean / largest if mean > 0 else 0:.1%}"></div></td>'
        spread = number(float(np.std(rises, ddof=1)) if len(rises) > 1 else None, 2)
        rows.append([element("th", shorten(name, 40)), bar, element("td", number(mean, 3)), element("td", spread)])
    yield _table(["", "", "rise", "std"], rows)
    if len(found.rises) > _MAX_COLUMNS:
        yield element("p", f"Less important, and not listed: {pluralize(len(found.rises) - _MAX_COLUMNS, 'column')}.")
    if found.skipped:
        yield element("p", f"The time limit left the last {pluralize(found.skipped, 'column')} unmeasured.")

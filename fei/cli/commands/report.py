"""`fei report`: writes one HTML page about a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from fei import viz
from fei.cli.evaluation import page
from fei.cli.evaluation.importance import permutation_importance
from fei.cli.evaluation.labelled_data import labelled_data
from fei.cli.evaluation.mistakes import worst_mistakes
from fei.cli.evaluation.result import Evaluation
from fei.cli.model_loading import find_checkpoint, graph_arguments, held_out_checkpoint, load_trained, run_config
from fei.cli.options import Best, Labelled, TableOptions, check_output_path, destination
from fei.cli.terminal import command, echo, note
from fei.config.saved_run import CONFIG, saved_model
from fei.errors import BackendError, BadArgument
from fei.filesystem import write_text
from fei.formats.checkpoint import read as read_checkpoint
from fei.train.run.history import History
from fei.train.run.run_dir import METRICS


def report(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or a checkpoint in it.")],
    file: Labelled = None,
    options: TableOptions = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="The file to write. By default DIR/report.html.")
    ] = None,
    best: Best = False,
) -> None:
    """Write one HTML page that shows what a run's model does.

    It has the scores, curves, worst mistakes, importance of a table's columns, drawing and config.
    A run from Python names no data, so give it a FILE.
    """
    chosen = find_checkpoint(run, best)
    folder, config = chosen.parent, run_config(chosen)
    if not (folder / METRICS).exists():
        raise BadArgument(f"{run} is not a run with {METRICS}. Give the folder of `fei train`, or a `run_dir`.")
    checkpoint, out = held_out_checkpoint(chosen) if file is None else chosen, out or folder / "report.html"
    check_output_path(out, [*filter(None, [config, file]), *folder.glob("*.fei"), *folder.glob("*.jsonl")])
    drawing = list(_drawing(checkpoint))  # first, so that the weights are not in memory twice
    curves = page.curves(History.read(folder))
    if config is None and file is None:
        advice = f"For scores by class or residuals, and the worst mistakes: {command('report', run, 'FILE')}"
        note(subject := f"The run has no {CONFIG} that names its data, so these are its saved scores. {advice}")
        scores = read_checkpoint(checkpoint).document["scores"]
        parts = [*page.saved_scores(scores), *curves]
    else:
        module = load_trained(checkpoint)
        evaluation = Evaluation.run(module, *labelled_data(module, checkpoint, file, options))
        subject = f"{checkpoint.name} on {evaluation.subject}."
        parts = [*page.scores(evaluation), *curves]
        if evaluation.predictions:
            parts += page.mistakes(worst_mistakes(evaluation, evaluation.predictions))
        if importance := permutation_importance(evaluation):
            parts += page.importance(importance)
    if checkpoint != chosen:
        subject += f" The run's model, {chosen.name}, was then refitted on all rows."
    parts = [page.element("p", subject), *parts, *drawing]
    if config is not None:
        parts += [page.element("h2", "Config"), page.element("pre", config.read_text("utf-8", "replace"))]
    write_text(destination(out), page.page(folder.resolve().name, parts))
    echo(f"wrote {out}")


def _drawing(checkpoint: Path) -> Iterator[str]:
    yield page.element("h2", "Model")
    try:
        svg = viz.draw(**graph_arguments(saved_model(checkpoint)[0])).pipe("svg")
    except BackendError as error:
        note(message := f"The report has no drawing. {error.message}")
        yield page.element("p", message)
    else:
        yield page.image(svg, "svg+xml", "The model's graph", 'class="drawing"')

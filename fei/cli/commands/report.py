"""`fei report`: writes one HTML page about a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from fei import viz
from fei.cli.evaluation import page
from fei.cli.evaluation.importance import permutation_importance
from fei.cli.evaluation.mistakes import worst_mistakes
from fei.cli.evaluation.result import Evaluation, run_data
from fei.cli.model_loading import find_run, graph_arguments, held_out_checkpoint, load_trained
from fei.cli.options import Best, check_output_path, destination
from fei.cli.terminal import echo, note
from fei.config.saved_run import saved_model
from fei.errors import BackendError
from fei.filesystem import write_text
from fei.train.run.history import History


def report(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or a checkpoint in it.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="The file to write. By default DIR/report.html.")
    ] = None,
    best: Best = False,
) -> None:
    """Write one HTML page that shows what a run's model does.

    It has the scores, curves, worst mistakes, importance of a table's columns, drawing and config.
    """
    chosen, config = find_run(run, best)
    checkpoint, folder = held_out_checkpoint(chosen), config.parent
    out = out or folder / "report.html"
    check_output_path(out, [config, *folder.glob("*.fei"), *folder.glob("*.jsonl")])
    drawing = list(_drawing(checkpoint))  # first, so that the weights are not in memory twice
    module = load_trained(checkpoint)
    dataset, source, data = run_data(module, config)
    evaluation = Evaluation.run(module, dataset, source, data.metrics, data.train)

    subject = f"{checkpoint.name} on {evaluation.subject}."
    if checkpoint != chosen:
        subject += f" The run's model, {chosen.name}, was then refitted on all rows."
    parts = [page.element("p", subject), *page.scores(evaluation), *page.curves(History.read(folder))]
    if evaluation.predictions:
        parts += page.mistakes(worst_mistakes(evaluation, evaluation.predictions))
    if importance := permutation_importance(evaluation):
        parts += page.importance(importance)
    parts += [*drawing, page.element("h2", "Config"), page.element("pre", config.read_text("utf-8", "replace"))]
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

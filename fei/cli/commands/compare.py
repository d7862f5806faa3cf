"""`fei compare`: tabulates the scores of runs, and the settings in which they differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from fei.cli.evaluation.tables import Table, number
from fei.cli.model_loading import find_checkpoint, held_out_checkpoint, run_config
from fei.cli.options import Best
from fei.cli.settings import differing_keys, format_setting, settings_of
from fei.cli.terminal import echo, format_names
from fei.config.loader import read_config
from fei.config.saved_run import CONFIG
from fei.errors import BadArgument
from fei.formats import checkpoint
from fei.train.run.history import History
from fei.train.run.run_dir import METRICS

# Arguments of a source that change how its rows are prepared, and not which rows there are.
_PREPARATION = {
    *("columns", "ignore", "categorical", "standardize", "scaling", "unknown", "tokenizer", "max_length"),
    *("merge_spellings", "dates", "day_first", "max_categories"),
    *("size", "resize", "channels", "interpolation", "crop_rounding", "mean", "std", "batch_size", "shuffle"),
}


@dataclass(frozen=True)
class _Run:
    name: str
    epochs: int
    scores: dict[str, float]
    settings: dict[str, Any]  # by the dotted key of an override
    columns: object  # a table's fitted statistics


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The runs' folders, or checkpoints in them.")],
    best: Best = False,
) -> None:
    """Tabulate the scores of runs, and the settings in which they differ."""
    found = [_read(path, best) for path in runs]
    names = list({name: None for run in found for name in run.scores})
    names.sort(key=lambda name: not name.startswith("val_"))
    rows = [[run.name, *(number(run.scores.get(name)) for name in names), str(run.epochs)] for run in found]
    echo(str(Table("Scores", [["", *names, "epochs"], *rows])))
    if keys := differing_keys([run.settings for run in found]):
        rows = [[key, *(format_setting(run.settings, key) for run in found)] for key in keys]
        echo(f"\n{Table('Settings that differ', [['', *(run.name for run in found)], *rows])}")
    elif len(found) > 1:
        echo("\nThe settings are the same.")
    for caveat in _caveats(found, keys):
        echo(f"\n{caveat}")


def _read(path: Path, best: bool) -> _Run:
    file = find_checkpoint(path, best)
    if (config := run_config(file)) is None:
        raise BadArgument(f"{path} is not a run with {CONFIG} and {METRICS}. Give the folder that `fei train` wrote.")
    document = checkpoint.read(held_out_checkpoint(file)).document
    settings = {"train.seed": 0} | settings_of(read_config(config))
    columns = (document["preprocessing"] or {}).get("columns")
    return _Run(str(path), len(History.read(config.parent)), document["scores"], settings, columns)


def _scored_data(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide which rows a run is scored on."""
    sources = ["data.val"]
    if isinstance(settings.get("data.val"), float):
        sources += ["data.train", "data.stratify", "train.seed"]
    elif not any(key.startswith("data.val") for key in settings):
        sources += ["data.train"]
    chosen = {key: value for key, value in settings.items() if key.startswith(tuple(sources)) and value is not False}
    return {key: value for key, value in chosen.items() if _PREPARATION.isdisjoint(key.split(".")[3:4])}


def _caveats(runs: Sequence[_Run], differing: Sequence[str]) -> Iterator[str]:
    if keys := differing_keys([_scored_data(run.settings) for run in runs]):
        causes = format_names([key for key in keys if key in differing])
        yield f"The runs were scored on different data, since they differ in {causes}. Use `fei eval` on one file."
    elif not any(key.startswith(("data.train", "train.seed")) for key in differing) and any(
        run.columns != runs[0].columns for run in runs
    ):
        yield "The table changed between these runs, so they may have been scored on different data."
    if any(key.startswith("model.loss") for key in differing):
        yield "The runs differ in model.loss, so their losses cannot be compared."

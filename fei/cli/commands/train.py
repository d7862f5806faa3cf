"""`fei train`: trains from a config, in a new or resumed run folder."""

import contextlib
import itertools
import re
from pathlib import Path
from typing import Annotated

import typer

from fei.cli.evaluation.predictions import main_answer
from fei.cli.evaluation.result import Evaluation
from fei.cli.model_loading import check_not_data, final_settings, held_out_checkpoint, load_trained
from fei.cli.options import Config, Overrides
from fei.cli.settings import differing_keys, format_setting, settings_of
from fei.cli.terminal import command, echo, note
from fei.config import Experiment, load_config
from fei.config.experiment import CONFIG
from fei.config.loader import read_config
from fei.data.chat_format import predicts_tokens
from fei.errors import BadArgument
from fei.filesystem import write_text
from fei.formats.checkpoint import LATEST, locate
from fei.train.distributed.communicator import init_communicator
from fei.train.run.run_dir import METRICS
from fei.train.state import for_inference

_RUNS = Path("runs")
_ORIGIN = ".origin"  # which config a numbered run came from, since several may share a name


def train(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="DIR", help="The run's folder. By default a new one in runs/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out, or else this config's latest.")
    ] = False,
) -> None:
    """Train the model that a config describes.

    Each epoch is saved. Ctrl-C finishes the step and saves too, so --resume loses nothing.
    """
    overrides = overrides or []
    check_not_data(config)
    world = init_communicator()  # first, so that ranks that cannot reach each other never touch the folder
    with world.abort_on_error():
        out = out or (_latest_folder(config) if resume else None)
        experiment = load_config(config, overrides, resume_from=out if resume else None)
        if world.rank:
            experiment.run(out or _RUNS, resume=resume)  # only rank 0 uses a folder
        else:
            _train(experiment, config, overrides, out, resume)


def _train(experiment: Experiment, config: Path, overrides: list[str], out: Path | None, resume: bool) -> None:
    folder = out or _new_folder(config)
    if resume and not (folder / LATEST).exists():
        note(f"{folder} has no {LATEST} to resume from.")
    elif resume and (folder / CONFIG).exists():
        _note_changes(folder / CONFIG, experiment)
    echo(f"training in {folder}")
    try:
        history = experiment.run(folder, resume=resume)
    except (KeyboardInterrupt, SystemExit):  # Ctrl-C or SIGTERM
        if (folder / LATEST).exists():
            note(f"To go on: {command('train', config, *overrides, '--out', folder, '--resume')}")
        raise
    echo(f"{folder} holds {_final_model(folder, len(history))}, and {METRICS}")
    if experiment.module.updater.average.total:
        echo("The commands use the average of its weights.")
    _show_evaluation(experiment, folder)
    if predicts_tokens(experiment.train.preprocessing):
        echo(f"Next: {command('generate', folder, 'PROMPT')}")
    else:
        echo(f"Next: {command('predict', folder, 'FILE', '-o', 'predictions.csv')}")


def _note_changes(saved: Path, experiment: Experiment) -> None:
    """Name the settings that a resumed run changes, as it does when an override is not repeated."""
    old, new = settings_of(read_config(saved)), settings_of(experiment.config)
    for key in differing_keys([old, new]):
        before, now = (format_setting(settings, key, "not set") for settings in (old, new))
        note(f"The run goes on with another {key}: it was {before}, and is now {now}.")


def _final_model(folder: Path, epochs: int) -> str:
    if not (final := final_settings(locate(folder))):
        return f"the model after epoch {epochs}"
    if final["refit"]:
        return f"a model trained anew on all rows up to the best epoch, {final['epoch']}"
    return f"the model of the best epoch, {final['epoch']} of {epochs}"


def _show_evaluation(experiment: Experiment, folder: Path) -> None:
    """Print what `fei eval` would. This uses no collective, so rank 0 runs it alone."""
    if experiment.val is None or main_answer(experiment.module) is None:
        return
    try:
        module = (
            load_trained(held_out_checkpoint(locate(folder))) if experiment.refit else for_inference(experiment.module)
        )
        evaluation = Evaluation.run(module, experiment.val, "the validation data", experiment.metrics, experiment.train)
    except Exception as error:  # the run is finished and saved, so nothing here may fail it
        note(f"The run is saved, but it could not be evaluated. {type(error).__name__}: {error}")
        return
    if evaluation.predictions:
        echo(f"\nOn {evaluation.subject}\n{evaluation.figures}\n")
        echo(f"For its worst mistakes and more: {command('report', folder)}")


def _latest_folder(config: Path) -> Path | None:
    if config.name == CONFIG and (config.parent / METRICS).exists():  # a run's own copy
        return config.parent
    numbered = {
        int(match[1]): folder
        for folder in _RUNS.glob("*/")
        if (match := re.fullmatch(rf"{re.escape(config.stem)}-([0-9]+)", folder.name)) and _may_be_from(folder, config)
    }
    return numbered[max(numbered)] if numbered else None


def _may_be_from(folder: Path, config: Path) -> bool:
    """Whether a run may have come from this config. A recorded config that no longer exists may have moved here."""
    if not (folder / _ORIGIN).exists():
        return True
    origin = Path((folder / _ORIGIN).read_text("utf-8", "replace"))
    return not origin.exists() or origin.samefile(config)


def _new_folder(config: Path) -> Path:
    """Create the next numbered run folder. `mkdir` is atomic, so concurrent runs get different ones."""
    try:
        _RUNS.mkdir(exist_ok=True)
        # Start above the highest number, so that it marks the latest run even after deletions.
        suffixes = [run.name.removeprefix(f"{config.stem}-") for run in _RUNS.iterdir() if "-" in run.name]
        for number in itertools.count(max((int(text) for text in suffixes if text.isdecimal()), default=0) + 1):
            folder = _RUNS / f"{config.stem}-{number}"
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
    except OSError as error:
        raise BadArgument(f"cannot make a folder in {_RUNS}: {error.strerror}. Choose another with --out.") from None
    write_text(folder / _ORIGIN, str(config.resolve()))
    return folder

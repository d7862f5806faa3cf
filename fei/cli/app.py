"""The Typer application: registers the commands, and maps errors to exit codes."""

import contextlib
import errno
import functools
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import fei
from fei.cli.commands import (
    check,
    compare,
    doctor,
    draw,
    eval,
    export,
    generate,
    predict,
    profile,
    report,
    summary,
    train,
)
from fei.cli.commands.init.command import init
from fei.cli.terminal import COMMAND_LINE, note, print_error
from fei.config.overrides import full_key
from fei.errors import FeiError
from fei.graph.naming import located

INTERRUPTED, CLOSED_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE

_COMMANDS: list[tuple[str, Callable[..., None], str]] = [
    ("init", init, "flowers.csv --label species"),
    ("check", check.check, "flowers.yaml"),
    ("train", train.train, "flowers.yaml train.epochs=3 --out runs/first"),
    ("eval", eval.evaluate, "runs/first test.csv --best"),
    ("report", report.report, "runs/first"),
    ("compare", compare.compare, "runs/first runs/second"),
    ("predict", predict.predict, "runs/first new.csv -o predictions.csv"),
    ("generate", generate.generate, 'runs/chats-1 "How do I reset my router?"'),
    ("summary", summary.summary, "runs/first"),
    ("draw", draw.draw, "flowers.yaml -o net.svg --direction LR"),
    ("export", export.export, "runs/first -o model.onnx"),
    ("profile", profile.profile, "flowers.yaml data.batch_size=256"),
    ("doctor", doctor.doctor, ""),
]
# Typer has no public name for this class, which is click's or its own copy's, by version.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fei {fei.__version__}")
        raise typer.Exit


@app.callback(epilog="Start with: fei init flowers.csv")
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train, draw and use neural networks, with no Python to write."""


def _handle_broken_pipe(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command to exit silently on a closed pipe, as with `| head`. Typer would report a failure."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with located(COMMAND_LINE):  # otherwise errors would point at a line inside Typer
                command(**arguments)
            sys.stdout.flush()
        except (OSError, SystemExit) as error:
            # Rich, which draws the progress display, turns a closed pipe into SystemExit.
            if not _is_closed_pipe(error.__context__ if isinstance(error, SystemExit) else error):
                raise
            _discard_output()
            raise typer.Exit(CLOSED_PIPE) from None

    return run


def _is_closed_pipe(error: BaseException | None) -> bool:
    """Windows reports one as an invalid argument, which is otherwise about a file's name."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (is_invalid and sys.platform == "win32")


def _discard_output() -> None:
    """Redirect stdout to the null device, so that the flush at exit does not fail again."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


for _name, _command, _example in _COMMANDS:
    app.command(_name, epilog=f"Example: fei {_name} {_example}")(_handle_broken_pipe(_command))


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. The code is 1 for an error in the user's input, and 2 for wrong usage."""
    if sys.getfilesystemencoding() == "ascii" and arguments is None and _is_entry_point():
        _restart_in_utf8_mode()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an unencodable name must not abort a run
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_error(f"warning: {message}")
        sys.exit(_run(arguments))


def _is_entry_point() -> bool:
    """Whether this process is `fei` or `python -m fei`, and not a user's script, which must not run twice."""
    return Path(sys.argv[0]).parts[-2:] == ("fei", "__main__.py") or Path(sys.argv[0]).name == "fei"


def _restart_in_utf8_mode() -> NoReturn:
    """Re-execute with `-X utf8`. In the C locale, Python cannot decode non-ASCII arguments or open such paths."""
    os.environ.setdefault("PYTHONIOENCODING", "ascii")  # keeps the terminal's encoding
    os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _run(arguments: Sequence[str] | None) -> int:
    try:
        return int(app(arguments, prog_name="fei", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except _UsageError as error:
        error.show(shown := io.StringIO())
        note(shown.getvalue().rstrip())
        if override := full_key(getattr(error, "option_name", "").lstrip("-").replace("-", "_")):
            note(f"A config's settings are changed as in {override}=VALUE.")
        return 2
    except FeiError as error:
        print_error(f"{type(error).__name__}: {error.message if error.location == COMMAND_LINE else error}")
    except MemoryError as error:
        print_error(f"MemoryError: the model or a batch is too large for this machine. {error}")
    except OSError as error:
        print_error(f"{type(error).__name__}: {error}")
        if error.filename is None:  # a full disk behind the standard output
            _discard_output()
    return 1

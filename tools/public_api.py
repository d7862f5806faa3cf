"""List everything that a release promises to keep: names, signatures, flags, and the settings in stored files.

`python tools/public_api.py > tests/public_api.txt` records additions. No line may change, unless what it allowed
still works.
"""

import enum
import inspect
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import typer

import fei
from fei.cli.app import app
from fei.graph.core import FUNCTIONS, OPS
from fei.init import INITIALIZERS

REGISTRIES = [
    OPS,
    INITIALIZERS,
    fei.optim.OPTIMIZERS,
    fei.optim.SCHEDULES,
    fei.metrics.METRICS,
    fei.callbacks.CALLBACKS,
    fei.trackers.TRACKERS,
    fei.data.SOURCES,
    fei.data.TRANSFORMS,
]
# What fei's own files call on public classes.
INTERNAL = {
    "Emitter": {"emit", "model"},
    "Metric": {"applies_to", "apply_mask", "with_defaults"},
    "Parameter": {"buffer", "checked", "gradient_buffer"},
    "Replica": {"bucket", "cause", "differentiate", "forward", "totals"},
    "Run": {"combined", "resume", "started", "sync_from_rank_0"},
    "Symbol": {"index", "node", "type", "value"},
}


def public_objects() -> Iterator[tuple[str, Any]]:
    """Each name in an `__all__`, and the methods that fei defines on its classes."""
    found = {f"fei.{name}": getattr(fei, name) for name in fei.__all__}
    for prefix, module in list(found.items()):
        if isinstance(module, types.ModuleType):
            found |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    classes = {obj for obj in found.values() if inspect.isclass(obj)}
    for name, obj in sorted(found.items()):
        yield name, obj
        if inspect.isclass(obj):
            own = [base for base in obj.__mro__ if base is obj or base not in classes]
            members = {key for base in own if base.__module__.startswith("fei.") for key in vars(base)}
            inherited = {key for base in obj.__mro__ if base not in own for key in vars(base)}
            for key in sorted(members - inherited - INTERNAL.get(obj.__name__, set())):
                member = getattr(obj, key, None)
                if not key.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                    yield f"{name}.{key}", member


def signature(function: Callable[..., Any]) -> str:
    """Without annotations, whose text differs between versions of Python and NumPy."""
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def lines() -> Iterator[str]:
    """The whole list."""
    for name, obj in public_objects():
        is_made = inspect.isclass(obj) and inspect.isfunction(obj.__init__) and not issubclass(obj, enum.Enum)
        yield name + (signature(obj) if inspect.isroutine(obj) or is_made else "")
    for registry in REGISTRIES:
        for name, constructor in sorted(registry.items()):
            if constructor.__module__.startswith("fei."):
                yield f"{registry.kind} {name}{signature(constructor)}"
    yield from (
        f"layer {name}" for name, constructor in sorted(FUNCTIONS.items()) if constructor.__module__.startswith("fei.")
    )
    commands: Any = typer.main.get_command(app)
    for name, command in sorted(commands.commands.items()):
        for option in command.params:
            yield f"command {name} {'/'.join(option.opts + option.secondary_opts)}{' (required)' * option.required}"


if __name__ == "__main__":
    print(*lines(), sep="\n")

"""Finds the base model that a checkpoint names, and checks that it is the one that was trained on."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fei.errors import CheckpointError, FeiError, warn
from fei.filesystem import PathLike
from fei.formats.base_weights import FROM
from fei.formats.from_onnx import load_onnx
from fei.formats.from_pretrained import load_pretrained
from fei.formats.net import Net

MOVED = "FEI_BASE_MODEL"


def load_base(source: Mapping[str, Any], checksums: Mapping[str, str], moved_to: PathLike | None = None) -> Net:
    """The base model, from `moved_to`, or else from where it was or from the place in `FEI_BASE_MODEL`."""
    problems = []
    for place in [moved_to] if moved_to else filter(None, [source["name"], os.environ.get(MOVED)]):
        try:
            net = _load(source, place)
        except FeiError as error:
            problems.append(error.message)
            continue
        assert net.base is not None
        found = {name: net.base.checksum_of(name) or "" for name in checksums}
        if not (changed := [x for x in found if found[x].split(FROM)[-1] != checksums[x].split(FROM)[-1]]):
            if found != checksums:
                warn(
                    f"{place} is the checkpoint's base model, but this processor or version of fei quantizes it "
                    "differently. Results will differ a little from those of the training run."
                )
            return net
        problems.append(
            f"{place} has changed, or is another model: {len(changed)} of the {len(checksums)} weights differ, "
            f"such as {changed[0]!r:.200}."
        )
    revision = source["options"].get("revision")
    raise CheckpointError(
        f"this checkpoint holds only what was trained, and needs its base model {source['name']}"
        + f" at revision {revision}" * bool(revision)
        + "".join(f"\n  {problem}" for problem in problems)
        + f"\nPut the original back, or say where it is now: set {MOVED}, or pass base= to Module.load."
    )


def _load(source: Mapping[str, Any], place: PathLike) -> Net:
    options = dict(source["options"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when the model was first loaded
        if source["format"] == "onnx":
            return load_onnx(place, **options)
        if Path(place).expanduser().exists():
            options["revision"] = None
        return load_pretrained(place, **options)

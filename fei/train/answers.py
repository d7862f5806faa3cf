"""What a module's outputs mean to its user. `fei predict` and raw exports both answer by it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fei.metrics.output_analysis import OutputInfo, analyze_outputs
from fei.train.state import ModuleState


@dataclass(frozen=True)
class Answer:
    """One output. `preprocessing` is empty unless the output predicts the data's label, whose names it holds."""

    name: str
    info: OutputInfo
    preprocessing: Mapping[str, Any]

    @property
    def classes(self) -> list[str]:
        """The saved names of the classes, if there are any."""
        return [str(name) for name in self.preprocessing.get("classes") or self.preprocessing.get("vocabulary") or ()]

    def kind(self, width: int) -> Literal["multilabel", "multiclass", "numbers"]:
        """What a row of `width` floats holds. One score for two classes counts as a single label of several."""
        info, count = self.info, len(self.classes)
        if info.multilabel or (info.multilabel is None and info.from_logits is False and (width, count) == (1, 2)):
            return "multilabel"
        return "multiclass" if info.multilabel is False or 1 < width == count else "numbers"

    def column_names(self, width: int) -> list[str]:
        """The label columns, if there is one for each of a row's values, or else their numbers."""
        labels = self.preprocessing.get("label") if self.preprocessing.get("source") in ("csv", "texts") else None
        return list(labels) if labels and len(labels) == width else [str(index) for index in range(width)]

    def flag_names(self, width: int) -> list[str]:
        """The names of a multi-label output's labels. For a single score, those of no and yes."""
        if width == 1:
            return self.classes if len(self.classes) == 2 else ["0", "1"]
        return self.classes if len(self.classes) == width else self.column_names(width)


def answers(module: ModuleState, names: Iterable[str]) -> list[Answer]:
    """The named outputs, with the main one first: the first that the loss uses."""
    infos = module.objective.output_infos if module.objective else analyze_outputs(module.outputs, None, {})
    found: list[Answer] = []
    for name in sorted(names, key=lambda name: not infos[name].is_scored):
        info = infos[name]
        data_label = "label" if len(module.binding.inputs.labels) > 1 else info.label
        is_labelled = info.label == data_label if info.label else not found or info.multilabel is not None
        found.append(Answer(name, info, (module.preprocessing or {}) if is_labelled else {}))
    return found


def class_names(ids: Iterable[int], classes: Sequence[str]) -> list[str]:
    """Map class ids to names. An id with no class becomes "unit N", so it is not mistaken for a numeric name."""
    spare = "unit " if classes else ""
    return [classes[index] if 0 <= index < len(classes) else f"{spare}{index}" for index in ids]

"""Scores an ONNX file of a module's network, by running it as a server would."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fei.backend import ort
from fei.formats.onnx_writer import OnnxModel
from fei.graph.types import Array
from fei.train.batches import prepare_batch
from fei.train.state import ModuleState
from fei.train.step.metric_totals import MetricsLike


def network_inputs(network: OnnxModel, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays that the network takes, in the dtypes that it declares."""
    from onnx.helper import tensor_dtype_to_np_dtype as dtype_of

    inputs = network.proto.graph.input
    return {x.name: arrays[x.name].astype(dtype_of(x.type.tensor_type.elem_type), copy=False) for x in inputs}


def score_file(
    file: Path, network: OnnxModel, module: ModuleState, dataset: Iterable[Any], metrics: MetricsLike
) -> dict[str, float]:
    """The metrics of the file that holds `network`, with ONNX Runtime's default optimizations."""
    options = ort.runtime().SessionOptions()
    options.log_severity_level = 4
    session = ort.open_session(str(file), options, "CPUExecutionProvider")
    scorer, names = module.steps.scorer(metrics), [output.name for output in session.get_outputs()]
    infos = module.objective.output_infos.values() if module.objective else ()
    scorer.objective = None  # the file has no loss
    for batch in dataset:
        arrays = prepare_batch(module.binding.inputs, batch)
        # A target or a weight that the loss derives from the labels is computed only by the module.
        derives = any(info.target is not None or info.row_weights is not None for info in infos)
        outputs = dict(module.step_runner.score(arrays)) if derives else {}
        with ort.explained(f"the runtime cannot run {file.name}"):
            outputs |= zip(names, session.run(names, network_inputs(network, arrays)), strict=True)
        scorer.add(arrays, outputs)
    return scorer.scores()

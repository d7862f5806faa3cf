"""`fei export --int8`: quantizes a model with its run's data, and measures what that costs."""

import itertools
import tempfile
from pathlib import Path

from fei.cli.model_loading import final_settings, run_config, usual_metrics
from fei.config import load_data
from fei.errors import BadArgument, FeiError
from fei.formats.onnx_int8 import is_convolutional, quantize
from fei.formats.onnx_writer import OnnxModel, write
from fei.train.batches import prepare_batch
from fei.train.export.files import write_model
from fei.train.export.scores import network_inputs, score_file
from fei.train.module import Module

_CALIBRATION_BATCHES, _CALIBRATION_BATCH_SIZE = 16, 8


def export_int8(
    file: Path, network: OnnxModel, module: Module, checkpoint: Path | None, raw: bool, external_data: bool | None
) -> list[tuple[str, str]]:
    """Write the quantized model. Returns lines that compare its size and its scores with the original's."""
    config = checkpoint and run_config(checkpoint)
    data, problem = None, "only a run from `fei train` has a config that names its data"
    try:
        data = None if config is None else load_data(config, like=module.preprocessing)
    except FeiError as error:
        problem = f"the run's data cannot be loaded: {error.message.rstrip('.')}"
    if not is_convolutional(network):
        quantized, method = quantize(network), "dynamic"
    elif data is None:
        raise BadArgument(f"--int8 calibrates convolutions on the training data, but {problem}.")
    else:
        # Rows are often sorted by class, so they are drawn at random. Random transforms stay off.
        sample = data.train.in_order().rebatch(_CALIBRATION_BATCH_SIZE, shuffle=True)
        batches = itertools.islice(sample.batches(), _CALIBRATION_BATCHES)
        quantized = quantize(
            network, (network_inputs(network, prepare_batch(module.binding.inputs, x)) for x in batches)
        )
        method = (
            f"static, calibrated on {min(sample.rows, _CALIBRATION_BATCHES * _CALIBRATION_BATCH_SIZE)} training rows"
        )

    val, metrics = (data.val, data.metrics or usual_metrics(module)) if data else (None, [])
    sizes, scores = [], []
    with tempfile.TemporaryDirectory(prefix="fei-") as folder:
        # The scores come from files without the raw front and back ends, since the dataset holds prepared rows.
        for name, model in {"int8": quantized, "original": network}.items():
            write(path := Path(folder, f"{name}.onnx"), model)
            sizes.append(path.stat().st_size)
            scores.append({} if val is None else score_file(path, model, module, val.in_order(), metrics))
    write_model(file, quantized, module, raw, external_data)
    if file.is_file() and not external_data:
        sizes[0] = file.stat().st_size

    lines = [("int8", method), ("size", f"{_size(sizes[0])}, original {_size(sizes[1])}")]
    if val is None or not metrics:
        reason = problem if data is None else f"the run has no {'validation data' if val is None else 'metrics'}"
        return [*lines, ("score", f"not measured, since {reason}. Check the file before you use it.")]
    compared = [(name, f"{score:.4g}, original {scores[1][name]:.4g}") for name, score in scores[0].items()]
    lines += [(name, f"{text}, on {val.rows:,} validation rows") for name, text in compared]
    if checkpoint and final_settings(checkpoint).get("refit"):
        lines.append(("refit", "The model has trained on these rows, so expect worse scores from both on new ones."))
    return lines


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"

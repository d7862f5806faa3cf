"""Exports a language model with its past keys and values as inputs, in the layout that ONNX Runtime's users expect."""

from fei.data.chat_format import ChatFormat
from fei.formats.onnx_writer import ExportGraph
from fei.graph.tracer import keep_onnx_ops
from fei.passes.kv_cache import LOGITS, with_past
from fei.runtime.binding import Binding
from fei.runtime.export_trace import trace_for_export
from fei.train.export.graphs import to_exported
from fei.train.language_model import language_model_of, text_settings
from fei.train.state import ModuleState


def predictions_with_past(module: ModuleState) -> ExportGraph:
    """The logits of some new tokens, and `present.*`, which the next run takes as `past_key_values.*`."""
    decoder, device = with_past(language_model_of(module)), module.binding.device
    present = {name.replace("past_key_values", "present"): state for name, state in decoder.states.items()}
    outputs = {LOGITS: decoder.logits} | present
    binding = Binding(outputs.values(), data=decoder.inputs, trainable=False, share=module.binding, device=device)
    step = trace_for_export(binding, outputs.values(), decoder.inputs, keep_onnx_ops)
    traced = {name: step[symbol] for name, symbol in outputs.items()}
    state, settings = ModuleState(binding, outputs, None, [device]), text_settings(module)
    state.preprocessing = {**settings, "end_ids": ChatFormat(settings).end_ids}  # for the file's metadata
    return to_exported(state, step, traced)

"""Finds a module's language model and its tokenizer, for generation and for export."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from fei.data.chat_format import describe_language_model, predicts_tokens
from fei.errors import BadArgument
from fei.formats.from_pretrained.load import origin_of
from fei.graph.naming import user_line
from fei.hub import Repository
from fei.passes.kv_cache import LanguageModel, find_language_model
from fei.train.state import ModuleState


def language_model_of(module: ModuleState) -> LanguageModel:
    """The graph of the output that scores the next token."""
    if (model := find_language_model(module.outputs, module.binding.shapes)) is None:
        raise BadArgument(
            "this is not a language model: its output must be the `logits` of one from load_pretrained, "
            "such as GPT-2 or Llama, with a score for every token at each position. "
            "Only attention may read other positions, since nothing else has a cache.",
            location=user_line(),
        )
    return model


def text_settings(module: ModuleState) -> Mapping[str, Any]:
    """The tokenizer, chat template and end tokens: those of the training data, or else of the pretrained model."""
    if module.preprocessing and predicts_tokens(module.preprocessing):
        return module.preprocessing
    if (origin := origin_of(module.outputs.values())) is None:
        raise BadArgument(
            "this model has no tokenizer. Train it on `chats` or `texts`, or set module.preprocessing to theirs.",
            location=user_line(),
        )
    return describe_language_model(SimpleNamespace(repository=Repository(*origin)))

"""`fei.generate`: the loop from a prompt to text."""

import json
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fei.data.chat_format import ChatFormat
from fei.errors import BadArgument
from fei.generation.decoding import CachedModel, KeyValueCache
from fei.generation.sampling import Sampler
from fei.generation.streaming import stream_text
from fei.graph.naming import user_line
from fei.graph.validation import check_int
from fei.keywords import suggests_keywords
from fei.train.language_model import language_model_of, text_settings
from fei.train.module import Module

Prompt = str | Sequence[Mapping[str, Any]]
_SURROGATE = re.compile("[\ud800-\udfff]")  # what Python makes of such a byte in a command's argument


class Generator:
    """What generation keeps for a module: its tokenizer and chat template, and its compiled steps."""

    def __init__(self, module: Module) -> None:
        self.model = CachedModel(module.binding, language_model_of(module))
        self.preprocessing = module.preprocessing
        self.format = ChatFormat(text_settings(module))

    def tokens(self, ids: list[int], count: int, sample: Sampler) -> Iterator[int]:
        """Up to `count` tokens after `ids`, without the end token."""
        cache = KeyValueCache(self.model, len(ids) + count)
        for _ in range(count):
            ids = [sample(cache.extend(ids))]
            if ids[0] in self.format.end_ids:
                return
            yield ids[0]

    def text(self, prompt: Prompt, max_tokens: int, sample: Sampler) -> Iterator[str]:
        """The new text, in pieces."""
        if _SURROGATE.search(json.dumps(prompt, ensure_ascii=False, skipkeys=True, default=str)):
            raise BadArgument("the prompt holds bytes that are not valid UTF-8.", location=user_line())
        ids = self.format.prompt_ids(prompt)
        if not ids:
            raise BadArgument("the prompt is empty. Give some text to continue.", location=user_line())
        if (limit := self.format.preprocessing["positions"] or len(ids) + max_tokens) <= len(ids) and max_tokens:
            message = f"the prompt has {len(ids):,} tokens, which leaves no room in the model's context of {limit:,}."
            raise BadArgument(message, location=user_line())
        tokens = self.tokens(ids, max(min(max_tokens, limit - len(ids)), 0), sample)
        return stream_text(self.format.tokenizer.decode, tokens, ids if isinstance(prompt, str) else [])


_GENERATORS: weakref.WeakKeyDictionary[Module, Generator] = weakref.WeakKeyDictionary()


def generator_for(module: Module) -> Generator:
    """The module's generator, which lives as long as it does."""
    if not isinstance(module, Module):
        raise BadArgument(
            f"generate takes a Module, not {type(module).__name__}. For a pretrained net, that is "
            'fei.Module(net.outputs["logits"], data=net.inputs, params=net.params).',
            location=user_line(),
        )
    with module.binding.lock:
        if module not in _GENERATORS:
            _GENERATORS[module] = Generator(module)
        if (generator := _GENERATORS[module]).preprocessing is not module.preprocessing:
            generator.format, generator.preprocessing = ChatFormat(text_settings(module)), module.preprocessing
        return generator


@suggests_keywords
def generate(
    module: Module,
    prompt: Prompt,
    *,
    max_tokens: int = 128,
    temperature: float = 0,
    top_p: float = 1,
    seed: int = 0,
    on_text: Callable[[str], object] | None = None,
) -> str:
    """The text that a language model writes after a prompt.

    It stops at an end token, after `max_tokens`, or when the model's context is full.

    Args:
        module: A module of a pretrained language model's `logits`, tuned or not.
        prompt: Text to continue, or a list of {"role": ..., "content": ...} for the model's chat template.
        max_tokens: The most tokens to add.
        temperature: What the logits are divided by before sampling. 0 always takes the likeliest token.
        top_p: Sampling keeps the fewest likeliest tokens whose probabilities sum to this.
        seed: The seed for sampling.
        on_text: Called with each piece of the text as soon as it is known.

    Example:
        net = fei.load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        module = fei.Module(net.outputs["logits"], data=net.inputs, params=net.params)
        fei.generate(module, [{"role": "user", "content": "What is the capital of France?"}])
    """
    max_tokens, sample = check_int(max_tokens, "max_tokens", 0), Sampler(temperature, top_p, seed)
    if on_text is not None and not callable(on_text):
        raise BadArgument(f"on_text must be a function of one string, not {on_text!r:.80}.", location=user_line())
    pieces = []
    for piece in generator_for(module).text(prompt, max_tokens, sample):
        pieces.append(piece)
        if on_text:
            on_text(piece)
    return "".join(pieces)

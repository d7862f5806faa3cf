"""Runs a language model on a few tokens at a time, with a key-value cache."""

from collections.abc import Sequence

import numpy as np

from fei.graph.types import INT64, Array
from fei.passes.kv_cache import IDS, LOGITS, POSITIONS, USED, LanguageModel, with_cache
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder

CHUNK = 256  # the most tokens in one run, which bounds the memory for a long prompt


class CachedModel:
    """A model's graph, rewritten for a key-value cache and bound to the same buffers.

    It compiles two steps, whatever the lengths: one for a single token, and one for several.
    """

    def __init__(self, binding: Binding, model: LanguageModel) -> None:
        self.decoder = decoder = with_cache(model)
        self.outputs = {LOGITS: decoder.logits, **decoder.states}
        self.binding = Binding(
            self.outputs.values(), data=decoder.inputs, trainable=False, share=binding, device=binding.device
        )
        self.binding.always_run_time_sizes = binding.device.gpu is None

    def run(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """The last token's logits, and the new keys and values under the names of their caches."""
        return self.binding.run("generate", self.outputs.values(), arrays, self._build)[0]

    def _build(self, step: StepBuilder) -> None:
        step.output_symbols(self.outputs)


class KeyValueCache:
    """The keys and values of one text, with room for `capacity` tokens. Memory that is not used is never touched."""

    def __init__(self, model: CachedModel, capacity: int) -> None:
        self.model, self.used = model, 0
        capacity = max(capacity, 2)  # a size of 1 would get a step of its own
        self.arrays = {
            name: np.empty([size or capacity for size in model.decoder.inputs[name]], model.binding.inputs.float_type)
            for name in model.decoder.states
        }

    def extend(self, ids: Sequence[int]) -> Array:
        """Append some tokens, and return the logits for the one after them."""
        for first in range(0, len(ids), CHUNK):
            chunk = np.array([ids[first : first + CHUNK]], INT64)
            start, end = self.used, self.used + chunk.size
            inputs = {IDS: chunk, POSITIONS: np.arange(start, end, dtype=INT64)[None], USED: np.array(start, INT64)}
            outputs = self.model.run(inputs | self.arrays)
            for name, cache in self.arrays.items():
                cache[0, :, start:end] = outputs[name].reshape(chunk.size, cache.shape[1], -1).swapaxes(0, 1)
            self.used = end
        return outputs[LOGITS].reshape(-1)

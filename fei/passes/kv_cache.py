"""Rewrites a language model's graph to compute only new tokens, given the keys and values of the earlier ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fei.graph.core import Node, Symbol, walk
from fei.graph.graph import Graph
from fei.graph.shape_inference import infer_types, trace
from fei.graph.symbolic_dim import SymbolicDim
from fei.graph.tracer import Tracer
from fei.graph.types import INT64, PartialShape, TensorType, static_shape
from fei.ops.base.variables import variable
from fei.ops.nn.attention import Attention
from fei.ops.nn.cached_attention import AttentionWithPast, CachedAttention
from fei.ops.nn.embedding import Embedding
from fei.passes.axis_mixing import mixes_symbolic_axis

IDS, MASK, POSITIONS, USED, LOGITS = "input_ids", "attention_mask", "position_ids", "past_length", "logits"
_PAST_AXES = ["batch", "heads", "past", "width"]


@dataclass
class Decoder:
    """A rewritten graph, which shares the model's parameters.

    `states` gives, for the name of each input that holds past keys or values, the symbol that extends it.
    """

    logits: Symbol
    inputs: dict[str, PartialShape]
    states: dict[str, Symbol]


class LanguageModel(NamedTuple):
    """The graph of a model's logits, and its types for one row of two tokens."""

    graph: Graph
    types: Mapping[Symbol, TensorType]


def find_language_model(outputs: Mapping[str, Symbol], shapes: Mapping[str, PartialShape]) -> LanguageModel | None:
    """The output that scores every token at each position, if there is one. `shapes` are the parameters'.

    It must have the form of a pretrained language model: causal attention, masked only for padding, one node for the
    positions, and otherwise only layers that work on each position alone.
    """
    for name in sorted(outputs, key=lambda name: name != LOGITS):
        graph = Graph([outputs[name]])
        attention = [(node.op.causal, node.inputs[3:]) for node in graph.nodes if isinstance(node.op, Attention)]
        ids = graph.variables.get(IDS)
        counts = [
            node.op.count for node in graph.nodes if isinstance(node.op, Embedding) and node.inputs[0].node is ids
        ]
        if counts and attention and all(causal for causal, _ in attention) and POSITIONS in graph.names.values():
            known = {**shapes, IDS: (1, 2), MASK: (1, 2)}
            types = infer_types(graph, {key: shape for key, shape in known.items() if key in graph.variables})
            are_padding = all(types[x].shape == (1, 2) for _, masks in attention for x in masks)
            if are_padding and types[outputs[name]].shape == (1, 2, counts[0]):
                return LanguageModel(graph, types) if _is_positionwise(graph, shapes) else None
    return None


def _is_positionwise(graph: Graph, shapes: Mapping[str, PartialShape]) -> bool:
    """Whether only attention reads other positions. A recurrent layer, say, would need a cache of its own."""
    tokens = dict.fromkeys((IDS, MASK, POSITIONS), (1, SymbolicDim("T")))
    tracer = Tracer(float_type=graph.float_type())
    traced = trace(graph, graph.outputs, tracer, {**shapes, **tokens}, dtypes={POSITIONS: INT64})
    nodes = walk([traced[graph.outputs[0]]])
    return not any(mixes_symbolic_axis(node) for node in nodes if node.origin and type(node.origin.op) is not Attention)


def with_cache(model: LanguageModel) -> Decoder:
    """The graph for generation, which gives the last token's logits and the new tokens' keys and values.

    The past is in preallocated arrays, of which `past_length` positions are used.
    """
    used = variable(USED, shape=(), dtype=INT64)

    def attend(heads: int, q: Symbol, k: Symbol, v: Symbol, *past: Symbol) -> tuple[Symbol, ...]:
        return CachedAttention(heads)(q, k, v, *past, used), k, v

    decoder = _rewrite(model, attend, 1, only_last=True)
    decoder.inputs[USED] = ()
    return decoder


def with_past(model: LanguageModel) -> Decoder:
    """The graph for an export, which gives all new tokens' logits, and the past with their keys and values appended."""
    mask = variable(MASK, shape=(None, None), dtype=INT64, attrs={"__axes__": ["batch", "total"]})
    decoder = _rewrite(model, lambda heads, *x: AttentionWithPast(heads).apply(*x, mask), None, False)
    decoder.inputs = {IDS: (None, None), MASK: (None, None)} | decoder.inputs
    return decoder


def _rewrite(
    model: LanguageModel, attend: Callable[..., tuple[Symbol, ...]], batch: int | None, only_last: bool
) -> Decoder:
    """Replace each attention by `attend(heads, q, k, v, past_k, past_v)`, and the positions by an input."""
    graph, types = model
    (logits,) = graph.outputs
    named = {name: node.outputs[0] for node, name in graph.names.items()}
    decoder = Decoder(logits, {IDS: (batch, None), POSITIONS: (batch, None)}, {})
    positions = variable(POSITIONS, shape=(batch, None), dtype=INT64, attrs={"__axes__": ["batch", "sequence"]})
    new = {named[POSITIONS]: positions}
    cut = _last_position_cut(graph, types) if only_last else None
    for node in graph.nodes:
        inputs = [new.get(x, x) for x in node.inputs]
        if isinstance(op := node.op, Attention):
            names = [f"past_key_values.{len(decoder.states) // 2}.{part}" for part in ("key", "value")]
            heads, sizes = op.shared_heads, static_shape(tuple(types[x].shape[2] for x in node.inputs[1:3]))
            past = {name: (batch, heads, None, size // heads) for name, size in zip(names, sizes, strict=True)}
            caches = [variable(name, shape=past[name], attrs={"__axes__": _PAST_AXES}) for name in names]
            y, *states = attend(op.heads, *inputs[:3], *caches)
            new[node.outputs[0]] = y
            decoder.inputs |= past
            decoder.states |= dict(zip(names, states, strict=True))
        elif node.outputs[0] not in new and any(x in new for x in node.inputs):
            new |= zip(node.outputs, node.copy(inputs).outputs, strict=True)
        if cut is not None and cut.node is node:
            new[cut] = new.get(cut, cut)[:, -1:]
    decoder.logits = new[logits]
    return decoder


def _last_position_cut(graph: Graph, types: Mapping[Symbol, TensorType]) -> Symbol:
    """The earliest value after the last attention through which alone the tokens reach the logits.

    All that follows it works on each position separately, so it needs only the last one.
    """
    varying = set[Node]()
    for node in graph.nodes:
        if graph.names[node] in (IDS, MASK) or any(x.node in varying for x in node.inputs):
            varying.add(node)
    cut, frontier = graph.outputs[0], set(graph.outputs)
    for node in reversed(graph.nodes):
        if isinstance(node.op, Attention):
            break
        if node in varying:
            frontier = frontier.difference(node.outputs).union(x for x in node.inputs if x.node in varying)
            if len(frontier) == 1 and types[only := next(iter(frontier))].shape[:-1] == (1, 2):
                cut = only
    return cut

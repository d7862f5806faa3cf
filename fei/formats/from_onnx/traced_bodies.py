"""The typed tensors inside ONNX subgraphs. They have no symbols in the user's graph, but drawings show their shapes."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from fei.formats.from_onnx.ir import Body
from fei.graph.core import Symbol
from fei.graph.tracer import Tracer

_BY_TRACER: WeakKeyDictionary[Tracer, dict[Body, Mapping[str, Symbol]]] = WeakKeyDictionary()


def traced_bodies(tracer: Tracer) -> dict[Body, Mapping[str, Symbol]]:
    """The tensors of each subgraph by name, as a tracer last traced it."""
    return _BY_TRACER.setdefault(tracer, {})

"""The immutable graph IR: symbols, operators, naming, shape inference, tracing and serialization."""

from fei.graph import introspection, serialize
from fei.graph.graph_methods import GRAPH_FUNCTIONS

GRAPH_FUNCTIONS.update(
    attr_dict=introspection.attr_dict,
    get_internals=introspection.get_internals,
    infer_shape=introspection.infer_shape,
    infer_type=introspection.infer_type,
    list_variables=introspection.list_variables,
    substitute=introspection.substitute,
    to_json=serialize.to_json,
    to_networkx=introspection.to_networkx,
)

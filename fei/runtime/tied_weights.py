"""Joins the two copies of a tied weight that a model file stores, so that they train as one."""

import json
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from fei.graph.core import Node, Symbol
from fei.graph.graph import Graph
from fei.graph.introspection import substitute
from fei.graph.variable import TIED
from fei.ops.base.elementwise import Identity
from fei.ops.base.reshape import Transpose
from fei.runtime.inputs import Inputs, InputShapes
from fei.runtime.name_patterns import Patterns, select


def tie_weights(
    symbols: Mapping[str, Symbol],
    data: InputShapes,
    labels: InputShapes,
    params: Mapping[str, ArrayLike] | None,
    fixed: Patterns,
) -> tuple[Mapping[str, Symbol], Patterns]:
    """Computes each variable that is marked as a copy from its original. Returns the new `symbols` and `fixed`.

    The two stay apart if `params` gives them different values, or if only one is frozen.
    """
    graph = Graph(symbols.values())
    copies = {name: json.loads(text) for name in graph.variables if (text := graph.variable(name).attrs.get(TIED))}
    if not copies or not isinstance(params, Mapping):
        return symbols, fixed
    inputs = Inputs(graph, data, labels).names
    names = dict.fromkeys(name for name in graph.variables if name not in inputs)
    frozen, replacements = select(fixed, names, graph, "fixed"), {}
    for name, (original, is_transposed) in copies.items():
        if original in graph.variables and {name, original} <= params.keys() and len({name, original} & frozen) != 1:
            values, copy = np.asarray(params[original]), graph.variables[name]
            if np.array_equal(values.T if is_transposed else values, params[name]):
                op, source = Transpose((1, 0)) if is_transposed else Identity(), graph.variables[original].outputs
                replacements[name] = Node(op, source, label=copy.label, location=copy.location).outputs[0]
    return substitute(symbols, replacements), sorted(frozen - replacements.keys())

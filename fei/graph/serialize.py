"""Graphs as JSON: a flat list of nodes, each of which refers to earlier ones by position."""

import base64
import json
from typing import Any

import numpy as np

from fei.errors import FeiError, GraphError
from fei.graph.core import OPS, ConstantOp, Group, Node, Op, Symbol
from fei.graph.graph import Graph, Outputs, as_outputs
from fei.graph.naming import Label
from fei.graph.types import as_dtype

FORMAT = "fei-graph"
VERSION = 1
_MAX_EXTRA_OUTPUTS = 500_000  # besides each node's first, since a few bytes can ask for billions


def to_json(outputs: Outputs) -> str:
    """Serialize a graph, with one node on each line so that saved graphs can be compared."""
    named = as_outputs(outputs)
    graph = Graph(named.values())
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def refer(symbol: Symbol) -> list[int]:
        return [positions[symbol.node], symbol.index]

    lines = []
    for node in graph.nodes:
        if node.op.kind not in OPS or node.label is None:
            raise GraphError(f"{node.op.kind} cannot be saved: give its class a `kind`.", location=node.location)
        entry = {
            "op": node.op.kind,
            "name": graph.names[node].removesuffix(node.op.suffix),
            "automatic": node.label.automatic,
            "scope": node.label.scope,
            "module": node.label.module,
            "settings": _encode(node.op),
            "inputs": [refer(x) for x in node.inputs],
        }
        lines.append(json.dumps({key: value for key, value in entry.items() if value}))
    head = {
        "format": FORMAT,
        "version": VERSION,
        "group": not isinstance(outputs, Symbol),
        "outputs": {name: refer(symbol) for name, symbol in named.items()},
    }
    return json.dumps(head)[:-1] + ', "nodes": [\n' + ",\n".join(lines) + "\n]}\n"


def from_json(text: str | bytes) -> Any:
    """The symbol or group that `to_json` saved.

    Example:
        >>> y = sym.fully_connected(sym.variable("x"), 4, name="fc")
        >>> sym.from_json(y.to_json()).list_arguments()
        ['x', 'fc.weight', 'fc.bias']
    """
    try:
        saved = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise GraphError("this JSON is not a fei graph.")
        if saved["version"] != VERSION:
            raise GraphError(f"this graph has format version {saved['version']!r}, and needs a newer fei.")
        return _decode_graph(saved)
    except GraphError:
        raise
    except (FeiError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise GraphError(f"this is not a whole fei graph: {reason}.") from None


def _decode_graph(saved: dict[str, Any]) -> Symbol | Group:
    nodes: list[Node] = []
    labels: dict[tuple[str, bool], Label] = {}
    extra_outputs = 0

    def find(position: int, index: int) -> Symbol:
        if not (0 <= position < len(nodes) and 0 <= index < len(nodes[position].outputs)):
            raise ValueError(f"there is no output {index} of an earlier node {position}")
        return nodes[position].outputs[index]

    for entry in saved["nodes"]:
        op = _decode(entry["op"], entry.get("settings", {}))
        inputs = [find(*reference) for reference in entry.get("inputs", ())]
        if not op.accepts(len(inputs)):
            raise ValueError(f"{op.kind} cannot take {len(inputs)} inputs")
        if (extra_outputs := extra_outputs + op.output_count - 1) > _MAX_EXTRA_OUTPUTS:
            raise ValueError(f"its nodes claim more than {_MAX_EXTRA_OUTPUTS:,} outputs")
        name, automatic = str(entry["name"]), bool(entry.get("automatic"))
        scope, module = str(entry.get("scope", "")), str(entry.get("module", ""))
        label = labels.setdefault((name, automatic), Label(op.kind, scope, name, automatic, module=module))
        nodes.append(Node(op, inputs, label=label))
    outputs = as_outputs({name: find(*reference) for name, reference in saved["outputs"].items()})
    return Group(outputs) if saved["group"] else next(iter(outputs.values()))


def _encode(op: Op) -> dict[str, Any]:
    if not isinstance(op, ConstantOp):
        return op.settings()
    # Bytes keep every float exactly, infinities and NaN included.
    data = op.value.astype(op.value.dtype.newbyteorder("<")).tobytes()
    return {
        "dtype": op.value.dtype.name,
        "shape": op.value.shape,
        "data": base64.b64encode(data).decode(),
        "weak": op.weak,
    }


def _decode(kind: str, settings: dict[str, Any]) -> Op:
    if kind != ConstantOp.kind:
        return OPS.build(kind, settings)
    dtype = as_dtype(settings["dtype"], "a constant")
    flat = np.frombuffer(base64.b64decode(settings["data"], validate=True), dtype.newbyteorder("<"))
    return ConstantOp(flat.astype(dtype).reshape(settings["shape"]), bool(settings["weak"]))

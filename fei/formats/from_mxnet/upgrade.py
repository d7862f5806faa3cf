"""Normalizes the nodes of old and Gluon symbol files to one form."""

from fei.formats.from_mxnet.converters.layers import BATCH_NORMS
from fei.formats.from_mxnet.symbol_file import MXNetNode, Reference, literal, upstream


def upgrade(nodes: list[MXNetNode], output_refs: list[Reference]) -> list[MXNetNode]:
    """The normalized nodes that the outputs depend on, in topological order."""
    upgraded = []
    for node in nodes:
        if node.op in BATCH_NORMS.split() and len(node.inputs) == 3:  # old files leave out the statistics
            statistics = [MXNetNode("null", f"{node.name}_moving_{kind}", {}, []) for kind in ("mean", "var")]
            upgraded += statistics
            node.inputs += [(statistic, 0) for statistic in statistics]
        if node.op in ("RNN", "_npx_rnn") and len(node.inputs) > 1 and (pieces := _pieces(node.inputs[1][0])):
            node.inputs[1:2] = pieces
            node.attrs["in_pieces"] = "True"
        upgraded.append(node)
    used = upstream(output_refs)
    return [node for node in upgraded if node in used]


def _pieces(parameters: MXNetNode) -> list[Reference]:
    """The weights that Gluon flattens and concatenates for an RNN. As direct inputs, their shapes can be inferred."""
    parts = [node for node, _ in parameters.inputs]
    is_flattened = all(
        part.op == "Reshape" and len(part.inputs) == 1 and literal(part.attrs.get("shape", "")) in (-1, (-1,))
        for part in parts
    )
    return [part.inputs[0] for part in parts] if parameters.op == "_rnn_param_concat" and is_flattened else []

"""Rewrites a file's entries into the one form that the loader builds from."""

from fei.formats.from_mxnet.converters.layers import BATCH_NORMS
from fei.formats.from_mxnet.symbol_file import Entry, Reference, literal, upstream


def upgrade(entries: list[Entry], heads: list[Reference]) -> list[Entry]:
    """The entries that the outputs depend on, with inputs before their users."""
    upgraded = []
    for entry in entries:
        if entry.op in BATCH_NORMS.split() and len(entry.inputs) == 3:  # old files leave out the statistics
            statistics = [Entry("null", f"{entry.name}_moving_{each}", {}, []) for each in ("mean", "var")]
            upgraded += statistics
            entry.inputs += [(each, 0) for each in statistics]
        if entry.op in ("RNN", "_npx_rnn") and len(entry.inputs) > 1 and (pieces := _pieces(entry.inputs[1][0])):
            entry.inputs[1:2] = pieces
            entry.attrs["in_pieces"] = "True"
        upgraded.append(entry)
    used = upstream(heads)
    return [entry for entry in upgraded if entry in used]


def _pieces(parameters: Entry) -> list[Reference]:
    """The weights that Gluon flattens and joins for an RNN. Given them whole, the RNN can tell their shapes."""
    parts = [entry for entry, _ in parameters.inputs]
    is_flattened = all(
        part.op == "Reshape" and len(part.inputs) == 1 and literal(part.attrs.get("shape", "")) in (-1, (-1,))
        for part in parts
    )
    return [part.inputs[0] for part in parts] if parameters.op == "_rnn_param_concat" and is_flattened else []

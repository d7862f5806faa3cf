"""`load_mxnet`: builds a `Net` from a symbol file and a `.params` file."""

import contextlib
import dataclasses
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from fei import sym
from fei.errors import BadArgument, FeiError, ModelFileError
from fei.formats.from_mxnet.control_flow import apply_control_flow, carry_count, inline_subgraphs, operands
from fei.formats.from_mxnet.converters.registry import is_hint
from fei.formats.from_mxnet.loss_heads import LOSS_HEAD_INPUTS, split_loss_head
from fei.formats.from_mxnet.node import MXNetOp
from fei.formats.from_mxnet.params_file import parse_params
from fei.formats.from_mxnet.symbol_file import Body, MXNetNode, Reference, parse_symbol
from fei.formats.from_mxnet.upgrade import upgrade
from fei.formats.from_mxnet.variables import Variables
from fei.formats.git_lfs import check_not_lfs_pointer
from fei.formats.net import Net
from fei.formats.unsupported import Unsupported
from fei.graph.core import Symbol
from fei.graph.naming import user_line
from fei.keywords import suggests_keywords

_MAX_EXTRA_OUTPUTS = 200_000  # bounds memory, since a few bytes can declare any number of outputs
_FILLS = ("_zeros", "_ones", "_full", "_npi_zeros", "_npi_ones")


@suggests_keywords
def load_mxnet(symbol_path: str | os.PathLike[str], params_path: str | os.PathLike[str] | None = None) -> Net:
    """Load an MXNet checkpoint or a Gluon export, of any version.

    A loss head, such as `SoftmaxOutput`, gives a prediction in `net.outputs` and a term of `net.loss`, which is scaled
    as in MXNet's `Module.fit`.

    Args:
        symbol_path: The `-symbol.json` file.
        params_path: The `.params` file. Without it, only the graph is loaded.

    Returns:
        A `Net` whose outputs and layers are named as MXNet lists them, such as `fc2_output`.

    Raises:
        ModelFileError: If a file is missing or damaged, or no part of the model can run.

    Example:
        >>> import json, pathlib
        >>> nodes = [{"op": "null", "name": "data", "inputs": []}, {"op": "relu", "name": "act", "inputs": [[0, 0]]}]
        >>> _ = pathlib.Path("model-symbol.json").write_text(json.dumps({"nodes": nodes, "heads": [[1, 0]]}))
        >>> fei.load_mxnet("model-symbol.json")
        <Net from {'data': None} to ['act_output'], with 0 arrays>
    """
    data = _read(symbol_path)
    with _naming_file(symbol_path):
        nodes, output_refs = parse_symbol(data)
        nodes = upgrade(inline_subgraphs(nodes), output_refs)
        ops, unsupported_ops = _operators(nodes, output_refs)
    params = None
    if params_path is not None:
        data = _read(params_path)
        with _naming_file(params_path):
            params = parse_params(data)
    with _naming_file(symbol_path):
        return _NetBuilder(nodes, ops, unsupported_ops, Variables(nodes, ops, params)).build(output_refs)


def _read(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise BadArgument(f"load_mxnet needs the path of a file, not {path!r:.80}.", location=user_line())
    with _naming_file(path):
        if not Path(path).is_file():
            raise ModelFileError("it is not a file" if Path(path).exists() else "there is no such file")
        data = Path(path).read_bytes()
    check_not_lfs_pointer(path, data[:1024])
    return data


@contextlib.contextmanager
def _naming_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """Re-raise an error as a `ModelFileError` that names the file."""
    try:
        yield
    except (FeiError, OSError) as error:
        reason = error.message if isinstance(error, FeiError) else error.strerror or str(error)
        raise ModelFileError(f"cannot load {os.fspath(path)}: {reason.rstrip('.')}.") from None


def _operators(
    nodes: list[MXNetNode], output_refs: list[Reference]
) -> tuple[dict[MXNetNode, MXNetOp], dict[MXNetNode, Unsupported]]:
    """The operator of each supported node, and a placeholder for each unsupported one.

    Variables and control flow nodes have neither.
    """
    ops: dict[MXNetNode, MXNetOp] = {}
    problems: dict[str, list[str]] = {}
    for node in nodes:
        if node.op == "null" or node.bodies:
            continue
        try:
            op = MXNetOp(node.op, tuple(sorted(item for item in node.attrs.items() if not is_hint(item[0]))))
            count = len(node.inputs)
            if not (count == LOSS_HEAD_INPUTS[node.op] if node.op in LOSS_HEAD_INPUTS else op.accepts(count)):
                raise BadArgument(f"it cannot take {count} inputs.")
            if node.op in LOSS_HEAD_INPUTS and node.body:
                raise BadArgument("a loss head cannot be inside a loop or a branch.")
            ops[node] = op
        except FeiError as error:
            problems.setdefault(f"{node.op!r:.80}: {error.message}", []).append(f"{node.name!r:.80}")
    report = "".join(f"\n  {problem} Used by {', '.join(names)}." for problem, names in problems.items())
    if problems and not any(all(source.op == "null" for source, _ in node.inputs) for node in ops):
        raise ModelFileError(f"fei cannot convert these nodes:{report}")  # there is no tensor to cut it at
    counts = {node: 1 for node in nodes if node.op != "null" and not node.bodies and node not in ops}
    for source, index in [*output_refs, *(reference for node in nodes for reference in node.inputs)]:
        if source in counts:
            counts[source] = max(counts[source], index + 1)
    if sum(count - 1 for count in [*counts.values(), *(op.output_count for op in ops.values())]) > _MAX_EXTRA_OUTPUTS:
        raise ModelFileError(f"its nodes have more than {_MAX_EXTRA_OUTPUTS} outputs")
    return ops, {node: Unsupported(node.op, report, count) for node, count in counts.items()}


class _NetBuilder:
    """Builds the symbols of a graph, node by node."""

    def __init__(
        self,
        nodes: list[MXNetNode],
        ops: dict[MXNetNode, MXNetOp],
        unsupported_ops: dict[MXNetNode, Unsupported],
        variables: Variables,
    ) -> None:
        self.ops, self.unsupported_ops, self.variables = ops, unsupported_ops, variables
        self.members: defaultdict[Body | None, list[MXNetNode]] = defaultdict(list)
        for node in nodes:
            self.members[node.body].append(node)
        self.named: dict[str, Symbol] = {}  # the variables
        self.outputs: dict[MXNetNode, list[Symbol]] = {}
        self.totals: list[Symbol] = []
        self.unsized: set[MXNetNode] = set()  # computed only from parameters and states of unknown batch size
        self.taken = set(variables.attrs)
        self.copies: Counter[str] = Counter()

    def build(self, output_refs: list[Reference]) -> Net:
        self.add_nodes(None)
        outputs: dict[str, Symbol] = {}
        for ref in output_refs:
            if ref[0] in self.unsized:
                raise ModelFileError(f"nothing determines the shape of the output {ref[0].name!r:.80}")
            name = (symbol := self.find(ref)).name or "output"
            outputs[self.unique(name) if name in outputs else name] = symbol
        fed = [*self.variables.inputs, *self.variables.labels]
        params = {name: array for name, array in self.variables.params.items() if name not in fed}
        loss = sum(self.totals[1:], self.totals[0]) if self.totals else None
        if loss is not None and fed:
            loss = loss / sym.size(self.named[fed[0]], 0)
        return Net(sym.group(outputs), self.variables.inputs, params, loss, self.variables.labels)

    def add_nodes(self, body: Body | None) -> None:
        for node in (node for node in self.members[body] if node not in self.outputs):
            if unsupported := self.unsupported_ops.get(node):
                name = self.unique(f"{node.name}_output")
                self.outputs[node] = list(unsupported.apply(*map(self.find, node.inputs), name=name))
            elif node.bodies:
                self.outputs[node] = self.apply_with_bodies(node)
            else:
                self.outputs[node] = (
                    self.apply(node, self.ops[node]) if node in self.ops else [self.variable(node.name)]
                )

    def call(self, body: Body, *arguments: Symbol) -> list[Symbol]:
        self.outputs.update((node, [x]) for node, x in zip(body.arguments, arguments, strict=True))
        self.add_nodes(body)
        return [self.read(reference) for reference in body.results]

    def apply_with_bodies(self, node: MXNetNode) -> list[Symbol]:
        inputs, n = [self.read(reference) for reference in operands(node)], carry_count(node)
        for i, (source, _) in enumerate(operands(node)[:n] if node.op == "_foreach" else ()):
            if source in self.unsized and source.op in _FILLS:  # a cell's `begin_state`, for time-major data
                shape = [dim if dim > 0 else sym.size(inputs[n], 1) for dim in self.ops[source].values.shape]
                inputs[i] = sym.broadcast_to(inputs[i], shape)
        outputs = apply_control_flow(
            node, inputs, lambda body: functools.partial(self.call, body), self.unique(node.name)
        )
        names = [f"{node.name}_output{i if len(outputs) > 1 else ''}" for i in range(len(outputs))]
        return [sym.identity(y, name=self.unique(name)) for y, name in zip(outputs, names, strict=True)]

    def variable(self, name: str) -> Symbol:
        if name not in self.named:
            self.named[name] = self.variables.create(name)
        return self.named[name]

    def unique(self, wanted: str) -> str:
        """An unused name, since MXNet allows duplicate node names."""
        name = wanted
        while name in self.taken:
            self.copies[wanted] += 1
            name = f"{wanted}#{self.copies[wanted] + 1}"
        self.taken.add(name)
        return name

    def find(self, reference: Reference) -> Symbol:
        node, index = reference
        if index >= len(self.outputs[node]):
            raise ModelFileError(f"output {index} of {node.name!r:.80} is used, but it has no such output")
        return self.outputs[node][index]

    def read(self, reference: Reference) -> Symbol:
        """A node's input. A loss head ignores any gradient that comes from later nodes."""
        symbol = self.find(reference)
        return sym.stop_gradient(symbol) if reference[0].op in LOSS_HEAD_INPUTS else symbol

    def apply(self, node: MXNetNode, op: MXNetOp) -> list[Symbol]:
        inputs = [self.read(reference) for reference in node.inputs]
        if node.op in LOSS_HEAD_INPUTS:
            prediction, total = split_loss_head(op, inputs, self.unique(f"{node.name}_output"))
            self.totals.append(total)
            return [prediction]
        op = self.with_stretching(node, op)
        if op.converter.creates:
            inputs = [sym.constant(0)]  # export treats a node without inputs as a leaf, and would not expand it
        is_split = hasattr(op.values, "num_outputs")
        if op.output_count == 1:
            return [op(*inputs, name=self.unique(f"{node.name}_output{'0' * is_split}"))]
        is_rnn = hasattr(op.values, "state_outputs")
        suffixes = ("output", "state", "state_cell") if is_rnn else [f"output{i}" for i in range(op.output_count)]
        parts = zip(op.apply(*inputs, name=self.unique(node.name)), suffixes, strict=False)
        return [sym.identity(part, name=self.unique(f"{node.name}_{suffix}")) for part, suffix in parts]

    def with_stretching(self, node: MXNetNode, op: MXNetOp) -> MXNetOp:
        """Track a state of unknown batch size, and mark the operator that combines it with data."""
        sources = [source for source, _ in node.inputs]
        unsized = tuple(i for i, source in enumerate(sources) if source in self.unsized)
        has_data = any(source not in self.unsized and source.name not in self.variables.slotted for source in sources)
        if (unsized and not has_data) or (node.op in _FILLS and min(op.values.shape, default=0) < 1):
            self.unsized.add(node)
        elif unsized and (op.converter.same_shapes or hasattr(op.values, "dim")):
            return dataclasses.replace(op, stretched=unsized)
        return op

"""Builds a `Net` from MXNet's two files."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fei import sym
from fei.errors import BadArgument, FeiError, ModelFileError
from fei.formats.from_mxnet.converters.registry import is_hint
from fei.formats.from_mxnet.loss_heads import HEAD_INPUTS, split_head
from fei.formats.from_mxnet.node import MXNetOp
from fei.formats.from_mxnet.params_file import parse_params
from fei.formats.from_mxnet.symbol_file import Entry, Reference, parse_symbol
from fei.formats.from_mxnet.upgrade import upgrade
from fei.formats.from_mxnet.variables import Variables
from fei.formats.git_lfs import refuse_lfs_pointer
from fei.formats.net import Net
from fei.formats.unsupported import Unsupported
from fei.graph.core import Symbol
from fei.graph.naming import user_line

_MAX_EXTRA_OUTPUTS = 200_000  # each takes memory, however few bytes the file spends on it
_FILLS = ("_zeros", "_ones", "_full", "_npi_zeros", "_npi_ones")


def load_mxnet(symbol_path: str | os.PathLike[str], params_path: str | os.PathLike[str] | None = None) -> Net:
    """Read an MXNet checkpoint or a Gluon export, of any version. Without `params_path`, the graph alone.

    Outputs and layers are named as MXNet lists them, such as `fc2_output`. A loss head gives its prediction as an
    output, and adds to `net.loss`, which is scaled as MXNet's `Module.fit` trains it.
    """
    data = _read(symbol_path)
    with _blaming(symbol_path):
        entries, heads = parse_symbol(data)
        entries = upgrade(entries, heads)
        ops, stand_ins = _operators(entries, heads)
    params = None
    if params_path is not None:
        data = _read(params_path)
        with _blaming(params_path):
            params = parse_params(data)
    with _blaming(symbol_path):
        return _Builder(Variables(entries, ops, params), stand_ins).build(entries, ops, heads)


def _read(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise BadArgument(f"load_mxnet needs the path of a file, not {path!r:.80}.", location=user_line())
    with _blaming(path):
        if not Path(path).is_file():
            raise ModelFileError("it is not a file" if Path(path).exists() else "there is no such file")
        data = Path(path).read_bytes()
    refuse_lfs_pointer(path, data[:1024])
    return data


@contextlib.contextmanager
def _blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (FeiError, OSError) as error:
        reason = error.message if isinstance(error, FeiError) else error.strerror or str(error)
        raise ModelFileError(f"cannot load {os.fspath(path)}: {reason.rstrip('.')}.") from None


def _operators(entries: list[Entry], heads: list[Reference]) -> tuple[dict[Entry, MXNetOp], dict[Entry, Unsupported]]:
    """The operator of every entry but the variables, and a stand-in for each that has none."""
    ops: dict[Entry, MXNetOp] = {}
    problems: dict[str, list[str]] = {}
    for entry in entries:
        if entry.op == "null":
            continue
        try:
            op = MXNetOp(entry.op, tuple(sorted(item for item in entry.attrs.items() if not is_hint(item[0]))))
            count = len(entry.inputs)
            if not (count == HEAD_INPUTS[entry.op] if entry.op in HEAD_INPUTS else op.accepts(count)):
                raise BadArgument(f"it cannot take {count} inputs.")
            ops[entry] = op
        except FeiError as error:
            problems.setdefault(f"{entry.op!r:.80}: {error.message}", []).append(f"{entry.name!r:.80}")
    report = "".join(f"\n  {problem} Used by {', '.join(names)}." for problem, names in problems.items())
    if problems and not any(all(source.op == "null" for source, _ in entry.inputs) for entry in ops):
        raise ModelFileError(f"fei cannot convert these nodes:{report}")  # there is no tensor to cut it at
    counts = {entry: 1 for entry in entries if entry.op != "null" and entry not in ops}
    for source, index in [*heads, *(reference for entry in entries for reference in entry.inputs)]:
        if source in counts:
            counts[source] = max(counts[source], index + 1)
    if sum(count - 1 for count in [*counts.values(), *(op.output_count for op in ops.values())]) > _MAX_EXTRA_OUTPUTS:
        raise ModelFileError(f"its nodes have more than {_MAX_EXTRA_OUTPUTS} outputs")
    return ops, {entry: Unsupported(entry.op, report, count) for entry, count in counts.items()}


class _Builder:
    def __init__(self, variables: Variables, stand_ins: dict[Entry, Unsupported]) -> None:
        self.variables, self.stand_ins = variables, stand_ins
        self.named: dict[str, Symbol] = {}  # the variables
        self.outputs: dict[Entry, list[Symbol]] = {}
        self.totals: list[Symbol] = []
        self.unsized: set[Entry] = set()  # made only of parameters, and states whose batch size is unknown
        self.taken = set(variables.attrs)
        self.copies: Counter[str] = Counter()

    def build(self, entries: list[Entry], ops: dict[Entry, MXNetOp], heads: list[Reference]) -> Net:
        for entry in entries:
            if stand_in := self.stand_ins.get(entry):
                name = self.unique(f"{entry.name}_output")
                self.outputs[entry] = list(stand_in.apply(*map(self.find, entry.inputs), name=name))
            else:
                self.outputs[entry] = self.apply(entry, ops[entry]) if entry in ops else [self.variable(entry.name)]
        outputs: dict[str, Symbol] = {}
        for head in heads:
            if head[0] in self.unsized:
                raise ModelFileError(f"nothing determines the shape of the output {head[0].name!r:.80}")
            name = (symbol := self.find(head)).name or "output"
            outputs[self.unique(name) if name in outputs else name] = symbol
        fed = [*self.variables.inputs, *self.variables.labels]
        params = {name: array for name, array in self.variables.params.items() if name not in fed}
        loss = sum(self.totals[1:], self.totals[0]) if self.totals else None
        if loss is not None and fed:
            loss = loss / sym.size(self.named[fed[0]], 0)
        return Net(sym.group(outputs), self.variables.inputs, params, loss, self.variables.labels)

    def variable(self, name: str) -> Symbol:
        if name not in self.named:
            self.named[name] = self.variables.create(name)
        return self.named[name]

    def unique(self, wanted: str) -> str:
        """MXNet lets nodes have the same name."""
        name = wanted
        while name in self.taken:
            self.copies[wanted] += 1
            name = f"{wanted}#{self.copies[wanted] + 1}"
        self.taken.add(name)
        return name

    def find(self, reference: Reference) -> Symbol:
        entry, index = reference
        if index >= len(self.outputs[entry]):
            raise ModelFileError(f"output {index} of {entry.name!r:.80} is used, but it has no such output")
        return self.outputs[entry][index]

    def apply(self, entry: Entry, op: MXNetOp) -> list[Symbol]:
        # A loss head ignores any gradient that comes from later nodes.
        inputs = [
            sym.stop_gradient(self.find(each)) if each[0].op in HEAD_INPUTS else self.find(each)
            for each in entry.inputs
        ]
        if entry.op in HEAD_INPUTS:
            prediction, total = split_head(op, inputs, self.unique(f"{entry.name}_output"))
            self.totals.append(total)
            return [prediction]
        op = self.with_stretching(entry, op)
        if op.converter.creates:
            inputs = [sym.constant(0)]  # an export takes a node without inputs for a leaf, and would not expand it
        is_split = hasattr(op.values, "num_outputs")
        if op.output_count == 1:
            return [op(*inputs, name=self.unique(f"{entry.name}_output{'0' * is_split}"))]
        is_rnn = hasattr(op.values, "state_outputs")
        suffixes = ("output", "state", "state_cell") if is_rnn else [f"output{i}" for i in range(op.output_count)]
        parts = zip(op.apply(*inputs, name=self.unique(entry.name)), suffixes, strict=False)
        return [sym.identity(part, name=self.unique(f"{entry.name}_{suffix}")) for part, suffix in parts]

    def with_stretching(self, entry: Entry, op: MXNetOp) -> MXNetOp:
        """Follow a state of unknown batch size until it meets data."""
        sources = [source for source, _ in entry.inputs]
        unsized = tuple(i for i, source in enumerate(sources) if source in self.unsized)
        has_data = any(each not in self.unsized and each.name not in self.variables.slotted for each in sources)
        if (unsized and not has_data) or (entry.op in _FILLS and min(op.values.shape, default=0) < 1):
            self.unsized.add(entry)
        elif unsized and (op.converter.same_shapes or hasattr(op.values, "dim")):
            return dataclasses.replace(op, stretched=unsized)
        return op

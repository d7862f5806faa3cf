"""Einstein summation, as a sequence of batched matrix multiplications in a greedy order."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function, require
from fei.graph.symbolic_dim import Dim, differ
from fei.ops.base.reshape import reshape, transpose
from fei.ops.base.size import DimSize, length, product
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import gather_rows

_SUBSCRIPT_PATTERN = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_ASSUMED_DIM = 64  # the size assumed for a dynamic axis when ordering the contractions


class LabeledTensor(NamedTuple):
    """A tensor with a label for each axis: a letter, or in an ellipsis a number that counts from its end."""

    x: Symbol
    labels: list[str]

    def lengths(self, labels: Sequence[str]) -> list[DimSize]:
        """The size of each label's axis, or 1 for a missing label."""
        return [length(self.x, self.labels.index(label)) if label in self.labels else 1 for label in labels]

    def arranged(self, labels: Sequence[str]) -> Symbol:
        """x with its axes in this order, and with an axis of size 1 for each missing label."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return reshape(transpose(self.x, order), self.lengths(labels))

    def summed(self, kept: Collection[str]) -> "LabeledTensor":
        """The sum over every label that is not in `kept`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return LabeledTensor(self.x.sum(axes), [label for label in self.labels if label in kept])


class Einsum(Op, kind="einsum"):
    subscripts: str
    operands = "number"

    def expand(self, first: Symbol, *others: Symbol) -> Symbol:
        texts, output_text = _parse(self.subscripts, 1 + len(others))
        terms = [_diagonals(x, _labels(text, x.ndim)) for text, x in zip(texts, (first, *others), strict=True)]
        dims = _dims(terms)
        dots = sum(label.isdigit() for label in dims)
        if dots and "..." not in output_text:
            raise ShapeError("the output needs an ellipsis (...) for the axes that have no letter")
        output = _labels(output_text, len(output_text.replace("...", "")) + dots)
        # An axis of size 1 broadcasts, so it can be dropped.
        terms = [_squeeze(term) for term in terms]
        while len(terms) > 1:
            terms = _contract_cheapest(terms, output, dims)
        return terms[0].summed(output).arranged(output)


def _parse(subscripts: str, count: int) -> tuple[list[str], str]:
    """The subscripts of each operand, and of the output."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    is_valid = all(re.fullmatch(_SUBSCRIPT_PATTERN, text) for text in (*texts, output))
    require(is_valid, f"{subscripts!r:.80} is not einsum's notation. Write it like 'bij,bjk->bik'.")
    require(len(texts) == count, f"{subscripts!r} describes {len(texts)} operands, but there are {count}.")
    if not arrow:
        return texts, "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    for letter in output.replace("...", ""):
        require(letter in left, f"the output of {subscripts!r} has the letter {letter}, which no operand has.")
        require(output.count(letter) == 1, f"the output of {subscripts!r} has the letter {letter} twice.")
    return texts, output


def _labels(text: str, rank: int) -> list[str]:
    before, dots, after = text.partition("...")
    ellipsis_rank = rank - len(before) - len(after)
    if ellipsis_rank < 0 or (ellipsis_rank and not dots):
        raise ShapeError(f"{text!r} does not describe {rank} axes")
    return [*before, *map(str, range(ellipsis_rank, 0, -1)), *after]


def _diagonals(x: Symbol, labels: list[str]) -> LabeledTensor:
    """Take the diagonal of each pair of axes that have the same label."""
    for a, b in itertools.combinations(range(len(labels)), 2):
        if labels[a] == labels[b]:
            if differ(x.shape[a], x.shape[b]):
                raise ShapeError(f"{labels[a]} has the lengths {x.shape[a]} and {x.shape[b]}")
            size, rest = length(x, a), [axis for axis in range(x.ndim) if axis not in (a, b)]
            merged = reshape(transpose(x, [a, b, *rest]), [size * size, *(length(x, axis) for axis in rest)])
            diagonal = gather_rows(merged, Iota()(size) * (size + 1), 0)
            return _diagonals(diagonal, [labels[axis] for axis in (a, *rest)])
    return LabeledTensor(x, labels)


def _dims(terms: list[LabeledTensor]) -> dict[str, Dim]:
    dims: dict[str, Dim] = {}
    for term in terms:
        for label, dim in zip(term.labels, term.x.shape, strict=True):
            if dims.get(label, 1) == 1:
                dims[label] = dim
            elif dim != 1 and differ(dim, dims[label]):
                axis_name = "an axis of the ellipsis" if label.isdigit() else label
                raise ShapeError(f"{axis_name} has the lengths {dims[label]} and {dim}")
    return dims


def _squeeze(term: LabeledTensor) -> LabeledTensor:
    labels = [label for label, dim in zip(term.labels, term.x.shape, strict=True) if dim != 1]
    return LabeledTensor(reshape(term.x, term.lengths(labels)), labels)


def _contract_cheapest(terms: list[LabeledTensor], output: list[str], dims: dict[str, Dim]) -> list[LabeledTensor]:
    """Replace the pair of terms whose contraction is smallest by that contraction."""

    def rest(pair: tuple[int, int]) -> list[LabeledTensor]:
        return [term for i, term in enumerate(terms) if i not in pair]

    def needed(pair: tuple[int, int]) -> set[str]:
        return set(output).union(*(term.labels for term in rest(pair)))

    def size(pair: tuple[int, int]) -> int:
        labels = needed(pair) & {label for i in pair for label in terms[i].labels}
        return math.prod(dim if isinstance(dim := dims[label], int) else _ASSUMED_DIM for label in labels)

    pair = min(itertools.combinations(range(len(terms)), 2), key=size)
    return [_contract(terms[pair[0]], terms[pair[1]], needed(pair)), *rest(pair)]


def _contract(a: LabeledTensor, b: LabeledTensor, needed: set[str]) -> LabeledTensor:
    """Contract two terms with one batched matmul, keeping the `needed` labels."""
    a, b = a.summed(needed | set(b.labels)), b.summed(needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([label for label in p.labels if label not in q.labels] for p, q in ((a, b), (b, a)))
    labels = batch + rows + columns
    if not inner:
        return LabeledTensor(a.arranged(labels) * b.arranged(labels), labels)

    def matrices(term: LabeledTensor, row_labels: list[str], column_labels: list[str]) -> Symbol:
        shape = [*term.lengths(batch), product(term.lengths(row_labels)), product(term.lengths(column_labels))]
        return reshape(term.arranged(batch + row_labels + column_labels), shape)

    result = matrices(a, rows, inner) @ matrices(b, inner, columns)
    return LabeledTensor(reshape(result, a.lengths(batch + rows) + b.lengths(columns)), labels)


@function
def einsum(subscripts: str, *operands: Operand, name: str | None = None) -> Symbol:
    """Einstein summation, as in `einsum("bij,bjk->bik", a, b)`: products summed over the letters not in the output."""
    require(isinstance(subscripts, str), "einsum takes its subscripts first, as text such as 'ij,jk->ik'.")
    _parse(subscripts, len(operands))
    return Einsum(subscripts)(*operands, name=name)

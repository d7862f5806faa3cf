"""Einstein summation, as a chain of batched matrix products."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Symbol, function, require
from fei.graph.symbolic_dim import Dim, differ
from fei.ops.base.reshape import reshape, transpose
from fei.ops.base.size import DimSize, length, product
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import gather_rows

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_GUESSED_LENGTH = 64  # for choosing the order of products when a length is unknown


class Term(NamedTuple):
    """A tensor with a label for each axis: a letter, or for an ellipsis a number that counts from its end."""

    x: Symbol
    labels: list[str]

    def lengths(self, labels: Sequence[str]) -> list[DimSize]:
        """The length for each label, or 1 for one that the term lacks."""
        return [length(self.x, self.labels.index(each)) if each in self.labels else 1 for each in labels]

    def arranged(self, labels: Sequence[str]) -> Symbol:
        """x with its axes in this order, and with length 1 for a label that it lacks."""
        order = [self.labels.index(each) for each in labels if each in self.labels]
        return reshape(transpose(self.x, order), self.lengths(labels))

    def summed(self, kept: Collection[str]) -> "Term":
        """The sum over every label but these."""
        axes = [axis for axis, each in enumerate(self.labels) if each not in kept]
        return Term(self.x.sum(axes), [each for each in self.labels if each in kept])


class Einsum(Op, kind="einsum"):
    subscripts: str
    operands = "number"

    def expand(self, first: Symbol, *others: Symbol) -> Symbol:
        texts, wanted = _parse(self.subscripts, 1 + len(others))
        terms = [_diagonals(x, _labels(text, x.ndim)) for text, x in zip(texts, (first, *others), strict=True)]
        dims = _dims(terms)
        dots = sum(label.isdigit() for label in dims)
        if dots and "..." not in wanted:
            raise ShapeNotAgree("the output needs an ellipsis (...) for the axes that have no letter")
        output = _labels(wanted, len(wanted.replace("...", "")) + dots)
        # An axis of length 1 broadcasts, which is the same as not being there.
        terms = [_without_ones(term) for term in terms]
        while len(terms) > 1:
            terms = _multiply_cheapest(terms, output, dims)
        return terms[0].summed(output).arranged(output)


def _parse(subscripts: str, count: int) -> tuple[list[str], str]:
    """The subscripts of each operand, and of the output."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    is_valid = all(re.fullmatch(_TERM, text) for text in (*texts, output))
    require(is_valid, f"{subscripts!r:.80} is not einsum's notation. Write it like 'bij,bjk->bik'.")
    require(len(texts) == count, f"{subscripts!r} describes {len(texts)} operands, but there are {count}.")
    if not arrow:
        return texts, "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    for letter in output.replace("...", ""):
        require(letter in left, f"the output of {subscripts!r} has the letter {letter}, which no operand has.")
        require(output.count(letter) == 1, f"the output of {subscripts!r} has the letter {letter} twice.")
    return texts, output


def _labels(text: str, rank: int) -> list[str]:
    head, dots, tail = text.partition("...")
    spare = rank - len(head) - len(tail)
    if spare < 0 or (spare and not dots):
        raise ShapeNotAgree(f"{text!r} does not describe {rank} axes")
    return [*head, *map(str, range(spare, 0, -1)), *tail]


def _diagonals(x: Symbol, labels: list[str]) -> Term:
    """Where a letter repeats, the elements whose indices for it are equal."""
    for a, b in itertools.combinations(range(len(labels)), 2):
        if labels[a] == labels[b]:
            if differ(x.shape[a], x.shape[b]):
                raise ShapeNotAgree(f"{labels[a]} has the lengths {x.shape[a]} and {x.shape[b]}")
            size, rest = length(x, a), [axis for axis in range(x.ndim) if axis not in (a, b)]
            merged = reshape(transpose(x, [a, b, *rest]), [size * size, *(length(x, axis) for axis in rest)])
            diagonal = gather_rows(merged, Iota()(size) * (size + 1), 0)
            return _diagonals(diagonal, [labels[axis] for axis in (a, *rest)])
    return Term(x, labels)


def _dims(terms: list[Term]) -> dict[str, Dim]:
    dims: dict[str, Dim] = {}
    for term in terms:
        for label, dim in zip(term.labels, term.x.shape, strict=True):
            if dims.get(label, 1) == 1:
                dims[label] = dim
            elif dim != 1 and differ(dim, dims[label]):
                shown = "an axis of the ellipsis" if label.isdigit() else label
                raise ShapeNotAgree(f"{shown} has the lengths {dims[label]} and {dim}")
    return dims


def _without_ones(term: Term) -> Term:
    labels = [label for label, dim in zip(term.labels, term.x.shape, strict=True) if dim != 1]
    return Term(reshape(term.x, term.lengths(labels)), labels)


def _multiply_cheapest(terms: list[Term], output: list[str], dims: dict[str, Dim]) -> list[Term]:
    """Replace the two terms whose product is smallest by that product."""

    def rest(pair: tuple[int, int]) -> list[Term]:
        return [term for i, term in enumerate(terms) if i not in pair]

    def needed(pair: tuple[int, int]) -> set[str]:
        return set(output).union(*(term.labels for term in rest(pair)))

    def size(pair: tuple[int, int]) -> int:
        labels = needed(pair) & {label for i in pair for label in terms[i].labels}
        return math.prod(dim if isinstance(dim := dims[label], int) else _GUESSED_LENGTH for label in labels)

    pair = min(itertools.combinations(range(len(terms)), 2), key=size)
    return [_multiply(terms[pair[0]], terms[pair[1]], needed(pair)), *rest(pair)]


def _multiply(a: Term, b: Term, needed: set[str]) -> Term:
    a, b = a.summed(needed | set(b.labels)), b.summed(needed | set(a.labels))
    batch = [each for each in a.labels if each in b.labels and each in needed]
    inner = [each for each in a.labels if each not in needed]
    rows, columns = ([each for each in p.labels if each not in q.labels] for p, q in ((a, b), (b, a)))
    labels = batch + rows + columns
    if not inner:
        return Term(a.arranged(labels) * b.arranged(labels), labels)

    def matrices(term: Term, down: list[str], across: list[str]) -> Symbol:
        shape = [*term.lengths(batch), product(term.lengths(down)), product(term.lengths(across))]
        return reshape(term.arranged(batch + down + across), shape)

    result = matrices(a, rows, inner) @ matrices(b, inner, columns)
    return Term(reshape(result, a.lengths(batch + rows) + b.lengths(columns)), labels)


@function
def einsum(subscripts: str, *operands: Operand, name: str | None = None) -> Symbol:
    """Products summed over the letters that the output lacks, as in `einsum("bij,bjk->bik", a, b)`."""
    require(isinstance(subscripts, str), "einsum takes its subscripts first, as text such as 'ij,jk->ik'.")
    _parse(subscripts, len(operands))
    return Einsum(subscripts)(*operands, name=name)

"""Symbolic dimensions: sizes that are not known until a batch arrives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TypeAlias

Monomial: TypeAlias = tuple[str, ...]


class SymbolicDim:
    """A polynomial in named sizes, so that reshaping (N, T, 64) to (N * T, -1) still infers the 64."""

    __slots__ = ("terms",)

    def __init__(self, terms: str | Mapping[Monomial, int]) -> None:
        self.terms: Mapping[Monomial, int] = {(terms,): 1} if isinstance(terms, str) else terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolicDim) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        parts = [
            "*".join(names if factor == 1 and names else (str(factor), *names))
            for names, factor in sorted(self.terms.items(), reverse=True)
        ]
        return "+".join(parts).replace("+-", "-")

    def __add__(self, other: Dim) -> Dim:
        total = Counter(self.terms)
        total.update(_terms(other))
        return _collect(total)

    def __mul__(self, other: Dim) -> Dim:
        total: Counter[Monomial] = Counter()
        for names, factor in self.terms.items():
            for other_names, other_factor in _terms(other).items():
                total[tuple(sorted(names + other_names))] += factor * other_factor
        return _collect(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)


Dim: TypeAlias = int | SymbolicDim


def _terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, SymbolicDim) else {(): int(dim)}


def _collect(terms: Mapping[Monomial, int]) -> Dim:
    kept = {names: factor for names, factor in terms.items() if factor}
    return SymbolicDim(kept) if any(kept) else kept.get((), 0)


def _divide(top: Dim, bottom: Dim) -> Dim:
    """The exact quotient if there is one, and otherwise a new named size."""
    if top == bottom:
        return 1
    opaque = SymbolicDim(f"({top})//({bottom})")
    if bottom == 0:
        return opaque
    if len(_terms(bottom)) > 1:
        # Guess from the longest terms, as in long division, and keep the guess if nothing is left over.
        guess = _divide(_longest(top), _longest(bottom))
        return guess if guess * bottom == top else opaque
    ((divisors, divisor),) = _terms(bottom).items()
    quotient = {}
    for names, factor in _terms(top).items():
        if Counter(divisors) - Counter(names) or (names and factor % divisor):
            return opaque
        quotient[tuple((Counter(names) - Counter(divisors)).elements())] = factor // divisor
    return _collect(quotient)


def _longest(dim: Dim) -> Dim:
    names = max(_terms(dim), key=lambda names: (len(names), names))
    return _collect({names: _terms(dim)[names]})


def differ(a: Dim, b: Dim) -> bool:
    """Whether two sizes are certainly not equal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def simpler(a: Dim, b: Dim) -> Dim:
    """The shorter of two expressions for sizes that must be equal."""
    return min(a, b, key=lambda dim: len(repr(dim)) if isinstance(dim, SymbolicDim) else 0)

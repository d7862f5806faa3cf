"""Symbolic dimensions: sizes that are not known until a batch arrives."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar, TypeAlias, TypeVar

T = TypeVar("T")
Monomial: TypeAlias = tuple[str, ...]


class RunTimeSize(str):
    """The name of a size that is known before each run: an input's, or one that `compute` derives from those.

    `inputs` are the input sizes that it depends on. `nominal` is a typical value, for heuristics only.
    """

    nominal: int
    inputs: frozenset[str]
    compute: Callable[[SizeValues], int]


class SymbolicDim:
    """A polynomial in named sizes, so that reshaping (N, T, 64) to (N * T, -1) still infers the 64.

    Equal polynomials are one object. `nominal` is None unless every name is a `RunTimeSize`.
    """

    __slots__ = ("__weakref__", "nominal", "terms")
    _interned: ClassVar[weakref.WeakValueDictionary[object, SymbolicDim]] = weakref.WeakValueDictionary()
    terms: Mapping[Monomial, int]
    nominal: int | None

    def __new__(cls, terms: str | Mapping[Monomial, int]) -> SymbolicDim:
        dim = super().__new__(cls)
        dim.terms = {(terms,): 1} if isinstance(terms, str) else terms
        try:
            dim.nominal = dim.value(operator.attrgetter("nominal"))
        except AttributeError:
            dim.nominal = None
        return cls._interned.setdefault(frozenset(dim.terms.items()), dim)

    def __deepcopy__(self, memo: object) -> SymbolicDim:
        return self

    def __repr__(self) -> str:
        parts = [
            "*".join(names if factor == 1 and names else (str(factor), *names))
            for names, factor in sorted(self.terms.items(), reverse=True)
        ]
        return "+".join(parts).replace("+-", "-")

    def value(self, size_of: Callable[[Any], int]) -> int:
        """The polynomial's value, given each name's."""
        return sum([factor * math.prod(map(size_of, names)) for names, factor in self.terms.items()])

    @functools.lru_cache(1 << 14, typed=True)  # noqa: B019 (a backend repeats a few sums thousands of times)
    def __add__(self, other: Dim) -> Dim:
        total = Counter(self.terms)
        total.update(_terms(other))
        return _collect(total)

    @functools.lru_cache(1 << 14, typed=True)  # noqa: B019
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


class SizeValues(dict[Any, int]):
    """The value of every dimension in one run, computed on demand from the input sizes that it starts with.

    `arrays` is the batch, for the sizes that depend on its values.
    """

    def __init__(self, arrays: Mapping[str, Any] | None = None) -> None:
        self.arrays = arrays or {}
        self._results: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The result of `compute`, which is called once for each key."""
        if key not in self._results:
            self._results[key] = compute()
        result: T = self._results[key]
        return result

    def __missing__(self, key: Dim | RunTimeSize) -> int:
        if isinstance(key, SymbolicDim):
            self[key] = key.value(self.__getitem__)
        else:
            self[key] = key.compute(self) if isinstance(key, RunTimeSize) else key
        return self[key]


class Assumptions:
    """What a trace with run-time sizes took for granted. Its step may run only on sizes for which all of it `holds`.

    `replacements` gives the dimension to use in place of a named size, since an earlier trace showed them equal.
    """

    def __init__(self, replacements: Mapping[str, Dim]) -> None:
        self.replacements = replacements
        self.equal: dict[tuple[Dim, Dim], None] = {}
        self.nonnegative: set[Dim] = set()
        self.reads_values = False  # whether some size depends on the batch's values, and not only on its shapes

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Record the assumptions that are made inside."""
        token = ASSUMPTIONS.set(self)
        try:
            yield
        finally:
            ASSUMPTIONS.reset(token)

    def holds(self, sizes: SizeValues) -> bool:
        """Whether the assumptions are true of one run's sizes."""
        return all(sizes[a] == sizes[b] for a, b in self.equal) and all(sizes[dim] >= 0 for dim in self.nonnegative)


ASSUMPTIONS: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


class NeedsStaticSizes(Exception):
    """Stops a trace with run-time sizes, so that it is repeated with the input sizes in `names` as numbers."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names


def run_time_size(
    name: str, typical: int, compute: Callable[[SizeValues], int] | None = None, inputs: Iterable[str] = ()
) -> Dim:
    """A named size: an input's, or one that `compute` derives from the `inputs`. A name must have only one meaning."""
    size = RunTimeSize(name)
    size.nominal, size.inputs = typical, frozenset(inputs if compute else [name])
    if compute:
        size.compute = compute
    dim, assumed = SymbolicDim(size), ASSUMPTIONS.get()
    if assumed is None or name not in assumed.replacements:
        return dim
    assumed.equal[dim, assumed.replacements[name]] = None
    return assumed.replacements[name]


def computed(function: Callable[..., int], *dims: Dim, name: str | None = None) -> Dim:
    """`function(*dims)`, computed now if they are static, and otherwise before each run."""
    if SymbolicDim not in map(type, dims):
        return function(*dims)
    return run_time_size(
        name or f"?{function.__name__}{dims}",
        function(*map(nominal, dims)),
        lambda sizes: function(*[sizes[dim] for dim in dims]),
        input_sizes(dims),
    )


def is_known(dim: Dim) -> bool:
    """Whether a size is static, or is known before each run. One that depends on a tensor's values is not."""
    return type(dim) is not SymbolicDim or dim.nominal is not None


def nominal(dim: Dim) -> int:
    """A typical value of a size that `is_known`. It may steer a heuristic, but must never decide a result."""
    return dim.nominal if type(dim) is SymbolicDim else dim  # type: ignore[return-value]


def input_sizes(dims: Iterable[Dim]) -> frozenset[str]:
    """The names of the input sizes that some dimensions depend on."""
    names = [name for dim in dims for monomial in _terms(dim) for name in monomial]
    return frozenset().union(*(name.inputs for name in names if isinstance(name, RunTimeSize)))


def specialize(*dims: Dim) -> None:
    """Ask for a step in which these sizes are numbers, for a rule that is wrong or slow without them.

    An export has no run-time sizes, and goes on with its symbolic ones.
    """
    if names := input_sizes(dims):
        raise NeedsStaticSizes(names)


def differ(a: Dim, b: Dim) -> bool:
    """Whether two sizes are certainly not equal. If that is not known, they are assumed to be equal."""
    if isinstance(a, int) and isinstance(b, int):
        return a != b
    if a != b and is_known(a) and is_known(b) and (assumed := ASSUMPTIONS.get()):
        assumed.equal[a, b] = None
    return False


def exceeds(a: Dim, b: Dim) -> bool:
    """Whether a is certainly larger than b. If that is not known, it is assumed not to be."""
    if isinstance(room := b - a, int):
        return room < 0
    if is_known(room) and (assumed := ASSUMPTIONS.get()):
        assumed.nonnegative.add(room)
    return False


def simpler(a: Dim, b: Dim) -> Dim:
    """The shorter of two expressions for sizes that must be equal."""
    return min(a, b, key=lambda dim: len(repr(dim)) if isinstance(dim, SymbolicDim) else 0)


def quotient(top: Dim, bottom: Dim) -> Dim | None:
    """top / bottom, if that is an integer for all sizes."""
    guess = top // bottom if isinstance(top, int) and isinstance(bottom, int) else _floor_quotient(top, bottom)
    return guess if guess is not None and guess * bottom == top else None


def linear_in(dim: Dim, variable: SymbolicDim) -> tuple[Dim, Dim]:
    """The a and b for which `dim` is a + b * variable, where `variable` is one input size."""
    ((name,),) = variable.terms
    offset = _collect({names: factor for names, factor in _terms(dim).items() if name not in names})
    slope = quotient(dim - offset, variable)
    assert slope is not None and name not in input_sizes([offset, slope]), f"{dim} is not linear in {name}"
    return offset, slope


def _terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, SymbolicDim) else {(): operator.index(dim)}


def _collect(terms: Mapping[Monomial, int]) -> Dim:
    kept = {names: factor for names, factor in terms.items() if factor}
    return SymbolicDim(kept) if any(kept) else kept.get((), 0)


def _divide(top: Dim, bottom: Dim) -> Dim:
    """The floor of the quotient: a polynomial if there is one, and otherwise a new named size."""
    if (exact := _floor_quotient(top, bottom)) is not None:
        return exact
    name = f"({top})//({bottom})"
    if is_known(top) and is_known(bottom) and nominal(bottom):
        return computed(operator.floordiv, top, bottom, name=name)
    return SymbolicDim(name)


@functools.lru_cache(1 << 14, typed=True)
def _floor_quotient(top: Dim, bottom: Dim) -> Dim | None:
    if top == bottom:
        return 1
    if bottom == 0 or top == 0:
        return None if bottom == 0 else 0
    if len(_terms(bottom)) > 1:
        # Guess from the longest terms, as in long division, and keep the guess if nothing is left over.
        guess = _floor_quotient(_longest(top), _longest(bottom))
        return guess if guess is not None and guess * bottom == top else None
    ((divisors, divisor),) = _terms(bottom).items()
    result = {}
    for names, factor in _terms(top).items():
        if Counter(divisors) - Counter(names) or (names and factor % divisor):
            return None
        result[tuple((Counter(names) - Counter(divisors)).elements())] = factor // divisor
    return _collect(result)


def _longest(dim: Dim) -> Dim:
    names = max(_terms(dim), key=lambda names: (len(names), names))
    return _collect({names: _terms(dim)[names]})

"""Names, scopes, weight sharing, and the user's source line for each node."""

import contextlib
import functools
import itertools
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from fei.errors import BadArgument, is_internal

P = ParamSpec("P")
T = TypeVar("T")

_serials = itertools.count()
_scope: ContextVar[str] = ContextVar("scope", default="")
_location: ContextVar[str | None] = ContextVar("location", default=None)
_blocks: ContextVar[tuple["_BlockCall", ...]] = ContextVar("blocks", default=())


@dataclass(frozen=True, eq=False)
class Label:
    """The naming record that a layer shares with the variables that it creates.

    `name` includes the scope. Without one, the layer is numbered when its graph is known; saving then pins that name,
    and marks it `automatic`. `note` says why an imported array does not train, and is not saved. `module` is where
    an imported node was in its original model, such as "/encoder/layer.0". It affects no name.
    """

    kind: str
    scope: str = ""
    name: str | None = None
    automatic: bool = False
    note: str = ""
    module: str = ""
    serial: int = field(default_factory=_serials.__next__)


def new_label(kind: str, name: str | None) -> Label:
    """A label in the current scope."""
    if name is not None and not (isinstance(name, str) and name):
        raise BadArgument(f"the name of {kind} must be some text, not {name!r:.80}.", location=user_line())
    prefix = _scope.get()
    return reuse((kind, name), lambda: Label(kind, prefix, name and prefix + name, automatic=name is None))


@contextlib.contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Prefix the names of everything created inside with `name` and a dot.

    Example:
        >>> with sym.scope("encoder"):
        ...     y = sym.fully_connected(sym.variable("x"), 4, name="fc")
        >>> y.name
        'encoder.fc'
    """
    if not (isinstance(name, str) and name):
        raise BadArgument(f"the name of a scope must be some text, not {name!r:.80}.", location=user_line())
    with _setting(_scope, f"{_scope.get()}{name}."):
        yield


@dataclass
class _BlockCall:
    """One call of a `shared` function. `made` holds what its first call created."""

    made: dict[Hashable, Any]
    scope: str
    counts: Counter[Hashable] = field(default_factory=Counter)


def shared(block: Callable[P, T]) -> Callable[P, T]:
    """Make a function of symbols use the same parameters each time it is called.

    Example:
        >>> tower = sym.shared(lambda x: sym.fully_connected(x, 4, bias=False, name="fc"))
        >>> (tower(sym.variable("a")) - tower(sym.variable("b"))).list_arguments()
        ['a', 'fc.weight', 'b']
    """
    made: dict[Hashable, Any] = {}

    @functools.wraps(block)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with _setting(_blocks, (*_blocks.get(), _BlockCall(made, _scope.get()))):
            return block(*args, **kwargs)

    return call


def reuse(key: Hashable, make: Callable[[], T]) -> T:
    """Call `make`, or inside a shared block return what the block's first call made at this point."""
    places = []
    for call in reversed(_blocks.get()):
        place = (_scope.get().removeprefix(call.scope), key)
        call.counts[place] += 1
        places.append((call.made, (place, call.counts[place])))
    earlier = [made[numbered] for made, numbered in places if numbered in made]
    found: T = earlier[0] if earlier else make()
    for made, numbered in places:
        made.setdefault(numbered, found)
    return found


def located(location: str) -> contextlib.AbstractContextManager[None]:
    """Attribute the nodes created inside to `location`, such as a line of a config."""
    return _setting(_location, location)


def user_line() -> str | None:
    """The innermost line being run that is not fei's own."""
    if location := _location.get():
        return location
    frame = sys._getframe(1)
    while is_internal(frame.f_code):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{line}   {linecache.getline(file, line).strip()}".rstrip()

"""What `scan`, `cond` and `while_loop` accept: functions, conditions and pytrees of symbols."""

from collections.abc import Iterable
from typing import Any

from fei.errors import ShapeError
from fei.graph.core import Symbol, lift, require
from fei.graph.pytree import by_path, flatten
from fei.graph.types import BOOL, agree
from fei.ops.base.elementwise import cast

CHANGED_CARRY = "the carry must keep its structure. It starts as {}, but a step returns {}."


class Structure:
    """The structure of a pytree, such as a carry. The first tree that is flattened sets it, and the others must fit.

    `names` are the expressions that reach the leaves from `root`. `mismatch` has a {} for each of two such lists.
    """

    def __init__(self, root: str, mismatch: str = "the structure changed from {} to {}.") -> None:
        self.names: tuple[str, ...] = ()
        self._root, self._mismatch = root, mismatch
        self._rebuild: Any = None

    def flatten(self, tree: Any) -> list[Symbol]:
        """The leaves as symbols, in the order of the first tree."""
        leaves = {self._root + path: lift(leaf) for path, leaf in by_path(tree).items()}
        if self._rebuild is None:
            self.names, self._rebuild = tuple(leaves), flatten(tree)[1]
        listed = [", ".join(names) or "nothing" for names in (self.names, leaves)]
        require(leaves.keys() == set(self.names), self._mismatch.format(*listed))
        return [leaves[name] for name in self.names]

    def unflatten(self, leaves: Iterable[Symbol]) -> Any:
        """A tree of this structure around some leaves."""
        return self._rebuild(leaves)


def as_predicate(x: Symbol) -> Symbol:
    """A condition with one element as a boolean scalar."""
    if not agree(x.shape, (1,) * x.ndim):
        raise ShapeError(f"the condition must be one value, not of shape {x.shape}; use sym.where, any or all")
    return cast(x.reshape(()), BOOL)


def check_callable(**functions: object) -> None:
    """Raise unless each argument is a function."""
    for name, function in functions.items():
        require(callable(function), f"{name} must be a function, not {function!r:.80}.")

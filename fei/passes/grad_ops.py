"""`sym.grad` and `sym.custom_gradient`: gradients as nodes of the user's graph, which expand at bind."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fei.errors import NoGradient, ShapeError
from fei.graph.core import Op, Operand, Symbol, lift, require
from fei.graph.pytree import flatten
from fei.graph.tracer import as_tuple, tracer
from fei.graph.types import TensorType, agree
from fei.keywords import suggests_keywords
from fei.ops.base.elementwise import StopGradient, cast
from fei.ops.base.reshape import broadcast_to, filled_like
from fei.ops.base.size import lengths
from fei.ops.tensor.creation import ZerosLike
from fei.passes.autodiff import gradients

Tree = TypeVar("Tree")


class Grad(Op, kind="grad"):
    """The VJP as an operator. Its inputs are y, `count` symbols to differentiate with respect to, and any cotangent."""

    count: int

    @property
    def output_count(self) -> int:
        return self.count

    def watches(self, *inputs: Symbol) -> Sequence[Symbol]:
        return inputs[1 : 1 + self.count]

    def infer(self, y: Symbol, *rest: Symbol) -> tuple[TensorType, ...]:
        wrt, cotangent = rest[: self.count], rest[self.count :]
        if any(x.dtype.kind != "f" for x in (y, *wrt)):
            raise NoGradient("whole numbers and booleans have no gradient")
        if not cotangent and any(dim != 1 for dim in y.shape):
            raise NoGradient("the output is not a scalar, so its gradient needs a head; or take its sum")
        if cotangent and cotangent[0].ndim and not agree(cotangent[0].shape, y.shape):
            raise ShapeError("the head must have the output's shape")
        return tuple(TensorType(x.shape, x.dtype) for x in wrt)

    def expand(self, y: Symbol, *rest: Symbol) -> tuple[Symbol, ...]:
        self.infer(y, *rest)
        wrt, cotangent = rest[: self.count], rest[self.count :]
        seed = broadcast_to(cast(cotangent[0], y.dtype), lengths(y)) if cotangent else filled_like(y, 1)
        return tuple(gradients({y: seed}, wrt))


@suggests_keywords
def grad(y: Symbol, wrt: Tree, head: Operand | None = None, *, name: str | None = None) -> Tree:
    """The gradient of sum(y * head) for each symbol in `wrt`, in its structure. It can be differentiated again.

    Args:
        y: The symbol to differentiate.
        wrt: A symbol, or tuples, lists, dicts and dataclasses of symbols.
        head: The cotangent, of the shape of y. A scalar y needs none.

    Example:
        >>> float(fei.evaluate(lambda x: sym.grad(x**3, x))(2.0))
        12.0
    """
    leaves, rebuild = flatten(wrt)
    require(all(isinstance(leaf, Symbol) for leaf in leaves), f"wrt must hold only symbols, not {wrt!r:.80}.")
    results = Grad(len(leaves)).apply(y, *leaves, *([] if head is None else [head]), name=name) if leaves else ()
    tree: Tree = rebuild(results)
    return tree


class ArgumentPlaceholder(StopGradient, kind="custom_argument"):
    """Stands for an argument inside a function with a custom VJP."""

    mergeable = False

    def evaluate(self, x: Any) -> Any:
        return None


class CotangentPlaceholder(ArgumentPlaceholder, kind="custom_head"):
    """Stands for the cotangent inside a custom VJP."""


class CustomGradient(Op, kind="custom_gradient"):
    """A result with a custom VJP, which is stored as ordinary nodes so that it can be saved.

    The inputs are the result, the cotangent's placeholder, then for the arguments: their placeholders, themselves,
    and their gradients.
    """

    def infer(self, result: Symbol, cotangent: Symbol, *rest: Symbol) -> TensorType:
        return TensorType(result.shape, result.dtype)

    def expand(self, result: Symbol, cotangent: Symbol, *rest: Symbol) -> Symbol:
        return result

    def gradient(
        self, cotangent: Symbol, y: Symbol, result: Symbol, placeholder: Symbol, *rest: Symbol
    ) -> list[Symbol | None]:
        count = len(rest) // 3
        inside, arguments, rule = rest[:count], rest[count : 2 * count], rest[2 * count :]
        # With the real arguments in place, the rule can itself be differentiated.
        grads = tracer().reapply(rule, {placeholder: cotangent, **dict(zip(inside, arguments, strict=True))})
        # The result passes the cotangent on too, for any weights that the function uses besides its arguments.
        return [cotangent, None, *[None] * count, *grads]


def custom_gradient(function: Callable[..., tuple[Symbol, Callable[[Symbol], Any]]]) -> Callable[..., Symbol]:
    """Decorate a function of symbols that returns its result and its own gradient rule (VJP).

    The rule takes the cotangent, and returns one gradient for each positional argument, with None for zero.

    Example:
        >>> @sym.custom_gradient
        ... def straight_through_round(x):
        ...     return sym.round(x), lambda cotangent: cotangent
        >>> value, (gradient,) = fei.value_and_grad(straight_through_round)(1.7)
        >>> float(value), float(gradient)
        (2.0, 1.0)
    """

    @functools.wraps(function)
    def apply(*arguments: Operand, **settings: Any) -> Symbol:
        real = [lift(argument) for argument in arguments]
        inside = [ArgumentPlaceholder()(x) for x in real]
        returned = function(*inside, **settings)
        is_pair = isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])
        require(is_pair and isinstance(returned[0], Symbol), "a custom gradient must return (a symbol, its rule).")
        cotangent = CotangentPlaceholder()(returned[0])
        rule = as_tuple(returned[1](cotangent))
        require(len(rule) == len(real), f"the rule gave {len(rule)} gradients for {len(real)} arguments.")
        filled = [ZerosLike()(x) if gradient is None else gradient for x, gradient in zip(inside, rule, strict=True)]
        return CustomGradient()(returned[0], cotangent, *inside, *real, *filled)

    return apply

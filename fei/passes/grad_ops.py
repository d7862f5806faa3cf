"""Gradients as parts of the user's graph. They are nodes like any other until binding gives them shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fei.errors import NoGradient, ShapeNotAgree
from fei.graph.core import Op, Operand, Symbol, lift, require, walk
from fei.graph.pytree import flatten
from fei.graph.tracer import as_tuple
from fei.graph.types import TensorType, agree
from fei.ops.base.elementwise import StopGradient, cast
from fei.ops.base.reshape import broadcast_to, filled_like
from fei.ops.base.size import lengths
from fei.ops.tensor.creation import ZerosLike
from fei.passes.autodiff import gradients

Tree = TypeVar("Tree")


class Grad(Op, kind="grad"):
    """The inputs are y, then `count` symbols to differentiate with respect to, then the head if there is one."""

    count: int

    @property
    def output_count(self) -> int:
        return self.count

    def watches(self, *inputs: Symbol) -> Sequence[Symbol]:
        return inputs[1 : 1 + self.count]

    def infer(self, y: Symbol, *rest: Symbol) -> tuple[TensorType, ...]:
        wrt, head = rest[: self.count], rest[self.count :]
        if any(each.dtype.kind != "f" for each in (y, *wrt)):
            raise NoGradient("whole numbers and booleans have no gradient")
        if not head and any(dim != 1 for dim in y.shape):
            raise NoGradient("the output is not a scalar, so its gradient needs a head; or take its sum")
        if head and head[0].ndim and not agree(head[0].shape, y.shape):
            raise ShapeNotAgree("the head must have the output's shape")
        return tuple(TensorType(each.shape, each.dtype) for each in wrt)

    def expand(self, y: Symbol, *rest: Symbol) -> tuple[Symbol, ...]:
        self.infer(y, *rest)
        wrt, head = rest[: self.count], rest[self.count :]
        seed = broadcast_to(cast(head[0], y.dtype), lengths(y)) if head else filled_like(y, 1)
        return tuple(gradients({y: seed}, wrt))


def grad(y: Symbol, wrt: Tree, head: Operand | None = None, *, name: str | None = None) -> Tree:
    """The gradient of sum(y * head) for each symbol in `wrt`, in its structure. A scalar y needs no head.

    `wrt` is a symbol, or tuples, lists, dicts and dataclasses of them. The results can be differentiated again.
    """
    leaves, rebuild = flatten(wrt)
    require(all(isinstance(each, Symbol) for each in leaves), f"wrt must hold only symbols, not {wrt!r:.80}.")
    results = Grad(len(leaves)).apply(y, *leaves, *([] if head is None else [head]), name=name) if leaves else ()
    tree: Tree = rebuild(results)
    return tree


class Argument(StopGradient, kind="custom_argument"):
    """Stands for an argument inside a function that has its own gradient rule."""

    mergeable = False

    def evaluate(self, x: Any) -> Any:
        return None


class Head(Argument, kind="custom_head"):
    """Stands for the head inside that rule."""


class CustomGradient(Op, kind="custom_gradient"):
    """The inputs are the result, its `Head`, each `Argument`, each real argument, and each gradient.

    The rule is thus ordinary nodes of the same graph, which is how it can be saved.
    """

    def infer(self, result: Symbol, head: Symbol, *rest: Symbol) -> TensorType:
        return TensorType(result.shape, result.dtype)

    def expand(self, result: Symbol, head: Symbol, *rest: Symbol) -> Symbol:
        return result

    def gradient(self, head: Symbol, y: Symbol, result: Symbol, stand_in: Symbol, *rest: Symbol) -> list[Symbol | None]:
        count = len(rest) // 3
        inside, arguments, rule = rest[:count], rest[count : 2 * count], rest[2 * count :]
        # With the real arguments in place, the rule can itself be differentiated.
        new = {stand_in: head, **dict(zip(inside, arguments, strict=True))}
        for node in walk(rule):
            if node.outputs[0] not in new and any(each in new for each in node.inputs):
                new.update(zip(node.outputs, node.op.apply(*(new.get(x, x) for x in node.inputs)), strict=True))
        # The result passes the head on too, for any weights that the function uses besides its arguments.
        return [head, None, *[None] * count, *(new.get(each, each) for each in rule)]


def custom_gradient(function: Callable[..., tuple[Symbol, Callable[[Symbol], Any]]]) -> Callable[..., Symbol]:
    """A decorator for a function of symbols that returns its result and its own gradient rule.

    The rule takes the head, and returns one gradient for each positional argument, with None for zero:

        @sym.custom_gradient
        def straight_through_round(x):
            return sym.round(x), lambda head: head
    """

    @functools.wraps(function)
    def apply(*arguments: Operand, **settings: Any) -> Symbol:
        real = [lift(each) for each in arguments]
        inside = [Argument()(each) for each in real]
        returned = function(*inside, **settings)
        is_pair = isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])
        require(is_pair and isinstance(returned[0], Symbol), "a custom gradient must return (a symbol, its rule).")
        head = Head()(returned[0])
        rule = as_tuple(returned[1](head))
        require(len(rule) == len(real), f"the rule gave {len(rule)} gradients for {len(real)} arguments.")
        filled = [ZerosLike()(x) if each is None else each for x, each in zip(inside, rule, strict=True)]
        return CustomGradient()(returned[0], head, *inside, *real, *filled)

    return apply

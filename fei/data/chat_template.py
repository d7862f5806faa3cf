"""Renders a model's chat template in Jinja's sandbox, with the options and helpers that transformers gives it.

A template is a stranger's program. The sandbox keeps it from Python's internals, but not from looping for ever or
filling the memory. So every value that it makes and every turn of a loop is charged to a budget.
"""

import datetime
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from fei.errors import BadArgument, ModelFileError

_BUDGET = 20_000_000  # characters, besides an allowance that grows with the conversation
_STEP = 50  # what one step costs, in characters
_LONGEST_TEMPLATE = 200_000
# The functions whose result can be as large as the product of their arguments' sizes, or as a number among them.
_MULTIPLYING = re.compile(r"(sync_)?(do_)?(replace|join|indent|translate|wordwrap|urlize|expandtabs)")
_WIDENING = re.compile(r"(sync_)?(do_)?(center|[lr]just|zfill|batch|slice|format(_map)?|to_bytes|round|%)")


class ChatTemplate:
    """A compiled template. `tokens` are its variables for special tokens, such as `bos_token`."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self._sandbox, self._tokens = _Sandbox(), tokens
        try:
            if len(source) > _LONGEST_TEMPLATE:
                raise jinja2.TemplateError(f"it is longer than {_LONGEST_TEMPLATE:,} characters")
            tree = _Metering().visit(self._sandbox.parse(source))
            self._template = self._sandbox.from_string(tree.set_environment(self._sandbox))
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise ModelFileError(f"cannot read the model's chat template: {str(error).rstrip('.'):.200}.") from None

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Any = None, *, prompt: bool = False) -> str:
        """The conversation as text. With `prompt`, it ends with the header of the assistant's next turn."""
        size = len(json.dumps([messages, tools], default=str))
        self._sandbox.budget = _BUDGET + 50 * size * (len(messages) + 1)
        try:
            return self._template.render(
                self._tokens, messages=messages, tools=tools, documents=None, add_generation_prompt=prompt
            )
        except (_OverBudget, RecursionError, MemoryError):
            raise ModelFileError("the model's chat template loops for too long, or makes too much text.") from None
        except jinja2.exceptions.SecurityError as error:
            raise ModelFileError(f"the model's chat template is unsafe: {str(error).rstrip('.'):.200}.") from None
        except _Refusal as error:
            raise BadArgument(f"the model's chat template refuses it: {str(error).rstrip('.'):.200}.") from None
        except Exception as error:  # a template can raise whatever Python does
            raise BadArgument(f"the model's chat template fails on it: {str(error).rstrip('.'):.200}.") from None


class _OverBudget(Exception):
    """The template has used up its budget."""


class _Refusal(Exception):
    """The template called `raise_exception`."""


class _Generation(Extension):
    """`{% generation %}`, which some templates put around the assistant's text. Its body is rendered as it is."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it for instances)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its values are charged one by one, so it must not print them all


class _Metering(NodeTransformer):
    """Passes what the sandbox has no hook for through a filter that charges it: loops, literals and output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_turns")
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_filtered(child) for child in node.nodes]
        elif isinstance(node, nodes.Compare | nodes.Operand):
            node.expr = _filtered(node.expr)
        is_literal = isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load"
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _filtered(node) if is_literal or is_slice else node


def _filtered(node: Any, name: str = "_charged") -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols], optimized=False)
        self.budget = _BUDGET
        del self.globals["lipsum"], self.filters["pprint"]
        self.globals |= {"raise_exception": _refuse, "strftime_now": _strftime_now, "namespace": _Namespace}
        self.filters = {name: self._metered(function) for name, function in self.filters.items()}
        # A filter that takes the context is never run while compiling.
        self.filters["_charged"] = jinja2.pass_context(lambda _, value: self._charged(value))
        self.filters["_turns"] = jinja2.pass_context(lambda _, items: self._turns(items))
        self.filters["tojson"] = self._tojson

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        args = tuple(map(self._listed, args))
        self._reserve(getattr(function, "__name__", ""), [owner, *args, *given])
        return self._charged(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            self._spend((left.bit_length() * max(right, 0)) ** 2)
        elif operator == "*" and isinstance(left, int) and isinstance(right, int):
            self._spend(left.bit_length() * right.bit_length())
        elif operator == "*":
            self._spend(self._extent(left) * self._extent(right))
        elif operator == "%" and isinstance(left, str):
            self._reserve(operator, [left, *(right if isinstance(right, tuple) else [right])])
        return self._charged(super().call_binop(context, operator, left, right))

    def _metered(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            args = tuple(map(self._listed, args))
            self._reserve(function.__name__, [*args, *kwargs.values()])
            return self._charged(function(*args, **kwargs))

        return metered

    def _tojson(
        self, value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: Any = False
    ) -> str:
        """JSON as the models were trained on it. Jinja's own filter escapes HTML and sorts the keys."""
        self._spend(self._extent(indent))
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        return "".join(map(self._charged, encoder.iterencode(value)))

    def _reserve(self, name: str, arguments: list[Any]) -> None:
        """Charge for a call before it runs, with the most that it can make."""
        self._charged(arguments)
        if _MULTIPLYING.fullmatch(name):
            texts = [len(x) if isinstance(x, str | list | tuple) else self._extent(x) for x in arguments]
            *_, second, first = sorted([1, 1, *texts])
            self._spend(first * second)
        elif _WIDENING.fullmatch(name):
            widths = [int(x[:20]) for text in arguments if isinstance(text, str) for x in re.findall(r"\d+", text)]
            fields = sum(x.count("%") + x.count("{") for x in arguments if isinstance(x, str))
            self._spend((fields + 1) * max(map(self._extent, [*arguments, *widths])))

    def _extent(self, value: Any) -> int:
        """A number itself, or the size of anything else."""
        before = self.budget
        self._charged(value)
        return abs(value) if isinstance(value, int) else max(1, before - self.budget - _STEP)

    def _charged(self, value: Any) -> Any:
        self._spend(_STEP + (len(value) if isinstance(value, str | bytes | range) else 0))
        if isinstance(value, dict | list | tuple | MappingView):
            items: Any = value.items() if isinstance(value, dict) else value
            for item in items:
                self._charged(item)
        return value

    def _listed(self, value: Any) -> Any:
        """A lazy filter's result as a list, whose size is known."""
        return list(self._turns(value)) if hasattr(value, "gi_frame") else value

    def _turns(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._spend(_STEP)
            yield item

    def _spend(self, amount: int) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise _OverBudget


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _strftime_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)

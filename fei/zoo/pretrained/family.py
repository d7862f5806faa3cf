"""The registry of model families, and what their functions share."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, TypeVar

from fei import sym
from fei.graph.core import Group, Symbol, walk
from fei.graph.graph import replace_ops
from fei.ops.nn.attention import Attention
from fei.ops.nn.random import Dropout
from fei.passes.recompute import RegionInput, RegionOutput
from fei.registry import Registry

F = TypeVar("F", bound=Callable[..., Any])

Keys: TypeAlias = Collection[str]  # the names of a checkpoint's tensors
Activation: TypeAlias = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu", "swish"]

FAMILIES: Registry[Mapping[str, Symbol]] = Registry("model family", public=False)
ACTIVATIONS: dict[Activation, Callable[[Symbol], Symbol]] = {
    "gelu": sym.gelu,
    "gelu_new": functools.partial(sym.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(sym.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * sym.sigmoid(1.702 * x),
    "relu": sym.relu,
    "silu": sym.silu,
    "swish": sym.silu,
}
_recomputes = ContextVar("recomputes", default=False)


def register_family(model_type: str) -> Callable[[F], F]:
    """Teach `load_pretrained` the checkpoints whose config.json has this `model_type`.

    The decorated function takes the names of the checkpoint's tensors, and by keyword the config's settings that it
    lists. A setting is checked against its annotation, so a `Literal` refuses the values that are not implemented.
    It returns the outputs by name. Its inputs are the variables whose declared shape starts with None, and every other
    variable is read from the tensor of its name. A norm's `gamma` and `beta` also match `weight` and `bias`.

    Example:
        >>> @fei.register_family("one_layer")
        ... def one_layer(keys, *, width: int, classes: int = 2):
        ...     return {"logits": sym.fully_connected(sym.variable("x", shape=(None, width)), classes, name="fc")}
    """
    return FAMILIES.register(model_type)


def base_scope(keys: Keys, prefix: str) -> contextlib.AbstractContextManager[None]:
    """The scope of the base model, which a checkpoint has only if it also has a task head."""
    return sym.scope(prefix) if any(key.startswith(f"{prefix}.") for key in keys) else contextlib.nullcontext()


def dropout(x: Symbol, rate: float) -> Symbol:
    """Dropout, with no node for a rate of 0."""
    return sym.dropout(x, rate) if rate else x


def token_input(name: str) -> Symbol:
    """An input of integers, (batch, sequence)."""
    return sym.variable(name, shape=(None, None), dtype="int64", attrs={"__axes__": json.dumps(["batch", "sequence"])})


def without_padding_gradient(embedded: Symbol, ids: Symbol, pad: int | None) -> Symbol:
    """An embedding's output, through which the row for padding gets no gradient, as with PyTorch's `padding_idx`."""
    return (
        embedded if pad is None else sym.where(sym.expand_dims(ids == pad, -1), sym.stop_gradient(embedded), embedded)
    )


@contextlib.contextmanager
def recomputing(enabled: bool) -> Iterator[None]:
    """Make each block that is built inside a region of `sym.recompute`."""
    token = _recomputes.set(enabled)
    try:
        yield
    finally:
        _recomputes.reset(token)


def block_input(x: Symbol) -> Symbol:
    """Mark where a block starts, for `recomputing`."""
    return RegionInput()(x) if _recomputes.get() else x


def block_output(x: Symbol) -> Symbol:
    """Mark where a block ends."""
    return RegionOutput()(x) if _recomputes.get() else x


def blocks(block: Callable[[Symbol], Symbol], x: Symbol, name: str, count: int) -> Symbol:
    """Apply `block` `count` times, each with its own parameters, in the scopes `name`.0, `name`.1 and so on."""
    for index in range(count):
        with sym.scope(f"{name}.{index}"):
            x = block_output(block(block_input(x)))
    return x


def language_inputs() -> tuple[Symbol, Symbol, Symbol]:
    """A language model's ids, mask and positions. The positions are one node, which generation replaces."""
    ids = token_input("input_ids")
    return ids, token_input("attention_mask"), sym.arange(sym.size(ids, 1), name="position_ids")


def language_outputs(keys: Keys, x: Symbol, vocab_size: int, tied: Symbol | None) -> dict[str, Symbol]:
    """A language model's outputs. `tied` is the embedding's table, if the output layer shares it."""
    x = sym.identity(x, name="last_hidden_state")
    has_no_head = "score.weight" in keys or not any(key.startswith(("model.", "transformer.")) for key in keys)
    if tied is None and has_no_head and "lm_head.weight" not in keys:
        return {"last_hidden_state": x}
    logits = sym.fully_connected(x, vocab_size, weight=tied, bias=False, name="lm_head")
    return {"logits": sym.identity(logits, name="logits"), "last_hidden_state": x}


def mark_dropout(outputs: Mapping[str, Symbol]) -> Group:
    """A copy of a family's graph whose dropout is marked as pretrained, which turns it off in a frozen backbone."""
    marked = {
        node: dataclasses.replace(op, pretrained=True)
        for node in walk(outputs.values())
        if isinstance(op := node.op, Dropout) or (isinstance(op, Attention) and op.dropout)
    }
    return replace_ops(outputs, marked)


def class_count(id2label: Mapping[Any, str] | None, num_labels: int) -> int:
    """The width of a checkpoint's classifier."""
    return len(id2label) if id2label else num_labels

"""Variables, constants and groups, and the creation and checking of layers' parameters."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fei import init as initializers
from fei.errors import BadInitValue, FeiError, ShapeError
from fei.graph.core import ConstantOp, Group, Op, Operand, Role, Symbol, as_constant_array, function, require
from fei.graph.graph import as_outputs
from fei.graph.naming import Label, new_label, reuse, user_line
from fei.graph.types import agree, as_dtype, as_shape
from fei.graph.variable import Variable


@function
def variable(
    name: str,
    *,
    shape: Sequence[int | None] | None = None,
    dtype: DTypeLike | None = None,
    init: initializers.InitializerLike | None = None,
    lr_mult: float = 1,
    wd_mult: float | None = None,
    trainable: bool = True,
    attrs: Mapping[str, Any] | None = None,
) -> Symbol:
    """A named input or parameter.

    The options from `shape` to `wd_mult` are stored as the attributes `__shape__`, `__dtype__`, `__init__`,
    `__lr_mult__` and `__wd_mult__`, which `attrs` may also set as text.

    Args:
        name: The name that batches, parameter dicts and checkpoints use.
        shape: The shape, with None for unknown dimensions. By default it is inferred at bind.
        dtype: The element type.
        init: The initializer, if the variable is a parameter.
        lr_mult: A multiplier for the learning rate.
        wd_mult: A multiplier for weight decay. The default is 1, or 0 if the variable is used as a bias.
        trainable: False makes it a frozen parameter.
        attrs: Further attributes. Values other than strings are stored as JSON.

    Example:
        >>> w = sym.variable("w", shape=(3, 2), lr_mult=0.1)
        >>> w.shape, w.attr("__lr_mult__")
        ((3, 2), '0.1')
    """
    require(name is not None, "a variable needs a name.")
    label = new_label("variable", name)
    text = {str(key): value if isinstance(value, str) else json.dumps(value) for key, value in (attrs or {}).items()}
    initializer = None
    try:
        if shape is not None:
            text["__shape__"] = str(as_shape(shape, name))
        if dtype is not None:
            text["__dtype__"] = as_dtype(dtype, name).name
        if init is not None:
            initializer = initializers.as_initializer(init)
            text["__init__"] = initializer.to_text()
    except FeiError as error:
        prefix = f"cannot initialize {name}: " if isinstance(error, BadInitValue) else ""
        raise type(error)(prefix + error.message, location=user_line()) from None
    if lr_mult != 1:
        text["__lr_mult__"] = str(lr_mult)
    if wd_mult is not None:
        text["__wd_mult__"] = str(wd_mult)
    return _create(Variable(text, trainable=bool(trainable), initializer=initializer), label)


@function
def constant(value: ArrayLike, *, dtype: DTypeLike | None = None, name: str | None = None) -> Symbol:
    """A constant tensor, which is never trained.

    Args:
        value: A number or an array.
        dtype: The element type. Without it, floats take the precision of the tensors that they are combined with.

    Example:
        >>> (sym.variable("x", shape=(2,), dtype="float32") * sym.constant([0.5, 2.0])).dtype
        dtype('float32')
    """
    array = as_constant_array(value)
    if dtype is None:
        return ConstantOp(array, weak=array.dtype.kind == "f")(name=name)
    return ConstantOp(np.asarray(array, as_dtype(dtype, "constant")))(name=name)


def group(outputs: Mapping[str, Symbol]) -> Group:
    """Bundle named outputs into a `Group`, which has the same graph methods as a symbol.

    Example:
        >>> x = sym.variable("x")
        >>> sym.group({"mean": x.mean(), "max": x.max()}).list_outputs()
        ['mean', 'max']
    """
    return Group(as_outputs(outputs))


def layer(
    op: Op, inputs: Sequence[Operand], given: Sequence[Operand | bool | None], name: str | None
) -> tuple[Symbol, ...]:
    """Apply an operator to its inputs and its parameters, creating the parameters that are not given.

    Args:
        op: The operator. Its `slots` after those of `inputs` describe the parameters.
        inputs: The leading inputs.
        given: For each parameter: a value to use, None or True to create `<name>.<slot>`, or False to omit it.
        name: The layer's name, or None for an automatic one.

    Returns:
        All outputs of the operator.
    """
    label = new_label(op.kind, name)
    parameters: list[Operand] = []
    for slot, value in zip(op.slots[len(inputs) :], given, strict=True):
        if slot is not None and (value is None or value is True):
            attrs = {"__wd_mult__": "0"} if slot.role is Role.BIAS else {}
            parameters.append(_create(Variable(attrs, slot.name), label))
        elif value is not None and value is not False:
            parameters.append(value)
    return op.apply(*inputs, *parameters, label=label)


def _create(op: Variable, label: Label) -> Symbol:
    return reuse((label, op.slot), lambda: op.apply(label=label)[0])


def check_parameters(op: Op, inputs: Sequence[Symbol]) -> None:
    """Raise `ShapeError` unless a layer's parameters have the shapes that `infer_inputs` gives."""
    for slot, actual, expected in zip(op.slots, inputs, op.infer_inputs(*inputs), strict=False):
        if slot is not None and expected is not None and not agree(actual.shape, expected):
            raise ShapeError(f"its {slot.name} would need the shape {tuple(expected)}")

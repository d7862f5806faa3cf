"""Variables, constants and groups, and the variables that layers create for themselves."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fei import init as initializers
from fei.errors import BadInitValue, FeiError, ShapeNotAgree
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
    """A named input or parameter. With `trainable=False` it is a fixed parameter.

    The other options are stored as the attributes `__shape__`, `__dtype__`, `__init__`, `__lr_mult__` and
    `__wd_mult__`, which `attrs` may also set as text. `wd_mult` is 1 unless the variable is used as a bias.
    """
    require(name is not None, "a variable needs a name.")
    label = new_label("variable", name)
    text = {str(key): each if isinstance(each, str) else json.dumps(each) for key, each in (attrs or {}).items()}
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
    """A value that is never trained. Without a `dtype`, floats take the precision of what they are combined with."""
    array = as_constant_array(value)
    if dtype is None:
        return ConstantOp(array, weak=array.dtype.kind == "f")(name=name)
    return ConstantOp(np.asarray(array, as_dtype(dtype, "constant")))(name=name)


def group(outputs: Mapping[str, Symbol]) -> Group:
    """Named outputs that have the graph methods too."""
    return Group(as_outputs(outputs))


def layer(
    op: Op, inputs: Sequence[Operand], given: Sequence[Operand | bool | None], name: str | None
) -> tuple[Symbol, ...]:
    """Apply an operator to `inputs` and then to its parameters.

    Each of `given` is a value to use, or None or True to create `<name>.<slot>`, or False to leave it out.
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
    """Hold a layer's parameters to the shapes that it would have given them."""
    for slot, actual, wanted in zip(op.slots, inputs, op.infer_inputs(*inputs), strict=False):
        if slot is not None and wanted is not None and not agree(actual.shape, wanted):
            raise ShapeNotAgree(f"its {slot.name} would need the shape {tuple(wanted)}")

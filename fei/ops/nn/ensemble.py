"""An ensemble inside one network: its members lie along a new first axis, and a loss trains each one alone."""

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function
from fei.graph.types import Shape, TensorType
from fei.graph.validation import check_int
from fei.ops.base.reshape import filled_like
from fei.ops.base.size import length
from fei.ops.base.variables import check_parameters, layer


class EnsembleInputs(Op, kind="ensemble_inputs"):
    members: int
    operands = "float"
    slots = (None, Slot("scale", Role.BIAS, '["normal", {"sigma": 1}]'))

    def infer_inputs(self, x: Symbol | None, scale: Symbol | None) -> list[Shape | None]:
        if x is not None and x.ndim != 2:
            raise ShapeError("it needs the shape (batch, features)")
        return [None, None if x is None else (self.members, x.shape[-1])]

    def expand(self, x: Symbol, scale: Symbol) -> Symbol:
        check_parameters(self, [x, scale])
        return x * scale[:, None]


class EnsembleMean(Op, kind="ensemble_mean"):
    """A primitive, so that a loss can find the members behind it."""

    operands = "float"

    def infer(self, members: Symbol) -> TensorType:
        if members.ndim < 2:
            raise ShapeError("it needs the shape (members, batch, ...)")
        return TensorType(members.shape[1:], members.dtype)

    def expand(self, members: Symbol) -> Symbol:
        return members.mean(0)

    def gradient(self, cotangent: Symbol, y: Symbol, members: Symbol) -> Symbol:
        return filled_like(members, 1) * cotangent / length(members, 0)


@function
def ensemble_inputs(x: Operand, members: int, *, scale: Operand | None = None, name: str | None = None) -> Symbol:
    """Each member's own view of the features: x times a learned, random vector, as in BatchEnsemble.

    Args:
        x: (batch, features).
        members: The number of members.
        scale: A value to use instead of creating the scale.

    Parameters created:
        <name>.scale: (members, features), initially standard normal, without weight decay.

    Returns:
        (members, batch, features).

    Example:
        >>> sym.ensemble_inputs(sym.variable("x", shape=(8, 3)), 4).shape
        (4, 8, 3)
    """
    return layer(EnsembleInputs(check_int(members, "members", 1)), [x], [scale], name)[0]


@function
def ensemble_mean(members: Operand, *, name: str | None = None) -> Symbol:
    """The mean over the first axis. In training, a built-in loss of it is the mean of the members' own losses.

    Members that shared one loss would learn to offset each other's errors, and act as one large network.

    Args:
        members: Predictions of shape (members, batch, ...).

    Example:
        >>> sym.ensemble_mean(sym.variable("members", shape=(4, 8, 3))).shape
        (8, 3)
    """
    return EnsembleMean()(members, name=name)

"""Scaled dot-product attention, and the layer around it."""

from collections.abc import Sequence

from fei.errors import ShapeNotAgree
from fei.graph.core import Operand, Symbol
from fei.graph.op import Op, Role, Slot, function, tracer
from fei.graph.symbolic_dim import differ
from fei.graph.types import BOOL, Shape, agree, static_shape
from fei.graph.validation import whole
from fei.ops.attending import Attend
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import length, lengths
from fei.ops.base.variables import layer
from fei.ops.math.matmul import XAVIER, check_parameters


class Attention(Op, kind="attention"):
    heads: int
    causal: bool = False
    operands, promoted = "float", slice(3)

    def expand(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None = None) -> Symbol:
        self.check_shapes(q, k, v)
        (width,) = static_shape(q.shape[2:])
        allowed = True if mask is None else _as_allowed(mask, (q.shape[0], self.heads, q.shape[1], k.shape[1]))
        y = Attend((width // self.heads) ** -0.5, self.causal)(*map(self.by_head, (q, k, v)), allowed, 0)
        return reshape(y, (*lengths(q)[:2], length(v, 2)))

    def check_shapes(self, q: Symbol, k: Symbol, v: Symbol) -> None:
        if not q.ndim == k.ndim == v.ndim == 3:
            raise ShapeNotAgree("queries, keys and values must each be (batch, time, features)")
        if differ(q.shape[0], k.shape[0]) or differ(q.shape[2], k.shape[2]):
            raise ShapeNotAgree("the queries and the keys must have the same batch and features")
        if not agree(k.shape[:2], v.shape[:2]):
            raise ShapeNotAgree("the keys and the values must have the same batch and time")
        for width in static_shape((q.shape[2], v.shape[2])):
            if width % self.heads:
                raise ShapeNotAgree(f"{self.heads} heads must divide its {width} features")

    def by_head(self, x: Symbol) -> Symbol:
        return reshape(x, (*lengths(x)[:2], self.heads, length(x, 2) // self.heads))


def _as_allowed(mask: Symbol, scores: Shape) -> Symbol:
    """A mask as booleans that broadcast to (batch, heads, queries, keys)."""
    if 2 <= mask.ndim <= 4:
        shaped = reshape(mask, [length(mask, 0), *[1] * (4 - mask.ndim), *lengths(mask)[1:]])
        if agree([None if dim == 1 else dim for dim in shaped.shape], scores):
            if mask.dtype != BOOL:
                message = "a mask holds 1 to attend and 0 not to, so it cannot hold {}"
                tracer().check((mask != 0) & (mask != 1), mask, message)
            return cast(shaped, BOOL)
    raise ShapeNotAgree(
        "the mask must be (batch, keys), (batch, queries, keys) or (batch, heads, queries, keys), "
        "with 1 for any length that is shared"
    )


class MultiHeadAttention(Op, kind="multi_head_attention"):
    """The inputs are x, what it attends to, the mask if there is one, and the parameters."""

    heads: int
    causal: bool = False
    has_mask: bool = False

    @property
    def slots(self) -> Sequence[Slot | None]:
        parts = ("query", "key", "value", "output")
        weights = [Slot(f"{part}.weight", Role.WEIGHT, XAVIER) for part in parts]
        return [*[None] * (2 + self.has_mask), *weights, *(Slot(f"{part}.bias", Role.BIAS) for part in parts)]

    def accepts(self, count: int) -> bool:
        return len(self.slots) - count in (0, 4)

    def infer_inputs(self, x: Symbol | None, source: Symbol | None, *others: Symbol | None) -> list[Shape | None]:
        if x is None or source is None:
            return []
        if x.ndim != 3 or source.ndim != 3:
            raise ShapeNotAgree("it must be (batch, time, features)")
        own, other = (x.shape[2], x.shape[2]), (x.shape[2], source.shape[2])
        return [*[None] * (2 + self.has_mask), own, other, other, own, *[x.shape[2:]] * 4]

    def expand(self, x: Symbol, source: Symbol, *others: Symbol) -> Symbol:
        check_parameters(self, [x, source, *others])
        mask, parameters = others[: self.has_mask], others[self.has_mask :]

        def project(x: Symbol, part: int) -> Symbol:
            y = x @ parameters[part].T
            return y + parameters[4 + part] if parameters[4:] else y

        attend = Attention(self.heads, self.causal)
        return project(attend(project(x, 0), project(source, 1), project(source, 2), *mask), 3)


@function
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    heads: int,
    *,
    causal: bool = False,
    mask: Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """softmax(q kᵀ / √width) v for each head, on (batch, time, features). It has no parameters.

    With `causal`, query i attends to the keys 0 to i. `mask` is true, or 1, where a query may attend. Its shape is
    (batch, keys), (batch, queries, keys) or (batch, heads, queries, keys), with 1 for any length that is shared.
    A query that may attend to nothing gives zeros.
    """
    return Attention(whole(heads, "heads", 1), bool(causal))(q, k, v, *([] if mask is None else [mask]), name=name)


@function
def multi_head_attention(
    x: Operand,
    heads: int,
    *,
    source: Operand | None = None,
    causal: bool = False,
    mask: Operand | None = None,
    bias: bool = True,
    name: str | None = None,
) -> Symbol:
    """`attention` from x to `source`, or to itself, between the dense layers `query`, `key`, `value` and `output`."""
    op = MultiHeadAttention(whole(heads, "heads", 1), bool(causal), mask is not None)
    inputs = [x, x if source is None else source, *([] if mask is None else [mask])]
    return layer(op, inputs, [None] * 4 + [bool(bias)] * 4, name)[0]

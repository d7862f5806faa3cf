"""Vector representations of integer ids: the embedding layer and one-hot encoding."""

from fei.graph.core import Op, Operand, Role, Slot, Symbol, function
from fei.graph.tracer import tracer
from fei.graph.types import Shape
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, lengths, product
from fei.ops.base.variables import check_parameters, layer
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.dims import as_length
from fei.ops.tensor.gather_scatter import checked_ids, gather_rows
from fei.ops.tensor.sparse_rows import SparseLookup

IDS = Slot("ids", Role.INDEX)


class OneHot(Op, kind="one_hot"):
    slots = (IDS,)

    def expand(self, ids: Symbol, count: Symbol) -> Symbol:
        column = reshape(checked_ids(ids, as_length(count), wrap=False), [*lengths(ids), 1])
        return cast(column == Iota()(count), tracer().float_type)


class Embedding(Op, kind="embedding"):
    count: int
    size: int
    sparse: bool = False
    operands, promoted = "float", slice(1, None)
    slots = (IDS, Slot("weight", Role.WEIGHT, '["normal", {"sigma": 1.0}]'))

    def infer_inputs(self, ids: Symbol | None, weight: Symbol | None) -> list[Shape | None]:
        return [None, (self.count, self.size)]

    def expand(self, ids: Symbol, weight: Symbol) -> Symbol:
        check_parameters(self, [ids, weight])
        ids = checked_ids(ids, self.count, wrap=False)
        if not (self.sparse and tracer().train) or 0 in ids.shape:
            return gather_rows(weight, ids, 0)
        return reshape(SparseLookup()(weight, reshape(ids, [product(lengths(ids))])), [*lengths(ids), self.size])


@function
def one_hot(ids: Operand, count: DimSize, *, name: str | None = None) -> Symbol:
    """One-hot encode ids, on a new last axis.

    Args:
        ids: Integers from 0 to count - 1, of any shape. Any other id fails the run.
        count: The number of classes. It may be a `sym.size`.

    Returns:
        (*ids.shape, count) floats, with 1 at each id and 0 elsewhere.

    Example:
        >>> fei.evaluate(lambda ids: sym.one_hot(ids, 3))(np.array([2, 0])).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    return OneHot()(ids, count if isinstance(count, Symbol) else check_int(count, "count", 1), name=name)


@function
def embedding(
    ids: Operand, count: int, size: int, *, weight: Operand | None = None, sparse: bool = False, name: str | None = None
) -> Symbol:
    """An embedding layer: the row of `weight` for each id.

    Args:
        ids: Integers from 0 to count - 1, of any shape. Any other id fails the run.
        count: The number of rows, such as the size of the vocabulary.
        size: The size of each vector.
        weight: A value to use instead of creating the table.
        sparse: Whether a module updates only the rows that a batch uses, and their optimizer state, so that a step's
            time does not grow with `count`. The loss must then read the table only through sparse lookups.

    Parameters created:
        <name>.weight: (count, size), initially standard normal.

    Returns:
        (*ids.shape, size).

    Example:
        >>> sym.embedding(sym.variable("tokens", shape=(8, 20)), 1000, 64).shape
        (8, 20, 64)
    """
    op = Embedding(check_int(count, "count", 1), check_int(size, "size", 1), bool(sparse))
    return layer(op, [ids], [weight], name)[0]

"""Validation of numeric arguments."""

import math
import operator
from typing import Any

import numpy as np

from fei.errors import BadArgument
from fei.graph.naming import user_line


def check_int(value: Any, what: str, minimum: int | None = None) -> int:
    """Return an integer argument, or raise `BadArgument`."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and (minimum is None or value >= minimum):
        return operator.index(value)
    bound = "" if minimum is None else f" that is {minimum} or more"
    raise BadArgument(f"{what} must be a whole number{bound}, not {value!r:.80}.", location=user_line())


def check_ints(value: Any, what: str, minimum: int | None = None) -> int | tuple[int, ...]:
    """The same for one integer or a sequence of them."""
    if isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple(check_int(item, what, minimum) for item in value)
    return check_int(value, what, minimum)


def check_number(value: Any, what: str, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return a finite number within bounds, or raise `BadArgument`."""
    is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    if is_number and math.isfinite(value) and minimum <= value <= maximum:
        return float(value)
    if maximum < math.inf:
        bound = f" from {minimum} to {maximum}"
    else:
        bound = f" that is {minimum} or more" if minimum > -math.inf else ""
    raise BadArgument(f"{what} must be a number{bound}, not {value!r:.80}.", location=user_line())

import math

import numpy as np

from fei import sym
from tests.ops.table import Row, normal, uniform

ROWS = [
    *(
        Row(name, getattr(sym, name), getattr(np, name), [normal(3, 7)])
        for name in ("exp", "expm1", "sin", "cos", "tanh")
    ),
    *(Row(name, getattr(sym, name), getattr(np, name), [uniform(0.2, 4, 3, 7)]) for name in ("log", "sqrt")),
    *(
        Row(name, getattr(sym, name), getattr(np, name), [uniform(low, high, 3, 7)])
        for low, high, names in [
            (-0.9, 0.9, ("log1p", "tan", "arcsin", "arccos", "arctanh")),
            (-3, 3, ("sinh", "cosh", "arctan", "arcsinh")),
            (1.2, 9, ("arccosh", "log2", "log10")),
        ]
        for name in names
    ),
    Row("erf", sym.erf, np.vectorize(math.erf), [uniform(-3, 3, 3, 7)]),
    Row("arctan2", sym.arctan2, np.arctan2, [normal(3, 7), normal(7)]),
    Row("log to a base", sym.log, lambda x, base: np.emath.logn(base, x), [uniform(0.2, 4, 3, 7), uniform(2, 5, 7)]),
]

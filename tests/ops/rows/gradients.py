import numpy as np

from fei import sym
from tests.ops.table import Row, normal


@sym.custom_gradient
def softplus(x):
    return sym.log(1 + sym.exp(x)), lambda cotangent: cotangent * sym.sigmoid(x)


ROWS = [
    Row("stop_gradient", lambda x: sym.stop_gradient(x) * 2, lambda x: x * 2, [normal(4)], derivatives=0),
    Row("grad", lambda x, h: sym.grad(sym.sin(x * x), x, h), lambda x, h: h * 2 * x * np.cos(x * x), [normal(5)] * 2),
    Row("custom_gradient", softplus, lambda x: np.logaddexp(0, x), [normal(2, 5)]),
    Row("recompute", sym.recompute(lambda x: sym.sin(x * x)), lambda x: np.sin(x * x), [normal(2, 5)]),
]

"""`Recorded`: an ONNX tensor that NumPy code can compute with, so that one formula serves arrays and exports."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from fei.graph.onnx.emitter import Emitter
from fei.graph.types import INT64

FLOAT64 = np.dtype(np.float64)

_ARITHMETIC = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "minimum": "Min", "maximum": "Max"}
_FUNCTIONS = {"sqrt": "Sqrt", "floor": "Floor", "sin": "Sin"}
_TESTS = {"isnan": "IsNaN", "equal": "Equal"}


class Recorded(NDArrayOperatorsMixin):
    """A tensor on which NumPy functions add ONNX nodes. Unlike a symbol, it has no shape and may be float64.

    Constants take the tensor's dtype. NumPy raises a TypeError for a function that is not listed here.
    """

    def __init__(self, onnx: Emitter, name: str, dtype: np.dtype) -> None:
        self.onnx, self.name, self.dtype = onnx, name, dtype

    def astype(self, dtype: DTypeLike) -> "Recorded":
        wanted = np.dtype(dtype)
        return self if wanted == self.dtype else self._node("Cast", wanted, self, to=wanted)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        op_type = (_ARITHMETIC | _FUNCTIONS | _TESTS).get(ufunc.__name__)
        if op_type is None or method != "__call__" or options:
            return NotImplemented
        result = self._node(op_type, self.dtype, *inputs)
        return Recorded(self.onnx, result.name, np.dtype(bool)) if ufunc.__name__ in _TESTS else result

    def __array_function__(
        self, function: Callable[..., Any], types: object, inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        if function is np.asarray:
            return Recorded(self.onnx, self.onnx.name(inputs[0]), inputs[0].dtype)
        if function is np.concatenate:
            return self._node("Concat", self.dtype, *inputs[0], **options)
        if function is np.where:
            return self._node("Where", next(x.dtype for x in inputs[1:] if isinstance(x, Recorded)), *inputs)
        if function is np.take:
            return Recorded(self.onnx, self._node("Gather", INT64, *inputs, **options).name, self.dtype)
        return NotImplemented

    def _node(self, op_type: str, dtype: np.dtype, *inputs: Any, **attributes: Any) -> "Recorded":
        tensors = [x.name if isinstance(x, Recorded) else np.asarray(x, dtype) for x in inputs]
        return Recorded(self.onnx, self.onnx.node(op_type, *tensors, **attributes), dtype)

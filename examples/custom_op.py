"""Define an operator with its own gradient, and fit a wave with it in a hand-written loop."""

import numpy as np

import fei
from fei import sym
from fei.extend import Op, TensorType


class Snake(Op, kind="snake"):
    """x + sin(x)², an activation that suits periodic data."""

    operands = "float"

    def infer(self, x):
        return TensorType(x.shape, x.dtype)

    def emit(self, onnx, x):
        wave = onnx.node("Sin", x)
        return onnx.node("Add", x, onnx.node("Mul", wave, wave))

    def gradient(self, head, y, x):
        return head * (1 + sym.sin(2 * x))


def main(steps: int = 1000) -> float:
    """Gives the mean squared error on points that training never saw."""
    hidden = Snake()(sym.fully_connected(sym.variable("x"), 32))
    prediction = sym.fully_connected(hidden, 1)
    loss = sym.mean_squared_error(prediction, sym.variable("y"))
    module = fei.Module(prediction, loss, data={"x": (None, 1)}, labels=["y"])

    optimizer, random = fei.optim.Adam(1e-2), np.random.default_rng(0)
    for step in range(1, steps + 1):
        x = random.uniform(-3, 3, (64, 1))
        result = module.forward_backward({"x": x, "y": np.sin(2 * x)})  # forward and backward
        module.update(optimizer)
        if step % 100 == 0:
            print(f"step {step}  loss {result['loss']:.5f}")

    x = np.linspace(-3, 3, 200)[:, None]
    return float(np.mean((module.predict(x) - np.sin(2 * x)) ** 2))


if __name__ == "__main__":
    print(f"error on new points: {main():.5f}")

"""Go on training an exported step with ONNX Runtime and NumPy alone.

    module.export_training_step("step.onnx", fei.optim.Adam(1e-3))
    python train_without_fei.py step.onnx rows.npz

rows.npz holds one array for each input. The same loop works in any language that ONNX Runtime has a binding for.
"""

import sys

import numpy as np
import onnxruntime


def train(step_path: str, rows_path: str, epochs: int = 10, batch_size: int = 32) -> dict[str, np.ndarray]:
    """Returns the final state: the weights, the running statistics and the optimizer's slots."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it would warn that each weight can be overridden, which is the point
    session = onnxruntime.InferenceSession(step_path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs() if output.name.startswith("next/")]
    rows = dict(np.load(rows_path))
    count = len(next(iter(rows.values())))

    state: dict[str, np.ndarray] = {}  # the first step uses the values in the file
    for epoch in range(1, epochs + 1):
        for start in range(0, count, batch_size):
            batch = {name: array[start : start + batch_size] for name, array in rows.items()}
            loss, *values = session.run(["loss", *names], batch | state)
            state = {name.removeprefix("next/"): value for name, value in zip(names, values, strict=True)}
        print(f"epoch {epoch}  loss {loss:.4f}")
    return state


if __name__ == "__main__":
    np.savez("trained.npz", **train(*sys.argv[1:3]))

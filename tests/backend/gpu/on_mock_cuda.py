"""Run by test_placement.py, in a process that has the mock CUDA libraries. Prints what it finds as JSON."""

import ctypes
import json
from functools import partial
from unittest.mock import patch

import numpy as np

import fei
from fei import sym
from fei.backend.gpu import step as gpu_step
from fei.formats.from_onnx.node import OnnxNode
from tests.backend.gpu import cases, mock_cuda

COUNTS = np.ctypeslib.as_array((ctypes.c_long * 4).in_dll(ctypes.CDLL(mock_cuda.RUNTIME), "mock_counts"))
LAST = {}


def obstacle(case):
    """What keeps a case from being captured and replayed, or None."""
    COUNTS[:] = 0
    try:
        run = case(context="cuda", cuda_graphs=True)
        for _ in range(cases.RUNS):
            run()
    except fei.FeiError as error:
        return error.message
    captures, replays, illegal, copies = COUNTS
    if illegal or copies or not 0 < captures < replays:
        return f"{captures} captures, {replays} replays, {illegal} illegal calls, {copies} copies from the host"
    return None


def uses_tf32(**settings):
    y = sym.fully_connected(sym.variable("x"), 3)
    fei.bind(y, data={"x": (1, 2)}, context="cuda", **settings).forward({"x": [[1, 2]]})
    return LAST["step"]._session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"]


def host_code(cuda_graphs):
    """Values make the round trip, and a step with updates runs, although it computes nothing."""
    y = sym.fully_connected(sym.variable("x"), 3, name="fc")
    module = fei.Module(y, y.sum(), data={"x": (None, 2)}, context="auto", cuda_graphs=cuda_graphs)
    module.set_params({"fc.bias": [1, 2, 3]})
    bias = module.get_params()["fc.bias"].tolist()
    for _ in range(3):
        fei.parallel.reduce([module.get_params()], onto=module)
        module.update(fei.optim.Adam(0.1))
    buffers = [module.binding.parameters["fc.bias"].buffer, *module.updater.slots.values()]
    places = sorted({buffer.value.device_name() for buffer in buffers})
    return [module.contexts, bias, places, module.num_updates, list(module.predict(np.ones((5, 2))).shape)]


def sparse_host_code():
    """The sessions that read and write a table's rows in place open and run."""
    y = sym.embedding(sym.variable("ids"), 9, 2, sparse=True, name="items")
    table = fei.Module(y, data={"ids": (None,)}, context="cuda").binding.parameters["items.weight"].buffer
    table.write_rows(np.array([4, -1]), np.ones((2, 2), np.float32))
    return table.read_rows(np.array([4, 0, 1])).shape


def run_with_open_guard(step, arrays, run=gpu_step.GpuStep.run):
    """No kernel runs here, so none would write the guard."""
    LAST["step"] = step
    if step._guard is not None:
        step._guard.write(1)
    return run(step, arrays)


gpu_step.GpuStep.run = run_with_open_guard
report = {"obstacles": {name: found for name, case in cases.CASES.items() if (found := obstacle(case))}}
report["binarizer"] = obstacle(partial(cases.layer, OnnxNode("ai.onnx.ml.Binarizer", 1, "{}", (True,))))
with patch.object(gpu_step, "rewrite", None):
    report["unrewritten"] = obstacle(cases.CASES["operator/split"])
report["host"] = [host_code(False), host_code(True)]
report["rows"] = sparse_host_code()
report["tf32"] = [uses_tf32(), uses_tf32(precision="tf32")]
LAST.clear()
print(json.dumps(report))

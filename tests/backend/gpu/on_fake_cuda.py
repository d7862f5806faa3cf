"""Run by test_placement.py, in a process that has the empty CUDA libraries. Prints what it finds as JSON."""

import json

import numpy as np

import fei
from fei import sym
from fei.backend.gpu import step as gpu_step
from fei.formats.from_onnx.node import OnnxNode
from tests.zoo.small import SMALL, module_and_batch


class Placed(Exception):
    """The empty cuDNN cannot run a convolution, so stop when the session is open."""


def refusal(module, batch, optimizer):
    """With cuda_graphs, the runtime refuses a graph that has any node off the GPU."""

    def stop(*_):
        raise Placed

    run, gpu_step.GpuStep.run = gpu_step.GpuStep.run, stop
    try:
        module.fit_and_eval(batch, optimizer, ["accuracy"])
    except Placed:
        return None
    except fei.FeiError as error:
        return error.message
    finally:
        gpu_step.GpuStep.run = run


def single(layer):
    logits = sym.fully_connected(layer(sym.variable("data")), 3)
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module(logits, loss, data={"data": (None, 4)}, labels=["label"], context="cuda", cuda_graphs=True)
    return module, {"data": np.ones((2, 4)), "label": [0, 1]}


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
    if step._guard is not None:
        step._guard.write(1)
    return run(step, arrays)


gpu_step.GpuStep.run = run_with_open_guard
optimizer = fei.optim.AdamW(1e-3, clip_norm=1.0)
report = {name: refusal(*module_and_batch(name, context="cuda", cuda_graphs=True), optimizer) for name in SMALL}
report["dropout"] = refusal(*single(lambda x: sym.dropout(x, 0.5)), optimizer)
report["sparse"] = refusal(*single(lambda x: sym.embedding(x, 9, 2, sparse=True).sum(1)), optimizer)
report["binarizer"] = refusal(*single(OnnxNode("ai.onnx.ml.Binarizer", 1, "{}", (True,))), optimizer)
report["host"] = [host_code(False), host_code(True)]
report["rows"] = sparse_host_code()
print(json.dumps(report))

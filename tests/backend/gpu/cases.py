"""What a GPU is checked on, under the mock, beside the CPU, and by tools/gpu_check.py.

A case takes a device's settings, and gives a function that runs one step and returns arrays by name.
"""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import fei
from fei import sym
from tests import tiny_models
from tests.ops import test_table
from tests.zoo.small import SMALL, module_and_batch

RUNS = 3  # the third replays the first's CUDA graph, since two sets of buffers take turns
MOMENTUM = partial(fei.optim.SGD, 0.01, momentum=0.9)


def training(module, batch, optimizer, metrics=()):
    """How far a step moves each parameter. The values themselves would agree even if nothing trained."""
    before = module.get_params()

    def run():
        module.set_params(before)  # or the deep networks would magnify rounding errors from step to step
        module.fit_and_eval(batch, optimizer, metrics)
        return {key: after.astype("float64") - before[key] for key, after in module.get_params().items()}

    return run


def classifier(logits, batch, optimizer=MOMENTUM, **settings):
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return training(fei.Module(logits, loss, labels=["label"], threads=1, **settings), batch, optimizer())


def zoo(name, optimizer=MOMENTUM, **settings):
    return training(*module_and_batch(name, **settings), optimizer(), ["accuracy"])


def pretrained(family, weights=None, **settings):
    """A tiny checkpoint. With quantized `weights`, an adapter trains."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        patch("fei.formats.from_pretrained.quantized._SMALLEST", 1),
    ):
        tiny_models.write(family, Path(folder))
        net = fei.lora(fei.load_pretrained(folder, weights=weights)) if weights else fei.load_pretrained(folder)
        batch = tiny_models.batch_for(family)
        batch["label"] = batch["input_ids"] if family in tiny_models.LANGUAGE_MODELS else [0, 1, 2]
        logits = net.outputs.get("logits", net.outputs.get("pooled"))
        return classifier(logits, batch, data=net.inputs, params=net.params, **settings)


def layer(build, optimizer=MOMENTUM, **settings):
    rng = np.random.default_rng(0)
    batch = {"data": rng.uniform(0, 2, (4, 40)), "label": [0, 1, 2, 1]}
    logits = sym.fully_connected(sym.flatten(build(sym.variable("data"))), 3)
    return classifier(logits, batch, optimizer, data={"data": (None, 40)}, **settings)


def operator(name, cuda_graphs=False, **settings):
    """A row of the operator table, with its derivatives."""
    c = test_table.case(name)
    graph = c.graph("float32")
    data = {key: c.arrays[key] for key in graph.list_arguments() if key not in c.floats}
    params = {key: c.arrays[key] for key in c.floats}
    executor = fei.bind(graph, data={key: x.shape for key, x in data.items()}, params=params, threads=1, **settings)
    executor._binding.device = dataclasses.replace(executor._binding.device, graphs=cuda_graphs)
    return partial(executor.forward, data, train=c.row.train)


def dense(x, units=40):
    return sym.tanh(sym.fully_connected(x, units))


LAYERS = {
    "dropout": lambda x: sym.dropout(dense(x), 0.5),
    "sparse embedding": lambda x: sym.embedding(sym.floor(x * 4), 9, 2, sparse=True),
    "33 steps": lambda x: sym.rnn(x[:, :33, None], 2),
    "40 equal parts": lambda x: sym.concatenate(sym.split(dense(x), 40, 1)[::-1], 1),
    "34 unequal parts": lambda x: sym.concatenate([dense(x, 2)[:, i % 2 :] for i in range(34)], 1),
    "a matrix times a batch": lambda x: sym.variable("w", shape=(3, 5), init="xavier") @ dense(x).reshape(-1, 5, 8),
}
OPTIMIZERS = {
    name: partial(kind, 0.01, clip_norm=1.0)
    for name, kind in vars(fei.optim).items()
    if isinstance(kind, type) and issubclass(kind, fei.optim.Optimizer) and kind is not fei.optim.Optimizer
}
CASES = {
    **{f"operator/{name}": partial(operator, name) for name in test_table.ROWS},
    **{f"layer/{name}": partial(layer, build) for name, build in LAYERS.items()},
    **{f"optimizer/{name}": partial(layer, lambda x: dense(dense(x)), make) for name, make in OPTIMIZERS.items()},
    **{f"zoo/{name}": partial(zoo, name) for name in SMALL},
    **{f"pretrained/{x}": partial(pretrained, x) for x in tiny_models.FORMULAS | tiny_models.LANGUAGE_MODELS},
    **{f"pretrained/llama in {x}": partial(pretrained, "llama", x) for x in ("int4", "int8")},
}
# The manual lists these.
UNCAPTURABLE = [name for name in CASES if name.startswith(("operator/nms", "operator/while_loop"))]


def results(name, **settings):
    run = CASES[name](**settings)
    return [run() for _ in range(RUNS)][-1]


def disagreements(name, actual, expected):
    """The arrays that are too far from the expected ones, each with how far."""
    found = dict.fromkeys(actual.keys() ^ expected.keys(), "only one device gives it")
    typical = np.median(abs(np.concatenate([x.ravel() for x in expected.values()], dtype=float)))
    for key in actual.keys() & expected.keys():
        x, y = actual[key], expected[key]
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            found[key] = f"{x.dtype} {x.shape}, not {y.dtype} {y.shape}"
            continue
        if y.dtype.kind != "f":
            error, allowed = np.count_nonzero(x != y), 0
        elif name.startswith("operator/"):
            error, allowed = abs(x - y).max(initial=0), 1e-4 * abs(y).max(initial=1)
        else:  # within 10% of a parameter's own change. The floor is for those whose gradient is only rounding error.
            error, allowed = np.linalg.norm(x - y), 0.1 * np.linalg.norm(y) + 0.01 * typical * np.sqrt(y.size)
        if not error <= allowed:
            found[key] = f"off by {error:.3g}, where {allowed:.3g} is allowed"
    return found

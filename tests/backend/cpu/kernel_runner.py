"""Runs one kernel through a real ONNX Runtime session."""

import os
from unittest import mock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from fei.backend.cpu import jit
from fei.backend.cpu.fusion import batch_tiling
from fei.backend.cpu.kernel import DOMAIN, UNBOUNDED, describe_call, link_node, make_node


def batch_tiling_at_any_size(tile_size=1):
    """A context in which even tiny batches are split into tiles, of about `tile_size` floats."""
    return mock.patch.multiple(batch_tiling, _MAX_TILE=tile_size, _MIN_TILE=1, _TILE_PER_WEIGHT=0, _MAX_IMBALANCE=100)


def make_session(kernel, inputs, threads):
    names = [f"in{index}" for index in range(len(inputs))]
    results = [f"out{index}" for index in range(len(kernel.outputs))]
    # The sanitizers then also show that a kernel reads no more than it declares.
    for extent, value in zip(kernel.inputs, inputs, strict=bool(kernel.inputs)):
        assert extent.size == 0 or extent == (value.size, value.dtype)
    call = np.array(describe_call(kernel, jit.addresses([kernel]), threads, [x.nbytes for x in inputs]), np.int64)
    link_node(node := make_node(names, results, "kernel"), call)
    graph = helper.make_graph(
        [node],
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in zip(names, inputs, strict=True)
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(jit.runtime_path())
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    session.call = call  # to keep it alive
    return session


def random_bounds(rng):
    """Half of the time there are none."""
    return [(0, np.inf), (-0.5, 1.5), (-np.inf, -0.25), *[UNBOUNDED] * 3][rng.integers(6)]


def run(kernel, *inputs, threads=1):
    session = make_session(kernel, inputs, threads)
    return session.run(None, {f"in{index}": value for index, value in enumerate(inputs)})

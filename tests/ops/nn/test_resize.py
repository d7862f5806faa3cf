"""Resizing and adaptive pooling as standard ONNX, with lengths that are unknown until the model runs."""

import numpy as np
import onnxruntime
import pytest

import fei
from fei import sym
from fei.graph.core import walk
from fei.graph.graph import Graph
from fei.graph.onnx.emitter import Emitter
from fei.graph.shape_inference import trace
from fei.graph.tracer import Tracer, keep_onnx_ops
from fei.ops.nn.resize import COORDINATES, ROUNDINGS, Resize

X = sym.variable("x")
IMAGE = np.random.default_rng(0).standard_normal((2, 3, 5, 9)).astype("float32")


def run_with_unknown_lengths(y, keep=keep_onnx_ops):
    typed = trace(Graph([y]), [y], Tracer(keep), {"x": (None, 3, None, None)})[y]
    onnx = Emitter()
    for node in walk([typed]):
        onnx.emit(node)
    model = onnx.model({onnx.name(typed): typed.type})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(
        None, dict.fromkeys(onnx.inputs, IMAGE)
    )[0]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    ("mode", "rounding"), [*(("nearest", rounding) for rounding in ROUNDINGS), ("linear", "floor"), ("cubic", "floor")]
)
def test_the_decomposition_matches_onnx_runtimes_resize(mode, rounding, coordinates):
    for scales in [(2.0, 0.5), (0.25, 2.0)]:
        y = Resize(mode, coordinates, rounding, -0.5, scales)(X)
        native = run_with_unknown_lengths(y, lambda op, inputs: isinstance(op, Resize) or keep_onnx_ops(op, inputs))
        expanded = run_with_unknown_lengths(
            y, lambda op, inputs: not isinstance(op, Resize) and keep_onnx_ops(op, inputs)
        )
        np.testing.assert_allclose(expanded, native, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "y",
    [
        sym.resize(X, (7, 4)),
        sym.resize(X, scale=1.7, mode="bilinear"),
        sym.resize(X, (sym.size(X, 3), 2 * sym.size(X, 2)), mode="bilinear"),
        sym.adaptive_avg_pool(X, (3, 11)),
        sym.adaptive_max_pool(X, (1, 4)),
        sym.group_norm(X, 3, gamma=[1, 2, 3], beta=False),
        sym.conv_transpose(X, 1, 2, stride=2, output_pad=1, weight=np.ones((3, 1, 2, 2)), bias=False),
    ],
)
def test_unknown_lengths_give_the_same_values(y, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    expected = fei.bind({"y": y}, data={"x": IMAGE.shape}, threads=1).forward({"x": IMAGE})["y"]
    np.testing.assert_allclose(run_with_unknown_lengths(y), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either size or scale"),
        ({"size": (2, 3, 4)}, "2 spatial axes"),
        ({"scale": 0.1}, "would have the length 0"),
        ({"size": 2, "mode": "area"}, "mode must be one of"),
        ({"size": 2, "align_corners": True}, "needs a mode that interpolates"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(fei.FeiError, match=message):
        sym.resize(X, **settings).infer_shape({"x": IMAGE.shape})

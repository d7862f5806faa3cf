"""ONNX's layer operators, one node at a time: values against ONNX Runtime, and gradients against finite differences."""

from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import fei


class Case(NamedTuple):
    """An input is a shape of random floats, an array for a constant, or None. "?" marks lengths that may change."""

    op_type: str
    opset: int
    inputs: tuple
    outputs: int
    attributes: dict


def case(op_type, opset, *inputs, outputs=1, **attributes):
    return Case(op_type, opset, inputs, outputs, attributes)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def recurrent(op_type, *, directions=1, extras=(), steps="?4", opset=14, **attributes):
    rows = {"LSTM": 12, "GRU": 9, "RNN": 3}[op_type]
    parameters = (directions, rows, 2), (directions, rows, 3), (directions, 2 * rows)
    if directions == 2:
        attributes["direction"] = "bidirectional"
    outputs = 3 if op_type == "LSTM" else 2
    return case(op_type, opset, (steps, 3, 2), *parameters, *extras, outputs=outputs, hidden_size=3, **attributes)


def resize(scales=None, sizes=None, opset=19, coordinates="half_pixel", image=("?2", 2, "?5", "?10"), **attributes):
    amounts = [None, ints(*sizes)] if sizes else [floats(*scales)]
    return case("Resize", opset, image, None, *amounts, coordinate_transformation_mode=coordinates, **attributes)


def grouped(time, past, last, total, *extras, packed=False, **attributes):
    """GroupQueryAttention with 4 heads on 2, for a row for each of `last`."""
    batch = len(last)
    qkv = [(batch, time, 128), None, None] if packed else [(batch, time, 64), (batch, time, 32), (batch, time, 32)]
    cache, counts = [(batch, 2, past, 16) if past else None] * 2, [ints(*last, dtype="i4"), np.array(total, "i4")]
    if past and total == time:  # a first prompt overwrites the cache, which thus has no gradient to check
        cache = [np.ones(shape, np.float32) for shape in cache]
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    return case("com.microsoft.GroupQueryAttention", 17, *qkv, *cache, *counts, *extras, outputs=3, **attributes)


def multi_head(*inputs, **attributes):
    return case("com.microsoft.MultiHeadAttention", 17, *inputs, num_heads=2, **attributes)


IMAGE, TEXT, GRID = ("?2", 4, "?7", "?6"), ("?2", "?3", 8), ("?2", 3, 4, 2)
COUNTS, STATE, IDS = ints(4, 0, 2, dtype=np.int32), (2, 3, 3), np.array([[2, 0, 1], [1, 1, 3]])
SOME_KEYS = np.array([[1, 0, 1], [1, 1, 0]], np.int32)
REGIONS = floats([0.7, 1.2, 9, 8.5], [-3, 4, 3.3, 4.5], [2, 2, 14, 17]), ints(1, 0, 1)

CASES = [
    case("Det", 17, ("?2", 3, 3)),
    case("RoiAlign", 10, IMAGE, *REGIONS, output_height=2, output_width=3, spatial_scale=0.5),
    case("RoiAlign", 16, IMAGE, *REGIONS, output_height=3, spatial_scale=0.5),
    case("RoiAlign", 16, IMAGE, *REGIONS, sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"),
    case("MaxUnpool", 17, (1, 2, 1, 2), ints([[[5, 2]], [[8, 15]]]), kernel_shape=[2, 2], strides=[2, 2]),
    case("MaxUnpool", 17, (1, 2, 2), ints([[1, 4], [5, 8]]), ints(1, 2, 5), kernel_shape=[2], strides=[2]),
    case("Conv", 9, IMAGE, (6, 2, 3, 2), (6,), group=2, pads=[0, 2, 1, 0], strides=[2, 1], dilations=[1, 2]),
    case("Conv", 11, IMAGE, (3, 4, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2]),
    case("Conv", 22, ("?2", 2, "?7"), (3, 2, 4), auto_pad="SAME_UPPER"),
    case(
        "ConvTranspose", 9, IMAGE, (4, 1, 3, 3), (2,), group=2, strides=[2, 3], pads=[1, 0, 0, 3], output_padding=[1, 2]
    ),
    case("ConvTranspose", 11, IMAGE, (4, 2, 3, 4), strides=[2, 1], auto_pad="SAME_UPPER"),
    case("ConvTranspose", 11, ("?2", 2, 4), (2, 2, 4), strides=[2], output_shape=[7]),
    case("MaxPool", 10, IMAGE, kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1),
    case("MaxPool", 12, IMAGE, kernel_shape=[2, 2], strides=[2, 3], dilations=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1),
    case("MaxPool", 12, IMAGE, kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_LOWER", outputs=2, storage_order=1),
    case("AveragePool", 9, IMAGE, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("AveragePool", 19, IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1),
    case("AveragePool", 19, IMAGE, kernel_shape=[2, 2], strides=[3, 2], dilations=[2, 2], pads=[1] * 4, ceil_mode=1),
    case("LpPool", 18, IMAGE, kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 0, 1], p=3),
    case("GlobalLpPool", 9, IMAGE, p=3),
    case("GlobalMaxPool", 9, IMAGE),
    case("Col2Im", 18, ("?2", 8, 9), ints(4, 4), ints(2, 2), strides=[2, 1], pads=[1, 0, 1, 1], dilations=[1, 2]),
    case("Gemm", 9, (3, "?2"), (3, 4), (1, 4), transA=1, alpha=0.5, beta=2.0),
    case("Gemm", 13, ("?2", 3), (4, 3), (4,), transB=1),
    case("MatMul", 9, (3,), ("?2", 3, 4)),
    case("InstanceNormalization", 9, IMAGE, (4,), (4,), epsilon=0.1),
    case("GroupNormalization", 21, IMAGE, (4,), (4,), num_groups=2),
    case("LayerNormalization", 17, ("?2", 3, 4), (4,), (3, 1), axis=1, outputs=3),
    case("RMSNormalization", 23, ("?2", 3, 4), (3, 4), axis=-2),
    case("LpNormalization", 9, TEXT, p=1, axis=1),
    case("MeanVarianceNormalization", 9, IMAGE),
    case("LRN", 9, IMAGE, size=3, alpha=0.5, bias=2.0),
    case("PRelu", 9, IMAGE, (4, 1, 1)),
    case("HardSigmoid", 9, TEXT, alpha=0.7, beta=0.3),
    case("Celu", 12, TEXT, alpha=0.5),
    case("Selu", 9, TEXT, gamma=2.0),
    case("Shrink", 9, TEXT, bias=0.2),
    case("Mish", 18, TEXT),
    case("Softmax", 11, TEXT),
    case("LogSoftmax", 9, IMAGE, axis=2),
    case("Softmax", 13, TEXT, axis=1),
    case("Upsample", 9, IMAGE, floats(1, 1, 2, 1.5), mode="linear"),
    case("Resize", 10, IMAGE, floats(1, 1, 0.6, 1.7)),
    resize([1, 1, 2.2, 0.7], coordinates="asymmetric", nearest_mode="floor"),
    resize([1, 1, 1.3, 0.7], mode="linear", coordinates="pytorch_half_pixel"),
    resize([1, 1, 1.25, 0.5], mode="linear", image=("?2", 2, 2, "?4")),
    resize([1, 1, 2, 2], mode="linear", coordinates="align_corners"),
    resize([1, 2, 2, 1], mode="linear", coordinates="half_pixel_symmetric", image=("?2", "?3", "?4", 2)),
    resize(sizes=[7, 4], axes=[3, 2], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    resize(sizes=[3, 4], axes=[2, 3], mode="linear", antialias=1, image=("?2", 2, 5, 10)),
    resize(sizes=[7, 7], axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
    case("GridSample", 16, IMAGE, GRID, padding_mode="reflection"),
    case("GridSample", 16, IMAGE, GRID, mode="bicubic", align_corners=1),
    case("GridSample", 20, ("?2", 2, 3, "?4", 2), ("?2", 2, 2, 2, 3), padding_mode="border", align_corners=1),
    case("AffineGrid", 20, (2, 2, 3), ints(2, 1, 3, 4)),
    recurrent("LSTM", directions=2, extras=[COUNTS, STATE, STATE], opset=9),
    recurrent("LSTM", directions=2, extras=[COUNTS, STATE, STATE, (2, 9)], steps=4, clip=0.9),
    recurrent(
        "LSTM",
        steps=4,
        input_forget=1,
        activations=["HardSigmoid", "Softsign", "Tanh"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    ),
    recurrent("GRU", direction="reverse", linear_before_reset=1),
    recurrent("GRU", directions=2, extras=[COUNTS, STATE], steps=4),
    recurrent("RNN", directions=2, activations=["Relu", "Tanh"]),
    recurrent("RNN", steps=4, activations=["ScaledTanh"], activation_alpha=[0.5], activation_beta=[2.0]),
    case("Attention", 23, TEXT, ("?2", "?3", 4), ("?2", "?3", 6), q_num_heads=4, kv_num_heads=2, is_causal=1),
    case("Attention", 23, ("?2", 2, 3, 4), ("?2", 2, "?5", 4), ("?2", 2, "?5", 4), (3, "?5"), softcap=2.0, scale=0.3),
    case("RotaryEmbedding", 23, (2, 3, 12), (4, 2), (4, 2), IDS, num_heads=2, rotary_embedding_dim=4, interleaved=1),
    case("SoftmaxCrossEntropyLoss", 13, (2, 4, 3), IDS, floats(1, 2, 3, 4), ignore_index=1, outputs=2),
    case("DFT", 17, ("?2", 5, 2), np.array(7), inverse=1),
    case("DFT", 20, ("?2", "?6", 1), onesided=1),
    case("STFT", 17, ("?2", "?20", 1), np.array(3), (8,)),
    case("com.microsoft.FastGelu", 17, TEXT, (8,)),
    case("com.microsoft.BiasGelu", 17, TEXT, (8,)),
    case("com.microsoft.FusedGemm", 17, ("?2", 3), (3, 4), (4,), activation="LeakyRelu", activation_alpha=0.3),
    case("com.microsoft.FusedConv", 17, IMAGE, (2, 4, 1, 1), activation="HardSigmoid", activation_params=[0.4, 0.3]),
    case("com.microsoft.QuickGelu", 17, TEXT),
    case("com.microsoft.FusedMatMul", 17, (3, 2, 4), (2, 5, 4), transBatchA=1, transB=1, alpha=0.5),
    case("com.microsoft.SkipLayerNormalization", 17, TEXT, TEXT, (8,), (8,), (8,)),
    case("com.microsoft.SkipSimplifiedLayerNormalization", 17, TEXT, TEXT, (8,), epsilon=0.1),
    case("SimplifiedLayerNormalization", 17, TEXT, (8,)),
    case(
        "com.microsoft.EmbedLayerNormalization",
        17,
        IDS.astype(np.int32),
        SOME_KEYS,
        (4, 6),
        (5, 6),
        (2, 6),
        (6,),
        (6,),
        SOME_KEYS,
        outputs=2,
    ),
    case("com.microsoft.Attention", 17, (2, 3, 8), (8, 12), (12,), SOME_KEYS, num_heads=2),
    case(
        "com.microsoft.Attention",
        17,
        (7, 3, 8),
        (8, 12),
        (12,),
        ints(2, 3, 1, 1, 2, 3, 3, dtype=np.int32),
        num_heads=2,
        unidirectional=1,
    ),
    multi_head(TEXT, ("?2", "?5", 8), ("?2", "?5", 6), scale=0.3),
    multi_head((2, 3, 8), (2, 3, 8), (2, 3, 6), (22,), SOME_KEYS, (1, 2, 3, 3), mask_filter_value=-2.0),
    multi_head((2, 3, 8), (2, 3, 8), (2, 3, 8), None, ints(2, 3, dtype="i4"), unidirectional=1),
    multi_head(TEXT, TEXT, TEXT, None, None, None, *[("?2", 2, "?4", 4)] * 2, unidirectional=1, outputs=3),
    multi_head((2, 1, 8), (2, 2, 5, 4), (2, 2, 5, 4), (24,)),
    case("com.microsoft.RotaryEmbedding", 17, (2, 3, 12), IDS, (4, 2), (4, 2)),
    case("com.microsoft.RotaryEmbedding", 17, ("?2", 2, "?3", 4), ints(2), (9, 2), (9, 2), interleaved=1),
    case("com.microsoft.RotaryEmbedding", 17, (2, 3, 12), IDS, (4, 2), (4, 2), num_heads=2, rotary_embedding_dim=4),
    grouped(4, 0, [3, 3], 4, scale=0.4),
    grouped(4, 0, [3, 1], 4, (9, 8), (9, 8), do_rotary=1, packed=True),  # a prompt that is padded on the right
    grouped(5, 0, [4], 5, local_window_size=2),
    grouped(1, 5, [5, 2], 6, (9, 8), (9, 8), do_rotary=1, rotary_interleaved=1),  # rows of different lengths
    grouped(3, 4, [6], 7, (9, 8), (9, 8), do_rotary=1, local_window_size=3),
    grouped(1, 8, [4, 2], 5, packed=True),  # a cache with room to spare
    grouped(3, 8, [2, 2], 3),
    grouped(1, 5, [5, 5], 6, (9, 8), (9, 8), np.array([[1], [7]]), (2, 1, 1, 6), do_rotary=1),
]
every_case = pytest.mark.parametrize("given", CASES, ids=[f"{given.op_type}-{i}" for i, given in enumerate(CASES)])


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")


def model_of(nodes, opset, shapes, outputs, dtype=np.float32, initializers=None):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = [helper.make_tensor_value_info(name, kind, shape) for name, shape in shapes.items()]
    values = [numpy_helper.from_array(array, name) for name, array in (initializers or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, [helper.make_empty_tensor_value_info(x) for x in outputs], values)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def build(given, dtype=np.float32, growth=0):
    """The model, and inputs for it."""
    rng, names = np.random.default_rng(0), ["" if x is None else f"x{i}" for i, x in enumerate(given.inputs)]
    inputs, outputs = dict(zip(names, given.inputs, strict=True)), [f"y{i}" for i in range(given.outputs)]
    shapes = {name: x for name, x in inputs.items() if isinstance(x, tuple)}
    domain, _, op_type = given.op_type.rpartition(".")
    nodes = [constant(name, x) for name, x in inputs.items() if isinstance(x, np.ndarray)]
    nodes.append(helper.make_node(op_type, names, outputs, domain=domain, **given.attributes))
    feed = {
        name: rng.normal(0, 0.7, [n if isinstance(n, int) else int(n[1:]) + growth for n in shape]).astype(dtype)
        for name, shape in shapes.items()
    }
    return model_of(nodes, given.opset, shapes, outputs, dtype), feed


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model if isinstance(model, str) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))


def bind(model, feed):
    net = fei.load_onnx(model)
    shapes = {name: array.shape for name, array in feed.items()}
    return fei.bind(dict(net.outputs), data=shapes, params=net.params, input_grads=list(feed))


def assert_same(actual, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=1e-4, atol=2e-5, strict=True, err_msg=name)


@every_case
def test_values_match_the_runtime(given):
    model, feed = build(given)
    assert_same(bind(model, feed).forward(feed), run(model, feed))


@every_case
def test_gradients_match_finite_differences(given):
    model, feed = build(given, np.float64)
    executor, rng = bind(model, feed), np.random.default_rng(1)
    outputs = executor.forward(feed)
    heads = {
        name: rng.normal(size=y.shape).astype(y.dtype) * (y.dtype == np.float64)
        for name, y in outputs.items()
        if y.dtype.kind == "f"
    }
    gradients = executor.backward(heads)

    def total(name, step):
        moved = executor.forward(feed | {name: feed[name] + step})
        return sum((moved[key] * head).sum() for key, head in heads.items())

    for name, x in feed.items():
        step = rng.normal(size=x.shape) * 1e-6
        slope = (total(name, step) - total(name, -step)) / 2
        assert slope != 0
        assert (gradients[name] * step).sum() == pytest.approx(slope, rel=1e-5), name


@every_case
def test_an_export_works_at_other_sizes(given, tmp_path):
    model, feed = build(given, growth=2)
    net, file = fei.load_onnx(model), str(tmp_path / "again.onnx")
    fei.Module(net.outputs, data=net.inputs, params=net.params).export_onnx(file)
    assert_same(run(file, feed), run(model, feed))


@pytest.mark.parametrize("op_type", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("reverse", 1), ("bidirectional", 2)])
@pytest.mark.parametrize("wrong", ["W", "R", "B", "WRB"])
def test_rnn_weights_must_fit_the_direction(op_type, direction, count, wrong):
    x, *shapes = recurrent(op_type).inputs
    shapes = [(3 - count if name in wrong else count, *shape[1:]) for name, shape in zip("WRB", shapes, strict=True)]
    model, feed = build(case(op_type, 14, x, *shapes, hidden_size=3, direction=direction))
    with pytest.raises(fei.errors.ShapeError, match=f"first axis of {wrong[0]} must be {count}"):
        bind(model, feed).forward(feed)


def scaler(shape, **attributes):
    model, feed = build(case("ai.onnx.ml.Scaler", 17, shape, **attributes))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model, feed


@pytest.mark.parametrize(("shape", "count"), [((4, 3), 3), ((4, 3), 1), ((4, 1), 1), ((3,), 3)])
def test_scaler_takes_one_value_or_one_per_feature(shape, count):
    model, feed = scaler(shape, offset=[1.0, 2.0, 3.0][:count], scale=[0.5, 2.0, -1.0][:count])
    assert_same(bind(model, feed).forward(feed), run(model, feed))


@pytest.mark.parametrize("shape", [(3, 1), (3, 2), (1,)])
@pytest.mark.parametrize(("offsets", "scales"), [(3, 1), (1, 3), (3, 3)])
def test_scaler_attributes_must_fit_the_last_axis(shape, offsets, scales):
    model, feed = scaler(shape, offset=[1.0] * offsets, scale=[2.0] * scales)
    with pytest.raises(fei.errors.ShapeError, match="last axis"):
        bind(model, feed).forward(feed)


@pytest.mark.parametrize("lowest", [0.5, 0.95], ids=["two boxes", "no box"])
def test_roi_align_trains_on_the_boxes_that_survive(lowest):
    values = {"boxes": floats([[0, 0, 3, 3], [0, 0, 3, 2.9], [2, 1, 4, 4]]), "scores": floats([[0.9, 0.8, 0.7]])}
    values |= {"most": ints(9), "iou": floats(0.5), "lowest": floats(lowest), "zero": np.array(0), "two": np.array(2)}
    nodes = [
        *(constant(name, array) for name, array in values.items()),
        helper.make_node("NonMaxSuppression", ["boxes", "scores", "most", "iou", "lowest"], ["triples"]),
        helper.make_node("Gather", ["triples", "zero"], ["rows"], axis=1),
        helper.make_node("Gather", ["triples", "two"], ["kept"], axis=1),
        helper.make_node("Gather", ["boxes", "zero"], ["all"]),
        helper.make_node("Gather", ["all", "kept"], ["regions"]),
        helper.make_node("RoiAlign", ["x", "regions", "rows"], ["bins"], output_height=2),
        helper.make_node("ReduceSum", ["bins"], ["y"], keepdims=0),
    ]
    model, x = model_of(nodes, 16, {"x": (1, 2, 5, 5)}, ["y"]), np.random.default_rng(0).random((1, 2, 5, 5), "f4")
    executor = fei.bind(dict(fei.load_onnx(model, constants=list(values)).outputs), {"x": x.shape}, input_grads=["x"])
    expected = run(model, {"x": x})
    assert_same(executor.forward({"x": x}), expected)
    assert (executor.backward({"y": np.float32(1)})["x"] * x).sum() == pytest.approx(expected["y"], rel=1e-5)


def test_group_norm_of_opset_18_scales_whole_groups():
    model, feed = build(case("GroupNormalization", 18, (2, 6, 5), (3,), (3,), num_groups=3))
    x = feed["x0"].reshape(2, 3, 10)
    standard = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5)
    expected = (standard * feed["x1"][:, None] + feed["x2"][:, None]).reshape(2, 6, 5)
    assert_same(bind(model, feed).forward(feed), {"y0": expected})


def test_a_pool_may_have_windows_of_padding_alone():
    model, feed = build(case("AveragePool", 11, (1, 2, 4), kernel_shape=[2], pads=[2, 3], count_include_pad=1))
    padded = np.pad(feed["x0"], [(0, 0), (0, 0), (2, 3)])
    assert_same(bind(model, feed).forward(feed), {"y0": (padded[..., 1:] + padded[..., :-1]) / 2})


def test_batch_norm_follows_the_mode_of_the_run():
    x = np.random.default_rng(0).normal(2, 3, (8, 2)).astype(np.float32)
    values = {"gamma": floats(1, 2), "beta": floats(0, 1), "mean": floats(1, -1), "var": floats(4, 9)}
    node = helper.make_node("BatchNormalization", ["x", *values], ["y"], momentum=0.75, epsilon=0.5)
    executor = bind(model_of([node], 9, {"x": (8, 2)}, ["y"], initializers=values), {"x": x})
    for train, mean, var in (False, values["mean"], values["var"]), (True, x.mean(0), x.var(0)):
        expected = (x - mean) / np.sqrt(var + 0.5) * values["gamma"] + values["beta"]
        assert_same(executor.forward({"x": x}, train=train), {"y": expected})
    np.testing.assert_allclose(executor.parameters["mean"].value, 0.75 * values["mean"] + 0.25 * x.mean(0), rtol=1e-5)


def test_batch_norm_trains_with_statistics_that_are_fed():
    model, feed = build(case("BatchNormalization", 15, (8, 2), *[(2,)] * 4, outputs=3, training_mode=1))
    net, x = fei.load_onnx(model), feed["x0"]
    outputs = fei.bind(net.outputs, data=net.inputs, freeze_statistics=False).forward(feed, train=True)
    y = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * feed["x1"] + feed["x2"]
    assert_same(outputs, {"y0": y, "y1": 0.9 * feed["x3"] + 0.1 * x.mean(0), "y2": 0.9 * feed["x4"] + 0.1 * x.var(0)})


def test_log_softmax_keeps_the_digits_of_a_tiny_loss(path):
    model, feed = build(case("LogSoftmax", 13, (1, 3)))[0], {"x0": floats([-18, 0, -18])}
    expected = feed["x0"].astype(float) - np.log1p(2 * np.exp(-18))
    np.testing.assert_allclose(bind(model, feed).forward(feed)["y0"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "given",
    [
        case("Dropout", 10, (50, 40), ratio=0.25, outputs=2),
        case("Dropout", 13, (50, 40), np.array(0.25, np.float32), np.array(False), outputs=2),
    ],
)
def test_dropout_follows_the_mode_of_the_run(given):
    model, feed = build(given)
    executor = bind(model, feed)
    assert_same(executor.forward(feed), {"y0": feed["x0"], "y1": np.ones((50, 40), bool)})
    outputs = executor.forward(feed, train=True)
    assert_same(outputs, {"y0": feed["x0"] * outputs["y1"] / 0.75})
    assert outputs["y1"].mean() == pytest.approx(0.75, abs=0.04)


def test_the_gradient_passes_straight_through_quantizing():
    nodes = [
        constant("scale", floats(0.01, 0.1)),
        constant("zero", ints(3, -20, dtype=np.int8)),
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], axis=0),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"], axis=0),
    ]
    model, feed = model_of(nodes, 13, {"x": (2, 3)}, ["y"]), {"x": floats([0.123, 2, -1.4], [0.26, 2, -11])}
    executor = bind(model, feed)
    assert_same(executor.forward(feed), run(model, feed))
    assert_same(executor.backward({"y": np.ones((2, 3), np.float32)}), {"x": floats([1, 0, 0], [1, 1, 0])})


def test_resizing_keeps_the_batch_of_a_model_that_was_exported_with_one_sample():
    model, feed = build(resize(sizes=[1, 2, 4, 4], image=("?3", 2, 2, 2)))
    assert_same(bind(model, feed).forward(feed), {"y0": feed["x0"].repeat(2, 2).repeat(2, 3)})


def test_quantizing_to_four_bits_saturates_there():
    model, feed = build(case("QuantizeLinear", 21, (5, 6), np.array(0.1, np.float32), output_dtype=TensorProto.INT4))
    expected = np.clip(np.round(feed["x0"] / np.float32(0.1)), -8, 7).astype(np.int8)
    assert_same(bind(model, feed).forward(feed), {"y0": expected})


def test_resizing_to_sizes_that_come_from_another_input(tmp_path):
    nodes = [
        helper.make_node("Shape", ["x"], ["leading"], end=2),
        helper.make_node("Shape", ["like"], ["image"], start=2),
        helper.make_node("Concat", ["leading", "image"], ["sizes"], axis=0),
        helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear"),
    ]
    model = model_of(nodes, 18, {"x": ("n", 2, "a", "b"), "like": ("n", 1, "c", "d")}, ["y"])
    rng, net, file = np.random.default_rng(0), fei.load_onnx(model), str(tmp_path / "again.onnx")
    feed = {"x": rng.random((3, 2, 4, 5), np.float32), "like": np.zeros((3, 1, 7, 3), np.float32)}
    fei.Module(net.outputs, data=net.inputs, params=net.params).export_onnx(file)
    assert_same(run(file, feed), run(model, feed))

"""The tensor operators in old opsets and at dynamic lengths against plain ONNX Runtime, and their gradients."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import fei

END = np.iinfo(np.int64).max
FLOAT, INT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64


class Builder:
    """`g.Add(a, b)` adds a node. An input that is not a name becomes a constant."""

    def __init__(self, dtype):
        self.nodes, self.dtype = [], dtype

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            results = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def constant(self, value):
        array = np.asarray(value)
        return self.Constant(value=numpy_helper.from_array(array.astype(self.dtype) if array.dtype == float else array))

    def dim(self, axis):
        return self.Gather(self.Shape("x"), axis)

    def vector(self, *items):
        return self.Concat(*(self.Unsqueeze(item, [0]) for item in items), axis=0)

    def torch_expand(self, x, shape):
        """How PyTorch writes `expand`, where -1 keeps a length."""
        ones = self.ConstantOfShape(self.Shape(shape), value=numpy_helper.from_array(np.array([1])))
        return self.Expand(x, self.Where(self.Equal(shape, self.Mul(ones, -1)), ones, shape))

    def torch_pad(self, x, *amounts, **settings):
        """How PyTorch writes `pad`, whose amounts start at the last axis."""
        rest = self.ConstantOfShape([6 - len(amounts)], value=numpy_helper.from_array(np.array([0])))
        pairs = self.Reshape(self.Concat(self.vector(*amounts), rest, axis=0), [-1, 2])
        return self.Pad(x, self.Reshape(self.Transpose(self.Slice(pairs, [-1], [-END], [0], [-1])), [-1]), **settings)


def model_of(build, opset=18, dtype=np.float32):
    """A model of the input x, which is (batch, time, 6)."""
    g = Builder(dtype)
    results = build(g)
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", "time", 6])
    outputs = [onnx.ValueInfoProto(name=name) for name in ([results] if isinstance(results, str) else results)]
    graph = helper.make_graph(g.nodes, "test", [x], outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def sample(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)


def check_bound(model, shape):
    x, net = sample(*shape), fei.load_onnx(model)
    results = fei.bind(dict(net.outputs), data={"x": shape}).forward({"x": x})
    assert_same([results[name] for name in net.outputs], session_of(model.SerializeToString()).run(None, {"x": x}))


@pytest.fixture(autouse=True)
def plain(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")


OLD = {
    "slice": (
        9,
        lambda g: [g.Slice("x", starts=[1, -4], ends=[END, -1], axes=[1, 2]), g.Slice("x", starts=[1], ends=[9])],
    ),
    "pad": (
        9,
        lambda g: [g.Pad("x", pads=[0, 1, -2, 0, 2, 1], value=1.5), g.Pad("x", pads=[0, 2, 1] * 2, mode="reflect")],
    ),
    "clip": (9, lambda g: [g.Clip("x", min=-0.5), g.Clip("x", min=-0.5, max=0.25), g.Clip("x")]),
    "top_k": (9, lambda g: g.TopK("x", k=2, axis=1, outputs=2)),
    "scatter": (9, lambda g: g.Scatter("x", [[[1, 0]]], [[[7.0, 8.0]]], axis=1)),
    "one_hot": (9, lambda g: g.OneHot(g.ArgMax("x", axis=2, keepdims=0), [6], [-1.0, 2.0], axis=1)),
    "range": (
        9,
        lambda g: g.NonZero(
            g.ConstantOfShape(g.Unsqueeze(g.dim(1), axes=[0]), value=numpy_helper.from_array(np.ones(1, "f")))
        ),
    ),
    "split": (11, lambda g: [*g.Split("x", split=[1, 5], axis=-1, outputs=2), *g.Split("x", axis=2, outputs=3)]),
    "squeeze": (
        11,
        lambda g: [g.Squeeze(g.Unsqueeze("x", axes=[-1, 1]), axes=[1]), g.Squeeze(g.Unsqueeze("x", axes=[0]))],
    ),
    "reduce": (11, lambda g: [g.ReduceSum("x", axes=[-1, 0], keepdims=0), g.ReduceMax("x"), g.ReduceL2("x", axes=[1])]),
    "integer_mean": (13, lambda g: g.ReduceMean(g.Cast(g.Mul("x", 9.0), to=INT32), axes=[1])),
    "backwards": (13, lambda g: [g.Slice("x", [a], [b], [1], [-2]) for a in (-9, -2, 9) for b in (-END, -4, 1)]),
}


@pytest.mark.parametrize("name", OLD)
def test_old_opsets(name):
    opset, build = OLD[name]
    check_bound(model_of(build, opset), (2, 5, 6))


def heads(g):
    split = g.Reshape("x", g.vector(g.dim(0), g.dim(1), 2, g.Div(g.dim(2), 2)))
    return g.Reshape(g.Transpose(split, perm=[0, 2, 1, 3]), g.vector(g.Mul(g.dim(0), 2), g.dim(1), -1))


def causal_mask(g):
    steps = g.Range(0, g.dim(1), 1)
    mask = g.Where(g.Less(g.Unsqueeze(steps, [1]), steps), -1e9, g.ConstantOfShape(g.vector(g.dim(1), g.dim(1))))
    return g.torch_expand(mask, g.vector(g.dim(0), 2, -1, -1))


def windows(g):
    padded = g.torch_pad("x", 0, 0, 0, g.Mod(g.Sub(4, g.Mod(g.dim(1), 4)), 4))
    return g.Reshape(padded, g.vector(0, g.Div(g.Gather(g.Shape(padded), 1), 4), 4, g.Gather(g.Shape(padded), 2)))


def halved(g):
    half = g.Cast(g.Ceil(g.Div(g.Cast(g.dim(1), to=FLOAT), 2.0)), to=INT64)
    return g.torch_expand(g.Slice("x", [0], g.vector(half), [1]), g.vector(3, -1, half, 6))


def last_steps(g):
    return g.Unsqueeze(g.Expand(g.Sub(g.dim(1), 1), g.vector(g.dim(0))), [1])


# Each with the shape that must be inferred when the batch and the time are unknown.
DYNAMIC = {
    "heads": (heads, (None, None, 3)),
    "causal_mask": (causal_mask, (None, 2, None, None)),
    "windows": (windows, (None, None, 4, 6)),
    "halved": (halved, (3, None, None, 6)),
    "exact_quotient": (
        lambda g: g.Reshape("x", g.vector(-1, g.Div(g.Size("x"), g.Mul(g.dim(0), g.dim(1))))),
        (None, 6),
    ),
    "int32_sizes": (
        lambda g: g.Reshape("x", g.Cast(g.Mul(g.Cast(g.Shape("x"), to=INT32), np.int32(1)), to=INT64)),
        (None, None, 6),
    ),
    "truncation": (
        lambda g: g.Div(g.vector(g.Sub(2, g.dim(1)), g.dim(1), g.Neg(g.dim(1)), g.dim(0)), [3, -2, 2, 2]),
        (4,),
    ),
    "remainders": (lambda g: g.Concat(*(g.Mod(g.Sub(3, g.Shape("x")), 4, fmod=i) for i in (0, 1)), axis=0), (6,)),
    "comparisons": (
        lambda g: g.Concat(
            *(getattr(g, op)(g.Shape("x"), n) for op in ("Equal", "Less", "GreaterOrEqual") for n in (-1, 0, 1, 2)),
            axis=0,
        ),
        (36,),
    ),
    "extremes": (lambda g: g.Max(g.Min(g.Shape("x"), 4), g.Abs(g.Sub(g.dim(1), 3))), (3,)),
    "table": (lambda g: g.Add("x", g.Slice(sample(1, 12, 6), [0], g.vector(g.dim(1)), [1])), (None, None, 6)),
    "clipped_slice": (lambda g: g.Slice("x", [-3, 1], [END, 2**31 - 1], [1, 2]), (None, None, 5)),
    "signed_slice": (
        lambda g: g.Slice("x", g.vector(g.Sub(g.dim(1), 4)), g.vector(g.Sub(6, g.dim(1))), [1]),
        (None, None, 6),
    ),
    "reversed": (lambda g: g.Slice("x", [-2], [-END], [1], [-2]), (None, None, 6)),
    "last_step": (lambda g: g.Gather("x", -1, axis=1), (None, 6)),
    "two_way_expand": (lambda g: g.Expand(g.ReduceSum("x", [1]), g.vector(1, g.dim(1), 1)), (None, None, 6)),
    "expand_by_maybe_one": (lambda g: g.Mul(g.Shape(g.Expand("x", g.vector(g.Min(g.dim(1), 1), 1))), 2), (3,)),
    "signed_pad": (lambda g: g.torch_pad("x", 1, 0, 0, g.Sub(4, g.dim(1))), (None, None, 7)),
    "edge_pad": (lambda g: g.torch_pad("x", -1, 2, g.dim(1), 1, mode="edge"), (None, None, 7)),
    "float_range": (lambda g: g.Range(0.5, g.Cast(g.dim(1), to=FLOAT), 0.75), (None,)),
    "tile": (lambda g: g.Tile("x", g.vector(1, g.dim(0), 2)), (None, None, 12)),
    "split": (lambda g: g.Split(g.Concat("x", "x", "x", axis=1), axis=1, num_outputs=2, outputs=2)[1], (None, None, 6)),
    "triangle": (lambda g: g.Trilu("x", g.Sub(2, g.dim(1)), upper=0), (None, None, 6)),
    "top_k": (lambda g: g.TopK("x", g.vector(g.Min(g.dim(1), 3)), axis=1, largest=0, outputs=2)[0], (None, None, 6)),
    "running_sum": (lambda g: g.CumSum("x", 1, exclusive=1, reverse=1), (None, None, 6)),
    "last_largest": (lambda g: g.ArgMax(g.Sign("x"), axis=1, select_last_index=1), (None, 1, 6)),
    "gather_nd": (lambda g: g.GatherND("x", last_steps(g), batch_dims=1), (None, 6)),
    "gather_elements": (lambda g: g.GatherElements("x", [[[-1, 0, -1]]], axis=1), (1, 1, 3)),
    "scatter_nd": (lambda g: g.ScatterND("x", [[-1, -1]], sample(1, 6)), (None, None, 6)),
    "scatter_max": (
        lambda g: g.ScatterElements("x", [[[-1, 0]]], [[[0.1, 0.2]]], axis=1, reduction="max"),
        (None, None, 6),
    ),
    "reverse_sequence": (
        lambda g: g.ReverseSequence("x", g.Expand(g.dim(1), g.vector(g.dim(0))), batch_axis=0, time_axis=1),
        (None, None, 6),
    ),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_lengths(name, tmp_path):
    build, inferred = DYNAMIC[name]
    model = model_of(build)
    net = fei.load_onnx(model)
    assert list(net.outputs.infer_shape(x=(None, None, 6)).outputs.values()) == [inferred]
    check_bound(model, (2, 5, 6))

    module = fei.Module(net.outputs, data={"x": (2, 5, 6)})
    module.export_onnx(tmp_path / "again.onnx", data={"x": (None, None, 6)})
    original, again = session_of(model.SerializeToString()), session_of(str(tmp_path / "again.onnx"))
    for batch, time in itertools.product((1, 3), (1, 2, 4, 7)):
        feed = {"x": sample(batch, time, 6)}
        assert_same(again.run(None, feed), original.run(None, feed))


@pytest.mark.parametrize("name", ["heads", "causal_mask", "windows", "halved"])
def test_shape_chains_on_the_tuned_path(name, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "1")
    check_bound(model_of(DYNAMIC[name][0]), (2, 5, 6))


def scattered(g, reduction):
    updates = g.Sub(g.Slice("x", [0, 0, 2], [1, 3, 4]), np.array([[[0.3, 0.7]] * 3]))
    return g.ScatterElements("x", [[[1, 0], [1, 2], [-2, 2]]], updates, axis=1, reduction=reduction)


def with_zero(g):
    """x less the value of its first element, which leaves an exact zero with a gradient."""
    return g.Sub("x", float(sample(1)[0]))


GRADIENTS = {
    **{
        f"scatter_{name}": lambda g, name=name: scattered(g, name)
        for name in ("none", "add", "mul", "max", "min", "mean")
    },
    "scatter_mul_by_zero": lambda g: g.ScatterND("x", [[1], [1]], with_zero(g), reduction="mul"),
    "scatter_mul_into_zero": lambda g: g.ScatterND(with_zero(g), [[0], [0]], "x", reduction="mul"),
    **{
        name: lambda g, name=name: getattr(g, name)("x", [0, 2])
        for name in ("ReduceL1", "ReduceL2", "ReduceMin", "ReduceProd", "ReduceLogSumExp")
    },
    **{
        f"pad_{mode}": lambda g, mode=mode: g.Pad("x", [0, 2, -1, 1, 0, 3], mode=mode)
        for mode in ("reflect", "edge", "wrap")
    },
    "pad_value": lambda g: g.Pad("x", [0, 1, -1, 0, 0, 2], g.ReduceMean("x", keepdims=0)),
    "gather_nd": lambda g: g.GatherND("x", [[[1], [1]], [[-1], [0]]], batch_dims=1),
    "gather_elements": lambda g: g.GatherElements("x", [[[2, 2], [2, -1]]], axis=1),
    "fmod": lambda g: g.Mod(g.Mul("x", 3.0), g.Slice("x", [-1], [-END], [2], [-1]), fmod=1),
    "pow": lambda g: g.Add(g.Pow(g.Abs("x"), "x"), g.Pow("x", 3)),
    "variadic": lambda g: g.Mean(g.Max("x", 0.1, g.Neg("x")), g.Min("x", 0.3), g.Sum("x", "x", 1.0)),
    "smallest": lambda g: g.TopK("x", [2], largest=0, outputs=2)[0],
    "running_sum": lambda g: g.CumSum("x", -1, exclusive=1),
    "reverse_sequence": lambda g: g.ReverseSequence("x", [2, 3], batch_axis=0, time_axis=1),
    "blocks": lambda g: g.SpaceToDepth(
        g.DepthToSpace(g.Reshape("x", [1, 4, 3, 3]), blocksize=2, mode="CRD"), blocksize=3
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_match_finite_differences(name):
    net = fei.load_onnx(model_of(GRADIENTS[name], 21, np.float64))
    (output,), x, rng = net.outputs, sample(2, 3, 6).astype(float), np.random.default_rng(1)
    executor = fei.bind(dict(net.outputs), data={"x": x.shape}, input_grads="x")
    head = rng.standard_normal(executor.forward({"x": x})[output].shape)
    gradient = executor.backward({output: head})["x"].copy()
    for step in rng.standard_normal((3, *x.shape)) * 1e-6:
        after, before = ((executor.forward({"x": x + delta})[output] * head).sum() for delta in (step, -step))
        np.testing.assert_allclose((gradient * step).sum(), (after - before) / 2, rtol=1e-5)


def test_running_product_at_other_lengths(tmp_path):
    net = fei.load_onnx(model_of(lambda g: g.CumProd("x", 1), 26))
    fei.Module(net.outputs, data={"x": (2, 5, 6)}).export_onnx(tmp_path / "again.onnx", data={"x": (None, None, 6)})
    session = session_of(str(tmp_path / "again.onnx"))
    for x in (sample(1, 1, 6), sample(3, 9, 6)):
        assert_same(session.run(None, {"x": x}), [x.cumprod(1)])


def test_large_unsigned_integers_keep_their_order():
    big = np.array([2**63 + 5, 1, 2**64 - 1], np.uint64)
    net = fei.load_onnx(
        model_of(lambda g: [g.Greater(big, np.uint64(7)), g.Min(big, np.uint64(7)), g.ArgMax(big), "x"])
    )
    results = fei.bind(dict(net.outputs), data={"x": (1, 1, 6)}).forward({"x": sample(1, 1, 6)})
    assert [results[name].tolist() for name in list(net.outputs)[:3]] == [[True, False, True], [7, 1, 7], [2]]


def test_large_unsigned_integers_divide():
    a = np.array([0, 1, 6, 2**63 - 1, 2**63, 2**63 + 5, 2**64 - 2, 2**64 - 1], np.uint64)[:, None]
    b = a[1:, 0]
    net = fei.load_onnx(model_of(lambda g: [g.Div(a, b), g.Mod(a, b), "x"]))
    results = fei.bind(dict(net.outputs), data={"x": (1, 1, 6)}).forward({"x": sample(1, 1, 6)})
    assert [results[name].tolist() for name in list(net.outputs)[:2]] == [(a // b).tolist(), (a % b).tolist()]


def test_random_numbers_have_the_right_spread_and_differ_between_nodes():
    def build(g):
        pair = [g.RandomNormalLike("x", mean=2.0, scale=3.0) for _ in range(2)]
        choices = g.Multinomial(np.log([[0.2, 0.1, 0.7]]), sample_size=6000)
        return [*pair, g.RandomUniform(shape=[6000], low=1.0, high=3.0), choices]

    net = fei.load_onnx(model_of(build))
    results = fei.bind(dict(net.outputs), data={"x": (10, 100, 6)}).forward({"x": sample(10, 100, 6)})
    first, second, even, choices = (results[name].ravel() for name in net.outputs)
    np.testing.assert_allclose([first.mean(), first.std(), even.min(), even.max()], [2, 3, 1, 3], atol=0.15)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    np.testing.assert_allclose(np.bincount(choices) / 6000, [0.2, 0.1, 0.7], atol=0.03)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.Reshape("x", g.Cast(g.ReduceMax("x", [1, 2], keepdims=0), to=INT64)), "batch's values"),
        (lambda g: g.Split("x", [2, 2], axis=2, outputs=2), "cannot be cut"),
        (lambda g: g.Gather("x", 5, axis=1), "index 5"),
        (lambda g: g.Expand("x", [4, 6]), "does not broadcast"),
        (lambda g: g.NonZero("x"), "must follow from constants"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(fei.FeiError, match=message):
        net = fei.load_onnx(model_of(build))
        fei.bind(dict(net.outputs), data={"x": (2, 5, 6)}).forward({"x": sample(2, 5, 6)})

"""If, Loop and Scan: values against ONNX Runtime, and gradients against its finite differences in float64."""

import numpy as np
import onnx
import onnxruntime
import pytest

import fei
from fei import sym
from fei.backend import lower_onnx
from fei.errors import ShapeError
from fei.graph.core import walk
from fei.graph.subgraph import ControlFlow
from fei.runtime import step_builder

RNG = np.random.default_rng(0)
W = RNG.normal(size=(3, 3)).astype("float32") * 0.6
PRELUDE = """
    zero = Constant<value = int64 {0}>()  one = Constant<value = int64 {1}>()  three = Constant<value = int64 {3}>()
    axis0 = Constant<value = int64[1] {0}>()  axis1 = Constant<value = int64[1] {1}>()
    yes = Constant<value = bool {1}>()  forever = Constant<value = int64 {9223372036854775807}>()
    bound = Constant<value = float {9}>()
    shape = Shape(x)  T = Gather(shape, one)  h0 = Gather<axis = 1>(x, zero)
"""
HEAD = "body = b (int64 i, bool c, float[?,?] h)"
CELL = "m = MatMul(h, w)  s = Add(m, row)  g = Tanh(s)"
ROW = "row = Gather<axis = 1>(x, i)"
GROW = "m = MatMul(h, w)  t = Tanh(m)  u = Abs(t)  g = Add(h, u)  top = ReduceL1<keepdims = 0>(h0)"
IS_SMALL = "size = ReduceMax<keepdims = 0>(h0)  go = Less(size, bound)"
GOES_ON = "largest = ReduceMax<keepdims = 0>(g)  d = Less(largest, bound)"
SLICE = "a = Unsqueeze(i, axis0)  z = Add(a, axis1)  part = Slice(x, a, z, axis1)  row = Squeeze(part, axis1)"

# Each takes x of (N, T, 3) and the weight w. With it are the loops that remain in its forward pass.
MODELS = {
    "scan": (
        "Scan",
        f"""last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1], body = b (float[?,?] h, float[?,?] row)
            => (float[?,?] g, float[?,?] o) {{ {CELL}  o = Neg(g) }}>(h0, x)""",
    ),
    "for": (
        "Scan",
        f"""last, y = Loop<{HEAD} => (bool d, float[?,?] g, float[?,?] o)
            {{ {ROW} {CELL}  o = Neg(g)  d = Identity(c) }}>(T, yes, h0)""",
    ),
    "a counter below a size": (
        "Scan",
        f"""last, n, rows = Loop<body = b (int64 i, bool c, float[?,?] h, int64 k)
            => (bool d, float[?,?] g, int64 k2, float[?,?] o)
            {{ row = Gather<axis = 1>(x, k) {CELL}  o = Neg(g)  k2 = Add(k, one)  d = Less(k2, T) }}
            >(forever, yes, h0, zero)
            y = Transpose<perm = [1, 0, 2]>(rows)""",
    ),
    "lists": (
        "Scan",
        f"""items = SplitToSequence<axis = 1, keepdims = 0>(x, one)  n = SequenceLength(items)
            none = SequenceConstruct(h0)
            last, all = Loop<body = b (int64 i, bool c, float[?,?] h, seq(float[?,?]) old)
            => (bool d, float[?,?] g, seq(float[?,?]) new)
            {{ row = SequenceAt(items, i) {CELL}  new = SequenceInsert(old, g)  d = Identity(c) }}>(n, yes, h0, none)
            fewer = SequenceErase(all, one)  more = SequenceInsert(fewer, last, zero)
            y = ConcatFromSequence<axis = 1>(more)""",
    ),
    "while": (
        "While",
        f"""{IS_SMALL}  y = Loop<{HEAD} => (bool d, float[?,?] g) {{ {GROW} {GOES_ON} }}>(forever, go, h0)""",
    ),
    "early exit with rows": (
        "While",
        f"""{IS_SMALL}  last, rows = Loop<{HEAD} => (bool d, float[?,?] g, float[?,?] o)
            {{ {GROW} {GOES_ON}  o = Sin(g) }}>(forever, go, h0)
            first = Unsqueeze(last, axis0)  y = Concat<axis = 0>(first, rows)""",
    ),
    "a count from values": (
        "While",
        f"""size = ReduceMin<keepdims = 0>(h0)  minus = Neg(size)  more = Add(minus, minus)  n = Cast<to = 7>(more)
            y = Loop<{HEAD} => (bool d, float[?,?] g) {{ {GROW}  d = Identity(c) }}>(n, yes, h0)""",
    ),
    "if in a loop": (
        "Scan",
        f"""y = Loop<{HEAD} => (bool d, float[?,?] o) {{ {ROW} {CELL}  d = Identity(c)
            total = ReduceSum<keepdims = 0>(g)  own = ReduceSum<keepdims = 0>(h)  up = Greater(total, own)
            o = If<then_branch = p () => (float[?,?] e) {{ e = MatMul(g, w) }},
                else_branch = q () => (float[?,?] f) {{ f = Neg(g) }}>(up) }}>(T, yes, h0)""",
    ),
    "a counter that becomes a shape": (
        "Scan",
        """last, n = Loop<body = b (int64 i, bool c, float[?,?] h, int64[1] k) => (bool d, float[?,?] g, int64[1] k2)
            { m = MatMul(h, w)  g = Tanh(m)  k2 = Add(k, axis1)  d = Identity(c) }>(three, yes, h0, axis0)
            rest = Constant<value = int64[1] {-1}>()  wanted = Concat<axis = 0>(n, rest)  y = Reshape(last, wanted)""",
    ),
    "a carry that grows": (
        "",
        f"""y = Loop<{HEAD} => (bool d, float[?,?] g)
            {{ m = MatMul(h, w)  g = Concat<axis = 0>(h, m)  d = Identity(c) }}>(three, yes, h0)""",
    ),
    "a carry that broadcasts": (
        "",
        f"""mean = ReduceMean(h0, axis0)
            last = Loop<{HEAD} => (bool d, float[?,?] g) {{ {ROW} {CELL}  d = Identity(c) }}>(T, yes, mean)
            y = Flatten<axis = 0>(last)""",
    ),
    "slices by the index": (
        "",
        f"""y = Loop<{HEAD} => (bool d, float[?,?] g) {{ {SLICE} {CELL}  d = Identity(c) }}>(T, yes, h0)""",
    ),
    "slices and an early exit": (
        "Cond",
        f"""y = Loop<{HEAD} => (bool d, float[?,?] g) {{ {SLICE}  m = MatMul(row, w)  u = Exp(m)  g = Add(h, u)
            {GOES_ON} }}>(T, yes, h0)""",
    ),
    "a list that a step reads": (
        "",
        f"""start = SequenceConstruct(h0)
            all = Loop<body = b (int64 i, bool c, seq(float[?,?]) old) => (bool d, seq(float[?,?]) new)
            {{ h = SequenceAt(old, i) {ROW} {CELL}  new = SequenceInsert(old, g)  d = Identity(c) }}>(T, yes, start)
            y = ConcatFromSequence<axis = 0, new_axis = 1>(all)""",
    ),
    "if on a shape": (
        "",
        """long = Greater(T, three)  y = If<then_branch = p () => (float[?,?,?] e) { e = MatMul(x, w) },
            else_branch = q () => (float[?,?,?] f) { both = Concat<axis = 1>(x, x)  f = MatMul(both, w) }>(long)""",
    ),
}


def parse(nodes, kind="float", shape="N,T,3", w=W):
    text = f'<ir_version: 10, opset_import: ["" : 18]> g (float[{shape}] x) => (float y) {{ {PRELUDE} {nodes} }}'
    model = onnx.parser.parse_model(text.replace("float", kind))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    return model


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def reference(nodes, x, w=W):
    return run(parse(nodes, "double", w=w.astype("float64")), x.astype("float64"))


def bind(model, **options):
    net = fei.load_onnx(model)
    return fei.bind(sym.from_json(net.outputs.to_json()), data=net.inputs, params=net.params, **options)


def batch(*shape):
    return np.random.default_rng(sum(shape)).normal(size=(*shape, 3)).astype("float32")


@pytest.fixture
def compiled(monkeypatch):
    """The kinds of the loops and conditionals in each step that is compiled."""
    steps, compile = [], step_builder.StepBuilder.compile

    def recording(builder, *args):
        step, nodes = compile(builder, *args), walk(builder.program.roots())
        steps.append({node.op.kind for node in nodes if isinstance(node.op, ControlFlow)})
        return step

    monkeypatch.setattr(step_builder.StepBuilder, "compile", recording)
    return steps


@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients(name, path):
    nodes, x = MODELS[name][1], batch(2, 4)
    executor, expected = bind(parse(nodes), input_grads=["x"]), reference(nodes, x)
    np.testing.assert_allclose(executor.forward({"x": x}, train=True)["y"], expected, 1e-4, 1e-5)
    head, dx, dw = (np.random.default_rng(1).normal(size=array.shape) for array in (expected, x, W))
    gradients = executor.backward({"y": head})
    for key, direction in {"x": dx, "w": dw}.items():
        moves = ({"x": x, "w": W} | {key: {"x": x, "w": W}[key] + step * direction} for step in (1e-6, -1e-6))
        slope = (head * np.subtract(*(reference(nodes, **move) for move in moves))).sum() / 2e-6
        np.testing.assert_allclose((gradients[key] * direction).sum(), slope, 1e-3, 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_other_lengths_and_the_export(name, compiled, monkeypatch, tmp_path):
    monkeypatch.setenv("FEI_KERNELS", "1")
    kind, nodes = MODELS[name]
    net = fei.load_onnx(parse(nodes))
    is_rolled = kind in ("Scan", "While")
    module = fei.Module(net.outputs, data=net.inputs, params=net.params)
    module.export_onnx(tmp_path / "m.onnx", data=None if is_rolled else {"x": (None, 5, 3)})
    for x in (batch(2, 5), batch(3, 7) if is_rolled else batch(3, 5)):
        np.testing.assert_allclose(module.predict(x), reference(nodes, x), 1e-4, 1e-5)
        np.testing.assert_allclose(run(onnx.load(tmp_path / "m.onnx"), x), reference(nodes, x), 1e-4, 1e-5)
    assert compiled[0] == {kind} - {""}
    assert len(compiled) == 1 or not is_rolled or name == "a counter that becomes a shape"


@pytest.mark.parametrize("name", ["while", "early exit with rows", "a count from values"])
def test_a_loop_that_takes_no_step(name, path):
    nodes, x = MODELS[name][1], batch(2, 4) + 20
    executor = bind(parse(nodes), input_grads=["x"])
    y = executor.forward({"x": x}, train=True)["y"]
    np.testing.assert_array_equal(y.reshape(2, 3), x[:, 0])
    gradients = executor.backward({"y": np.ones_like(y)})
    assert not gradients["w"].any() and (gradients["x"][:, 0] == 1).all() and not gradients["x"][:, 1:].any()


@pytest.mark.parametrize("name", ["scan", "lists", "while", "if in a loop"])
def test_each_sample_of_a_file_with_a_batch_of_one_takes_its_own_steps(name):
    nodes, x = MODELS[name][1], batch(3, 4)
    expected = np.concatenate([reference(nodes, sample[None]) for sample in x])
    net = fei.load_onnx(parse(nodes, shape="1,T,3"))
    executor = fei.bind(net.outputs, data={"x": x.shape}, params=net.params)
    np.testing.assert_allclose(executor.forward({"x": x})["y"], expected, 1e-4, 1e-5)


def test_a_cuda_graph_gets_no_subgraph(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    model, x, lower, op_types = parse(MODELS["if in a loop"][1]), batch(2, 4), lower_onnx.lower, set()

    def gradient():
        executor = bind(model)
        return executor.backward(executor.forward({"x": x}, train=True))["w"]

    def unrolling(program):
        lowered = lower(program, unroll=True)
        op_types.update(node.op_type for node in lowered.emitter.nodes)
        return lowered

    expected = gradient()
    monkeypatch.setattr(lower_onnx, "lower", unrolling)
    np.testing.assert_allclose(gradient(), expected, 1e-4, 1e-6)
    assert "Where" in op_types and not op_types & {"If", "Loop", "Scan"}


def test_a_carry_that_grows_until_a_value_is_refused():
    nodes = f"y = Loop<{HEAD} => (bool d, float[?,?] g) {{ g = Concat<axis = 0>(h, h) {GOES_ON} }}>(forever, yes, h0)"
    with pytest.raises(ShapeError, match=r"shape of a carry from \(2, 3\) to \(4, 3\).*follows from constants"):
        bind(parse(nodes)).forward({"x": batch(2, 4)})


def test_a_state_of_zeros_does_not_train_and_a_weight_behind_a_condition_does():
    model = parse(
        f"""last = Loop<{HEAD} => (bool d, float[?,?] o) {{ g = MatMul(h, w)  {GOES_ON}
            o = If<then_branch = p () => (float[?,?] e) {{ e = Neg(g) }},
                else_branch = q () => (float[?,?] f) {{ f = Abs(g) }}>(d) }}>(three, yes, h0)
            y = Scan<num_scan_inputs = 1, body = b (float[?] a, float[?] row) => (float[?] s) {{ s = Add(a, row) }}
            >(start, last)"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(3, "float32"), "start"))
    executor = bind(model)
    executor.forward({"x": batch(2, 4)}, train=True)
    assert executor.backward({"y": np.ones(3)}).keys() == {"w"}


def nested(x):
    def step(h, row):
        h = sym.tanh(sym.fully_connected(sym.concatenate([h, row], 1), 3, name="cell"))
        gate = sym.variable("gate", shape=(3,), init=fei.init.Normal(1))
        h = sym.cond(gate.sum() * h.sum() > 0, lambda: sym.fully_connected(h, 3, name="yes"), lambda: h * 2)
        halve = lambda h: h * sym.sigmoid(sym.fully_connected(h, 3, name="shrink"))  # noqa: E731
        h = sym.while_loop(lambda h: abs(h).max() > 0.2, halve, h + gate, max_steps=20)
        return h, h

    return sym.scan(step, sym.zeros_like(x[:, 0]), sym.swapaxes(x, 0, 1), reverse=True)[1]


def test_an_export_loads_again_and_trains_under_its_names(tmp_path):
    y = nested(sym.variable("x"))
    module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None, None, 3)})
    module.export_onnx(tmp_path / "m.onnx")
    net = fei.load_onnx(tmp_path / "m.onnx")
    loaded = fei.Module(net.outputs, sym.mean(net.outputs["y"] ** 2), data=net.inputs, params=net.params)
    x = batch(2, 5)
    np.testing.assert_allclose(loaded.predict(x), module.predict(x), 1e-4, 1e-6)
    for each in (module, loaded):
        each.fit({"x": x})
    assert loaded.get_gradients().keys() == module.get_params().keys()
    for name, gradient in module.get_gradients().items():
        assert gradient.any()
        np.testing.assert_allclose(loaded.get_gradients()[name], gradient, 1e-3, 1e-6)

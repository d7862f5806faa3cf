"""The GPU's results beside the CPU's. Without a GPU, only the same host code runs, on the CPU provider."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fei
from fei import sym
from fei.backend import cuda, lower_onnx
from fei.backend.gpu.rewrites import rewrite
from fei.backend.program import Program
from fei.errors import BackendError, BadArgument, BadInput
from fei.graph.tracer import Tracer
from fei.graph.types import FLOAT32, TensorType
from tests.backend.gpu import cases
from tests.train.ranks import ROWS, build, fit


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def disagreements(name, **settings):
    return cases.disagreements(name, cases.results(name, context="cuda", **settings), cases.results(name))


@pytest.mark.skipif(not cuda.gpu_count(), reason="there is no GPU")
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_every_case_gives_the_cpus_results(cuda_graphs):
    names = [name for name in cases.CASES if not (cuda_graphs and name in cases.UNCAPTURABLE)]
    assert {name: found for name in names if (found := disagreements(name, cuda_graphs=cuda_graphs))} == {}


def test_that_comparison_fails_for_a_wrong_update(gpus):
    expected = cases.results("zoo/lenet")
    for mistake in [{}, {"optimizer": lambda: fei.optim.SGD(0.01)}, *({"fixed": key} for key in list(expected)[:2])]:
        actual = cases.results("zoo/lenet", context="cuda", **mistake)
        assert bool(cases.disagreements("zoo/lenet", actual, expected)) == bool(mistake)


def test_the_gpus_rewrites_keep_the_results(gpus):
    words = ("integers", "split", "'pad': ((", "conv_transpose", "ceil_mode", "matmul", "parts", "steps", "a batch")
    names = [name for name in cases.CASES if any(word in name for word in words)]
    assert {name: found for name in names if (found := disagreements(name))} == {}


def test_rewritten_integer_operators_are_exact(gpus):
    edges = np.array([0, 1, -1, 7, 2**32 - 1, 2**32, -(2**32), 2**53 + 1, 2**53, 2**63 - 1, 2**63 - 2, 1 - 2**63])
    a, b = np.random.default_rng(0).choice(edges, (2, 60, 3))
    x, y = sym.variable("x", dtype="int64"), sym.variable("y", dtype="int64")

    def formulas(m, x, y):
        return [m.max(x, 1), m.min(x, 1), m.max(x), m.argmax(x, 1), m.argmin(x, 1), x % y]

    outputs = {str(i): value for i, value in enumerate(formulas(sym, x, y))}
    actual = fei.bind(outputs, data={"x": a.shape, "y": b.shape}, context="cuda").forward({"x": a, "y": b})
    with np.errstate(divide="ignore"):
        assert_equal(list(actual.values()), formulas(np, a, b))


def test_a_concatenation_of_concatenations_keeps_to_32_inputs():
    tracer = Tracer()
    with tracer.active():
        joined = sym.concatenate([tracer.input("x", TensorType((1,), FLOAT32))] * 1100)
    nodes = lower_onnx.lower(Program({"y": joined}), rewrite=rewrite).emitter.nodes
    assert max(len(node.input) for node in nodes) == 32


def test_precision_reaches_every_device_and_changes_nothing_on_a_cpu(tmp_path):
    y = sym.fully_connected(sym.variable("x"), 5)
    module = fei.Module(y, data={"x": (None, 4)})
    module.save(tmp_path / "m.fei")
    loaded = fei.Module.load(tmp_path / "m.fei", precision="tf32")
    assert (module.binding.device.precision, loaded.binding.device.precision) == ("float32", "tf32")
    assert fei.parallel.replicate(loaded, ["cpu"])[0].device.precision == "tf32"
    assert_equal(loaded.predict(ROWS["x"]), module.predict(ROWS["x"]))
    with pytest.raises(BadArgument, match="'float32' or 'tf32', not 'fp16'"):
        fei.bind(y, data={"x": (1, 4)}, precision="fp16")


@pytest.mark.parametrize("count", [1, 2])
def test_epochs_end_as_on_the_cpu(gpus, count):
    cpu, gpu = build(), build(gpus[:count])
    for actual, expected in zip(fit(gpu, 2, progress=False), fit(cpu, 2, progress=False), strict=True):
        assert_close(actual, expected)
    assert_close(gpu.get_params(), cpu.get_params())


def test_a_checkpoint_moves_both_ways_with_its_slots_statistics_and_noise(gpus, tmp_path):
    y = sym.dropout(sym.batch_norm(sym.fully_connected(sym.variable("x"), 5, bias=False)), 0.3)
    straight, moved = (fei.Module(y, (y**3).mean(), data={"x": (None, 4)}) for _ in range(2))
    for context in ("cuda", "cpu", "cuda"):
        moved.save(tmp_path / "m.fei")
        moved = fei.Module.load(tmp_path / "m.fei", context=context)
        for module in (straight, moved):
            module.fit_and_eval(ROWS["x"], fei.optim.Adam(0.01))
            module.fit(ROWS["x"])
            module.fit(ROWS["x"][:3], accumulate=True)
            module.update(fei.optim.Adam(0.01))
    assert moved.contexts == ["cuda:0"]
    assert_close(moved.get_params(), straight.get_params())


def test_a_bad_label_leaves_the_weights_as_they_were(gpus):
    module = build("cuda")
    before = module.get_params()
    with pytest.raises(BadInput, match="7"):
        module.fit_and_eval(ROWS | {"label": np.full_like(ROWS["label"], 7)}, fei.optim.SGD(0.1))
    assert_equal(module.get_params(), before)


def test_an_executor_gives_gradients(gpus):
    x = sym.variable("x")
    executor = fei.bind((x * x).sum(), data={"x": (3,)}, input_grads=["x"], context="cuda")
    executor.forward({"x": [1, 2, 3]})
    assert_equal(executor.backward()["x"], [2, 4, 6])


def test_mistakes_with_gpus_are_named(gpus):
    with pytest.raises(BackendError, match="no cuda:99"):
        build("cuda:99")
    y = sym.fully_connected(sym.variable("x"), 5)
    with pytest.raises(BadArgument, match="on cpu cannot share the parameters of one on cuda:0"):
        fei.Module(y, data={"x": (1, 4)}, share=fei.Module(y, data={"x": (1, 4)}, context="cuda"))

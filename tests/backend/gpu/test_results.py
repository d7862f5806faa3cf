"""The GPU's results beside the CPU's. Without a GPU, only the same host code runs, on the CPU provider."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fei
from fei import sym
from fei.backend import buffers, cuda, device, ort
from fei.errors import BackendError, BadArgument, BadInput
from tests.train.ranks import ROWS, build, fit
from tests.zoo.small import SMALL, module_and_batch

needs_gpu = pytest.mark.skipif(not cuda.gpu_count(), reason="there is no GPU")


@pytest.fixture(params=["imitated", pytest.param("real", marks=needs_gpu)])
def gpus(request, monkeypatch):
    """The contexts of the first GPU and the last."""
    monkeypatch.setenv("FEI_KERNELS", "0")
    if request.param == "imitated":
        on_host = ort.runtime().OrtValue.ortvalue_from_shape_and_type
        monkeypatch.setattr(cuda, "PROVIDER", "CPUExecutionProvider")
        monkeypatch.setattr(cuda, "gpu_count", lambda: 2)
        monkeypatch.setattr(cuda, "unavailable_reason", lambda: None)
        monkeypatch.setattr(buffers, "gpu_memory", lambda shape, dtype, _: on_host(list(shape), dtype))
    return ["cuda:0", f"cuda:{cuda.gpu_count() - 1}"]


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def changes(name, momentum=0.9, **settings):
    """How far the fifth step moves each parameter. The values themselves would agree even if nothing trained."""
    module, batch = module_and_batch(name, **settings)
    before = module.get_params()
    for _ in range(5):
        module.set_params(before)  # or the deep networks would magnify rounding errors from step to step
        module.fit_and_eval(batch, fei.optim.SGD(0.01, momentum=momentum))
    return {key: after.astype("float64") - before[key] for key, after in module.get_params().items()}


def assert_same_changes(actual, expected):
    """Within 10% of each parameter's own change. The floor is for those whose gradient is only rounding error."""
    typical = np.median(abs(np.concatenate([change.ravel() for change in expected.values()])))
    for key, change in expected.items():
        allowed = 0.1 * np.linalg.norm(change) + 0.01 * typical * np.sqrt(change.size)
        assert np.linalg.norm(actual[key] - change) <= allowed, key


@needs_gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("name", SMALL)
def test_the_zoo_trains_as_on_the_cpu(name, cuda_graphs):
    assert_same_changes(changes(name, context="cuda", cuda_graphs=cuda_graphs), changes(name))


def test_that_comparison_fails_for_a_wrong_update(gpus):
    expected = changes("lenet")
    assert_same_changes(changes("lenet", context="cuda"), expected)
    for mistake in [{"momentum": 0}, *({"fixed": key} for key in list(expected)[:2])]:
        with pytest.raises(AssertionError):
            assert_same_changes(changes("lenet", context="cuda", **mistake), expected)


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


def test_without_a_gpu_cuda_says_what_to_install_and_auto_says_what_it_chose(monkeypatch, capsys):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 0)
    monkeypatch.setattr(cuda, "unavailable_reason", cuda.unavailable_reason.__wrapped__)
    monkeypatch.setattr(device, "_automatic", device._automatic.__wrapped__)
    with pytest.raises(BackendError, match=r"no NVIDIA GPU.*fei\[cuda\]"):
        build("cuda")
    assert build("auto").contexts == ["cpu"]
    assert "auto chose cpu" in capsys.readouterr().err

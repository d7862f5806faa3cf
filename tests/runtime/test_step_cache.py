"""A step with run-time sizes gives what a step that was compiled for each shape gives, errors included."""

import os
import zlib

import numpy as np
import pytest

import fei
from fei import sym, zoo
from fei.runtime import binding, step_builder, step_cache
from tests.backend.cpu.kernel_runner import batch_tiling_at_any_size
from tests.ops.test_table import ROWS, as_list, case


@pytest.fixture
def compiled(monkeypatch):
    """The steps that are compiled."""
    steps, compile = [], step_builder.StepBuilder.compile
    monkeypatch.delenv("FEI_KERNELS", raising=False)
    monkeypatch.setattr(step_builder.StepBuilder, "compile", lambda *args: steps.append(compile(*args)) or steps[-1])
    return steps


def resized(array, sizes):
    """The array with other sizes, cut or repeated."""
    return array[np.ix_(*(np.arange(sizes.get(n, n)) % max(n, 1) for n in array.shape))] if array.ndim else array


@pytest.mark.filterwarnings("ignore:.*normalizes single values")
@pytest.mark.parametrize("name", ROWS)
def test_every_operator_at_other_sizes(name, monkeypatch):
    # Without C by default, since the rules are what is tested, and compiling a kernel for each row takes minutes.
    monkeypatch.setenv("FEI_KERNELS", os.environ.get("FEI_TEST_ROWS_IN_C", "0"))
    c, rng = case(name), np.random.default_rng(zlib.crc32(name.encode()))
    arrays = {key: x.astype("float32") if x.dtype.kind == "f" else x for key, x in c.arrays.items()}
    inputs = {key: sym.variable(key, dtype=x.dtype) for key, x in arrays.items() if key not in (c.row.params or ())}
    outputs = {f"y{i}": y for i, y in enumerate(as_list(c.row.build(*inputs.values())))}
    inputs = {key: x for key, x in inputs.items() if key in sym.group(outputs).list_arguments()}
    if c.order:
        total = sum(sym.sin(y).sum() for y, x in zip(outputs.values(), c.expected, strict=True) if x.dtype.kind == "f")
        outputs |= sym.grad(total, {f"d{key}": x for key, x in inputs.items() if key in c.floats})
    params = {key: arrays[key] for key in c.row.params or ()}
    static, dynamic = (fei.bind(outputs, {key: arrays[key].shape for key in inputs}, params=params) for _ in range(2))
    dynamic._binding._steps.declared = dict.fromkeys(inputs)

    def result(executor, batch):
        monkeypatch.setattr(binding, "takes_run_time_sizes", lambda device: executor is dynamic)
        try:
            return executor.forward(batch, train=c.row.train)
        except fei.FeiError as error:
            return str(error)

    lengths = sorted({n for key in inputs for n in arrays[key].shape if n > 1})
    changes = [{}, *({n: max(2, n + int(rng.choice([-2, -1, 1, 3])))} for n in lengths)]
    batches = [{key: resized(arrays[key], change) for key in inputs} for change in changes]
    batches += [batches[0] | {key: batches[-1][key]} for key in list(inputs)[:1] if len(inputs) > 1]  # may not fit
    for batch in batches:
        expected, found = result(static, batch), result(dynamic, batch)
        if isinstance(expected, str):
            assert found == expected
            continue
        for key, values in expected.items():
            assert (found[key].shape, found[key].dtype) == (values.shape, values.dtype)
            np.testing.assert_allclose(found[key], values, rtol=1e-4, atol=1e-4, err_msg=key)


def classifier(logits, shape, **options):
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return fei.Module(logits, loss, data={"x": shape}, labels=["label"], **options)


def tokens(rng, *shape):
    return {"x": rng.integers(11, size=shape), "label": rng.integers(11, size=shape)}


def floats(rng, *shape):
    return {"x": rng.standard_normal(shape), "label": rng.integers(3, size=shape[0])}


def last_token(x):
    return sym.fully_connected(sym.gru(x, 8)[:, -1] + sym.fully_connected(x[:, 1:].mean(1), 8), 3)


NETWORKS = {
    "gpt": (lambda x: zoo.gpt(x, 11, context=40, width=16, heads=2, layers=2, dropout=0.2), (None, None), tokens),
    "lstm": (lambda x: zoo.lstm_language_model(x, 11, width=8, hidden=8), (None, None), tokens),
    "gru": (last_token, (None, None, 5), lambda rng, n, t: floats(rng, n, t + 1, 5)),
    "resnet": (lambda x: zoo.resnet(x, 3, depth=8), (None, 3, 8, 8), lambda rng, n, t: floats(rng, 15 + n, 3, 8, 8)),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", NETWORKS)
def test_one_step_serves_every_shape(name, threads, compiled, monkeypatch):
    network, shape, make_batch = NETWORKS[name]
    rng, logits = np.random.default_rng(0), network(sym.variable("x"))
    batches = [make_batch(rng, n, t) for n, t in [(2, 2), (5, 17), (7, 7), (16, 3), (5, 17), (9, 33)]]

    def gradients(module):
        return [(module.forward_backward(batch), module.get_gradients()) for batch in batches]

    with batch_tiling_at_any_size():
        found = gradients(classifier(logits, shape, threads=threads))
    assert len(compiled) == 1
    monkeypatch.setenv("FEI_KERNELS", "0")
    for tuned, plain in zip(found, gradients(classifier(logits, shape)), strict=True):
        for key, expected in (plain[0] | plain[1]).items():
            np.testing.assert_allclose((tuned[0] | tuned[1])[key], expected, atol=2e-4 * max(abs(expected).max(), 0.01))


def test_rounding_does_not_depend_on_earlier_shapes(compiled):
    logits, rng = zoo.gpt(sym.variable("x"), 11, context=200, width=16, heads=2, layers=1), np.random.default_rng(0)
    batches = [tokens(rng, n, t) for n, t in [(1, 9), (3, 3), (40, 150), (2, 1), (6, 31)]]

    def gradients(batches):
        module = classifier(logits, (None, None))
        return [(module.forward_backward(batch), module.get_gradients())[1] for batch in batches]

    np.testing.assert_equal(gradients(batches), gradients(batches[::-1])[::-1])


def test_a_size_that_breaks_an_assumption_gets_the_usual_error(compiled):
    x, rng = sym.variable("x"), np.random.default_rng(0)
    module = classifier(sym.fully_connected(x[:, 4] + sym.take(x, sym.constant(6), 1), 3), (None, None, 2))
    module.forward_backward(floats(rng, 2, 9, 2))
    with pytest.raises(fei.errors.ShapeError, match="the index 4 is out of range for axis 1, whose length is 3"):
        module.forward_backward(floats(rng, 2, 3, 2))
    with pytest.raises(fei.errors.BadInput, match="the index 6 is not a whole number from -5 to 4"):
        module.forward_backward(floats(rng, 2, 5, 2))
    with pytest.raises(fei.errors.ShapeError, match=r"\(3,\)"):
        module.forward_backward(floats(rng, 2, 9, 2) | {"label": np.zeros(3, int)})


def test_only_the_sizes_that_a_rule_needs_are_static(compiled):
    logits = sym.fully_connected(sym.flatten(sym.adaptive_avg_pool(sym.variable("x"), 2)), 3)
    module, rng = classifier(logits, (None, 1, None, None)), np.random.default_rng(0)
    for shape in [(5, 1, 6, 6), (9, 1, 6, 6), (9, 1, 8, 6), (7, 1, 8, 6)]:
        module.forward_backward(floats(rng, *shape))
    assert len(compiled) == 2


def test_too_many_static_steps_is_a_warning(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    monkeypatch.setattr(step_cache, "MAX_STEPS", 2)
    module = fei.Module(sym.variable("x") * 2, data={"x": (None,)})
    with pytest.warns(UserWarning, match="only 2 are kept") as caught:
        for size in range(1, 6):
            assert module.predict_batch({"x": np.ones(size)})["output"].sum() == 2 * size
    assert len(caught) == 1

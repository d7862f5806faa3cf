import signal

import numpy as np
import pytest

import fei
from fei import sym
from tests import tiny_models

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(22, 6)), RNG.integers(3, size=22)


class Counted(fei.data.ArrayDataset):
    """Records the rows that are read."""

    deterministic = True

    def __init__(self):
        super().__init__({"x": X, "label": LABELS}, batch_size=4, shuffle=True)
        self.seen = []

    def read(self, indices):
        self.seen += list(indices)
        return super().read(indices)


def build(middle=sym.tanh, **options):
    features = middle(sym.fully_connected(sym.variable("x"), 6, name="base"))
    logits = sym.fully_connected(sym.dropout(features, 0.2), 3, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return fei.Module(logits, loss, data={"x": (None, 6)}, labels=["label"], fixed="base*", **options)


def fit(module, train, val=None, epochs=3, progress=False, **options):
    adam = fei.optim.Adam(0.05)
    return module.fit_dataset(train, val, optimizer=adam, epochs=epochs, progress=progress, **options)


def check_same(make_module, make_data=Counted, **options):
    """Trains with and without the cache, and returns the first's training and validation data."""
    cached, plain, train, val = make_module(), make_module(), make_data(), make_data()
    history = fit(cached, train, val, metrics="accuracy", **options)
    expected = fit(plain, make_data(), make_data(), metrics="accuracy", **options | {"cache_bytes": 0})
    assert history == [pytest.approx(epoch, rel=1e-4) for epoch in expected]
    for name, value in plain.get_params().items():
        np.testing.assert_allclose(cached.get_params()[name], value, atol=1e-4)
    return train, val


@pytest.mark.parametrize(("context", "accumulate"), [("cpu", 1), ("cpu", 4), (["cpu", "cpu"], 1)])
def test_each_row_is_read_once(context, accumulate):
    def make():
        return build(lambda x: sym.batch_norm(x, name="base.norm"), context=context)

    for dataset in check_same(make, accumulate=accumulate, callbacks=[]):
        assert len(dataset.seen) == 22 + 4  # and a few to examine the graph


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: x - x.mean(0),
        lambda x: x / abs(x).max(),
        lambda x: sym.cumsum(x, 0),
        lambda x: x * sym.size(x, 0),
        lambda x: sym.fully_connected(sym.dropout(x, 0.5), 6, name="base.second"),
    ],
)
def test_what_is_random_or_mixes_rows_is_not_cached(middle):
    check_same(lambda: build(middle))


def test_statistics_that_move_are_not_cached():
    check_same(lambda: build(lambda x: sym.batch_norm(x, name="base.norm"), freeze_statistics=False))


def test_only_rows_that_are_known_to_repeat_are_cached(capsys):
    class Own(fei.data.ArrayDataset):
        pass

    def is_cached(dataset, **options):
        fit(build(), dataset, progress=True, **{"epochs": 2} | options)
        return "caching the frozen" in capsys.readouterr().out

    rows = fei.data.ArrayDataset({"x": X, "label": LABELS})
    assert is_cached(fei.data.concatenate(rows, rows).transform(fei.data.normalize(0, 2)).split(0.2)[0])
    assert not is_cached(rows, epochs=1)
    assert not is_cached(Own({"x": X, "label": LABELS}))
    assert not is_cached(fei.data.concatenate(rows, rows.map(dict)))
    flipped = fei.data.ArrayDataset({"x": X.reshape(-1, 1, 6)}).transform(fei.data.random_flip())
    assert fei.data.dataset.fingerprint([flipped], random=True) is None
    assert fei.data.dataset.fingerprint([flipped], random=False) is not None


def test_the_bound_is_reported_once(capsys):
    fit(build(), train := Counted(), Counted(), cache_bytes=100, progress=True)
    assert capsys.readouterr().out.count("cache_bytes is 100") == 1
    assert len(train.seen) >= 3 * 22


class Shrink(fei.callbacks.Callback):
    def __init__(self, hook):
        setattr(self, hook, self.shrink)

    def shrink(self, run):
        if run.epoch == 2 and run.batch in (0, 2):
            run.module.set_params({"base.weight": run.module.get_params()["base.weight"] / 2})


class Interrupt(fei.callbacks.Callback):
    def on_batch_end(self, run):
        if (run.epoch, run.batch) == (2, 2):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("hook", ["on_epoch_start", "on_batch_start", "on_batch_end", "on_epoch_end"])
def test_a_changed_backbone_is_noticed(hook):
    check_same(build, callbacks=Shrink(hook))


def test_changed_arrays_are_noticed():
    def weights(cache_bytes):
        x, module = X.copy(), build()

        class Negate(fei.callbacks.Callback):
            def on_epoch_end(self, run):
                x[5] *= -3

        fit(module, fei.data.ArrayDataset({"x": x, "label": LABELS}), callbacks=Negate(), cache_bytes=cache_bytes)
        return module.get_params()["head.weight"]

    np.testing.assert_allclose(weights(10**6), weights(0), atol=1e-5)


def test_callbacks_may_read_and_change_the_inputs():
    class Double(fei.callbacks.Callback):
        def on_batch_start(self, run):
            if run.batch == 1:
                run.inputs["x"] *= 2

        def on_batch_end(self, run):
            assert run.inputs["x"].shape == (run.rows, 6)

    check_same(build, callbacks=[Double(), fei.callbacks.Monitor(activations="base", every=4)])


@pytest.mark.parametrize("callbacks", [[], [Shrink("on_batch_end")]])
def test_resuming_is_exact(callbacks, tmp_path):
    straight, resumed = build(), build()
    expected = fit(straight, Counted(), Counted(), callbacks=callbacks)
    fit(build(), Counted(), Counted(), epochs=1, run_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(build(), Counted(), Counted(), run_dir=tmp_path, resume=True, callbacks=[*callbacks, Interrupt()])
    assert fit(resumed, Counted(), Counted(), run_dir=tmp_path, resume=True, callbacks=callbacks) == expected
    np.testing.assert_equal(resumed.get_params(), straight.get_params())


def test_ctrl_c_stops_the_filling():
    class Interrupting(Counted):
        def read(self, indices):
            if len(self.seen) == 1:
                signal.raise_signal(signal.SIGINT)
            return super().read(indices)

    with pytest.raises(KeyboardInterrupt):
        fit(module := build(), train := Interrupting())
    assert (module.num_updates, len(train.seen)) == (0, 5)


@pytest.mark.parametrize("masks", [True, False])
def test_padding_that_changes_the_features_is_respected(masks):
    def make():
        ids = sym.variable("ids")
        tokens = sym.fully_connected(sym.embedding(ids, 9, 4, name="base.table"), 4, name="base.fc")
        pooled = (tokens * sym.expand_dims(ids > 0, -1) if masks else tokens).sum(1)
        logits = sym.fully_connected(pooled, 3, name="head")
        loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
        return fei.Module(logits, loss, data={"ids": (None, None)}, labels=["label"], fixed="base*")

    rows = {"ids": [[1 + row % 8] * (1 + row % 4) for row in range(22)], "label": LABELS}
    check_same(make, lambda: fei.data.buckets(rows, [2, 4], batch_size=4, shuffle=True))


def test_an_onnx_backbone_is_cached(tmp_path):
    images = sym.convolution(sym.variable("x").reshape(-1, 1, 2, 3), 4, 2)
    fei.Module({"y": sym.flatten(sym.relu(images))}, data={"x": (None, 6)}).export_onnx(tmp_path / "base.onnx")
    net = fei.load_onnx(tmp_path / "base.onnx")
    logits = sym.fully_connected(net.outputs["y"], 3, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    settings = {"data": net.inputs, "labels": ["label"], "params": net.params, "fixed": net.outputs["y"]}
    assert len(check_same(lambda: fei.Module(logits, loss, **settings))[0].seen) == 26


def test_a_frozen_text_encoder_is_cached(tmp_path, capsys):
    tiny_models.write("bert", tmp_path)
    lines = [f"{' '.join(tiny_models.WORDS[-1 - row % 5 :])},c{label}" for row, label in enumerate(LABELS)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *lines]))
    net = fei.load_pretrained(tmp_path)
    logits = sym.fully_connected(net.outputs["pooled"], 3, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    settings = {"data": net.inputs, "labels": ["label"], "params": net.params, "fixed": net.outputs["pooled"]}
    rows = fei.data.texts(tmp_path / "rows.csv", "text", "label", tokenizer=net, batch_size=11, shuffle=True)
    check_same(lambda: fei.Module(logits, loss, **settings), lambda: rows, progress=True)
    printed = capsys.readouterr().out
    assert (printed.count("caching the frozen"), printed.count("not cached")) == (2, 0)


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_only_a_wholly_frozen_pretrained_model_loses_its_dropout(family, tmp_path):
    rates = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
    tiny_models.write(family, tmp_path, **rates if family == "bert" else {"dropout": 0.3, "attention_dropout": 0.3})
    net, batch = fei.load_pretrained(tmp_path), tiny_models.batch_for(family)
    pooled = net.outputs["pooled"]
    outputs = {"pooled": pooled, "dropped": sym.dropout(pooled, 0.5)}
    loss = sym.mean(sym.fully_connected(outputs["dropped"], 1))

    def random_outputs(**options):
        fei.Module(outputs, loss, data=net.inputs, params=net.params, **options).save(tmp_path / "model.fei")
        module = fei.Module.load(tmp_path / "model.fei")
        trained, inferred = module.forward_backward(batch), module.predict_batch(batch)
        return [name for name in outputs if not np.allclose(trained[name], inferred[name], atol=1e-5)]

    assert random_outputs(fixed=pooled) == ["dropped"]
    assert random_outputs(fixed=pooled, freeze_statistics=False) == ["pooled", "dropped"]
    assert random_outputs(fixed="*embeddings*") == ["pooled", "dropped"]

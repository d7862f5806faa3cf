import signal

import numpy as np
import pytest

import fei
from fei import sym
from tests.train import ranks


def fit(module, batch_size, epochs=2, **options):
    train = fei.data.ArrayDataset(ranks.ROWS, batch_size=batch_size, shuffle=True)
    optimizer = fei.optim.SGD(lambda step: 0.2 / (1 + step), momentum=0.5, clip_norm=0.7)
    return module.fit_dataset(train, optimizer=optimizer, epochs=epochs, progress=False, **options)


def noisy():
    hidden = sym.dropout(sym.batch_norm(sym.fully_connected(sym.variable("x"), 5)), 0.3)
    logits = sym.fully_connected(hidden, 3)
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"), ignore_label=-1)
    loss += sym.mean_squared_error(hidden[:, 0], sym.variable("amount"))
    return fei.Module(logits, loss, data={"x": (None, 4)}, labels=["label", "amount"])


@pytest.mark.parametrize("context", ["cpu", ["cpu", "cpu"]])
def test_a_group_updates_like_one_batch_of_its_rows(context):
    whole, parts = ranks.build(), ranks.build(context)
    expected, history = fit(whole, 6), fit(parts, 2, accumulate=3)  # the last group has batches of 2 and 1 rows
    assert parts.num_updates == whole.num_updates == 6
    assert history[-1] == pytest.approx(expected[-1], rel=1e-5)
    for name, value in whole.get_params().items():
        np.testing.assert_allclose(parts.get_params()[name], value, atol=1e-6)


@pytest.mark.parametrize("batch", [1, 3, 4, 5])
def test_resuming_within_a_group_is_exact(batch, tmp_path):
    class Interrupt(fei.callbacks.Callback):
        def on_batch_end(self, run):
            if run.batch == batch:
                signal.raise_signal(signal.SIGINT)

    straight, resumed = noisy(), noisy()
    expected = fit(straight, 3, accumulate=3)
    with pytest.raises(KeyboardInterrupt):
        fit(noisy(), 3, accumulate=3, run_dir=tmp_path, callbacks=Interrupt())
    assert fit(resumed, 3, accumulate=3, run_dir=tmp_path, resume=True) == expected
    np.testing.assert_equal(resumed.get_params(), straight.get_params())


def test_step_callbacks_count_updates(tmp_path):
    fit(ranks.build(), 2, accumulate=3, run_dir=tmp_path, callbacks=fei.callbacks.LearningRate(every=2))
    assert [line.split(",")[0][-1] for line in (tmp_path / "log.jsonl").read_text().splitlines()] == ["2", "4", "6"]


def test_a_bad_gradient_within_a_group_changes_nothing():
    root = sym.sqrt(sym.variable("x") * sym.variable("w", init=np.ones(1)))
    module = fei.Module(root, sym.mean(root), data={"x": (None,)})
    batches = [{"x": [1.0]}, {"x": [0.0]}, {"x": [1.0]}]
    with pytest.raises(fei.errors.Diverged, match="gradient of w"):
        module.fit_dataset(batches, optimizer=fei.optim.SGD(0.1), epochs=1, accumulate=3, progress=False)
    assert (module.num_updates, module.get_params()["w"]) == (0, 1)
    with pytest.raises(fei.errors.NoGradient):
        module.update(fei.optim.SGD(0.1))


def test_a_loader_may_reuse_its_array():
    class Loader:
        def __iter__(self):
            x = np.zeros(1, np.float32)
            for x[0] in (1, 3):
                yield {"x": x}

    y = sym.variable("x") * sym.variable("w", init=np.ones(1))
    module = fei.Module(y, sym.mean(y), data={"x": (None,)})
    module.fit_dataset(Loader(), optimizer=fei.optim.SGD(1), epochs=1, accumulate=2, progress=False)
    assert module.get_params()["w"] == -1


def test_a_config_accumulates(tmp_path):
    (tmp_path / "net.yaml").write_text(
        "data: {train: digits, batch_size: 100}\n"
        "model: {layers: [flatten, {fully_connected: {units: $classes}}], loss: softmax_cross_entropy}\n"
        "train: {optimizer: adam, epochs: 1, accumulate: 4}"
    )
    experiment = fei.load_config(tmp_path / "net.yaml")
    experiment.run(progress=False)
    assert experiment.module.num_updates == -(-len(experiment.train) // 4)
    with pytest.raises(fei.errors.FeiError, match="accumulate"):
        fei.load_config(tmp_path / "net.yaml", ["train.accumulate=0"])

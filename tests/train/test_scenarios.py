import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import fei
from fei import sym
from fei.data import ArrayDataset
from fei.errors import BadArgument, BadInput, DataError, Diverged, ShapeNotAgree
from fei.metrics import Accuracy
from fei.optim import SGD

X = np.random.default_rng(0).integers(0, 5, (10, 3)).astype("float32") + np.eye(3, dtype="float32")[0] * 5
Y = np.arange(10) % 3


def classifier(**options):
    logits = sym.fully_connected(sym.variable("x"), 3, name="fc")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return fei.Module(logits, loss, data={"x": (32, 3)}, labels=["label"], **options)


def regressor(loss=sym.mean_squared_error):
    y = sym.fully_connected(sym.variable("x"), 1, name="fc")
    return fei.Module(y, loss(y, sym.variable("label")), data={"x": (None, 3)}, labels=["label"])


def train(module, dataset, epochs=1):
    return module.fit_dataset(dataset, optimizer=SGD(0.1), epochs=epochs, progress=False)


@pytest.mark.parametrize("size", [1, 3, 4, 10, 64])
def test_every_row_counts_once(size):
    module, labels = classifier(params={"fc.weight": np.eye(3)}), np.array([0] * 7 + [1] * 3)
    dataset = ArrayDataset({"x": X, "label": labels}, batch_size=size, shuffle=True)
    loss = np.mean(np.log(np.exp(X).sum(1)) - X[range(10), labels])
    assert module.score(dataset, [Accuracy()]) == {"loss": pytest.approx(loss, rel=1e-5), "accuracy": 0.7}
    assert_array_equal(module.predict(dataset), X)


def test_a_short_last_batch_is_not_padded():
    looped, by_hand = classifier(), classifier()
    train(looped, ArrayDataset({"x": X, "label": Y}, batch_size=4))
    for start in (0, 4, 8):
        by_hand.train_step((X[start : start + 4], Y[start : start + 4]), SGD(0.1))
    assert looped.num_updates == 3
    assert_equal(looped.get_params(), by_hand.get_params())
    assert [looped.predict(np.ones((rows, 3))).shape for rows in (1, 50, 300)] == [(1, 3), (50, 3), (300, 3)]


def test_no_batches():
    with pytest.raises(DataError, match="no batches"):
        train(classifier(), [])
    with pytest.raises(DataError, match=r"epoch 2.*generator"):
        train(classifier(), iter([(X, Y)]), epochs=2)


def test_inputs_are_converted():
    module = classifier()
    expected = module.forward_backward((X, Y))
    for x in (X.astype("float64"), X.astype("uint8"), np.asfortranarray(X), X.repeat(2, 0)[::2], X.tolist()):
        for y in (Y.astype(float), Y.astype("uint8"), Y[:, None]):
            assert_equal(module.forward_backward({"x": x, "label": y}), expected)


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ({"x": X}, BadInput, r"\['x', 'label'\], but got \['x'\]"),
        ({"x": X, "lable": Y}, BadInput, "Did you mean 'label'"),
        ({"x": X, "label": Y, "z": Y}, BadInput, "'z' is not an input"),
        ((X, Y + 1), BadInput, "label 3 is not a class id"),
        ((X, Y - 1), BadInput, "label -1 is not a class id"),
        ((X, Y / 2), BadInput, r"label 0\.5 is not a class id"),
        ((X, Y[:4]), ShapeNotAgree, r"fc \(10, 3\) and label \(4,\)"),
        ((X[:, :2], Y), ShapeNotAgree, r"fc from x \(10, 2\)"),
        ((X * np.nan, Y), Diverged, "step 2.*input x holds NaN"),
    ],
)
def test_a_bad_batch_changes_nothing(path, batch, error, message):
    module, untouched, optimizer = classifier(), classifier(), SGD(0.1, momentum=0.9)
    module.train_step((X, Y), optimizer)
    with pytest.raises(error, match=rf"(?s){message}.*test_scenarios\.py:\d+"):
        module.train_step(batch, optimizer)
    module.train_step((X, Y), optimizer)
    for _ in range(2):
        untouched.train_step((X, Y), optimizer)
    assert module.num_updates == 2
    assert_equal(module.get_params(), untouched.get_params())


def test_a_metric_with_a_misspelt_label_changes_nothing():
    module = classifier()
    with pytest.raises(BadArgument, match="Did you mean 'label'"):
        module.train_step((X, Y), SGD(0.1), [Accuracy(label="lable")])
    assert_equal(module.get_params(), classifier().get_params())


def test_set_params_changes_all_or_nothing():
    module = classifier()
    with pytest.raises(ShapeNotAgree, match=r"(?s)fc\.weight.*\(3, 3\).*\(3,\).*test_scenarios\.py"):
        module.set_params({"fc.bias": np.ones(3), "fc.weight": np.ones(3)})
    assert_equal(module.get_params(), classifier().get_params())


def test_regression_never_pairs_every_row_with_every_other():
    module = regressor()
    expected = np.mean((module.predict(X)[:, 0] - Y) ** 2)
    assert_allclose([module.forward_backward((X, y))["loss"] for y in (Y, Y[:, None])], expected, rtol=1e-5)
    by_hand = regressor(lambda y, label: ((y - label) * (y - label)).mean())
    assert_allclose(by_hand.forward_backward((X, Y[:, None]))["loss"], expected, rtol=1e-5)
    with pytest.raises(ShapeNotAgree, match="every row with every other"):
        by_hand.forward_backward((X, Y))


def test_two_heads_with_labels_in_either_order():
    x = sym.variable("x")
    heads = {name: sym.fully_connected(x, 3, name=name) for name in "ab"}
    loss = sum(sym.softmax_cross_entropy(y, sym.variable(f"{name}_id")) for name, y in heads.items())
    batch, scores = {"x": X, "a_id": Y, "b_id": Y * 0}, []
    for labels in (["a_id", "b_id"], ["b_id", "a_id"]):
        module = fei.Module(heads, loss, data={"x": (None, 3)}, labels=labels)
        right = {
            f"{name}_accuracy": np.mean(y.argmax(1) == batch[f"{name}_id"]) for name, y in module.predict(X).items()
        }
        scores.append(module.train_step((X, *(batch[name] for name in labels)), SGD(0.1), [Accuracy()]))
        assert scores[-1] == {"loss": scores[0]["loss"], **right}


def test_a_shape_mistake_names_layers_shapes_and_line():
    x = sym.variable("x")
    joined = sym.fully_connected(x, 64, name="wide") + sym.fully_connected(x, 32, name="narrow")
    with pytest.raises(ShapeNotAgree, match=r"(?s)wide \(\w+, 64\) and narrow \(\w+, 32\).*joined = sym"):
        fei.Module(joined, data={"x": (None, 3)})


def test_an_initial_value_beats_the_default_also_after_json():
    y = sym.fully_connected(sym.variable("x"), 2, weight=sym.variable("w", init=0.25))
    for graph in (y, sym.from_json(y.to_json())):
        module = fei.Module(graph, data={"x": (None, 3)}, default_initializer="ones")
        assert_array_equal(module.get_params()["w"], np.full((2, 3), 0.25))


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_shared_block_gets_the_summed_gradient_once(reloaded):
    block = sym.shared(lambda x: sym.fully_connected(x, 1, bias=False))
    y = block(sym.variable("a")) + block(sym.variable("b"))
    y = sym.from_json(y.to_json()) if reloaded else y
    module = fei.Module(y, y.sum(), data={"a": (None, 3), "b": (None, 3)})
    ((name, before),) = module.get_params().items()
    module.train_step((X[:5], X[5:]), SGD(0.01))
    assert_allclose(module.get_params()[name], before - 0.01 * X.sum(0), atol=1e-6)


def test_modules_share_explicit_names_but_not_automatic_ones():
    def build(**options):
        y = sym.fully_connected(sym.fully_connected(sym.variable("x"), 2, name="fc"), 1)
        return fei.Module(y, y.mean(), data={"x": (None, 3)}, **options)

    first = build()
    second = build(share=first)
    before = second.get_params()
    for _ in range(3):
        first.train_step(X, SGD(0.1))
        assert_array_equal(second.get_params()["fc.weight"], first.get_params()["fc.weight"])
    assert (second.get_params()["fc.weight"] != before["fc.weight"]).all()
    assert_array_equal(second.get_params()["fully_connected0.weight"], before["fully_connected0.weight"])


@pytest.mark.parametrize("freeze_statistics", [True, False])
def test_a_frozen_backbone_stays_as_it_is(path, freeze_statistics):
    features = sym.batch_norm(sym.fully_connected(sym.variable("x"), 4), name="bn")
    logits = sym.fully_connected(features, 3, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module(
        logits, loss, data={"x": (None, 3)}, labels=["label"], fixed=[features], freeze_statistics=freeze_statistics
    )
    before = module.get_params()
    module.train_step((X, Y), SGD(0.1, weight_decay=0.1))
    changed = {name for name, value in module.get_params().items() if (value != before[name]).any()}
    assert changed == {
        "head.weight",
        "head.bias",
        *([] if freeze_statistics else ["bn.running_mean", "bn.running_var"]),
    }


def test_three_rows_are_one_batch_and_no_rows_an_error():
    module = classifier()
    train(module, ArrayDataset((X[:3], Y[:3]), batch_size=64))
    assert module.num_updates == 1
    with pytest.raises(DataError, match="no rows"):
        train(module, ArrayDataset((X[:0], Y[:0])))


def test_a_bad_embedding_id_is_named_and_changes_nothing(path):
    y = sym.embedding(sym.variable("ids"), 5, 2)
    module = fei.Module(y, y.mean(), data={"ids": (None,)})
    before = module.get_params()
    with pytest.raises(BadInput, match=r"\b7\b"):
        module.train_step({"ids": [1, 7]}, SGD(0.1))
    assert_equal(module.get_params(), before)


def test_a_name_used_twice_by_accident_is_an_error():
    y = sym.fully_connected(sym.fully_connected(sym.variable("x"), 3, name="fc"), 3, name="fc")
    with pytest.raises(fei.errors.GraphError, match=r"two different things are named 'fc"):
        fei.Module(y, data={"x": (None, 3)})


def test_a_config_keeps_an_initial_value_and_blames_a_shape_on_its_line(tmp_path):
    config = tmp_path / "a.yaml"
    config.write_text("""\
data: {train: digits}
model:
  default_initializer: ones
  layers:
    - flatten: {name: flat}
    - variable: {name: w, init: 0.25}
    - fully_connected: {units: 64, name: wide, weight: w}
    - fully_connected: {units: 64, name: narrow, inputs: flat}
    - add: {inputs: [wide, narrow]}
  loss: softmax_cross_entropy
train: {optimizer: sgd, epochs: 1}
""")
    assert_array_equal(fei.load_config(config).module.get_params()["w"], np.full((64, 64), 0.25))
    with pytest.raises(fei.FeiError, match=r"(?s)wide \(\w+, 64\) and narrow \(\w+, 32\).*a\.yaml:9"):
        fei.load_config(config, ["model.layers.3.fully_connected.units=32"])


def test_a_hand_written_loss_is_logged_and_left_out_of_the_export(tmp_path):
    module = regressor(lambda y, label: (abs(y[:, 0] - label) ** 3).mean())
    y = module.predict(X)
    assert_allclose(y, X @ module.get_params()["fc.weight"].T, rtol=1e-5)
    module.fit_dataset([(X, Y)], optimizer=SGD(0), epochs=1, metrics=["mae"], progress=False, run_dir=tmp_path)
    errors = abs(y[:, 0] - Y)
    expected = {"epoch": 1, "train_loss": (errors**3).mean(), "train_mae": errors.mean()}
    assert fei.History.read(tmp_path) == [pytest.approx(expected, rel=1e-5)]
    module.export_onnx(tmp_path / "m.onnx")
    assert_allclose(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": X}), [y], rtol=1e-5)


def test_epoch_metrics_cover_every_sample_however_often_they_are_read():
    class Look(fei.callbacks.Callback):
        def on_batch_end(self, run):
            run.scorer.running_scores()

    module, labels = regressor(), Y % 2
    y, metrics = module.predict(X)[:, 0], ["rmse", fei.metrics.F1(threshold=float(np.median(module.predict(X))))]
    yes = y > np.median(y)
    (scores,) = module.fit_dataset(
        ArrayDataset((X, labels), batch_size=4), optimizer=SGD(0), epochs=1, metrics=metrics, callbacks=[Look()]
    )
    assert_allclose(scores["train_rmse"], np.sqrt(np.mean((y - labels) ** 2)), rtol=1e-5)
    assert_allclose(scores["train_f1"], 2 * (yes * labels).sum() / (yes.sum() + labels.sum()))


def test_an_infinite_loss_stops_training():
    with pytest.raises(Diverged, match=r"loss is inf at step 1.*input x reaches .*e\+30, so scale it"):
        train(regressor(), [(X * 1e30, Y)])

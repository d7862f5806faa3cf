"""Common mistakes of new users get a clear error or warning."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fei
from fei import sym
from fei.callbacks import Callback, Checkpoint, EarlyStopping
from fei.errors import ShapeNotAgree

X, LABEL = sym.variable("x"), sym.variable("label")
HIDDEN = sym.relu(sym.fully_connected(X, 3, name="body"), name="/net/Pool_output_0")
LOGITS, ONE = sym.fully_connected(HIDDEN, 3, name="fc"), sym.fully_connected(HIDDEN, 1, name="one")
LOSS, ERRORS = sym.softmax_cross_entropy(LOGITS, LABEL), (ONE[:, 0] - LABEL) ** 2
BATCH = np.random.default_rng(0).normal(size=(5, 2)), np.array([0, 1, 1, 0, 1])
DATASET = fei.data.ArrayDataset(BATCH)

pytestmark = pytest.mark.usefixtures("plain_and_in_an_empty_folder")


@pytest.fixture
def plain_and_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("FEI_KERNELS", "0")
    monkeypatch.chdir(tmp_path)


def module(outputs=LOGITS, loss=LOSS, **options):
    return fei.Module(outputs, loss, **{"data": {"x": (None, 2)}, "labels": ["label"], **options})


def fit(train=DATASET, val=None, **options):
    return module().fit_dataset(train, val, optimizer=fei.optim.SGD(), epochs=1, progress=False, **options)


class FromKeras(Callback):
    def on_train_end(self, run):
        raise AssertionError


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: module(LOSS, LOGITS), "outputs first"),
        (lambda: module(labels=[LABEL]), r'labels=\["label"\]'),
        (lambda: module(data=(None, 2)), r'data=\{"x": \(None, 784\)'),
        (lambda: module(fixed=["/net/Pool_output_0"]), "pass its symbol"),
        (lambda: module().forward_backward(DATASET), "Use fit_dataset"),
        (lambda: module().train_step(BATCH, "adam"), "expected an optimizer"),
        (lambda: fei.optim.SGD(-1), "lr must be"),
        (lambda: fit(BATCH), "ArrayDataset"),
        (lambda: fit(val=0.2), r"dataset\.split"),
        (lambda: fit(resume="runs/old", run_dir="new"), "True or False"),
        (lambda: fit(callbacks=[FromKeras()]), "on_train_end would never be called.*on_end"),
        (lambda: EarlyStopping(3), "score to monitor"),
        (lambda: Checkpoint("best.fei"), "score to monitor"),
        (lambda: LOGITS.get_internals()["pool"], "Choose from /net/Pool_output_0"),
        (lambda: sym.relu(sym.group({"y": X})), r"outputs\['y'\]"),
        (lambda: X.__setitem__(0, 1), r"x\.at\[key\]\.set"),
    ],
)
def test_the_message_gives_the_fix_and_the_users_line(mistake, message):
    with pytest.raises(fei.FeiError, match=message) as caught:
        mistake()
    assert caught.value.location.startswith(__file__)


def test_an_export_is_no_checkpoint():
    module().export_onnx("m.onnx")
    with pytest.raises(fei.errors.CheckpointError, match="load_onnx"):
        fei.Module.load("m.onnx")


def test_a_group_fixes_all_that_leads_to_it():
    for fixed in (group := sym.group({"features": HIDDEN}), [group]):
        tuned = module(fixed=fixed)
        tuned.forward_backward(BATCH)
        assert tuned.get_gradients().keys() == {"fc.weight", "fc.bias"}


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        ((LOGITS[:, :1] - LABEL) ** 2, BATCH[1]),
        (ERRORS, BATCH[1][:, None]),
        ((1 - LABEL) * sym.softplus(ONE), BATCH[1]),
        (sym.where(LABEL > 0, ONE, -ONE), BATCH[1]),
    ],
)
def test_labels_never_broadcast_against_every_row(loss, labels):
    with pytest.raises(ShapeNotAgree, match="every row with every other"):
        module(ONE, loss.mean()).forward_backward((BATCH[0], labels))


def test_rows_may_be_paired_on_purpose():
    paired = module(ONE, ((ONE - ONE[:, 0]) ** 2 * (LABEL[:, None] == LABEL)).mean())
    y, labels = paired.predict(BATCH[0]), BATCH[1]
    assert_allclose(
        paired.forward_backward(BATCH)["loss"], ((y - y.T) ** 2 * (labels[:, None] == labels)).mean(), rtol=1e-5
    )


def test_probabilities_given_for_logits():
    with pytest.warns(UserWarning, match="applies softmax itself") as caught:
        module(LOGITS, sym.softmax_cross_entropy(sym.softmax(LOGITS), LABEL))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "loss",
    [
        ERRORS,
        2 * ERRORS.mean() - ERRORS.mean(0) / 3,
        ERRORS.sum() / sym.size(X, 0),
        (LOGITS * LABEL[:, None]).mean(0).sum(),
        LOSS * sym.exp(sym.variable("trust", init=0.3, shape=())),
        ERRORS.sum(),
        LOSS + ERRORS.sum() / 5,
        (ERRORS * LABEL).sum() / LABEL.sum(),
        sym.sqrt(sym.mean_squared_error(ONE, LABEL)),
        sym.softmax_cross_entropy(LOGITS, LABEL, ignore_label=0) * sym.variable("trust", init=0.3, shape=()),
    ],
)
def test_several_workers_warn_just_when_their_loss_is_another(loss):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        one, two = (module(LOGITS, loss, context=["cpu"] * count).forward_backward(BATCH)["loss"] for count in (1, 2))
    assert any("not a mean over rows" in str(warning.message) for warning in caught) != np.isclose(one, two, rtol=1e-5)


def test_a_shortened_name_is_completed():
    with pytest.raises(fei.FeiError, match="Did you mean 'accuracy'"):
        fei.metrics.METRICS.find("acc")


def test_a_loaded_net_can_be_summarized_as_it_is(tmp_path):
    fei.Module(sym.fully_connected(sym.variable("x"), 3), data={"x": (None, 4)}).export_onnx(tmp_path / "m.onnx")
    net = fei.load_onnx(tmp_path / "m.onnx")
    assert str(fei.summary(net)) == str(fei.summary(net.outputs, data=net.inputs, params=net.params))

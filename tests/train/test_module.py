import numpy as np
import pytest
from numpy.testing import assert_equal

import fei
from fei import sym
from fei.optim import SGD

BATCH = {"x": [1.0]}


def build(cls=fei.Module, **options):
    y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
    return cls({"y": y}, sym.mean(y * y), data={"x": (None,)}, **options)


def test_the_mxnet_spellings_still_work():
    module = build()
    assert module.fit_and_eval(BATCH, SGD(0.25)) == {"loss": 1}
    assert_equal(module.fit(BATCH), {"y": [0.5], "loss": 0.25})
    module.update(SGD(0.25))
    assert_equal(module.forward_only(BATCH), {"y": [0.25]})


def test_overrides_of_the_mxnet_spellings_behave_as_released():
    calls = []

    class Logged(fei.Module):
        def fit_and_eval(self, *arguments):
            calls.append("fit_and_eval")
            return super().fit_and_eval(*arguments)

        def fit(self, batch):
            calls.append("fit")
            return super().fit(batch)

        def forward_only(self, batch):
            return {"y": -super().forward_only(batch)["y"]}

    module = build(Logged)
    assert module.predict(np.ones(1)) == -1 and module.predict(np.ones(1000)).sum() == -1000
    module.fit_dataset([BATCH], optimizer=SGD(0), epochs=1, progress=False)
    assert module.fit_and_eval(BATCH, SGD(0)) == {"loss": 1} and module.fit(BATCH)["loss"] == 1
    assert calls == ["fit_and_eval", "fit"]


def test_a_subclass_may_already_use_the_plain_names_for_its_own_methods():
    class Wrapper(fei.Module):
        def train_step(self):
            return self.fit_and_eval(BATCH, SGD(0.25))["loss"]

        def predict_batch(self):
            return self.predict(BATCH)

    module = build(Wrapper)
    assert (module.train_step(), module.predict_batch()) == (1, 0.5)


def test_load_makes_a_subclass_and_is_an_error_on_an_instance(tmp_path):
    class Tagged(fei.Module):
        @classmethod
        def load(cls, path):
            return super().load(path), "tag"

    build().save(tmp_path / "model.fei")
    assert type(Tagged.load(tmp_path / "model.fei")[0]) is Tagged
    with pytest.raises(fei.FeiError, match="restore or load_params"):
        build().load(tmp_path / "model.fei")


@pytest.mark.parametrize("context", ["cpu", ["cpu", "cpu"]])
def test_a_step_reports_the_same_loss_with_and_without_metrics(context, path):
    y, label = sym.variable("w", init=np.ones(1)) * sym.variable("x"), sym.variable("label")
    loss = 2 * sym.mean_squared_error(y, label) + sym.mean(y)
    module = fei.Module(y, loss, data={"x": (None,)}, labels=["label"], context=context)
    batch = {"x": [1.0, 2.0, 6.0], "label": [1.0, 1.0, 1.0]}
    for metrics in ((), ["mae"]):
        assert module.train_step(batch, SGD(0), metrics)["loss"] == pytest.approx(2 * 26 / 3 + 3)

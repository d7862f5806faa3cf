import numpy as np
import pytest

import fei
from fei import sym


def fit(epochs, folder=None, patience=2):
    """Each epoch takes w a quarter of the way from 0 to 4: 1, 1.75, 2.3125, ... Validation is best nearest 1.7."""
    y = sym.variable("w", init=np.zeros(1)) * sym.variable("x")
    module = fei.Module({"y": y}, sym.mean_squared_error(y, sym.variable("t")), data={"x": (None,)}, labels=["t"])
    train, val = (fei.data.ArrayDataset({"x": [1.0], "t": [target]}) for target in (4.0, 1.7))
    stop = fei.callbacks.EarlyStopping(patience=patience, restore_best=True)
    options = {"callbacks": stop, "run_dir": folder, "resume": folder is not None, "progress": False}
    return module, module.fit_dataset(train, val, optimizer=fei.optim.SGD(0.125), epochs=epochs, **options)


@pytest.mark.parametrize(("epochs", "ran"), [(3, 3), (10, 4)])
def test_the_module_ends_with_its_best_weights_and_their_scores(epochs, ran):
    module, history = fit(epochs)
    assert len(history) == ran and module.get_params()["w"] == 1.75
    assert module.scores["val_loss"] == pytest.approx(0.05**2, rel=1e-3)


def test_the_folder_stands_for_the_best_weights_and_resumes_from_the_last(tmp_path):
    fit(3, tmp_path, patience=5)
    assert fei.Module.load(tmp_path).get_params()["w"] == 1.75
    assert fei.Module.load(tmp_path / "last.fei").get_params()["w"] == 2.3125
    module, history = fit(5, tmp_path, patience=5)
    assert list(history) == list(fit(5, patience=5)[1])
    assert module.get_params()["w"] == fei.Module.load(tmp_path).get_params()["w"] == 1.75

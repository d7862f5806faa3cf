import numpy as np
import pytest
from numpy.testing import assert_allclose

import fei
from fei import optim, sym
from fei.errors import BadArgument
from tests.optim.test_optimizers import adamw

RNG = np.random.default_rng(0)


def muon(w, g, s, lr, decay, nesterov=True, adjust_lr_fn="original", ns_steps=5):
    """The iteration is a polynomial of each singular value, so an SVD gives its result by another route."""
    s["m"] = 0.95 * s.get("m", 0) + 0.05 * g
    x = (0.95 * s["m"] + 0.05 * g if nesterov else s["m"]).reshape(len(w), -1)
    u, values, vt = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(ns_steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    scale = max(1, len(x) / len(x.T)) ** 0.5 if adjust_lr_fn == "original" else 0.2 * max(x.shape) ** 0.5
    return w * (1 - lr * decay) - lr * scale * (u * values @ vt).reshape(w.shape)


def network():
    images = sym.convolution(sym.variable("image"), 4, 3, name="conv")
    words = sym.embedding(sym.variable("ids"), 6, 5, name="words") + sym.variable("positions", shape=(2, 5))
    looked_up = sym.variable("table", shape=(6, 3))[sym.variable("ids2", dtype="int64")]
    features = sym.concatenate([sym.flatten(x) for x in (images, words, looked_up)], axis=1)
    hidden = sym.tanh(sym.fully_connected(features, 30, name="tall")) @ sym.variable("wide", shape=(30, 40))
    y = sym.fully_connected(hidden, 3, name="head") + sym.fully_connected(hidden, 1, name="row")
    return fei.Module(y, sym.mean(y * y), data={"image": (None, 2, 3, 4), "ids": (None, 2), "ids2": (None, 2)})


def batch(rows=48):
    ids = RNG.integers(6, size=(2, rows, 2))
    return {"image": RNG.normal(size=(rows, 2, 3, 4)), "ids": ids[0], "ids2": ids[1]}


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 2}])
def test_matrices_and_filters_follow_the_formula_and_the_rest_adamw(path, options):
    module, state = network(), {}
    optimizer = optim.Muon(0.02, adamw="head", adamw_lr_mult=0.25, adamw_betas=(0.8, 0.9), **options)
    matrices = ["conv.weight", "tall.weight", "wide"]
    assert module.update_rules(optimizer)["Muon"] == matrices
    for t in (1, 2, 3):
        before = {name: x.astype(float) for name, x in module.get_params().items()}
        module.train_step(batch(), optimizer)
        for name, g in module.get_gradients().items():
            w, g, s, decay = before[name], g.astype(float), state.setdefault(name, {}), 0.1 * ("bias" not in name)
            if name in matrices:
                expected = muon(w, g, s, 0.02, decay, **options)
            else:
                expected = adamw(w, g, s, t, 0.005, decay, betas=(0.8, 0.9))
            assert_allclose(module.get_params()[name], expected, atol=2e-6, err_msg=name)


def test_a_zero_gradient_leaves_only_the_decay():
    y = sym.sum(sym.variable("w", init=np.ones((2, 3))) * sym.variable("x"))
    module = fei.Module(y, y, data={"x": (2, 3)})
    module.train_step({"x": np.zeros((2, 3))}, optim.Muon(0.5))
    assert_allclose(module.get_params()["w"], 0.95)


def test_it_says_its_choice_and_resumes_from_a_checkpoint(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    module, data = network(), batch()
    module.fit_dataset([data], optimizer=optim.Muon(0.02, adamw=["head.*"]), epochs=1)
    printed = capsys.readouterr().out
    assert "Muon updates conv.weight, tall.weight, wide\nAdamW updates conv.bias, words.weight, positions," in printed
    module.save(tmp_path / "a.fei")
    loaded = fei.Module.load(tmp_path / "a.fei")
    assert loaded.optimizer == module.optimizer
    for each in (module, loaded):
        each.train_step(data, each.optimizer)
    np.testing.assert_equal(loaded.get_params(), module.get_params())


def test_mistakes():
    with pytest.raises(BadArgument, match="'heads' in adamw matches nothing"):
        network().train_step(batch(), optim.Muon(adamw="heads"))
    mistakes = {"momentum": 1, "eps": 0, "ns_steps": 100, "ns_coefficients": (1, 2), "adjust_lr_fn": "x", "adamw": [1]}
    for name, value in mistakes.items():
        with pytest.raises(BadArgument, match=name):
            optim.Muon(**{name: value})

import numpy as np
import pytest

import fei
from fei import sym
from fei.config import check_config, load_config, read_model
from fei.graph.core import FUNCTIONS

TOWERS = """\
data:
  train: {npz: {path: pairs.npz}}
  feed: {left: a, right: b}
  batch_size: 8
model:
  inputs: [left, right]
  labels: [kind, size]
  blocks:
    residual:
      arguments: [width]
      layers: [{fully_connected: {units: $width, name: fc}}, tanh, {add: {b: input}}]
  layers:
    - concatenate: {inputs: [one, two], axis: 1, name: both}
    - fully_connected: {units: $classes.kind, name: kinds}
    - residual: {width: 4, repeat: 2, inputs: left, name: one}
    - residual: {tie: one, inputs: right, name: two}
    - fully_connected: {units: 4, weight: one.0.fc.weight, inputs: two, name: again}
    - variable: {name: scale, shape: [4], init: 0.25, lr_mult: 0.1}
    - multiply: {b: scale}
    - fully_connected: {units: 1, name: sizes}
  loss:
    - softmax_cross_entropy: {inputs: [kinds, kind]}
    - mean_squared_error: {inputs: [sizes, size], weight: 0.5}
  default_initializer: {normal: {sigma: 0.3}}
  initializers: {sizes.bias: 2}
  fixed: [kinds.bias]
train:
  optimizer: {sgd: {lr: {warmup: {steps: 2, lr: {cosine: {lr: 1e-1, steps: 6}}}}}}
  epochs: 2
"""


@pytest.fixture
def towers(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 24, 4))
    np.savez(tmp_path / "pairs.npz", a=a, b=b, kind=np.arange(24) % 3, size=a[:, :1])
    (tmp_path / "towers.yaml").write_text(TOWERS)
    return tmp_path / "towers.yaml"


def test_branches_blocks_ties_and_heads_train_as_their_python_twin(towers):
    experiment = load_config(towers)
    np.testing.assert_equal(experiment.module.get_params()["scale"], np.full(4, 0.25))
    experiment.run(progress=False)

    @sym.shared
    def tower(x):
        for number in range(2):
            x = sym.tanh(sym.fully_connected(x, 4, name=f"one.{number}.fc")) + x
        return x

    one, two = tower(sym.variable("left")), tower(sym.variable("right"))
    kinds = sym.fully_connected(sym.concatenate([one, two], 1), 3, name="kinds")
    again = sym.fully_connected(two, 4, weight=one.get_internals()["one.0.fc.weight"], name="again")
    sizes = sym.fully_connected(again * sym.variable("scale", shape=[4], init=0.25, lr_mult=0.1), 1, name="sizes")
    loss = sym.softmax_cross_entropy(kinds, sym.variable("kind"))
    loss += 0.5 * sym.mean_squared_error(sizes, sym.variable("size"))
    twin = fei.Module(
        {"kinds": kinds, "sizes": sizes},
        loss,
        data={"left": (None, 4), "right": (None, 4)},
        labels=["kind", "size"],
        default_initializer=fei.init.Normal(0.3),
        initializers={"sizes.bias": 2},
        fixed=["kinds.bias"],
    )
    with np.load(towers.with_name("pairs.npz")) as arrays:
        data = fei.data.ArrayDataset(tuple(arrays[key] for key in ("a", "b", "kind", "size")), 8, shuffle=True)
    optimizer = fei.optim.SGD(fei.optim.Warmup(fei.optim.Cosine(0.1, 6), 2))
    twin.fit_dataset(data, optimizer=optimizer, epochs=2, progress=False)
    np.testing.assert_equal(experiment.module.get_params(), twin.get_params())


def test_the_saved_config_reruns_and_a_refused_folder_keeps_it(towers, tmp_path):
    child, run = tmp_path / "sub" / "child.toml", tmp_path / "run"
    child.parent.mkdir()
    child.write_text('base = "../towers.yaml"\n[train.optimizer.adam]\nlr = 1e-3\n')
    first = load_config(child, ["train.seed=4"])
    first.run(run, progress=False)
    assert first.optimizer == fei.optim.Adam(0.001)
    with pytest.raises(fei.FeiError, match="already holds a run"):
        load_config(towers).run(run, progress=False)
    second = load_config(run / "config.yaml")
    second.run(progress=False)
    np.testing.assert_equal(second.module.get_params(), first.module.get_params())


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("[one, two]", "[one, tow]", 13, "no tensor named 'tow'"),
        ("inputs: left", "inputs: both", 15, "cycle"),
        ("$width", "$widht", 11, r"Did you mean '\$width'"),
        ("tanh", "{residual: {width: 1}}", 11, "blocks form a cycle"),
        ("width: 4", "width: 32", 11, r"one.0.tanh0 \(N, 32\) and left \(N, 4\)"),
        ("repeat: 2", "repeat: 5000000", 15, "more than 10,000 layers"),
        ("tanh", "{tanh: {repeat: 6000}}", 11, "more than 10,000 layers"),
        ("tanh", "{lstm: {hidden: 4, layers: 1e6}}", 11, "more than 10,000 layers"),
        ("units: 1,", "units: 9000000000,", 20, "parameters"),
        ("tie: one", "tie: kinds", 16, "cannot be tied"),
        ("kinds.bias", "kinds.bais", 26, "Did you mean 'kinds.bias'"),
        ("cosine", "cosin", 28, "Did you mean 'cosine'"),
        ("right: b", "right: c", 3, "no array 'c'"),
        ("data:", "base: towers.yaml\ndata:", 1, "bases form a cycle"),
    ],
)
def test_a_mistake_in_a_graph_is_reported_at_its_line(towers, old, new, line, message):
    towers.write_text(TOWERS.replace(old, new, 1))
    with pytest.raises(fei.FeiError, match=message) as caught:
        check_config(towers)
    assert caught.value.location.startswith(f"{towers}:{line} ")


def test_a_saved_model_is_cut_fixed_and_given_a_fresh_head(write_config, tmp_path):
    path = write_config("units: 10", "units: 10, name: head")
    old = load_config(path, ["model.default_initializer=0.5"]).module
    old.save(tmp_path / "old.fei")
    layers = "model.layers=[relu, {fully_connected: {units: $classes, name: head}}]"
    changes = ["model.from={path: old.fei, cut: hidden}", layers, "model.fixed=[{up_to: hidden}]"]
    model = read_model(path, changes)
    assert set(model.fixed) == set(model.params) == {"hidden.weight", "hidden.bias"}
    np.testing.assert_equal(load_config(path, changes).module.get_params()["hidden.weight"], np.full((16, 64), 0.5))


def test_custom_layers_networks_and_trackers_run(write_config, monkeypatch, tmp_path):
    monkeypatch.setitem(FUNCTIONS._constructors, "scaled", lambda x, factor=1: x * factor)
    layers = """model.layers=[{scaled: {factor: 2}}, {index: {key: [":", -1]}}, {einsum: {subscripts: "nij->nji"}},
        {mlp: {hidden: [4], name: net}}]"""
    callbacks = ["train.callbacks=[early_stopping]", "train.trackers=[{json_lines: {path: figures.jsonl}}]"]
    experiment = load_config(write_config(), [layers, *callbacks, "train.epochs='1'", "data.val='0.2'"])
    assert len(experiment.run(progress=False)) == 1
    assert "val_accuracy" in (tmp_path / "figures.jsonl").read_text()
    assert all(name.startswith("net.") for name in experiment.module.get_params())

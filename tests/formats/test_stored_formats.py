"""Files that version 0.2 wrote. Never write them again: they stand for users' own."""

from pathlib import Path

import numpy as np

import fei
from fei import sym

DATA = Path(__file__).with_name("data")


def test_stored_graphs_still_give_their_values(monkeypatch):
    """operators.npz has a graph for each operator and setting that 0.2 added, with inputs and NumPy's results."""
    monkeypatch.setenv("FEI_KERNELS", "0")
    stored = dict(np.load(DATA / "operators.npz"))

    def under(prefix):
        return {key.removeprefix(prefix): array for key, array in stored.items() if key.startswith(prefix)}

    names = [key.removesuffix("/graph") for key in stored if key.endswith("/graph")]
    assert len(names) >= 38
    for name in names:
        graph, inputs = sym.from_json(stored[f"{name}/graph"].tobytes()), under(f"{name}/input/")
        executor = fei.bind(graph, {key: x.shape for key, x in inputs.items()}, threads=1)
        outputs = executor.forward(inputs, train=bool(stored[f"{name}/train"]))
        for key, expected in under(f"{name}/output/").items():
            np.testing.assert_allclose(outputs[key], expected, rtol=1e-4, atol=1e-4, err_msg=name)


def test_a_checkpoint_with_muon_and_a_sparse_gradient_still_makes_its_update():
    module = fei.Module.load(DATA / "sparse.fei")
    module.update(module.optimizer)
    expected = [[-0.81711, 0.295738], [-0.342928, 0.028184], [0.327431, -0.198593], [-0.150154, 0.236371]]
    np.testing.assert_allclose(module.predict({"ids": [0, 1, 4, 5]}), expected, atol=1e-5)

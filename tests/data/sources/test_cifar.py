import numpy as np
import pytest

from fei import data
from fei.errors import DataError
from tests.data.helpers import read_all


def test_cifar10(tmp_path):
    rows = np.random.default_rng(0).integers(0, 10, (10, 3073), np.uint8)
    for number, part in enumerate(np.split(rows, 5), 1):
        part.tofile(tmp_path / f"data_batch_{number}.bin")
    batch = read_all(data.SOURCES.build("cifar10", {"path": tmp_path}))
    np.testing.assert_allclose(batch["data"].reshape(10, -1), rows[:, 1:] / 255, rtol=1e-6)
    assert batch["label"].tolist() == rows[:, 0].tolist()
    rows.ravel()[:-1].tofile(tmp_path / "test_batch.bin")
    with pytest.raises(DataError, match="cut short"):
        data.cifar10("test", path=tmp_path)

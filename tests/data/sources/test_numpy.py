import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from fei import data
from fei.errors import DataError
from tests.data.helpers import predicted, read_all

X = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)


@pytest.mark.parametrize("values", [X, X.astype(">f8"), np.asfortranarray(X)])
def test_numpy_files(tmp_path, values):
    np.save(tmp_path / "x.npy", values)
    np.save(tmp_path / "y.npy", list("babccab"))
    np.savez_compressed(tmp_path / "both.npz", x=values, y=list("babccab"))
    for dataset in data.npy(tmp_path / "x.npy", tmp_path / "y.npy"), data.npz(tmp_path / "both.npz"):
        np.testing.assert_array_equal(read_all(dataset)["data"], X)
        assert read_all(dataset)["label"].tolist() == [1, 0, 1, 2, 2, 0, 1]
    scaled = dataset.transform(data.normalize(1, 2))
    np.testing.assert_allclose(predicted(scaled, tmp_path / "both.npz"), (X - 1) / 2, atol=1e-6)
    np.testing.assert_array_equal(predicted(None, tmp_path / "x.npy"), X)


def test_pickled_and_truncated_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", data=np.array([None]))
    with pytest.raises(DataError, match="pickled"):
        data.npz(tmp_path / "a.npz")
    np.save(tmp_path / "a.npy", X)
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    with pytest.raises(DataError, match=r"a\.npy.*holds 83"):
        data.npy(tmp_path / "a.npy")


def test_only_the_arrays_asked_for_are_unpacked(tmp_path):
    file, x = tmp_path / "a.npz", np.arange(6.0).reshape(3, 2)
    np.savez_compressed(file, x=x, y=np.arange(3), unused=np.zeros(20 << 20, np.uint8), names=np.array([{}]))
    tracemalloc.start()
    dataset = data.npz(file, data="x", label="y")
    new = predicted(dataset, file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20
    assert read_all(dataset)["data"].tolist() == new.tolist() == x.tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_ten_times_the_mapped_rows_need_no_more_memory(tmp_path):
    for rows in (400, 4000):
        np.lib.format.open_memmap(tmp_path / f"{rows}.npy", "w+", np.float32, (rows, 4096))
    script = """
import fei.data
for rows in (400, 4000):
    list(map(len, fei.data.npy(f"{sys.argv[1]}/{rows}.npy")))
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    small, large = map(int, subprocess.check_output([sys.executable, "-c", "import sys" + script, tmp_path]).split())
    assert large - small < 10_000  # In kB. The larger file has 64,000.

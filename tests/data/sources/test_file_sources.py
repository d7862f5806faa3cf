import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fei import data
from fei.errors import DataError

X = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def whole(dataset):
    return dataset.read(np.arange(dataset.rows))


def predicted(dataset, path):
    (batch,) = data.for_prediction(dataset and json.loads(json.dumps(dataset.preprocessing)), path)
    assert list(batch) == ["data"]
    return batch["data"]


def save(image, path, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    image.save(path, **options)


@pytest.mark.parametrize("values", [X, X.astype(">f8"), np.asfortranarray(X)])
def test_numpy_files(tmp_path, values):
    np.save(tmp_path / "x.npy", values)
    np.save(tmp_path / "y.npy", list("babccab"))
    np.savez_compressed(tmp_path / "both.npz", x=values, y=list("babccab"))
    for dataset in data.npy(tmp_path / "x.npy", tmp_path / "y.npy"), data.npz(tmp_path / "both.npz"):
        np.testing.assert_array_equal(whole(dataset)["data"], X)
        assert whole(dataset)["label"].tolist() == [1, 0, 1, 2, 2, 0, 1]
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
    assert whole(dataset)["data"].tolist() == new.tolist() == x.tolist()


def test_libsvm(tmp_path):
    (tmp_path / "a").write_text("# note\n+1 qid:2 3:1.5 1:2\r\n\n-1\n1 2:1e1 # more\n")
    train = data.libsvm(tmp_path / "a")
    assert whole(train)["data"].tolist() == [[2, 0, 1.5], [0, 0, 0], [0, 10, 0]]
    assert whole(train)["label"].tolist() == [1, 0, 1]
    (tmp_path / "b").write_text("1 1:4")
    assert whole(data.libsvm(tmp_path / "b", like=train))["label"].tolist() == [1]
    (tmp_path / "b").write_text("2:4")
    assert predicted(train, tmp_path / "b").tolist() == [[0, 4, 0]]
    for line, message in [("1 2:", "line 1"), ("1 2:nan", "line 1"), ("1 99999999999:1", "seems"), ("2:1", "no label")]:
        (tmp_path / "b").write_text(line)
        with pytest.raises(DataError, match=message):
            data.libsvm(tmp_path / "b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_text(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café €5\r\nok".encode(encoding))
    dataset = data.text(tmp_path / "a.txt", 3)

    def words(ids):
        return ["".join(dataset.preprocessing["vocabulary"][i] for i in row) for row in ids]

    assert words(whole(dataset)["data"]) == ["caf", "é €", "5\no"]
    assert words(whole(dataset)["label"]) == ["afé", " €5", "\nok"]
    (tmp_path / "b.txt").write_text("foka")
    assert words(predicted(dataset, tmp_path / "b.txt")) == ["fok", "oka"]
    (tmp_path / "b.txt").write_text("ok\nokz")
    with pytest.raises(DataError, match=r"line 2.*'z'"):
        data.text(tmp_path / "b.txt", like=dataset)


def test_images_of_every_kind(tmp_path):
    rgb, gray = Image.fromarray(PIXELS), PIXELS[..., :1].repeat(3, axis=2)
    exif = Image.Exif()
    exif[0x0112] = 6
    alpha = np.full((4, 6, 1), 255, np.uint8)
    alpha[0] = 0
    kinds = {
        "a/alpha.png": (Image.fromarray(np.dstack([PIXELS, alpha])), np.where(alpha, PIXELS, 255), {}),
        "a/cmyk.TIF": (rgb.convert("CMYK"), PIXELS, {}),
        "a/deep/16.png": (Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), gray, {}),
        "b/gray.bmp": (Image.fromarray(PIXELS[..., 0]), gray, {}),
        "b/palette.gif": (rgb.quantize(), PIXELS, {}),
        "b/turned.png": (Image.fromarray(np.rot90(PIXELS)), PIXELS, {"exif": exif}),
    }
    for name, (image, _, options) in kinds.items():
        save(image, tmp_path / name, **options)
    save(rgb, tmp_path / ".cache/x.png")
    (tmp_path / "a/._alpha.png").write_text("not an image")
    (tmp_path / "a/notes.txt").write_text("not an image")
    dataset = data.image_folder(tmp_path)
    expected = np.array([pixels for _, pixels, _ in kinds.values()]).transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(whole(dataset)["data"], expected, atol=1e-6)
    assert whole(dataset)["label"].tolist() == [0, 0, 0, 1, 1, 1]
    assert dataset.select([4]).row_names == ["b/palette.gif"]

    small = data.image_folder(tmp_path, (3, 2), channels=1).transform(data.random_flip(), data.normalize(0.5, 2))
    assert whole(small)["data"].shape == (6, 1, 3, 2)
    np.testing.assert_array_equal(predicted(small, tmp_path / "b"), whole(small)["data"][3:])
    assert data.for_prediction(small.preprocessing, tmp_path / "b/gray.bmp").row_names == ["gray.bmp"]

    save(rgb, tmp_path / ".val/b/x.png")
    assert whole(data.image_folder(tmp_path / ".val", like=dataset))["label"].tolist() == [1]
    (tmp_path / "b/turned.png").write_bytes((tmp_path / "b/turned.png").read_bytes()[:110])
    with pytest.raises(DataError, match=r"turned\.png"):
        list(dataset)


def test_cifar10(tmp_path):
    rows = np.random.default_rng(0).integers(0, 10, (10, 3073), np.uint8)
    for number, part in enumerate(np.split(rows, 5), 1):
        part.tofile(tmp_path / f"data_batch_{number}.bin")
    batch = whole(data.SOURCES.build("cifar10", {"path": tmp_path}))
    np.testing.assert_allclose(batch["data"].reshape(10, -1), rows[:, 1:] / 255, rtol=1e-6)
    assert batch["label"].tolist() == rows[:, 0].tolist()
    rows.ravel()[:-1].tofile(tmp_path / "test_batch.bin")
    with pytest.raises(DataError, match="cut short"):
        data.cifar10("test", path=tmp_path)


def test_predicting_from_a_table(tmp_path):
    (tmp_path / "a.csv").write_text("x,kind\n1,a\n3,b\n")
    (tmp_path / "b.csv").write_text("x,kind\n5,unheard of\n")
    np.save(tmp_path / "b.npy", [[5.0]])
    train = data.csv(tmp_path / "a.csv", "kind")
    assert predicted(train, tmp_path / "b.csv").tolist() == predicted(train, tmp_path / "b.npy").tolist() == [[3]]
    with pytest.raises(DataError, match="no codes"):
        data.for_prediction(None, tmp_path / "a.csv")


def test_ten_times_the_images_need_no_more_memory(tmp_path):
    peaks = []
    for count in (8, 8, 80):  # The first pass loads the decoder.
        for number in range(count):
            save(Image.fromarray(PIXELS), tmp_path / f"a/{number}.png")
        tracemalloc.start()
        assert sum(len(batch["data"]) for batch in data.image_folder(tmp_path, 64, batch_size=4)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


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

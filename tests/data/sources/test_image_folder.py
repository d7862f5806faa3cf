import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fei import data
from fei.data.io import image_loader
from fei.errors import DataError
from tests.data.helpers import predicted, read_all

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def save(image, path, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    image.save(path, **options)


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
    np.testing.assert_allclose(read_all(dataset)["data"], expected, atol=1e-6)
    assert read_all(dataset)["label"].tolist() == [0, 0, 0, 1, 1, 1]
    assert dataset.select([4]).row_names == ["b/palette.gif"]

    small = data.image_folder(tmp_path, (3, 2), channels=1).transform(data.random_flip(), data.normalize(0.5, 2))
    assert read_all(small)["data"].shape == (6, 1, 3, 2)
    np.testing.assert_array_equal(predicted(small, tmp_path / "b"), read_all(small)["data"][3:])
    assert data.for_prediction(small.preprocessing, tmp_path / "b/gray.bmp").row_names == ["gray.bmp"]

    save(rgb, tmp_path / ".val/b/x.png")
    assert read_all(data.image_folder(tmp_path / ".val", like=dataset))["label"].tolist() == [1]
    (tmp_path / "b/turned.png").write_bytes((tmp_path / "b/turned.png").read_bytes()[:110])
    with pytest.raises(DataError, match=r"turned\.png"):
        list(dataset)


def test_ten_times_the_images_need_no_more_memory_once_the_cache_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(image_loader, "CACHE_BYTES", 100_000)
    peaks = []
    for count in (16, 16, 160):  # The first pass loads the decoder.
        for number in range(count):
            save(Image.fromarray(PIXELS), tmp_path / f"a/{number}.png")
        tracemalloc.start()
        dataset = data.image_folder(tmp_path, 128, batch_size=4)
        # Batches that are read ahead would make the peak depend on timing.
        assert sum(len(dataset.read(rows)["data"]) for rows in dataset.batch_indices()) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]

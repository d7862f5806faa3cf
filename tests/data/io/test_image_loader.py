import os
import threading
import time

import numpy as np
import pytest
from PIL import Image

import fei
from fei import data
from fei.data.io import image_loader
from fei.data.prefetch import map_in_threads
from fei.errors import BadArgument, DataError
from tests import tiny_models
from tests.data.helpers import predicted, read_all

MEAN, STD = np.reshape([0.4, 0.5, 0.6], (3, 1, 1)), np.reshape([0.2, 0.3, 0.4], (3, 1, 1))
SETTINGS = {"size": 8, "resize": 10, "interpolation": "bicubic", "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
# Each image's (height, width), the same with a shorter side of 10, and its crop's corner when rounded down and to even.
CASES = [
    ((20, 39), (10, 19), (1, 5), (1, 6)),
    ((35, 20), (17, 10), (4, 1), (4, 1)),
    ((3, 2), (15, 10), (3, 1), (4, 1)),
    ((1, 1), (10, 10), (1, 1), (1, 1)),
]


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for number, (shape, *_) in enumerate(CASES):
        (folder := tmp_path / "photos" / "ab"[number // 2]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8))
        image.convert("L" if number == 1 else "RGB").save(folder / f"{number}.png")
    return tmp_path / "photos"


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], image_loader.decode_pixels
    monkeypatch.setattr(image_loader, "decode_pixels", lambda *x, **y: names.append(x[1]) or decode(*x, **y))
    return names


def cropped(photos, to_even=False):
    images = []
    for file, (_, resized, *corners) in zip(sorted(photos.glob("*/*")), CASES, strict=True):
        pixels = np.asarray(Image.open(file).convert("RGB").resize(resized[::-1], Image.Resampling.BICUBIC))
        top, left = corners[to_even]
        images.append(pixels[top : top + 8, left : left + 8].transpose(2, 0, 1) / 255)
    return np.array(images)


def test_the_settings_as_arguments_and_saved(photos, tmp_path):
    dataset, expected = data.image_folder(photos, **SETTINGS), (cropped(photos) - MEAN) / STD
    np.save(tmp_path / "cropped.npy", (cropped(photos) * 255).round().astype(np.uint8))
    results = [read_all(dataset)["data"], read_all(data.image_folder(photos, like=dataset))["data"]]
    for result in *results, predicted(dataset, photos), predicted(dataset, tmp_path / "cropped.npy"):
        np.testing.assert_allclose(result, expected, atol=1e-6)
    plain = data.image_folder(photos, 8, interpolation="bilinear", mean=0, std=1).preprocessing
    assert plain == {"source": "image_folder", "size": [8, 8], "channels": 3, "classes": ["a", "b"]}


def test_like_a_pretrained_net(photos, tmp_path):
    for family in "timm", "bert":
        tiny_models.write(family, tmp_path / family)
    net = fei.load_pretrained(tmp_path / "timm")
    result = read_all(data.image_folder(photos, like=net))["data"]
    np.testing.assert_allclose(result, (cropped(photos, to_even=True) - MEAN) / STD, atol=1e-6)
    with pytest.raises(BadArgument, match="does not say how"):
        data.image_folder(photos, like=fei.load_pretrained(tmp_path / "bert"))


@pytest.mark.parametrize(("resize", "size", "scaled"), [(10, 16, 20), (10, (4, 12), 15), ((10, 12), (4, 16), [5, 24])])
def test_another_size_keeps_the_cropped_share(photos, resize, size, scaled):
    dataset = data.image_folder(photos, size, like=data.image_folder(photos, 8, resize=resize))
    assert dataset.preprocessing["resize"] == scaled
    assert read_all(dataset)["data"].shape[2:] == tuple(np.broadcast_to(size, 2))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.select([2, 0, 1]), lambda x: data.concatenate(x, x)])
def test_normalization_follows_the_transforms_once(photos, view):
    normalized = data.image_folder(photos, **SETTINGS)
    plain = data.image_folder(photos, like=normalized, mean=0, std=1)
    normalized, plain = (
        view(dataset).transform(data.color_jitter(hue=0.1)).transform(data.random_crop(8, pad=2))
        for dataset in (normalized, plain)
    )
    for first, second in (normalized, plain), (normalized.in_order(), plain.in_order()):
        expected = (next(second.batches(3))["data"] - MEAN) / STD
        np.testing.assert_allclose(next(first.batches(3))["data"], expected, atol=1e-6)
    np.testing.assert_allclose(predicted(normalized, photos), (cropped(photos) - MEAN) / STD, atol=1e-6)
    with pytest.raises(BadArgument, match="already normalized"):
        normalized.transform(data.normalize(0.5, 0.5))


def test_map_and_zip_see_normalized_pixels(photos):
    dataset, still = data.image_folder(photos, **SETTINGS), data.random_flip(0)
    copy = dataset.map(lambda batch: {"copy": batch["data"]})
    for view in copy, data.zip(dataset, copy):
        for name, values in next(view.transform(still).batches()).items():
            np.testing.assert_array_equal(values, read_all(dataset)["data" if name == "copy" else name])
    with pytest.raises(DataError, match="differ in their mean"):
        data.concatenate(dataset, data.image_folder(photos, 8))


def test_deep_pixels_keep_their_precision_and_range(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.full((4, 4), 1000, np.uint16)).save(tmp_path / "a/1.png")
    Image.fromarray(np.eye(4, dtype=np.uint16) * 65535).save(tmp_path / "a/2.png")
    dataset = data.image_folder(tmp_path, 8, resize=10, interpolation="bicubic")
    for _ in range(2):
        flat, edges = read_all(dataset)["data"]
        np.testing.assert_allclose(flat, 1000 / 65535, rtol=1e-6)
        assert 0 == edges.min() < edges.max() <= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resize": 7}, "too small for a crop"),
        ({"resize": [9, 9, 9]}, "resize must be"),
        ({"interpolation": "cubic"}, "bicubic"),
        ({"crop_rounding": "up"}, "crop_rounding"),
        ({"std": 0}, "above 0"),
        ({"mean": [0.5, 0.5]}, "3 channels"),
    ],
)
def test_bad_settings(photos, settings, message):
    with pytest.raises(BadArgument, match=message):
        data.image_folder(photos, 8, **settings)


def test_a_very_thin_image_is_refused(photos):
    Image.new("L", (50_000, 1)).save(photos / "a/thin.png")
    with pytest.raises(DataError, match=r"thin\.png.*1,000 times"):
        list(data.image_folder(photos, 224, resize=256))


def test_each_image_is_decoded_once_for_all_views_until_it_changes(photos, decoded):
    dataset = data.image_folder(photos, 8, batch_size=1)
    first = read_all(dataset)["data"]
    for view in dataset.split(0.5):
        for batch in view:
            batch["data"] += 1
    np.testing.assert_array_equal(read_all(dataset)["data"], first)
    assert len(decoded) == 4
    Image.new("RGB", (2, 2), "white").save(photos / "a/0.png")
    assert read_all(dataset)["data"][0].min() == 1


def test_images_past_the_bound_are_decoded_again(photos, decoded, monkeypatch):
    monkeypatch.setattr(image_loader, "CACHE_BYTES", 100_000)  # three images of 30,000 bytes
    dataset = data.image_folder(photos, 100, batch_size=1)
    np.testing.assert_array_equal(*([batch["data"] for batch in dataset] for _ in range(2)))
    assert len(decoded) == 5


def test_the_next_batches_are_decoded_unasked(photos, decoded):
    batches = data.image_folder(photos, **SETTINGS, batch_size=1).transform(data.random_flip()).batches()
    next(batches)
    deadline = time.monotonic() + 30
    while len(decoded) < 3 and time.monotonic() < deadline:
        time.sleep(0.001)
    assert len(decoded) == 3


def test_threads_run_together_and_keep_the_order_of_results_and_errors():
    barrier = threading.Barrier(3, timeout=30)
    assert map_in_threads(lambda x: (barrier.wait(), 2 * x)[1], range(6), 3) == [0, 2, 4, 6, 8, 10]
    with pytest.raises(ValueError, match="first"):
        map_in_threads(int, ["1", "2", "first", "second"], 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_decodes(photos):
    dataset = data.image_folder(photos, 8, batch_size=1)
    batches = dataset.batches()
    next(batches)
    if (child := os.fork()) == 0:
        try:
            os._exit(len(list(dataset)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4

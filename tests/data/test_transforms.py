import colorsys

import numpy as np
import pytest
from PIL import Image

from fei import data
from fei.errors import BadArgument, DataError

IMAGES = np.random.default_rng(0).uniform(0, 1, (6, 3, 10, 12)).astype(np.float32)


def served(images, transform, epoch=0, batch_size=1000):
    dataset = data.ArrayDataset({"data": images}, batch_size=batch_size).transform(transform)
    return np.concatenate([batch["data"] for batch in dataset.batches(epoch)])


@pytest.mark.parametrize("transform", [data.random_resized_crop(), data.color_jitter(hue=0.1)])
def test_seeded_by_row_and_epoch_and_off_in_evaluation(transform):
    first = served(IMAGES, transform)
    assert (first.shape, first.dtype) == (IMAGES.shape, np.float32)
    np.testing.assert_array_equal(served(IMAGES, transform, batch_size=4), first)
    assert (served(IMAGES, transform, epoch=1) != first).any(axis=(1, 2, 3)).all()
    np.testing.assert_array_equal(transform(IMAGES), IMAGES)


def boxes(shape, **ranges):
    """The top, left, height and width of each box, read from images whose pixels are their own coordinates."""
    crops = served(np.tile(np.indices(shape), (400, 1, 1, 1)), data.random_resized_crop(**ranges))
    return *crops[..., 0, 0].T, *(crops[..., -1, -1] - crops[..., 0, 0] + 1).T


def test_the_boxes_cover_their_ranges():
    top, left, height, width = boxes((60, 80), area=(0.1, 0.3), aspect=(0.5, 2))
    np.testing.assert_allclose(np.quantile(height * width / 4800, [0, 0.5, 1]), [0.1, 0.2, 0.3], atol=0.015)
    np.testing.assert_allclose(np.quantile(width / height, [0, 0.5, 1]), [0.5, 1, 2], rtol=0.1)
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 60, 80)


def test_a_box_that_never_fits_becomes_the_largest_allowed():
    _, _, height, width = boxes((6, 60), area=(0.9, 1))
    assert ({*height}, {*width}) == ({6}, {8})


@pytest.mark.parametrize(("size", "box"), [((10, 12), (5, 6)), ((3, 5), (10, 12)), ((9, 2), (5, 6)), ((1, 1), (5, 6))])
def test_the_box_is_resized_as_pillow_does(size, box):
    area = box[0] * box[1] / 120
    crop = data.random_resized_crop(size, (area, area), (1.2, 1.2))
    expected = Image.fromarray(IMAGES[0, 1, : box[0], : box[1]]).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(crop(IMAGES, np.zeros((6, crop.draws)))[0, 1], expected, atol=1e-6)


def test_a_smaller_size_is_the_centre_in_evaluation():
    np.testing.assert_array_equal(data.random_resized_crop((7, 8))(IMAGES), IMAGES[..., 1:8, 2:10])
    with pytest.raises(DataError, match="cannot cut"):
        data.random_resized_crop(11)(IMAGES)


@pytest.mark.parametrize("channels", [1, 3])
def test_jitter_is_its_steps_in_order(channels):
    def gray(x):
        return x if channels == 1 else 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]

    images, draws = IMAGES[:, :channels], np.random.default_rng(1).uniform(0, 1, (6, 4))
    brightness, contrast, saturation = ([0.6, 0.5, 0] + draws[:, :3] * [0.8, 1, 3]).T[..., None, None, None]
    x = images * brightness
    x = contrast * x + (1 - contrast) * gray(x).mean(axis=(1, 2, 3), keepdims=True)
    x = saturation * x + (1 - saturation) * gray(x)
    np.testing.assert_allclose(data.color_jitter(0.4, 0.5, 2)(images, draws), x.clip(0, 1), atol=1e-6)


def test_a_third_of_a_turn_is_hsvs():
    hue, saturation, value = colorsys.rgb_to_hsv(0.8, 0.3, 0.1)
    turned = data.color_jitter(0, 0, 0, 1 / 3)(np.reshape([0.8, 0.3, 0.1], (1, 3, 1, 1)), np.zeros((1, 4)))
    np.testing.assert_allclose(turned.ravel(), colorsys.hsv_to_rgb((hue - 1 / 3) % 1, saturation, value))


def test_bad_arguments_and_pixels():
    for arguments in {"area": (0.5, 2)}, {"area": 0.5}, {"aspect": (2, 1)}, {"size": 0}:
        with pytest.raises(BadArgument, match=next(iter(arguments))):
            data.random_resized_crop(**arguments)
    for arguments in {"hue": 0.6}, {"contrast": -1}, {"brightness": "much"}:
        with pytest.raises(BadArgument, match=next(iter(arguments))):
            data.color_jitter(**arguments)
    with pytest.raises(DataError, match="before normalize"):
        served(IMAGES - 0.5, data.color_jitter())

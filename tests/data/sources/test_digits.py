import hashlib

import numpy as np
import pytest

from fei.data import SOURCES, digits
from fei.errors import BadArgument

# Both are taken from scikit-learn's `load_digits`. The digest covers each label and its 64 pixels as bytes, sorted.
CLASS_COUNTS = [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
DIGEST = "1b6a09f730bfe751d1f30985598ff7efda82a45af4d78e296c3c508586c103ad"


def read_all(split):
    (batch,) = digits(split, batch_size=2000)
    return batch


def test_the_two_splits_hold_exactly_the_published_images():
    rows = [
        bytes([label]) + (image * 16).astype(np.uint8).tobytes()
        for batch in (read_all("train"), read_all("test"))
        for image, label in zip(batch["data"], batch["label"], strict=True)
    ]
    assert hashlib.sha256(b"".join(sorted(rows))).hexdigest() == DIGEST


def test_a_fifth_of_each_class_is_for_testing():
    assert np.bincount(read_all("test")["label"]).tolist() == [count // 5 for count in CLASS_COUNTS]


def test_shapes_types_and_range():
    batch = read_all("train")
    assert (batch["data"].shape, batch["data"].dtype) == ((1442, 1, 8, 8), np.float32)
    assert (batch["label"].shape, batch["label"].dtype) == ((1442,), np.int64)
    assert (batch["data"].min(), batch["data"].max()) == (0, 1)


def test_by_name_as_a_config_asks():
    dataset = SOURCES.build("digits", {"split": "test", "batch_size": 100, "shuffle": True, "seed": 3})
    assert (dataset.rows, len(dataset), dataset.shuffle, dataset.seed) == (355, 4, True, 3)


def test_an_unknown_split_suggests_a_known_one():
    with pytest.raises(BadArgument, match="Did you mean 'train'"):
        digits("training")

import itertools
import json
import threading

import numpy as np
import pytest

from fei import data
from fei.errors import BadArgument, DataError

IMAGES = np.arange(1, 1 + 11 * 2 * 5 * 7, dtype=np.float32).reshape(11, 2, 5, 7)
SEQUENCES = [np.arange(1, n + 1, dtype=np.uint8) for n in np.random.default_rng(0).integers(1, 40, 61)]


def numbers(first, stop, name="data", **settings):
    return data.ArrayDataset({name: np.arange(first, stop)}, **settings)


def column(batches, name="data"):
    return np.concatenate([batch[name] for batch in batches])


def augmented():
    plain = data.ArrayDataset({"data": IMAGES, "label": np.arange(11)}, 5, shuffle=True)
    return plain.transform(data.random_crop((4, 5), pad=1)).transform(data.random_flip())


def bucketed(**settings):
    columns = {"data": SEQUENCES, "label": SEQUENCES, "row": range(61), "pair": np.ones((61, 2))}
    return data.buckets(columns, batch_size=4, lengths=True, **settings)


def threads():
    return sum(thread.name == "fei-prefetch" for thread in threading.enumerate())


@pytest.mark.parametrize(
    "make",
    [
        augmented,
        lambda: augmented().split(0.3)[0].map(dict).prefetch(),
        lambda: data.concatenate(augmented(), augmented().take(1)),
        lambda: data.zip(bucketed(shuffle=True), numbers(0, 61, "other")),
        lambda: bucketed().in_order(),
    ],
)
def test_shards_and_resumed_runs_get_the_same_batches(make):
    unsharded = list(make().batches(3))
    assert len(unsharded) == len(make())
    parts = [list(make().batches(3, 1, (rank, 3))) for rank in range(3)]
    for batch, *shards in zip(unsharded[1:], *parts, strict=True):
        for name, values in batch.items():
            for shard, expected in zip(shards, np.array_split(values, 3), strict=True):
                assert np.array_equal(shard[name], expected) if len(expected) else shard is None


def test_other_workers_rows_are_not_read():
    seen = []
    list(numbers(0, 7, batch_size=5).map(lambda batch: seen.extend(batch["data"]) or batch).batches(part=(1, 2)))
    assert seen == [3, 4, 6]
    with pytest.raises(BadArgument, match="rank"):
        numbers(0, 7).batches(part=(2, 2))


def test_every_crop_and_flip_occurs_about_equally():
    dataset = data.ArrayDataset((np.repeat(IMAGES[:1], 2400, axis=0),), 2400)
    dataset = dataset.transform(data.random_crop((5, 6), pad=1), data.random_flip())
    padded = np.pad(IMAGES[0], [(0, 0), (1, 1), (1, 1)])
    (rows,) = next(dataset.batches())
    counts = [
        (rows == padded[:, top : top + 5, left : left + 6][..., ::step]).all(axis=(1, 2, 3)).sum()
        for top, left, step in itertools.product(range(3), range(4), (1, -1))
    ]
    assert sum(counts) == 2400 and 60 < min(counts) < max(counts) < 140
    assert not np.array_equal(rows, next(dataset.batches(1))[0])
    assert not np.array_equal(rows, next(dataset.rebatch(seed=1).batches())[0])


def test_held_out_rows_are_centred_and_normalized():
    dataset = augmented().transform(data.normalize([1, 2], 4))
    held_out = dataset.split(0.4)[1].rebatch(3).map(dict).prefetch()
    expected = (IMAGES[column(held_out, "label"), :, :4, 1:6] - np.reshape([1, 2], (2, 1, 1))) / 4
    np.testing.assert_array_equal(column(held_out), expected)
    assert held_out.preprocessing == json.loads(json.dumps(dataset.preprocessing))
    assert held_out.preprocessing["transforms"][0] == {"random_crop": {"size": [4, 5], "pad": 1}}


@pytest.mark.parametrize("transform", [data.random_crop(9), data.normalize([0, 0, 0], 1)])
def test_a_transform_that_does_not_fit(transform):
    with pytest.raises(DataError, match=r"\(2, 5, 7\)"):
        transform(IMAGES)


def test_zip_take_and_concatenate():
    joined = data.concatenate(numbers(0, 3, batch_size=4), numbers(3, 10)).shuffled(1)
    assert column(joined.batches()).tolist() == np.concatenate(list(joined.batch_indices())).tolist()
    zipped = data.zip(joined, numbers(10, 20, "label"))
    assert all((batch["label"] == batch["data"] + 10).all() for batch in zipped)
    assert sorted(column(joined.take(2))) == sorted(column(joined.batches())[:8])
    with pytest.raises(DataError, match="same number of rows"):
        data.zip(joined, numbers(0, 3))
    with pytest.raises(DataError, match="same names"):
        data.concatenate(joined, numbers(0, 3, "other"))


@pytest.mark.parametrize("boundaries", [None, [10, 25, 40]])
def test_buckets_pad_each_row_once(boundaries):
    dataset = bucketed(boundaries=boundaries, shuffle=True)
    batches = list(dataset)
    assert sorted(column(batches, "row")) == column(dataset.in_order(), "row").tolist() == list(range(61))
    assert 1 < len({batch["data"].shape[1] for batch in batches}) <= 6
    for batch in batches:
        assert batch["pair"].shape[1:] == (2,)
        for row, values, label, length in zip(*map(batch.get, ("row", "data", "label", "lengths")), strict=True):
            assert values.tolist() == SEQUENCES[row].tolist() + [0] * (len(values) - length)
            assert label.tolist() == SEQUENCES[row].tolist() + [-1] * (len(values) - length)
    with pytest.raises(DataError, match="last boundary is 5"):
        bucketed(boundaries=[5])


def test_prefetch_raises_at_the_failed_batch():
    items = data.prefetch(1 / n for n in (1, 2, 4, 0, 5))
    assert list(itertools.islice(items, 3)) == [1, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        next(items)
    assert threads() == 0


def test_prefetch_drops_nothing_and_stops_when_abandoned():
    once = data.prefetch(iter(range(9)))
    assert [next(iter(once)), *once] == list(range(9))
    again = data.prefetch([None, 1, 2])
    assert list(again) == list(again) == [None, 1, 2] and not hasattr(again, "batches")
    for _ in data.prefetch(numbers(0, 99, batch_size=1)):
        assert threads() == 1
        break
    assert threads() == 0

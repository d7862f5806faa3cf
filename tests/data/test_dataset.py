"""Order, resuming, rebatching and splitting, which every dataset inherits."""

import numpy as np
import pytest

from fei.data import ArrayDataset, Dataset
from fei.errors import BadArgument


class Counting(Dataset):
    """Each row is its own number. Records what is read."""

    def __init__(self, rows, **settings):
        super().__init__(rows, **settings)
        self.rows_read = []

    def read(self, indices):
        self.rows_read += indices.tolist()
        return {"row": indices.copy()}


def listed(batches):
    return [batch["row"].tolist() for batch in batches]


def flat(batches):
    return [row for batch in listed(batches) for row in batch]


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        (10, {"batch_size": 4}, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]),
        (10, {"batch_size": 4, "drop_last": True}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (4, {"batch_size": np.int64(2)}, [[0, 1], [2, 3]]),
        (3, {"batch_size": 64}, [[0, 1, 2]]),
        (2, {"batch_size": 1}, [[0], [1]]),
    ],
)
def test_batches_and_their_count(rows, settings, expected):
    dataset = Counting(rows, **settings)
    assert len(dataset) == len(expected)
    assert listed(dataset) == listed(dataset) == expected


def test_each_seed_and_epoch_has_its_own_order_of_every_row():
    orders = [flat(Counting(50, shuffle=True, seed=seed).batches(epoch)) for seed in range(3) for epoch in range(3)]
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert len({tuple(order) for order in orders}) == 9


def test_a_plain_loop_goes_through_the_epochs_and_leaves_batches_alone():
    looped, fresh = Counting(50, shuffle=True), Counting(50, shuffle=True)
    assert [flat(looped) for _ in range(3)] == [flat(fresh.batches(epoch)) for epoch in range(3)]
    assert flat(looped.batches(0)) == flat(fresh)


@pytest.mark.parametrize("start", [0, 2, 3, 4, 9])
def test_starting_late_reads_only_the_remaining_batches(start):
    full = listed(Counting(14, batch_size=4, shuffle=True).batches(5))
    dataset = Counting(14, batch_size=4, shuffle=True)
    assert listed(dataset.batches(5, start)) == full[start:]
    assert len(dataset.rows_read) == max(0, 14 - 4 * start)


def test_rebatch_changes_only_what_is_named_and_only_in_the_copy():
    dataset = Counting(10, batch_size=4, shuffle=True, seed=7)
    before = flat(dataset)
    smaller = dataset.rebatch(3)
    assert flat(smaller) == before
    assert (len(smaller), len(dataset)) == (4, 3)
    assert flat(dataset.rebatch(seed=0)) == flat(Counting(10, shuffle=True, seed=0))


def test_in_order_gives_every_row_once():
    assert flat(Counting(10, batch_size=4, shuffle=True, drop_last=True).in_order()) == list(range(10))


def test_selections_nest():
    assert flat(Counting(10).select([9, 2, 2, 5]).select([3, 0])) == [5, 9]


def test_split_is_a_seeded_partition_that_reads_nothing():
    dataset = Counting(100, batch_size=8)
    rest, held_out = dataset.split(0.2)
    assert dataset.rows_read == []
    assert (rest.rows, held_out.rows) == (80, 20)
    assert sorted(flat(rest) + flat(held_out)) == list(range(100))
    assert flat(dataset.split(0.2)[1]) == flat(held_out) != flat(dataset.split(0.2, seed=1)[1])


def test_split_of_class_sorted_rows_keeps_every_class():
    for part in Counting(500).split(0.2):
        assert {row // 100 for row in flat(part)} == {0, 1, 2, 3, 4}


def test_only_the_rest_of_a_split_shuffles_and_drops():
    rest, held_out = Counting(100, batch_size=32, shuffle=True, drop_last=True).split(0.2)
    assert len(flat(rest)) == 64
    assert flat(rest) != flat(rest)
    assert len(flat(held_out)) == 20
    assert flat(held_out) == sorted(flat(held_out))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        *[(lambda d, size=size: d.rebatch(size), "batch_size must be") for size in (0, -1, 2.5, True, "4")],
        *[(lambda d, share=share: d.split(share), "between 0 and 1") for share in (0, 1, 20, float("nan"), "0.2")],
        (lambda d: d.rebatch(seed=-1), "seed must be"),
        (lambda d: d.rebatch(shuffle="no"), "shuffle must be"),
        (lambda d: d.rebatch(11, drop_last=True), "leaves no batch"),
        (lambda d: d.batches(-1), "epoch must be"),
        (lambda d: d.batches(0, -1), "start must be"),
        (lambda d: d.split(0.01), "no rows"),
        (lambda d: d.split(0.99), "no rows"),
        (lambda d: d.select([0, 10]), "no row 10"),
        (lambda d: d.select([True, False]), "row numbers"),
    ],
)
def test_bad_settings(mistake, message):
    with pytest.raises(BadArgument, match=message):
        mistake(Counting(10))


@pytest.mark.parametrize("seed", range(3))
def test_a_stratified_split_keeps_the_classes_shares_and_a_row_of_each(seed):
    labels = np.repeat([0, 1, 2, 3], [80, 15, 5, 1])
    parts = ArrayDataset({"row": np.arange(101), "label": labels}).split(0.2, seed, stratify=True)
    rest, held_out = (next(part.rebatch(101).batches()) for part in parts)
    assert np.bincount(held_out["label"]).tolist() == [16, 3, 1]
    assert sorted([*rest["row"], *held_out["row"]]) == list(range(101))
    with pytest.raises(BadArgument, match="class id"):
        ArrayDataset({"label": labels * 0.5}).split(0.2, stratify=True)

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BadInput, ShapeError
from fei.metrics import MeanAveragePrecision
from tests.ops.rows.boxes import iou


def score(detections, objects, **settings):
    metric = MeanAveragePrecision(**settings)
    return metric.result(metric.measure(np.array(detections), np.array(objects)))


def by_definition(detections, objects, threshold):
    """Counts what is found above each score in turn."""
    areas = []
    for kind in set(objects[..., 4].flat) - {-1}:
        curve = []
        for level in set(detections[..., 5].flat):
            found, tried = set(), 0
            for picture, (boxes, truths) in enumerate(zip(detections, objects, strict=True)):
                for box in boxes[(boxes[:, 4] == kind) & (boxes[:, 5] >= level)]:
                    overlaps, tried = [iou(box[:4], truth[:4]) * (truth[4] == kind) for truth in truths], tried + 1
                    found |= {(picture, np.argmax(overlaps))} if max(overlaps) >= threshold else set()
            curve.append((len(found), len(found) / max(tried, 1)))
        wanted = range(1, (objects[..., 4] == kind).sum() + 1)
        areas.append(np.mean([max((p for count, p in curve if count >= least), default=0) for least in wanted]))
    return np.mean(areas)


@pytest.mark.parametrize(("batch_size", "replicas"), [(11, 1), (1, 1), (5, 2)])
def test_any_split_gives_the_value_by_definition(batch_size, replicas, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    rng = np.random.default_rng(0)
    objects = np.dstack([rng.integers(0, 4, (11, 4, 4)) + np.array([0, 0, 4, 4]), rng.integers(-1, 3, (11, 4))]) * 1.0
    detections = np.dstack([objects[:, rng.integers(0, 4, 7)], rng.integers(0, 6, (11, 7))])
    detections[..., :4] += rng.integers(-1, 2, (11, 7, 4))
    detections[:, 0, 4], objects[3, :, 4], detections[4, :, 4] = rng.integers(0, 4, 11), -1, -1
    y = sym.variable("x") * sym.variable("w", shape=(), init=1)
    module = fei.Module(
        y,
        y.mean() + sym.variable("objects").mean(),
        data={"x": (None, None, 6)},
        labels={"objects": (None, None, 5)},
        context=[f"cpu:{i}" for i in range(replicas)],
    )
    data = fei.data.ArrayDataset({"x": detections, "objects": objects}, batch_size=batch_size)
    metrics = ["mean_average_precision", MeanAveragePrecision(0.7, name="strict")]
    (epoch,) = module.fit_dataset(data, data, optimizer=fei.optim.SGD(0), metrics=metrics, epochs=1, progress=False)
    expected = [by_definition(detections, objects, threshold) for threshold in (0.5, 0.7)]
    assert 0 < expected[1] < expected[0] < 1
    assert [epoch[key] for key in ("train_map", "train_strict", "val_map", "val_strict")] == pytest.approx(expected * 2)


def test_a_worked_example():
    a, b, c, far = ([x, 0, x + 2, 2, 0] for x in (0, 3, 6, 20))
    # Right, a repeat, wrong, right, right: the precisions 1, 2/4 and 3/5 become 1, 3/5 and 3/5.
    detections = [[*box, 9 - rank] for rank, box in enumerate([a, a, far, b, c])]
    assert score([detections], [[a, b, c]]) == pytest.approx(2.2 / 3)
    assert score(np.zeros((1, 0, 6)), [[a]]) == 0
    assert np.isnan(score([detections], np.zeros((1, 0, 5)))) and np.isnan(score([[[*a, np.nan]]], [[a]]))


def test_other_layouts_are_refused():
    with pytest.raises(ShapeError, match=r"\(batch, n, 6\)"):
        score([[[0, 0, 1, 1, 0.9]]], [[[0, 0, 1, 1, 0]]])
    with pytest.raises(BadInput, match=r"not 0\.9"):
        score([[[0, 0, 1, 1, 0.9, 0]]], [[[0, 0, 1, 1, 0]]])

import numpy as np
import onnxruntime
import pytest

import fei
from fei import sym
from fei.errors import BadInput
from tests.ops.rows.boxes import greedy, sampled
from tests.runtime.test_step_cache import compiled  # noqa: F401


def test_nms_matches_a_loop_with_ties_and_odd_boxes(path):
    # Whole numbers give equal scores, IoUs that equal the threshold, and empty and inverted boxes.
    rng = np.random.default_rng(0)
    boxes, scores = rng.integers(0, 5, (3, 4, 40, 4)) + np.float32([0, 0, 2, 2]), rng.integers(0, 6, (3, 4, 40)) * 1.0
    scores[0, 0], scores[1, 0, :4] = np.nan, [np.inf, np.nan, -np.inf, -np.inf]
    classes = rng.choice([-7, 0, 2**40], scores.shape)
    cases = [(0.5, 50, None), (0, 3, None), (0.25, 6, classes), (0.25, 40, classes), (1, 40, None)]
    run = fei.evaluate(lambda b, s: [sym.nms(b, s, t, max_boxes=n, classes=c) for t, n, c in cases])
    for found, (threshold, count, ids) in zip(run(boxes.astype("f4"), scores.astype("f4")), cases, strict=True):
        for i in np.ndindex(3, 4):
            expected = greedy(boxes[i], scores[i], threshold, count, None if ids is None else ids[i])
            np.testing.assert_array_equal(found[i], expected)


def test_nms_orders_float64_scores_exactly():
    run = fei.evaluate(lambda boxes, scores: sym.nms(boxes, scores, 0.5, max_boxes=2))
    assert run(np.array([[0.0, 0, 1, 1]] * 2), np.array([1, 1 + 1e-12])).tolist() == [1, -1]


def test_no_boxes(path):
    def on_none(x):
        boxes = x[0, 0, :0]
        return sym.nms(boxes, boxes[:, 0], 0.5, max_boxes=2), sym.roi_align(x, boxes, boxes[:, 0], 2)

    kept, y = fei.evaluate(on_none)(np.ones((1, 2, 3, 4), "f4"))
    assert kept.tolist() == [-1, -1] and y.shape == (0, 2, 2, 2)


@pytest.mark.parametrize(("ratio", "aligned"), [(0, False), (0, True), (3, True)])
def test_roi_align_and_its_transpose_match_a_loop(path, ratio, aligned):
    settings = {"scale": 0.5, "sampling_ratio": ratio, "aligned": aligned}
    x, boxes, rows, dy = map(sym.variable, ("x", "boxes", "rows", "dy"))
    y = sym.roi_align(x, boxes, rows, (2, 4), **settings)
    shapes = {"x": (None,) * 4, "boxes": (None, 4), "rows": (None,), "dy": (None, None, 2, 4)}
    executor, rng = fei.bind({"y": y, "dx": sym.grad((y * dy).sum(), x)}, shapes), np.random.default_rng(ratio)
    for shape in (3, 37, 9, 6), (2, 2, 1, 13):
        batch = {"x": rng.normal(size=shape), "rows": rng.integers(0, shape[0], 16)}
        batch["dy"] = rng.normal(size=(16, shape[1], 2, 4))
        batch["boxes"] = rng.uniform(-8, 16, (16, 4)) + np.array([0, 0, 10, 10])
        batch["boxes"][:6] = 4 * rng.integers(-2, 3, (6, 4)) + np.array([-1, -1, 7, 7])  # samples on pixels and edges
        batch["boxes"][6] = -70, -30, 50, 40
        found = executor.forward(batch)
        for image in batch["x"], rng.normal(size=shape):
            expected = sampled(image, batch["boxes"], batch["rows"], (2, 4), **settings)
            by_channel = (found["dx"] * image).sum((0, 2, 3))
            np.testing.assert_allclose(by_channel, (expected * batch["dy"]).sum((0, 2, 3)), atol=1e-4)
            if image is batch["x"]:
                np.testing.assert_allclose(found["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("box", "row", "message"),
    [([0, 0, 1, 1], 2, "id 2 is not"), ([0, 0, 1, 1], -1, "id -1 is not"), ([0, np.nan, 1, 1], 0, "coordinate nan")],
)
def test_roi_align_names_bad_input(path, box, row, message):
    run = fei.evaluate(lambda x, boxes, rows: sym.roi_align(x, boxes, rows, 2))
    with pytest.raises(BadInput, match=message):
        run(np.ones((2, 1, 3, 3), "f4"), np.float32([box]), np.array([row]))


def test_two_stages_take_one_step_and_one_export_at_any_size(compiled, tmp_path):  # noqa: F811
    x, boxes, scores = map(sym.variable, ("x", "boxes", "scores"))
    kept = sym.nms(boxes, scores, 0.3, max_boxes=3, classes=scores > 0)
    chosen = sym.take_along_axis(boxes, kept[..., None], 1).reshape(-1, 4)
    y = sym.roi_align(x, chosen, sym.repeat(sym.arange(sym.size(x, 0)), 3), 2)
    shapes = {"x": (None, 2, None, None), "boxes": (None, None, 4), "scores": (None, None)}
    executor, rng = fei.bind({"y": y, "dx": sym.grad(sym.square(y).sum(), x)}, shapes), np.random.default_rng(0)
    fei.Module(y, data=shapes).export_onnx(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    before = len(compiled)
    for batch, count, side in (2, 7, 8), (3, 5, 6), (4, 16, 9):
        corners = rng.uniform(0, 3, (batch, count, 4)) + np.array([0, 0, 3, 3])
        arrays = rng.normal(size=(batch, 2, side, side + 1)), corners, rng.normal(size=(batch, count))
        feed = {name: array.astype("f4") for name, array in zip(shapes, arrays, strict=True)}
        best = np.concatenate([b[greedy(b, s, 0.3, 3, s > 0)] for b, s in zip(*arrays[1:], strict=True)])
        expected = sampled(arrays[0], best, np.arange(batch).repeat(3), (2, 2))
        for found in executor.forward(feed)["y"], session.run(None, feed)[0]:
            np.testing.assert_allclose(found, expected, atol=1e-5)
    assert len(compiled) == before + 1

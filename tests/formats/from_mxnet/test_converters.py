import numpy as np
import pytest

import fei
from tests.formats.from_mxnet.mxnet_files import Model, run, run_export
from tests.ops.rows.boxes import PICTURES, REGIONS, sampled
from tests.ops.rows.ctc import by_enumeration

RNG = np.random.default_rng(0)
X, SMALL, W = (RNG.standard_normal(shape).astype("float32") for shape in [(2, 4, 5, 7), (2, 4, 3, 2), (3, 1, 1, 7)])
STEPS, COUNTS = X[0].transpose(1, 0, 2)[:, :2, :6], np.array([2, 5], "float32")
GRAM = X[0, :, :3] @ X[0, :, :3].mT
QKV = STEPS.reshape(5, 2, 3, 2).transpose(2, 1, 0, 3)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def stretched(x, height, width):
    for axis, size in (2, height), (3, width):
        places = np.linspace(0, x.shape[axis] - 1, size)
        x = np.apply_along_axis(lambda row, at=places: np.interp(at, range(len(row)), row), axis, x)
    return x


def pooled(x, reduce, fill):
    """A kernel of 2 and a stride of 3 leave the last window of 6 columns outside."""
    x = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 3)], constant_values=fill)
    return reduce(x.reshape(2, 4, 2, 3, 3, 3)[:, :, :, :2, :, :2], axis=(3, 5))


FULL = {"kernel": "[2L, 2L]", "stride": (3, 3), "pooling_convention": "full"}
# Class, score and box. The first two overlap by 3/4, and the last is as large as the second, in another class.
RECORDS = np.array([[0, 0.6, 1, 1, 5, 4], [0, 0.9, 1, 1, 5, 5], [2, 0.1, 7, 7, 9, 8], [1, 0.7, 1, 1, 5, 5]])
CENTRED = np.hstack([RECORDS[:, :2], [[3, 2.5, 4, 3], [3, 3, 4, 4], [8, 7.5, 2, 1], [3, 3, 4, 4]]])
OVERLAPS = np.array([[1, 0.75, 0, 0.75], [0.75, 1, 0, 1], [0, 0, 1, 0], [0.75, 1, 0, 1]])
ROIS, ROI_BINS = np.c_[PICTURES, REGIONS], {"pooled_size": (1, 2), "spatial_scale": 0.5}

FRAMES = STEPS[..., :3]


def aligned(labels, lengths, label_lengths, blank):
    return by_enumeration(FRAMES.swapaxes(0, 1), np.array(labels), lengths, label_lengths, blank)


def survivors(*indices, records=RECORDS):
    return np.vstack([records[list(indices)], np.full((4 - len(indices), 6), -1)])


CASES = [
    ("CTCLoss", [FRAMES, np.array([[2, 2, 1], [1, 0, 2]])], {}, aligned([[2, 2, 1], [1, 0, 0]], [5, 5], [3, 1], 0)),
    (
        "_contrib_CTCLoss",
        [FRAMES, np.array([[0, -1], [1, 0]]), COUNTS],
        {"blank_label": "last", "use_data_lengths": True},
        aligned([[0, 0], [1, 0]], [2, 5], [1, 2], 2),
    ),
    (
        "ctc_loss",
        [FRAMES, np.array([[1, 2], [2, 2]]), np.array([0, 2])],
        {"use_label_lengths": True},
        aligned([[1, 2], [2, 2]], [5, 5], [0, 2], 0),
    ),
    (
        "_contrib_ctc_loss",
        [FRAMES, np.array([[1, 2], [2, 2]]), COUNTS, np.array([2, 1])],
        {"use_data_lengths": True, "use_label_lengths": True},
        aligned([[1, 2], [2, 2]], [2, 5], [2, 1], 0),
    ),
    ("_contrib_box_nms", [RECORDS], {}, survivors(1, 2)),
    ("_contrib_box_nms", [np.stack([RECORDS, RECORDS[::-1]])], {"id_index": 0}, [survivors(1, 3, 2)] * 2),
    ("_contrib_box_nms", [RECORDS], {"id_index": 0, "force_suppress": True, "background_id": 0}, survivors(3, 2)),
    ("_contrib_box_nms", [RECORDS], {"overlap_thresh": 0.8, "valid_thresh": 0.2}, survivors(1, 0)),
    ("_contrib_box_nms", [RECORDS], {"topk": 3, "out_format": "center"}, survivors(1, records=CENTRED)),
    (
        "_contrib_box_nms",
        [np.roll(CENTRED, -2, 1)],
        {"in_format": "center", "coord_start": 0, "score_index": 5},
        np.roll(survivors(1, 2), -2, 1),
    ),
    ("_contrib_box_iou", [RECORDS[:, 2:].reshape(2, 2, 4), RECORDS[:, 2:]], {}, OVERLAPS.reshape(2, 2, 4)),
    ("_contrib_box_iou", [CENTRED[:, 2:], CENTRED[:3, 2:]], {"format": "center"}, OVERLAPS[:, :3]),
    (
        "_contrib_ROIAlign",
        [X, np.vstack([ROIS, [-1, 0, 0, 4, 4]])],
        ROI_BINS,
        np.vstack([sampled(X, REGIONS, PICTURES, (1, 2), 0.5), np.zeros((1, 4, 1, 2))]),
    ),
    (
        "_contrib_ROIAlign",
        [X, ROIS],
        ROI_BINS | {"sample_ratio": 2, "aligned": True, "position_sensitive": True},
        sampled(X, REGIONS, PICTURES, (1, 2), 0.5, 2, True)[:, [[[0, 1]], [[2, 3]]], 0, [0, 1]],
    ),
    ("Reshape", [X], {"shape": (0, -4, 2, -1, -3)}, X.reshape(2, 2, 2, 35)),
    ("Reshape", [X], {"shape": (-1, 0), "reverse": 1}, X.reshape(-1, 7)),
    ("Reshape", [X], {"target_shape": (0, 0), "keep_highest": "true"}, X.reshape(2, -1)),
    ("reshape_like", [X, SMALL], {"lhs_end": 2, "rhs_end": 2}, X),
    ("Pooling", [X[..., :6]], FULL, pooled(X[..., :6], np.max, np.finfo("float32").min)),
    ("Pooling", [X[..., :6]], FULL | {"pool_type": "avg"}, pooled(X[..., :6], np.mean, 0)),
    ("Pooling", [X], {"global_pool": 1, "pool_type": "avg", "layout": "NHWC"}, X.mean((1, 2), keepdims=True)),
    ("Pooling", [X], {"kernel": (5, 7), "pool_type": "lp"}, np.sqrt((X * X).sum((2, 3), keepdims=True))),
    ("Convolution", [X, W], {"kernel": (1, 1), "num_filter": 3, "no_bias": 1, "layout": "NHWC"}, X @ W[:, 0, 0].T),
    (
        "Deconvolution",
        [X, np.ones((4, 1, 2, 2))],
        {"kernel": (2, 2), "stride": (2, 2), "num_filter": 4, "num_group": 4, "target_shape": (9, 12)},
        X.repeat(2, 2).repeat(2, 3)[:, :, 1:, 1:-1],
    ),
    ("_contrib_BilinearResize2D", [X], {"height": 8, "width": 4}, stretched(X, 8, 4)),
    ("_contrib_BilinearResize2D", [X], {"scale_height": 2, "scale_width": 0.5}, stretched(X, 10, 3)),
    ("_contrib_BilinearResize2D", [X, SMALL], {"mode": "like"}, stretched(X, 3, 2)),
    ("_contrib_AdaptiveAvgPooling2D", [X], {"output_size": 1}, X.mean((2, 3), keepdims=True)),
    ("UpSampling", [X, X], {"scale": 2, "sample_type": "nearest"}, np.hstack([X, X]).repeat(2, 2).repeat(2, 3)),
    ("Crop", [X, SMALL], {"offset": (1, 3)}, X[:, :, 1:4, 3:5]),
    ("Crop", [X], {"h_w": (3, 2), "center_crop": True}, X[:, :, 1:4, 2:4]),
    ("depth_to_space", [X[:, :, :1, :1]], {"block_size": 2}, X[:, :, 0, 0].reshape(2, 1, 2, 2)),
    ("space_to_depth", [X[:, :1, :2, :2]], {"block_size": 2}, X[:, 0, :2, :2].reshape(2, 4, 1, 1)),
    ("LeakyReLU", [X, np.array([0.5])], {"act_type": "prelu"}, np.maximum(X, X / 2)),
    ("LeakyReLU", [X], {"act_type": "rrelu"}, np.maximum(X, X * 0.2295)),
    ("hard_sigmoid", [X], {}, np.clip(X * 0.2 + 0.5, 0, 1)),
    ("_RDivScalar", [X], {"scalar": 2}, 2 / X),
    ("_GreaterEqualScalar", [X], {"scalar": 0.5}, X >= 0.5),
    ("broadcast_mod", [X, X[:, :1] + 9], {}, X % (X[:, :1] + 9)),
    ("round", [np.array([-2.5, 0.5, 1.4])], {}, [-3, 1, 1]),
    ("sum", [X], {}, [X.sum()]),
    ("mean", [X], {"axis": 0, "exclude": True}, X.mean((1, 2, 3))),
    ("argmax", [X], {"axis": 1}, X.argmax(1)),
    ("sort", [X], {"axis": 1, "is_ascend": False}, np.sort(X, 1)[:, ::-1]),
    ("argsort", [X], {"axis": None}, X.argsort(None)),
    ("argsort", [X], {"is_ascend": False}, X.argsort()[..., ::-1]),
    ("_linalg_potrf", [GRAM], {}, np.linalg.cholesky(GRAM)),
    ("_linalg_inverse", [GRAM[:, ::-1]], {}, np.linalg.inv(GRAM[:, ::-1])),
    ("_linalg_det", [GRAM[0, ::-1]], {}, np.linalg.det(GRAM[:1, ::-1])),
    ("topk", [X], {"k": 2, "is_ascend": True}, X.argsort()[..., :2]),
    ("take", [X, np.array([-1, 9.5])], {"axis": 1}, X[:, [0, 3]]),
    ("gather_nd", [X, np.array([[1, 0], [3, 2]])], {}, X[[1, 0], [3, 2]]),
    ("one_hot", [np.array([-1, 1])], {"depth": 2}, [[0, 0], [0, 1]]),
    ("shape_array", [X], {}, X.shape),
    ("_contrib_arange_like", [X], {"axis": 2, "start": 1}, np.arange(1, 6)),
    ("_contrib_div_sqrt_dim", [X], {}, X / 7**0.5),
    ("SequenceLast", [STEPS, COUNTS], {"use_sequence_length": True}, STEPS[[1, 4], [0, 1]]),
    (
        "softmax",
        [X[:, 0, :, 0], COUNTS],
        {"use_length": True},
        softmax(np.where(np.arange(5) < COUNTS[:, None], X[:, 0, :, 0], -np.inf)),
    ),
    ("_contrib_interleaved_matmul_selfatt_qk", [STEPS], {"heads": 1}, QKV[0] @ QKV[1].swapaxes(1, 2) / 2**0.5),
    (
        "_contrib_interleaved_matmul_selfatt_valatt",
        [STEPS, X[:, 0, :, :5]],
        {"heads": 1},
        (X[:, 0, :, :5] @ QKV[2]).swapaxes(0, 1),
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "expected"), CASES, ids=[case[0] for case in CASES])
def test_operator_matches_numpy(tmp_path, monkeypatch, op, inputs, attrs, expected):
    monkeypatch.setenv("FEI_KERNELS", "0")
    model, feed = Model(), {f"x{i}": x for i, x in enumerate(inputs)}
    model.add(op, *feed, **attrs)
    net = model.load(tmp_path)
    module = fei.Module(net.outputs, data={name: x.shape for name, x in feed.items()})
    for (found,) in run(net, feed), run_export(module, tmp_path, feed):
        assert found.shape == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_ctc_trains_under_make_loss(tmp_path, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    model, w, label = Model(), X[0, 0, :3, :3], np.array([[1, 2], [2, 0]])
    scores = model.add("FullyConnected", "data", "w", num_hidden=3, no_bias=True, flatten=False)
    model.add("MakeLoss", model.add("CTCLoss", model.add("SwapAxis", scores, dim1=0, dim2=1), "label"))
    net, batch = model.load(tmp_path, {"w": w}), {"data": FRAMES.swapaxes(0, 1), "label": label}
    module = fei.Module(net.outputs, net.loss, data={"data": (None, 5, 3)}, labels=net.labels, params=net.params)
    first, second = (module.train_step(batch, fei.optim.SGD(0.1))["loss"] for _ in range(2))
    assert first == pytest.approx(by_enumeration(batch["data"] @ w.T, label, [5, 5], [2, 1], 0).mean(), rel=1e-5)
    assert second < first


def test_elemwise_operators_do_not_broadcast(tmp_path):
    model = Model()
    model.add("elemwise_add", "a", "b")
    with pytest.raises(fei.errors.ShapeNotAgree, match="does not broadcast"):
        model.load(tmp_path).outputs.infer_shape(a=(2, 3), b=(1, 3))

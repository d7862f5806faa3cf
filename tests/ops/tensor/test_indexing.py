"""Indexing against NumPy on random keys, at unknown lengths, and with bad ids."""

import itertools

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BadInput, UnknownShape
from fei.graph.core import walk
from fei.graph.graph import Graph
from fei.graph.onnx.emitter import Emitter
from fei.graph.shape_inference import trace
from fei.graph.tracer import Tracer, keep_onnx_ops
from tests.ops.rows.indexing import updated


def run(outputs, threads=1, **data):
    shapes = {name: np.shape(x) for name, x in data.items()}
    executor = fei.bind(sym.group(outputs), data=shapes, threads=threads, seed=0)
    return executor.forward(data)


def random_item(rng, shape):
    size, choice = shape[0], rng.integers(8)
    if choice < 3:
        start, stop = (None if rng.random() < 0.5 else int(rng.integers(-size - 2, size + 3)) for _ in range(2))
        return slice(start, stop, int(rng.choice([1, 1, 2, 3, -1, -2])))
    if choice == 3:
        return int(rng.integers(-size, size))
    if choice == 4:
        return [None, None, Ellipsis, Ellipsis, True][rng.integers(5)]
    if choice == 5:
        return rng.random(shape[: rng.integers(1, 3)]) < 0.6
    return rng.integers(-size, size, [(), (1,), (3,), (3,), (2, 1)][rng.integers(5)])


def random_key(rng, x):
    """A key that NumPy accepts."""
    while True:
        key = tuple(random_item(rng, x.shape[min(axis, x.ndim - 1) :]) for axis in range(rng.integers(1, x.ndim + 2)))
        try:
            if x[key].size or all(not isinstance(item, np.ndarray) for item in key):
                return key
        except IndexError:
            pass


@pytest.mark.parametrize("seed", range(3))
def test_random_keys_match_numpy_with_their_gradients(seed, path):
    rng = np.random.default_rng([seed, path == "plain"])
    # Small integers make every sum exact.
    x, cotangent = rng.integers(-9, 9, (2, 3, 4, 2, 5)).astype("float32")
    symbol, data, outputs, expected = sym.variable("x"), {"x": x}, {}, {}
    for case in range(8 if path == "plain" else 3):
        key = random_key(rng, x)
        items = list(key)
        for i, item in enumerate(key):
            if isinstance(item, np.ndarray) and item.dtype != bool and rng.random() < 0.5:
                data[f"i{case}_{i}"], items[i] = item, sym.variable(f"i{case}_{i}")
        values = rng.integers(1, 99, x[key].shape).astype("float32")
        v, items = sym.identity(values) + 0 * symbol.sum(), tuple(items)
        writers = updated(np.full(x.shape, -1), key, np.arange(values.size).reshape(values.shape), "set")
        wins = np.isin(np.arange(values.size), writers).reshape(values.shape)
        read, changed, added = symbol[items], symbol.at[items].set(v), symbol.at[items].add(v)
        pairs = {
            "read": (read, x[key]),
            "set": (changed, updated(x, key, values, "set")),
            "add": (added, updated(x, key, values, "add")),
            "read by x": (sym.grad((read * values).sum(), {"g": symbol})["g"], updated(0 * x, key, values, "add")),
            "set by x": (sym.grad((changed * cotangent).sum(), {"g": symbol})["g"], updated(cotangent, key, 0, "set")),
            "set by v": (sym.grad((changed * cotangent).sum(), {"g": v})["g"], cotangent[key] * wins),
            "add by v": (sym.grad((added * cotangent).sum(), {"g": v})["g"], cotangent[key]),
        }
        for what, (output, array) in pairs.items():
            outputs[f"{case} {what}"], expected[f"{case} {what}"] = output, (array, key)
    for name, actual in run(outputs, **data).items():
        array, key = expected[name]
        np.testing.assert_array_equal(actual, np.asarray(array, "float32"), f"{name} at {key}", strict=True)


def with_open_lengths(outputs, shapes):
    """A function that runs a graph as an export does: on plain ONNX, with no checks and with unknown lengths."""
    import onnxruntime

    tracer, onnx = Tracer(), Emitter()
    traced = trace(Graph(outputs), outputs, tracer, shapes)
    assert not tracer.checks
    lowered = Tracer(keep_onnx_ops).retrace(traced[output] for output in outputs)
    roots = [lowered[traced[output]] for output in outputs]
    for node in walk(roots):
        onnx.emit(node)
    model = onnx.model({onnx.node("Identity", root): root.type for root in roots})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda **data: session.run(None, {name: data[symbol.node.op.name] for name, symbol in onnx.inputs.items()})


def test_slices_are_right_at_any_length():
    ends = (None, 2, -3)
    keys = [np.s_[:, a:b:step] for a, b, step in itertools.product(ends, ends, (1, 2, -1, -2))]
    keys += [
        np.s_[:, 1:],
        np.s_[:, :-1],
        np.s_[:, -1],
        np.s_[:, -(2**63) : 2**63 - 1],
        np.s_[[-1, 0], [0, -1]],
        np.s_[:, [-1, -1]],
    ]
    x = sym.variable("x")
    outputs = [y for key in keys for y in (x[key], x.at[key].add(x[key]))]
    compute = with_open_lengths(outputs, {"x": (None, None)})
    for size in (1, 2, 3, 6):
        array = np.arange(1, 2 * size + 1, dtype="float32").reshape(2, size)
        actual = iter(compute(x=array))
        for key in keys:
            for expected in (array[key], updated(array, key, array[key], "add")):
                np.testing.assert_array_equal(next(actual), expected, f"{key} of {size}", strict=True)


def test_other_operators_are_right_at_any_length():
    def build(m, x, table, ids):
        size = m.size(x, 1)
        return [
            table[:size],
            table[size - 3 :],
            x[:, 1:][:, 1:],
            m.arange(2, size),
            m.take_along_axis(x, ids, 1),
            m.roll(x, 2, 1),
            m.tile(x, (2, 2)),
            m.repeat(x, size, 0),
            m.tril(x),
            m.einsum("ij,ik->jk", x, x),
            *m.split(x, [2], 1),
            *(m.pad(x, (1, 3), mode) for mode in ("constant", "edge", "reflect", "wrap")),
        ]

    outputs = build(sym, *map(sym.variable, ("x", "table", "ids")))
    compute = with_open_lengths(outputs, {"x": (None, None), "table": (4,), "ids": (None, 2)})
    for size in (1, 2, 5):
        x = np.arange(1, 3 * size + 1, dtype="float32").reshape(3, size)
        data = {"x": x, "table": np.arange(4, dtype="float32"), "ids": np.array([[0, -1]] * 3)}
        for actual, expected in zip(compute(**data), build(np, *data.values()), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_shapes_stay_known_beside_unknown_lengths():
    x = sym.variable("x", shape=(None, None, 6))
    assert (x[:, 1:] - x[:, :-1]).reshape(sym.size(x, 0), -1, 3).shape[1] == 2 * x.shape[1] - 2
    assert x[:, -1].shape[1:] == (6,)
    assert len(sym.unstack(x[..., ::2], -1)) == 3
    for unknown in (x, sym.variable("y")):
        with pytest.raises(UnknownShape, match="count="):
            sym.unstack(unknown)


def test_an_embedding_starts_as_standard_normal():
    weight = run({"y": sym.embedding(sym.variable("ids"), 100, 50)}, ids=np.arange(100))["y"]
    np.testing.assert_allclose([weight.mean(), weight.std()], [0, 1], atol=0.05)


def test_repeated_ids_add_up_on_several_threads(path):
    ids = np.random.default_rng(0).integers(0, 3, 20_000)
    table, symbol = sym.variable("table"), sym.variable("ids")
    rows = sym.embedding(symbol, 4, 16, weight=table)
    elements = sym.take_along_axis(table, symbol[:, None], 0)
    outputs = {k: sym.grad(y.sum(), {"g": table})["g"] for k, y in (("rows", rows), ("elements", elements))}
    for actual in run(outputs, threads=4, table=np.ones((4, 16)), ids=ids).values():
        np.testing.assert_array_equal(actual, np.bincount(ids, minlength=4)[:, None].repeat(16, 1))


@pytest.mark.parametrize(
    ("look_up", "bad"),
    [
        (lambda ids: sym.embedding(ids, 5, 2), (5, -1, 1.5, np.nan, np.inf)),
        (lambda ids: sym.one_hot(ids, 5), (5, -1, 0.25)),
        (lambda ids: sym.take(np.arange(5.0), ids), (5, -6, -0.5)),
        (lambda ids: sym.zeros((2, 5)).at[0, ids].set(1), (5, -6)),
    ],
)
def test_a_bad_id_is_named_and_floats_are_ids_too(look_up, bad):
    executor = fei.bind(sym.identity(look_up(sym.variable("ids")), name="y"), data={"ids": (2,)})
    for value in bad:
        with pytest.raises(BadInput, match=f" {value} is not a whole number"):
            executor.forward({"ids": [1, value]})
    np.testing.assert_array_equal(*(executor.forward({"ids": ids})["y"] for ids in ([4, 0], [4.0, 0.0])))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x[x > 0], "sym.where"),
        (lambda x: x[~(x > 0)], "sym.where"),
        (lambda x: x[2], "index 2 is out of range"),
        (lambda x: x[:, [0, 3]], "index 3 is not"),
        (lambda x: x[0, 0, 0], "has 2 axes"),
        (lambda x: x[1.5], "must hold integers"),
        (lambda x: x[::0], "cannot be 0"),
        (lambda x: x[..., ...], "one ellipsis"),
        (lambda x: x[[True, False, True]], "mask would need"),
        (lambda x: x[[0, 1], [0, 1, 2]], "do not broadcast"),
        (lambda x: x[: x.sum().astype("int64")], "batch's values"),
        (lambda x: x.at[0].set([1, 2]), r"do not broadcast to \(3,\)"),
        (lambda x: sym.squeeze(x, 0), "only 1"),
        (lambda x: sym.split(x, 2, 1)[0], "equal parts"),
        (lambda x: sym.unstack(x, count=3)[0], "3 parts"),
        (lambda x: sym.pad(x, 1, "mirror"), "mode must be"),
        (lambda x: sym.einsum("ij,jk", x, x), "j has the lengths 3 and 2"),
        (lambda x: sym.einsum("ij->k", x), "letter k"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(fei.FeiError, match=message):
        run({"y": build(sym.variable("x"))}, x=np.ones((2, 3)))


def test_einsum_matches_numpy_on_random_subscripts(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    rng, sizes = np.random.default_rng(0), {"a": 2, "b": 3, "C": 4, "d": 1}
    data, outputs, expected = {}, {}, {}
    for case in range(40):
        texts = ["".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 5))]
        arrays = [rng.integers(-3, 4, [*(2, 1)[rng.integers(3) :], *map(sizes.get, text)]) for text in texts]
        kept = "".join(
            letter for letter in rng.permutation(list(sizes)) if letter in "".join(texts) and rng.random() < 0.5
        )
        subscripts = ",".join(f"...{text}" for text in texts) + (f"->{kept}..." if case % 3 else "")
        named = {f"x{case}_{i}": array for i, array in enumerate(arrays)}
        data |= named
        outputs[f"y{case}"] = sym.einsum(subscripts, *map(sym.variable, named))
        expected[f"y{case}"] = np.einsum(subscripts, *arrays).astype("float32")
    for name, actual in run(outputs, **data).items():
        np.testing.assert_array_equal(actual, expected[name], strict=True)

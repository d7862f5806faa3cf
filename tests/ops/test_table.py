"""Every operator's values, first and second derivatives and saved form, in both precisions and on both paths."""

import functools
import importlib
import zlib
from pathlib import Path

import numpy as np
import pytest

import fei
from fei import sym
from fei.graph.core import OPS, walk

FAMILIES = sorted(path.stem for path in (Path(__file__).parent / "rows").glob("*.py"))
ALL_ROWS = [row for family in FAMILIES for row in importlib.import_module(f"tests.ops.rows.{family}").ROWS]
ROWS = {row.name: row for row in ALL_ROWS}


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def relative_error(actual, expected):
    """The largest error, over the larger of 1 and the largest value."""
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max(initial=0) / np.abs(expected).max(initial=1)


class Case:
    """A row with its data. Its derivatives are those of sum(cotangent * (y + y * y / 2)), which is never linear."""

    def __init__(self, row):
        self.row = row
        rng = np.random.default_rng(zlib.crc32(row.name.encode()))
        makers = {f"x{i}": maker for i, maker in enumerate(row.inputs)} | (row.params or {})
        arrays = {name: np.asarray(maker(rng) if callable(maker) else maker) for name, maker in makers.items()}
        # Exactly representable in float32, so that both precisions see the same inputs.
        self.arrays = {
            k: x.astype("float32").astype("float64") if x.dtype.kind == "f" else x for k, x in arrays.items()
        }
        self.floats = [name for name, x in self.arrays.items() if x.dtype.kind == "f"]
        self.expected = self.reference(self.arrays)
        self.cotangents = [rng.standard_normal(y.shape) for y in self.expected]
        self.directions = [{k: rng.standard_normal(self.arrays[k].shape) for k in self.floats} for _ in range(3)]
        self.order = row.derivatives if self.floats and any(y.dtype.kind == "f" for y in self.expected) else 0

    def reference(self, arrays):
        return [np.asarray(y) for y in as_list(self.row.reference(*arrays.values()))]

    def scalar(self, outputs):
        triples = zip(self.cotangents, outputs, self.expected, strict=True)
        return sum(
            (cotangent * (y + y * y / 2)).sum() for cotangent, y, expected in triples if expected.dtype.kind == "f"
        )

    def perturbed(self, direction, step):
        return self.arrays | {name: self.arrays[name] + step * delta for name, delta in direction.items()}

    def graph(self, dtype):
        names = [f"x{i}" for i in range(len(self.row.inputs))]
        inputs = [sym.variable(k, dtype=dtype if k in self.floats else self.arrays[k].dtype) for k in names]
        ys = as_list(self.row.build(*inputs))
        outputs = {f"y{i}": y for i, y in enumerate(ys)}
        if self.order:
            variables = dict(sym.group(outputs).get_internals()) | dict(zip(names, inputs, strict=True))
            wrt = {name: variables[name] for name in self.floats}
            first = sym.grad(self.scalar(ys), wrt)
            outputs |= {f"first {name}": gradient for name, gradient in first.items()}
        if self.order > 1:
            slope = sum((first[name] * delta).sum() for name, delta in self.directions[0].items())
            outputs |= {f"second {name}": gradient for name, gradient in sym.grad(slope, wrt).items()}
        return sym.group(outputs)

    def run(self, graph, arrays=None):
        arrays = arrays or self.arrays
        data = {name: arrays[name] for name in graph.list_arguments() if name not in self.floats}
        params = {name: arrays[name] for name in self.floats}
        executor = fei.bind(graph, data={name: x.shape for name, x in data.items()}, params=params, threads=1)
        return executor.forward(data, train=self.row.train)

    @functools.cached_property
    def exact(self):
        return self.run(self.graph("float64"))

    def check_values(self, outputs, dtype, tolerance):
        for i, expected in enumerate(self.expected):
            actual = outputs[f"y{i}"]
            assert actual.shape == expected.shape
            if expected.dtype.kind == "f":
                assert actual.dtype == dtype or not self.floats
                assert relative_error(actual, expected) < (tolerance if actual.dtype == dtype else 1e-5)
            else:
                assert actual.dtype.kind == expected.dtype.kind
                np.testing.assert_array_equal(actual, expected)


@functools.cache
def case(name):
    return Case(ROWS[name])


@pytest.mark.parametrize("name", ROWS)
def test_float64_matches_numpy_and_finite_differences(name, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    c, step = case(name), 1e-6
    c.check_values(c.exact, "float64", 1e-12)
    for direction in c.directions if c.order else ():
        ahead, behind = (c.scalar(c.reference(c.perturbed(direction, h))) for h in (step, -step))
        terms = np.concatenate([(c.exact[f"first {k}"] * delta).ravel() for k, delta in direction.items()])
        assert abs(terms.sum() - (ahead - behind) / (2 * step)) < 1e-6 * max(1, np.linalg.norm(terms))
    if c.order > 1:
        ahead, behind = (c.run(c.graph("float64"), c.perturbed(c.directions[0], h)) for h in (step, -step))
        for k in c.floats:
            numeric = (ahead[f"first {k}"] - behind[f"first {k}"]) / (2 * step)
            assert relative_error(c.exact[f"second {k}"], numeric) < 1e-6


@pytest.mark.parametrize("name", ROWS)
def test_float32_matches_after_a_round_trip(name, path):
    c = case(name)
    graph = c.graph("float32")
    text = graph.to_json()
    loaded = sym.from_json(text)
    assert loaded.to_json() == text
    outputs = c.run(loaded)
    c.check_values(outputs, "float32", 1e-5)
    for key in outputs.keys() - {f"y{i}" for i in range(len(c.expected))}:
        assert outputs[key].dtype == "float32"
        assert relative_error(outputs[key], c.exact[key]) < 5e-5, key

    shapes = graph.infer_shape({k: x.shape for k, x in c.arrays.items() if k in graph.list_arguments()})
    assert shapes.outputs == {key: array.shape for key, array in outputs.items()}


def test_every_operator_has_a_row():
    assert len(ROWS) == len(ALL_ROWS), "two rows have the same name"
    used = {node.op.kind for name in ROWS for node in walk(case(name).graph("float32").values())}
    built_in = {kind for kind, op in OPS.items() if op.__module__.startswith("fei.")}
    assert built_in - used == set()

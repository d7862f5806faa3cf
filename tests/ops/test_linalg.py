"""`solve`, `cholesky` and `slogdet`, beyond their rows in the table: accuracy, failures, sizes and export."""

import numpy as np
import onnx
import onnxruntime
import pytest

import fei
from fei import sym
from fei.backend.cpu import step
from fei.errors import ShapeError

SINGULAR = [[[0, 0], [0, 0]], [[1, 2], [2, 4]], [[3, 3], [1, 1]], [[0, 1], [0, 2]]]


def everything(m, a, b):
    sign, logabsdet = m.slogdet(a)
    return {"x": m.solve(a, b), "sign": sign, "log": logabsdet, "lower": m.cholesky(a @ a.transpose((0, 2, 1)))}


def assert_like_numpy(actual, a, b, tolerance):
    for name, expected in everything(np.linalg, a.astype(float), b.astype(float)).items():
        np.testing.assert_allclose(actual[name], expected, atol=tolerance * np.abs(expected).max(), err_msg=name)


def system(batch, n, dtype):
    rng = np.random.default_rng(n)
    a = np.linalg.qr(rng.standard_normal((batch, n, n)))[0] * rng.uniform(1, 3, (batch, 1, n))
    return a.astype(dtype), rng.standard_normal((batch, n, 2)).astype(dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-13)])
def test_one_step_serves_matrices_of_several_sizes(dtype, tolerance, monkeypatch):
    sessions, original = [], step.open_session
    monkeypatch.setenv("FEI_KERNELS", "1")
    monkeypatch.setattr(step, "open_session", lambda *arguments: sessions.append(1) or original(*arguments))
    outputs = everything(sym, sym.variable("a", dtype=dtype), sym.variable("b", dtype=dtype))
    executor = fei.bind(outputs, data={"a": (None, None, None), "b": (None, None, 2)})
    for batch, n in (5, 17), (9, 60), (6, 33):
        a, b = system(batch, n, dtype)
        assert_like_numpy(executor.forward({"a": a, "b": b}), a, b, tolerance)
    assert len(sessions) == 1


def test_an_export_is_standard_onnx_whose_size_does_not_depend_on_the_matrices(tmp_path):
    counts, file = set(), str(tmp_path / "model.onnx")
    for n in 3, 40:
        a, b = system(2, n, "float32")
        outputs = everything(sym, sym.variable("a"), sym.variable("b"))
        fei.Module(outputs, data={"a": (None, n, n), "b": (None, n, 2)}).export_onnx(file)
        onnx.checker.check_model(model := onnx.load(file), full_check=True)
        assert [opset.domain for opset in model.opset_import] == [""]
        counts.add(sum(node.op_type != "Constant" for node in model.graph.node))
        results = onnxruntime.InferenceSession(file).run(list(outputs), {"a": a, "b": b})
        assert_like_numpy(dict(zip(outputs, results, strict=True)), a, b, 2e-5)
    assert len(counts) == 1


def test_a_tiny_leading_element_is_not_a_pivot_and_a_single_element_is_a_matrix(path):
    solve = fei.evaluate(sym.solve)
    np.testing.assert_allclose(solve(np.array([[1e-20, 1], [1, 1]]), np.array([1.0, 2.0])), [1, 1], rtol=1e-15)
    assert solve(np.array([[4.0]]), np.array([2.0])) == [0.5]


def test_a_singular_matrix_fails_to_solve_and_has_the_determinant_0(path):
    solve, matrices = fei.evaluate(sym.solve), np.array([*SINGULAR, [[1, 1], [1, 1 + 2**-23]]], "float32")
    for a in matrices[:-1]:
        with pytest.raises(fei.FeiError, match=r"the matrix is singular: its column [01] "):
            solve(np.stack([matrices[-1], a]), np.ones(2, "float32"))
    sign, logabsdet = fei.evaluate(sym.slogdet)(matrices)
    assert sign.tolist() == [0, 0, 0, 0, 1]
    np.testing.assert_allclose(logabsdet, [*[-np.inf] * 4, -23 * np.log(2)], rtol=1e-6)


def test_cholesky_reads_the_lower_triangle_and_needs_it_positive_definite(path):
    cholesky = fei.evaluate(sym.cholesky)
    assert cholesky(np.array([[4, np.nan], [2, 10]])).tolist() == [[2, 0], [1, 3]]
    for order, a in (1, [[-1, 0], [0, 1]]), (2, [[1, 2], [2, 1]]), (2, [[1, 1], [1, 1]]):
        with pytest.raises(fei.FeiError, match=f"not positive definite: its leading minor of order {order} "):
            cholesky(np.array(a, float))


def test_third_derivatives_match_their_formulas(monkeypatch):
    def third(y, t):
        return sym.grad(sym.grad(sym.grad(y, t), t), t)

    def derivatives(t):
        a = matrix + t * np.eye(2)
        logs = sym.slogdet(a)[1], 2 * sym.log(sym.cholesky(a)[[0, 1], [0, 1]]).sum()
        return [third(y, t) for y in (*logs, (sym.solve(a, np.eye(2)) * np.eye(2)).sum())]

    monkeypatch.setenv("FEI_KERNELS", "0")
    matrix = np.array([[2.0, 1.0], [1.0, 3.0]])
    roots = np.linalg.eigvalsh(matrix) + 0.5
    expected = [(2 / roots**3).sum(), (2 / roots**3).sum(), (-6 / roots**4).sum()]
    np.testing.assert_allclose(fei.evaluate(derivatives)(0.5), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [((2, 3), (2,), "square"), ((3,), (3,), "square"), ((3, 3), (2, 3), "3 rows, but"), ((3, 3), (), "scalar")],
)
def test_shapes_that_do_not_fit_are_named(a, b, message):
    with pytest.raises(ShapeError, match=message):
        fei.evaluate(sym.solve)(np.ones(a), np.ones(b))

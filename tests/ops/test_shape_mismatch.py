"""Operators and converters on mismatched shapes: each case is refused with a FeiError, or is computed right.

A case takes inputs that fit, and changes the shape of one. Both paths must refuse it, or else agree in values and
gradients, with each other and with ONNX Runtime where that takes the node. `.ci/sanitize` runs this too.
FEI_EXAMPLES=1000 tries every change of every input on both paths.
"""

import contextlib
import os
import zlib
from unittest import mock

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import NoGradient
from tests.ops import valid_inputs

EXAMPLES = int(os.environ.get("FEI_EXAMPLES", "8"))
FAMILIES = {
    "row": valid_inputs.row_subjects(),
    "onnx": valid_inputs.onnx_subjects(),
    "mxnet": valid_inputs.mxnet_subjects(),
}
SUBJECTS = {f"{family} {name}": subject for family, subjects in FAMILIES.items() for name, subject in subjects.items()}


def other_shapes(shape):
    """One axis is cut to 1, shortened, lengthened, dropped or added, or the axes are reversed, or there are none."""
    shapes = [(), shape[::-1], (1, *shape), (2, *shape), (*shape, 1), (*shape, 2)]
    for axis, size in enumerate(shape):
        shapes += [(*shape[:axis], *new, *shape[axis + 1 :]) for new in ((1,), (size - 1,), (size + 1,), ())]
    return [new for new in dict.fromkeys(shapes) if new != shape and 0 not in new]


def run(subject, arrays, gradients):
    outputs = subject.build(arrays)
    internals = sym.group(outputs).get_internals()
    variables = {name: x for name, x in internals.items() if name in arrays and x.node.op.kind == "variable"}
    if gradients and (wrt := {name: x for name, x in variables.items() if arrays[name].dtype.kind == "f"}):
        total = sum(sym.square(sym.cast(y, "float32")).sum() for y in outputs.values())
        outputs |= {f"grad {name}": gradient for name, gradient in sym.grad(total, wrt).items()}
    executor = fei.bind(outputs, data={name: arrays[name].shape for name in variables}, threads=1)
    return executor.forward({name: arrays[name] for name in variables}, train=subject.train)


def outcome(subject, arrays, kernels):
    """The outputs by name, with the gradients if there are any, or else the error."""
    with mock.patch.dict(os.environ, FEI_KERNELS=kernels):
        try:
            with contextlib.suppress(NoGradient):
                return run(subject, arrays, gradients=True)
            return run(subject, arrays, gradients=False)
        except fei.FeiError as error:
            return error


def assert_close(actual, expected):
    for name, array in expected.items():
        scale = np.abs(array[np.isfinite(array)].astype(float)).max(initial=1)
        assert actual[name].shape == array.shape
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=1e-4 * scale, err_msg=name)


def check(subject, arrays, always_tuned):
    """Compiling takes most of the time, so of the cases that plain ONNX computes only some need to run tuned."""
    plain = outcome(subject, arrays, "0")
    if isinstance(plain, fei.FeiError):
        tuned = outcome(subject, arrays, "1")
        assert isinstance(tuned, fei.FeiError), f"only the plain path refuses it: {plain}"
        assert "the kernel" not in tuned.message and "a loop over" not in tuned.message, "a shape rule is missing"
        return
    assert_close(plain, subject.reference(arrays) or {})
    if always_tuned:
        tuned = outcome(subject, arrays, "1")
        assert isinstance(tuned, dict), f"only the tuned path refuses it: {tuned}"
        assert_close(tuned, plain)


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_changed_shape_is_refused_or_computed_right(name, monkeypatch):
    subject, rng = SUBJECTS[name], np.random.default_rng(zlib.crc32(name.encode()))
    if not name.startswith("row"):  # the table checks its own
        monkeypatch.setenv("FEI_KERNELS", "0")
        assert run(subject, subject.arrays, gradients=False), "inputs that are refused as they are would test nothing"
    for key, array in subject.arrays.items():
        shapes = other_shapes(array.shape)
        for i in rng.permutation(len(shapes))[: max(1, EXAMPLES // 8)]:
            print(f"{key} has the shape {shapes[i]}")
            share = EXAMPLES / (32 if len(subject.arrays) > 1 else 100)
            check(subject, subject.arrays | {key: np.resize(array, shapes[i])}, rng.random() < share)


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [
        ("onnx LSTM", "x3", (2, 1)),  # a bias too short to split, which kernels would read as if it were repeated
        ("onnx RotaryEmbedding", "x1", (4, 1)),  # likewise for a slice
        ("onnx LSTM", "x5", (2, 2, 3)),  # a first state with too few rows
        ("onnx LSTM", "x1", (2, 1, 2)),
    ],
)
def test_a_shape_rule_names_the_layer(path, name, key, shape):
    subject = next(subject for known, subject in SUBJECTS.items() if known.startswith(name))
    with pytest.raises(fei.FeiError, match="cannot compute"):
        run(subject, subject.arrays | {key: np.resize(subject.arrays[key], shape)}, gradients=False)

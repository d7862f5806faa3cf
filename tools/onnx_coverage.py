"""Run ONNX's own node tests through fei.

    python tools/onnx_coverage.py                 all of them
    python tools/onnx_coverage.py slice pad -v    those with one of these words in their name, with each refusal
    python tools/onnx_coverage.py --write         all of them, and rewrite docs/onnx-operators.md

A case passes, is refused with a FeiError, or is WRONG: a wrong result or any other exception. One WRONG exits with 1.
"""

import argparse
import importlib
import os
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.case.test_case import TestCase

import fei
from fei.formats.from_onnx.converters.control_flow import CONTROL
from fei.formats.from_onnx.converters.registry import CONVERTERS
from fei.formats.from_onnx.reader.schemas import has_body

PAGE = Path(__file__).parents[1] / "docs" / "onnx-operators.md"
PASS, REFUSED, WRONG = "pass", "refused", "WRONG"
# fei computes these in float32, so the expected values hold rounding errors that its own do not.
HALVES = {"float16": 4e-3, "bfloat16": 3e-2}
# fei holds these in whole bytes.
PACKED = {"int4": np.int8, "int2": np.int8, "uint4": np.uint8, "uint2": np.uint8}
# fei holds these in float32, with exactly their values.
NARROW_FLOATS = ("float8_", "float6_", "float4_")
# ONNX Runtime gives the expected values for these, whose own are wrong. NOTES says why.
MISTAKEN = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
# Their expected values are NumPy's random numbers, so only shapes and dtypes can be compared.
RANDOM = ("test_bernoulli", "test_training_dropout", "test_random")


def collect(modules: Collection[str] = ()) -> list[TestCase]:
    """The node tests. ONNX computes them when their module is imported, so naming some modules saves time."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if not modules:
            node_cases.collect_testcases()
        for name in modules:
            importlib.import_module(f"{node_cases.__name__}.{name}")
    return sorted(node_cases._NodeTestCases, key=lambda case: case.name)


def as_array(value: Any) -> Any:
    """A tensor as an array. A sequence or a missing value stays as it is."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def widened(array: Any) -> Any:
    """Narrow floats as float32, and packed integers as bytes."""
    if not isinstance(array, np.ndarray):
        return array
    return array.astype(
        np.float32
        if array.dtype.name.startswith((*HALVES, *NARROW_FLOATS))
        else PACKED.get(array.dtype.name, array.dtype)
    )


def run(model: onnx.ModelProto, inputs: dict[str, Any], stored: list[str], train: bool) -> list[np.ndarray]:
    """The outputs of a model in which the `stored` inputs are constant initializers."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.initializer.extend(numpy_helper.from_array(inputs[name], name) for name in stored)
    net = fei.load_onnx(model, constants=stored)
    feed = {name: widened(inputs[name]) for name in net.inputs}
    shapes = {name: array.shape for name, array in feed.items()}
    executor = fei.bind(dict(net.outputs), data=shapes, params=net.params, freeze_statistics=False)
    results = executor.forward(feed, train=train)
    return [np.asarray(results[output.name]) for output in model.graph.output]


def compare(case: TestCase, actual: np.ndarray, expected: np.ndarray, rounding: float) -> None:
    """Raise unless shape, dtype and values agree."""
    is_exact, expected = expected.dtype.name.startswith(NARROW_FLOATS), widened(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(f"{actual.dtype} {actual.shape}, expected {expected.dtype} {expected.shape}")
    if case.name.startswith(RANDOM) and "zero_ratio" not in case.name:
        return
    if is_exact or expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, max(case.rtol, rounding), case.atol + scale * max(1e-6, rounding))


def attempt(case: TestCase, inputs: dict[str, Any], expected: list[Any], stored: list[str]) -> tuple[str, str]:
    """The verdict on one way to run a case, and the reason."""
    arrays = [x for x in (*inputs.values(), *expected) if isinstance(x, np.ndarray)]
    rounding = max((HALVES.get(array.dtype.name, 0) for array in arrays), default=0)
    try:
        for actual, wanted in zip(run(case.model, inputs, stored, "training" in case.name), expected, strict=True):
            compare(case, actual, wanted, rounding)
    except fei.FeiError as error:
        return REFUSED, " ".join(str(error).split())
    except Exception as error:
        return WRONG, f"{type(error).__name__} with {stored} stored: {' '.join(str(error).split())}"
    return PASS, ""


def judge(case: TestCase) -> tuple[str, str]:
    """Run with all inputs fed, then if refused with attribute-like inputs stored, and last with all inputs stored."""
    given, expected = ([as_array(value) for value in values] for values in case.data_sets[0])
    inputs = dict(zip((value.name for value in case.model.graph.input), given, strict=True))
    if case.name in MISTAKEN:
        expected = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, inputs)
    tensors = [name for name, array in inputs.items() if isinstance(array, np.ndarray)]
    settings = [name for name in tensors[1:] if inputs[name].dtype.kind in "iub" or inputs[name].ndim < 2]
    verdicts = [attempt(case, inputs, expected, [])]
    if verdicts[0][0] == REFUSED and settings:
        verdicts.append(attempt(case, inputs, expected, settings))
    if tensors:
        verdicts.append(attempt(case, inputs, expected, tensors))
    return min(reversed(verdicts), key=lambda verdict: (WRONG, PASS, REFUSED).index(verdict[0]))


def operator_of(case: TestCase) -> str | None:
    """The operator that a case is about. A case that decomposes a function into others has none."""
    nodes = case.model.graph.node
    if len(nodes) > 1 or "_expanded" in case.name:
        return None
    return f"{nodes[0].domain}.{nodes[0].op_type}".lstrip(".")


def page(verdicts: list[tuple[TestCase, str]]) -> Iterator[str]:
    """The paragraphs of the manual's page."""
    totals = Counter(verdict for _, verdict in verdicts)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case, verdict in verdicts:
        if name := operator_of(case):
            counts[name][verdict] += 1

    def listed(names: Collection[str]) -> str:
        tallies = {name: f"\0({tally[PASS]}/{tally.total()})" for name, tally in counts.items()}
        return textwrap.fill(", ".join(name + tallies.get(name, "") for name in sorted(names)), 120).replace("\0", " ")

    converted = {*CONVERTERS, *CONTROL}
    passing = {name for name in counts.keys() - converted if counts[name][PASS]}
    bodies = {
        f"{schema.domain}.{schema.name}".lstrip(".") for schema in onnx.defs.get_all_schemas() if has_body(schema)
    }
    defined = passing & bodies
    yield "# ONNX operators"
    yield INTRODUCTION.format(
        onnx=onnx.__version__, total=len(verdicts), **{key: totals[key] for key in (PASS, REFUSED, WRONG)}
    )
    yield "## Converted, with gradients"
    yield "These become fei's own operators. Gradients flow through float inputs, except ones that act as attributes."
    yield "The classifiers and regressors of `ai.onnx.ml` are the exception: ONNX Runtime runs them, with no gradient."
    yield "The same holds for `RoiAlign` in the mode `max`."
    yield listed(converted)
    yield "## Run by their ONNX definition"
    yield "The standard defines these by other operators, so they have gradients wherever those do."
    yield listed(defined)
    yield "## Pass-through, forward only"
    yield "ONNX Runtime runs these unchanged, with no gradient."
    yield listed(passing - defined)
    yield "## Refused in every test"
    yield listed(counts.keys() - converted - passing)
    if wrong := [f"`{case.name}`" for case, verdict in verdicts if verdict == WRONG]:
        yield "## Wrong"
        yield textwrap.fill(", ".join(wrong), 120, break_on_hyphens=False)
    yield NOTES


INTRODUCTION = """\
What `fei.load_onnx` reads. Of the {total} node tests in onnx {onnx}, {pass} pass,
{refused} are refused with a `FeiError`, and {WRONG} give a wrong result or another exception.
The numbers after an operator are its passing tests and its total.

`python tools/onnx_coverage.py --write` writes this page, and `python tools/onnx_coverage.py -v slice` gives the reason
for each refusal among the tests with "slice" in their name."""

NOTES = """\
## Limits

- A shape must follow from constants and from the shapes of inputs. `NonZero` and `Compress` need such values too.
- float16 and bfloat16 are computed in float32. Narrower floats are held in float32, and 4-bit and 2-bit integers in
  8-bit ones, also as a model's inputs and outputs. `Cast` and `QuantizeLinear` round to their values, with a
  straight-through gradient for floats. A float outside such an integer's range is cast to 0, as in ONNX's reference.
- Text and complex numbers are refused.
- A model's inputs and outputs must be tensors, not sequences or optionals.
- The random operators follow fei's seed, not their `seed` attribute.
- `Squeeze` without axes keeps an axis of symbolic size, so an export keeps it even when it is fed a size of 1.

## Method

Each test runs forward on the CPU with `FEI_KERNELS=0`, first with all its inputs fed. If that is refused, it runs with
the integers, scalars and vectors after its first input stored as constants, as an exporter stores axes. Last, it
runs with all inputs stored. It is wrong if any run is wrong, and otherwise passes if any run passes.
A test with "training" in its name runs with `train=True`.

Shapes and dtypes must be equal, after widening as above, and so must integers and floats of under 16 bits. Other floats
must be within the test's own tolerance, plus 1e-6 of the largest expected value. A test in float16 is allowed 4e-3, and
one in bfloat16 3e-2. Random results are compared by shape and dtype only. The totals include the tests that
decompose a function into other operators.

One test is compared with ONNX Runtime, because its expected output is wrong: the 3-D `AveragePool` with `ceil_mode` and
`count_include_pad`. It has no `pads`, but that output counts as padding the places where the last window hangs over the
edge. ONNX Runtime and PyTorch leave those places out, as fei does."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the tests with one of these in their name")
    parser.add_argument("-v", "--verbose", action="store_true", help="also list the refusals")
    parser.add_argument("--write", action="store_true", help=f"rewrite docs/{PAGE.name}")
    arguments = parser.parse_args()
    if arguments.write and arguments.words:
        parser.error("--write needs all the tests, so it takes no words")
    os.environ["FEI_KERNELS"] = "0"
    verdicts = []
    for case in collect():
        if any(word.lower() in case.name.lower() for word in arguments.words or [""]):
            verdict, reason = judge(case)
            verdicts.append((case, verdict))
            if verdict == WRONG or (verdict == REFUSED and arguments.verbose):
                print(f"{verdict} {case.name}: {reason:.300}", flush=True)
    totals = Counter(verdict for _, verdict in verdicts)
    print(", ".join(f"{totals[verdict]} {verdict}" for verdict in (PASS, REFUSED, WRONG)))
    if arguments.write:
        PAGE.write_text("\n\n".join(page(verdicts)) + "\n")
    return int(bool(totals[WRONG]) or not verdicts)


if __name__ == "__main__":
    sys.exit(main())

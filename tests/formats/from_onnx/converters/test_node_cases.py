"""A share of ONNX's own node tests. tools/onnx_coverage.py runs them all."""

import collections
import dataclasses

import pytest

from tools import onnx_coverage as coverage

MODULES = """
abs acos add and_ argmax argmin cast castlike clip compress concat constant constantofshape cumsum depthtospace div
einsum equal erf expand eyelike flatten gather gatherelements gathernd greater isinf isnan less_or_equal max mean
min mod
mul neg nonzero not_ onehot pad pow rangeop reducel1 reducel2 reducemax reducemean reducemin reduceprod reducesum
reduce_log_sum_exp reshape reversesequence round scatter scatterelements scatternd shape sign size slice spacetodepth
split squeeze sub sum tile topk transpose trilu unsqueeze where xor cumprod tensorscatter roialign
bitshift convinteger flexattention maxunpool quantizelinear
""".split()  # noqa: SIM905

CASES = collections.defaultdict(list)
for case in coverage.collect(MODULES):
    if coverage.operator_of(case) and "string" not in case.name:
        CASES[coverage.operator_of(case)].append(case)


@pytest.fixture(autouse=True)
def plain(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")


@pytest.mark.parametrize("operator", sorted(CASES))
def test_every_case_passes(operator):
    verdicts = {case.name: coverage.judge(case) for case in CASES[operator]}
    assert {name: result for name, result in verdicts.items() if result[0] != coverage.PASS} == {}


def test_a_wrong_value_is_noticed():
    case = CASES["Neg"][0]
    inputs, outputs = case.data_sets[0]
    assert coverage.judge(dataclasses.replace(case, data_sets=[(inputs, [outputs[0] * 1.01])]))[0] == coverage.WRONG


def test_text_is_refused():
    case = next(case for case in coverage.collect(["equal"]) if case.name == "test_equal_string")
    assert coverage.judge(case)[0] == coverage.REFUSED

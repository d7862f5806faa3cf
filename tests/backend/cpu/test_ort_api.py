"""Checks the hand-counted slots of ONNX Runtime's C API in `csrc/runtime/ort_custom_op.c`, by using every one.

A wrong slot calls an unrelated function, which may crash, so the checks run in a child process.
"""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from fei.backend.cpu.kernel import Kernel
from tests.backend.cpu.kernel_runner import make_session

SOURCE = """
static void copy_first_byte(const void *data, int64_t index, int64_t count) {
  const Call *call = data;
  call->out[0][index] = *(const uint8_t *)call->in[index] + call->params[0];
}
void use_every_slot(Call *call) {
  float *scratch = call->scratch(call, sizeof(float));
  *scratch = call->inputs, *call->out[1] = *scratch;
  call->parallel(call, copy_first_byte, call, call->inputs);
}"""


def use_every_slot():
    dtypes = ["uint8", "int16", "int32", "int64"]  # the size check reads each input's element type and count
    inputs = [np.full((2, 3), index + 1, dtype) for index, dtype in enumerate(dtypes)]
    feeds = {f"in{index}": value for index, value in enumerate(inputs)}
    kernel = Kernel("use_every_slot", (10,), ((2, 2), ()), SOURCE)
    for _ in range(3):  # creating and destroying sessions acquires and releases the allocator
        session = make_session(kernel, inputs, threads=2)
        copied, count = session.run(None, feeds)
        assert (copied.tolist(), count) == ([[11, 12], [13, 14]], 4)
    session.call[6] += 1  # the expected size of the first input, after five fields and one parameter
    with pytest.raises(Exception, match="does not have the shape inferred"):
        session.run(None, feeds)


def test_the_api_slots_match_this_onnx_runtime(pytestconfig):
    program = "from tests.backend.cpu.test_ort_api import use_every_slot; use_every_slot()"
    child = subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert child.returncode == 0, (
        f"The slots in ort_custom_op.c may not match OrtApi in ONNX Runtime {onnxruntime.__version__}:\n{child.stderr}"
    )

import os

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# After a fallback, a test of the tuned path would compare plain ONNX with itself. Subprocesses inherit this.
os.environ["FEI_REQUIRE_KERNELS"] = "1"


@pytest.fixture(params=["tuned", "plain"])
def path(request, monkeypatch):
    """Run a test with generated kernels, and again on plain ONNX."""
    monkeypatch.setenv("FEI_KERNELS", "1" if request.param == "tuned" else "0")
    return request.param

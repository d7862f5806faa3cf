import os
import platform
from pathlib import Path

import numpy as np
import pytest


def _widths():
    cpuinfo = Path("/proc/cpuinfo")
    if platform.machine() != "x86_64" or not cpuinfo.exists():
        return {"native": ""}
    features = cpuinfo.read_text().split()
    narrower = {"4-lanes": ("avx2", "-march=x86-64"), "8-lanes": ("avx512f", "-march=x86-64-v3")}
    return {name: flag for name, (wider, flag) in narrower.items() if wider in features} | {"native": ""}


WIDTHS = _widths()


@pytest.fixture(params=WIDTHS)
def every_width(request, monkeypatch):
    """Runs a test for each SIMD width that this CPU has."""
    monkeypatch.delenv("FEI_KERNELS", raising=False)
    monkeypatch.setenv("FEI_CFLAGS", f"{os.environ.get('FEI_CFLAGS', '')} {WIDTHS[request.param]}".strip())


@pytest.fixture
def rng():
    return np.random.default_rng(0)

import json
import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from fei import zoo
from tests.backend.gpu import cases, mock_cuda


@pytest.mark.skipif(not mock_cuda.PROVIDER.exists(), reason="needs the onnxruntime-gpu wheel for Linux")
def test_every_case_stays_on_the_gpu_and_is_captured_and_replayed(tmp_path):
    mock_cuda.build(tmp_path)
    command = [sys.executable, "-m", "tests.backend.gpu.on_mock_cuda"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert {f"zoo/{name}" for name in zoo.__all__} <= cases.CASES.keys()
    obstacles = report["obstacles"]
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32):  # before it, uint32 stays on the CPU
        obstacles = {name: text for name, text in obstacles.items() if "BitwiseXor" not in text}
    assert list(obstacles) == cases.UNCAPTURABLE, obstacles
    assert all("waits for the host" in text for text in obstacles.values())
    assert "the CPU would run Binarizer" in report["binarizer"]  # which has no CUDA kernel
    assert "copies from the host" in report["unrewritten"]
    assert report["host"] == [[["cuda:0"], [1, 2, 3], ["cuda"], 3, [5, 3]]] * 2
    assert report["rows"] == [3, 2] and report["tf32"] == ["0", "1"]
    assert done.stderr.count("auto chose cuda:0") == 1 and "W:onnxruntime" not in done.stderr

import json
import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from fei import zoo
from tests.backend.gpu import fake_cuda


@pytest.mark.skipif(not fake_cuda.PROVIDER.exists(), reason="needs the onnxruntime-gpu wheel for Linux")
def test_every_node_of_the_zoo_is_placed_on_the_gpu_and_the_host_code_runs(tmp_path):
    fake_cuda.build(tmp_path)
    command = [sys.executable, "-m", "tests.backend.gpu.on_fake_cuda"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert {name: report[name] for name in zoo.__all__} == dict.fromkeys(zoo.__all__)
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 32):  # before it, uint32 stays on the CPU
        assert report["dropout"] is None
    assert "cuda_graphs needs every operator on the GPU" in report["binarizer"]  # which has no CUDA kernel
    assert report["host"] == [[["cuda:0"], [1, 2, 3], ["cuda"], 3, [5, 3]]] * 2
    assert report["sparse"] is None and report["rows"] == [3, 2]
    assert done.stderr.count("auto chose cuda:0") == 1

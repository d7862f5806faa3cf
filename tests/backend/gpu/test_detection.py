"""Why a GPU cannot be used, as `context="cuda"`, `context="auto"` and `fei doctor` each say it."""

from types import SimpleNamespace

import pytest

from fei.backend import cuda, device
from fei.backend.cuda import Card, Driver
from fei.cli.commands import doctor
from fei.errors import BackendError
from tests.train.ranks import build

NEW, OLD = Card("RTX 2060", (7, 5)), Card("Tesla V100", (7, 0))
NO_CUBLAS = "Failed to load libcublas.so.13: no such file"


@pytest.fixture
def machine(monkeypatch):
    """Sets the driver's answers, and what the runtime prints as it loads CUDA. cuDNN is missing."""
    monkeypatch.setattr(cuda, "unavailable_reason", cuda.unavailable_reason.__wrapped__)
    monkeypatch.setattr(device, "_automatic", device._automatic.__wrapped__)
    monkeypatch.setattr(cuda, "_CUDNN", "libcudnn.so.0")

    def set_up(driver, printed=""):
        ort = SimpleNamespace(cuda_version="13.0", preload_dlls=lambda: print(printed))
        ort.get_available_providers = lambda: [cuda.PROVIDER]
        monkeypatch.setattr(cuda, "runtime", lambda: ort)
        monkeypatch.setattr(cuda, "driver", lambda: driver)

    return set_up


@pytest.mark.parametrize(
    ("driver", "printed", "cause"),
    [
        (Driver(), "", "no NVIDIA GPU was found"),
        (Driver(error=803), "", "failed to start, with CUDA error 803"),
        (
            Driver((12, 4), (NEW,)),
            "",
            "only CUDA 12.4, and onnxruntime needs CUDA 13. Update the driver to release 580",
        ),
        (Driver((12, 4), (OLD,)), "", "the Tesla V100 has compute capability 7.0, and CUDA 13 needs 7.5"),
        (Driver((13, 0), (NEW,)), NO_CUBLAS, "libcublas.so.13 cannot be loaded"),
        (Driver((13, 0), (NEW,)), "", "cuDNN (libcudnn.so.0) cannot be loaded. Install CUDA 13 and cuDNN 9 with: pip"),
    ],
)
def test_the_cause_is_named_and_auto_falls_back(machine, capsys, driver, printed, cause):
    machine(driver, printed)
    with pytest.raises(BackendError) as error:
        build("cuda")
    assert cause in error.value.message
    assert build("auto").contexts == ["cpu"]
    said, finding = capsys.readouterr().err, doctor._devices()
    assert "auto chose cpu, since" in said and cause in said
    assert cause in finding.text + finding.advice


def test_each_card_is_judged_by_itself(machine):
    machine(Driver((13, 0), (OLD, NEW)))
    assert "V100" in cuda.unavailable_reason(0) and "cuDNN" in cuda.unavailable_reason(1)

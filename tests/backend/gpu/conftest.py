import pytest

from fei.backend import buffers, cuda, ort

needs_gpu = pytest.mark.skipif(not cuda.gpu_count(), reason="there is no GPU")


@pytest.fixture(params=["imitated", pytest.param("real", marks=needs_gpu)])
def gpus(request, monkeypatch):
    """The contexts of the first GPU and the last."""
    monkeypatch.setenv("FEI_KERNELS", "0")
    if request.param == "imitated":
        on_host = ort.runtime().OrtValue.ortvalue_from_shape_and_type
        monkeypatch.setattr(cuda, "PROVIDER", "CPUExecutionProvider")
        monkeypatch.setattr(cuda, "gpu_count", lambda: 2)
        monkeypatch.setattr(cuda, "unavailable_reason", lambda gpu: None)
        monkeypatch.setattr(buffers, "gpu_memory", lambda shape, dtype, _: on_host(list(shape), dtype))
    return ["cuda:0", f"cuda:{cuda.gpu_count() - 1}"]

from importlib import metadata
from pathlib import Path


def test_doctor_really_tries_the_compiler_and_the_cache(cli, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("FEI_CACHE_DIR", "file/cache")
    monkeypatch.setenv("FEI_KERNELS", "1")
    monkeypatch.setenv("CC", "false")
    monkeypatch.delenv("FEI_REQUIRE_KERNELS")
    monkeypatch.setattr("fei.backend.cpu.jit._warned", False)
    result = cli("doctor")
    assert result.code == 0, result.out
    assert "false failed with status 1" in result.out
    assert "Set FEI_CACHE_DIR" in result.out


def test_doctor_notices_clashing_runtimes(cli, monkeypatch):
    real = metadata.version
    monkeypatch.setenv("FEI_CACHE_DIR", "cache")
    monkeypatch.setattr(metadata, "version", lambda name: "1.30" if name.startswith("onnxruntime") else real(name))
    result = cli("doctor")
    assert result.code == 1
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in result.out

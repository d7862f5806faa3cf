"""What pip installs on each platform, by the markers in pyproject.toml."""

import tomllib

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize(
    ("system", "machine", "runtime"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
        ("darwin", "x86_64", "onnxruntime"),
        ("win32", "ARM64", "onnxruntime"),
        ("win32", "x86", "onnxruntime"),  # a substring of "x86_64"
    ],
)
def test_one_runtime_is_installed_with_any_extra(pytestconfig, system, machine, runtime):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text("utf-8"))["project"]
    platform = {"sys_platform": system, "platform_machine": machine}
    for extra, lines in {"": [], **project["optional-dependencies"]}.items():
        listed = map(Requirement, project["dependencies"] + lines)
        needed = [each for each in listed if not each.marker or each.marker.evaluate(platform)]
        assert {each.name for each in needed if each.name.startswith("onnxruntime")} == {runtime}, extra
        has_cuda_libraries = any("cudnn" in each.extras for each in needed)
        assert has_cuda_libraries == (extra == "cuda" and runtime == "onnxruntime-gpu")

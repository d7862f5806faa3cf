"""`fei doctor`: tests each dependency, and gives advice for those that fail."""

import os
import platform
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import numpy as np
import typer

import fei
from fei import sym, viz
from fei.backend import cuda
from fei.backend.cpu import jit
from fei.backend.cpu.toolchain import INSTALL_ADVICE
from fei.backend.device import Device, usable_cores
from fei.backend.ort import runtime
from fei.cli.terminal import echo, echo_pairs, pluralize
from fei.errors import FeiError
from fei.filesystem import cache_root, is_private


@dataclass(frozen=True)
class Finding:
    """The result of one check. A "note" means that fei works with limits, and a "problem" that it is unreliable."""

    status: Literal["ok", "note", "problem"]
    text: str
    advice: str = ""


def doctor() -> None:
    """Check this installation and say what to fix.

    The exit code is 1 if there is a problem that stops fei from working.
    """
    checks = [_versions, _runtime, _devices, _compiler, _cache, _drawing, _training]
    findings = {check.__name__.lstrip("_"): _run_check(check) for check in checks}
    echo_pairs(
        [(f"{finding.status:<7}  {name}", f"{finding.text}\n{finding.advice}") for name, finding in findings.items()]
    )
    problems = sum(finding.status == "problem" for finding in findings.values())
    echo(f"\n{pluralize(problems, 'problem')} to fix." if problems else "\nfei is ready.")
    raise typer.Exit(1 if problems else 0)


def _run_check(check: Callable[[], Finding]) -> Finding:
    try:
        with warnings.catch_warnings(action="ignore"):  # the findings repeat them
            return check()
    except Exception as error:  # a broken installation can raise anything, and the other checks must still run
        advice = "Fix any problem above, or install fei again in a new virtual environment."
        return Finding("problem", f"{type(error).__name__}: {error}", advice)


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Finding:
    packages = {"fei": fei.__version__, "Python": platform.python_version()}
    packages |= {name: _installed(name) or "missing" for name in ("numpy", "onnx")}
    listed = ", ".join(f"{name} {version}" for name, version in packages.items())
    return Finding("ok", f"{listed} on {platform.system()} {platform.machine()}")


def _runtime() -> Finding:
    installed = {name: version for name in ("onnxruntime", "onnxruntime-gpu") if (version := _installed(name))}
    listed = " and ".join(f"{name} {version}" for name, version in installed.items())
    has_gpu_wheel = sys.platform != "darwin" and platform.machine() in ("x86_64", "AMD64")
    install = f"pip install --force-reinstall {'onnxruntime-gpu' if has_gpu_wheel else 'onnxruntime'}"
    if len(installed) > 1:
        advice = f"Remove both, then install one:\n  pip uninstall -y onnxruntime onnxruntime-gpu\n  {install}"
        return Finding("problem", f"{listed} are both installed, and overwrite each other's files.", advice)
    try:
        version = runtime().__version__
    except (ImportError, AttributeError, OSError) as error:  # as after removing just one of the two
        return Finding("problem", f"onnxruntime cannot be loaded: {error}", f"Run: {install}")
    return Finding("ok", listed or f"onnxruntime {version}")


def _devices() -> Finding:
    cpu = f"cpu with {pluralize(usable_cores(), 'core')}"
    if cuda.is_absent():
        return Finding("ok", f"{cpu}; no NVIDIA GPU was found")
    text = f"{cpu}; {', '.join(card.name for card in cuda.driver().cards) or 'an NVIDIA GPU'}"
    try:
        Device.named("cuda")
    except FeiError as error:
        return Finding("note", text, f"Training will use the CPU, since the GPU is refused: {error.message}")
    return Finding("ok", text)


def _compiler() -> Finding:
    from unittest.mock import patch  # slow to import, and only this check needs it

    if os.environ.get("FEI_KERNELS") == "0":
        return Finding("note", "FEI_KERNELS=0 turns the fast CPU kernels off.", "Unset it to train faster.")
    try:
        # With an empty cache, so that a library built earlier cannot hide a compiler that has since broken.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tmp, patch.dict(os.environ, FEI_CACHE_DIR=tmp):
            jit.runtime_path()
            name = " ".join(jit.toolchain().command)
    except FeiError as error:
        advice = f"fei works without one, but more slowly. {INSTALL_ADVICE}"
        return Finding("note", "\n".join(error.message.splitlines()[:4]), advice)
    return Finding("ok", f"{name} built and loaded a kernel")


def _cache() -> Finding:
    root = cache_root()
    kernels, cost = root / "kernels", "so kernels are compiled again for each run."
    try:
        kernels.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=kernels).close()
    except OSError as error:
        advice = "Set FEI_CACHE_DIR to a folder of your own."
        return Finding("note", f"{root} cannot be written ({error.strerror}), {cost}", advice)
    if not is_private(kernels):
        advice = "Delete that folder, or set FEI_CACHE_DIR to one of your own."
        return Finding("note", f"other users can write to {kernels}, {cost}", advice)
    size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
    return Finding("ok", f"{root} holds {size / 1e6:,.1f} MB, which is safe to delete")


def _drawing() -> Finding:
    try:
        viz.draw(sym.relu(sym.variable("x"))).pipe("svg")
    except FeiError as error:
        return Finding("note", error.message, "For pictures, run: pip install --force-reinstall pygraphviz")
    return Finding("ok", "Graphviz drew a graph")


def _training() -> Finding:
    x = np.array([1, 2, 3], np.float32)
    _, (gradient,) = fei.value_and_grad(lambda x: (x * x).sum())(x)
    if not np.allclose(gradient, 2 * x):
        advice = "Try FEI_KERNELS=0, and unset FEI_CFLAGS."
        return Finding("problem", f"the gradient of x² at {x} came out as {gradient}.", advice)
    return Finding("ok", "a gradient was computed correctly")

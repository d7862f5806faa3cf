"""Check fei on this machine's GPU, and write one file that you can send us. Needs `pip install -e '.[cuda,dev]'`.

It compares every operator, optimizer, zoo network and pretrained family with the CPU. Then it times the benchmark,
beside PyTorch if a CUDA build of that is installed. The file holds no user name, host name or home folder.
"""

import argparse
import fnmatch
import getpass
import importlib
import itertools
import json
import multiprocessing
import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # the cases are the tests' own

Result = dict[str, Any]
PACKAGES = re.compile(r"fei|numpy|onnx.*|torch|nvidia.*")
# Each contender's module, and the options of its `make_step`. PyTorch comes first, as the others are set beside it.
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "torch": ("bench.with_torch", {}),
    "torch tf32": ("bench.with_torch", {"precision": "tf32"}),
    "torch.compile": ("bench.with_torch", {"compiled": True}),
    "fei": ("bench.with_fei", {}),
    "fei graphs": ("bench.with_fei", {"cuda_graphs": True}),
    "fei graphs tf32": ("bench.with_fei", {"cuda_graphs": True, "precision": "tf32"}),
}
LOSS_TOLERANCES = {"float32": 5e-3, "tf32": 5e-2}  # after ten steps, over which rounding grows


class Isolated:
    """Calls functions in a child process. After a failure it starts another, since a CUDA error outlasts its cause."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._process: Any = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """The function's result, or one that says how it failed."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, other_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(other_end,))
            self._process.start()
            other_end.close()
        try:
            self._pipe.send((function, arguments))
            late = {"status": "timeout", "error": f"no answer in {self.timeout:g} s"}
            result = self._pipe.recv() if self._pipe.poll(self.timeout) else late
        except (EOFError, OSError):
            self._process.join(self.timeout)
            result = {"status": "crashed", "error": f"the process ended with status {self._process.exitcode}"}
        if "error" in result:
            self.close()
        return result

    def close(self) -> None:
        """End the child, which frees its share of the GPU."""
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Any) -> None:
    os.environ["FEI_KERNELS"] = "0"  # the CPU's answers then need no compiler
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(attempt(*pipe.recv()))


def attempt(function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    """The function's result, or its exception as one."""
    try:
        return function(*arguments)
    except Exception as error:
        return {"status": "error", "error": anonymous(f"{type(error).__name__}: {error}")[:2000]}


def anonymous(text: str) -> str:
    """The text without this machine's folders, its name and its users' names."""
    folders = {str(ROOT): "<fei>", sys.prefix: "<python>", tempfile.gettempdir(): "<tmp>", str(Path.home()): "~"}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(folder, folders[folder]) if Path(folder).name else text
    text = re.sub(r"/(home|Users)/[^/\s]+|[A-Za-z]:\\+Users\\+[^\\\n]+", "~", text)
    names = {socket.gethostname(): "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name, mark in names.items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", mark, text, flags=re.IGNORECASE)
    return text


def describe(context: str) -> Result:
    """The driver and its cards, and why fei refuses the context, if it does."""
    from fei.backend import cuda, device

    found = cuda.driver()
    result = {"driver_cuda": cuda.dotted(found.cuda_version), "cards": [card._asdict() for card in found.cards]}
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"]
        result["nvidia-smi"] = subprocess.check_output(query, text=True, timeout=20).splitlines()
    return result | attempt(lambda: {"status": "ok", "device": str(device.Device.named(context))}, ())


def compare(name: str, settings: dict[str, Any]) -> Result:
    """One case on a device, beside the CPU."""
    from tests.backend.gpu import cases

    arrays = cases.disagreements(name, cases.results(name, **settings), cases.results(name))
    return {"status": "wrong", "arrays": arrays} if arrays else {"status": "ok"}


def comparisons(process: Isolated, context: str, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Result]]:
    """Every case as it is, then as a CUDA graph, and the shallow networks in TF32."""
    from tests.backend.gpu.cases import CASES, UNCAPTURABLE

    variants = [(name, name, {}) for name in CASES]
    variants += [(f"graphs/{name}", name, {"cuda_graphs": True}) for name in CASES if name not in UNCAPTURABLE]
    variants += [(f"tf32/{name}", name, {"precision": "tf32"}) for name in ("zoo/mlp", "zoo/lenet", "zoo/gpt")]
    for title, name, settings in variants:
        if is_wanted(title):
            yield title, process.call(compare, name, settings | {"context": context})


def prepare(workload: str, path: Path) -> Result:
    """Save a workload's starting weights, and give the losses that PyTorch gets from them in float64 on the CPU."""
    import numpy as np
    from bench import with_torch
    from bench.workloads import WORKLOADS

    with_torch.save_starting_weights(workload, str(path))
    return {"status": "ok", "losses": with_torch.float64_losses(WORKLOADS[workload], dict(np.load(path)))}


def measure(workload: str, contender: str, weights: Path, context: str, seconds: float) -> Result:
    """A contender's first losses and its median step, which includes copying the batch in and the loss out."""
    import numpy as np
    from bench.worker import median_step_seconds
    from bench.workloads import CHECKED_STEPS, WORKLOADS

    (module, options), batches = CONTENDERS[contender], WORKLOADS[workload].batches()
    make_step, started = importlib.import_module(module).make_step, time.perf_counter()
    step = make_step(
        WORKLOADS[workload], dict(np.load(weights)) if weights.exists() else None, context=context, **options
    )
    losses = [step(*batch) for batch in itertools.islice(batches, CHECKED_STEPS)]
    result = {"status": "ok", "losses": losses, "first_steps_seconds": time.perf_counter() - started}
    median_step_seconds(step, batches, seconds)  # to warm up
    return result | {"step_seconds": median_step_seconds(step, batches, seconds)}


def beside(result: Result, peer: Result, losses: list[float] | None, precision: str) -> Result:
    """A timing, judged by the exact `losses` if they are known, and with its ratio to PyTorch's."""
    if result["status"] != "ok" or losses is None:
        return result
    if not all(abs(x / y - 1) <= LOSS_TOLERANCES[precision] for x, y in zip(result["losses"], losses, strict=True)):
        return result | {"status": "wrong", "expected_losses": losses}
    return result | (
        {"time_over_torch": result["step_seconds"] / peer["step_seconds"]} if "step_seconds" in peer else {}
    )


def timings(
    process: Isolated, context: str, is_wanted: Callable[[str], bool], seconds: float
) -> Iterator[tuple[str, Result]]:
    """Each workload with each contender, in a process of its own. Without PyTorch, fei is timed alone."""
    from bench.workloads import WORKLOADS

    for workload in WORKLOADS:
        if not (contenders := [name for name in CONTENDERS if is_wanted(f"time/{workload}/{name}")]):
            continue
        with tempfile.TemporaryDirectory() as folder:
            weights, peers = Path(folder, "weights.npz"), {}
            exact = process.call(prepare, workload, weights)
            for name in contenders:
                process.close()
                precision, is_peer = CONTENDERS[name][1].get("precision", "float32"), name.startswith("torch")
                result = exact
                if exact["status"] == "ok" or not is_peer:
                    result = process.call(measure, workload, name, weights, context, seconds)
                    result = beside(result, peers.get(precision, {}), exact.get("losses"), precision)
                if is_peer and "error" in result:  # no fault of fei's
                    result = result | {"status": "unavailable"}
                elif is_peer:
                    peers.setdefault(precision, result)
                yield f"time/{workload}/{name}", result


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    parser.add_argument("--context", default="cuda", help="default: %(default)s")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="such as 'zoo/*' or 'time/mlp/*'")
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of a timing (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=300.0, help="the limit for a case (default: %(default)s s)")
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"the folder {options.output.parent} does not exist")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options, results = parse_arguments(arguments), {}
    versions = {x.name: x.version for x in metadata.distributions() if PACKAGES.fullmatch(x.name or "")}
    versions |= {"python": platform.python_version(), "system": platform.platform()}
    report = {"versions": versions, "results": results}

    def is_wanted(title: str) -> bool:
        return any(fnmatch.fnmatchcase(title, pattern) for pattern in options.only)

    def save() -> None:  # after each case, so that even a frozen machine leaves a file
        options.output.write_text(json.dumps(report, indent=1) + "\n")

    with closing(Isolated(options.timeout)) as process:
        report["machine"] = machine = process.call(describe, options.context)
        save()
        if machine["status"] != "ok":
            print(f"{machine['error']}\nWrote {options.output}.")
            return 1
        context = machine["device"]
        for title, result in itertools.chain(
            comparisons(process, context, is_wanted), timings(process, context, is_wanted, options.seconds)
        ):
            results[title] = result
            save()
            took = f", {result['step_seconds'] * 1e3:.2f} ms a step" if "step_seconds" in result else ""
            print(f"{title}: {result['status']}{took}", flush=True)
    counts = Counter(result["status"] for result in results.values())
    print(f"{', '.join(f'{count} {status}' for status, count in counts.items()) or 'No case matches'}.")
    print(f"Wrote {options.output}.")
    return int(not counts or bool(counts.keys() - {"ok", "unavailable"}))


if __name__ == "__main__":
    sys.exit(main())

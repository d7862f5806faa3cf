"""Time fei's training step beside PyTorch eager, torch.compile and JAX. Needs `pip install -e '.[bench]'`.

A step takes a NumPy batch through the forward pass, softmax cross-entropy, the backward pass and the update, in
float32 on all cores, and returns the loss as a number. Every contender must first match PyTorch's losses.
"""

import argparse
import importlib
from pathlib import Path

from bench import report
from bench.contenders import CONTENDERS, SUBJECT
from bench.measure import measure
from bench.workloads import WORKLOADS
from rich.console import Console

EXTRAS = [
    "chain",
    "compilers",
    "exports",
    "jobs",
    "language",
    "loop",
    "models",
    "predict",
    "ranks",
    "reading",
    "scan",
    "shapes",
    "sparse",
    "tables",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="default: all")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a turn (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--extra", choices=EXTRAS, help="measure this in place of the steps")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"the folder {arguments.json.parent} does not exist")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.extra:
        importlib.import_module(f"bench.{arguments.extra}").report()
        return
    contenders = list(dict.fromkeys(arguments.contenders))
    # Plain lines and no spinner, whose thread would take time from the contenders.
    announce = Console(stderr=True, style="dim", highlight=False).print
    results = {
        workload: measure(workload, contenders, arguments.rounds, arguments.seconds, announce)
        for workload in arguments.workloads
    }
    Console().print(report.as_table(results))
    if SUBJECT in contenders:
        print(report.summary(results))
    if arguments.json:
        arguments.json.write_text(report.as_json(results))


if __name__ == "__main__":
    main()

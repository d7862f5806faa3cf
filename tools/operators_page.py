"""Write the manual's list of `fei.sym`: python tools/operators_page.py > docs/operators.md"""

import inspect
import re
import sys
from collections import defaultdict

from public_api import signature

from fei import sym

TOPICS = {  # each topic's modules, by their last name
    "Graphs and gradients": "core naming serialize variables grad_ops recompute size",
    "Layers": "linear convolution pooling resize normalization embedding rnn attention rotary ensemble",
    "Loops and conditions": "scan cond while_loop",
    "Activations": "activation",
    "Losses": "losses ctc",
    "Dropout and random numbers": "random",
    "Tensor creation": "creation",
    "Arithmetic and logic": "elementwise arithmetic exponential trigonometric hyperbolic special logic matmul einsum",
    "Linear algebra": "linalg",
    "Reductions and sorting": "reduction statistics cumulative sorting segments",
    "Boxes": "boxes",
    "Shapes and indexing": "reshape manipulation slicing padding indexing gather_scatter",
}
INTRO = """# Operators

Everything in `fei.sym`, written by `python tools/operators_page.py`. `help(sym.pad)` gives the arguments, shapes
and an example. Every operator also takes `name=`, which is omitted here. Configs use the same names and arguments."""


def description(docstring: str) -> str:
    """A table cell with a docstring's first paragraph, its result and the parameters that it creates."""
    summary, *sections = docstring.split("\n\n")
    parts = [summary, *(section for section in sections if section.startswith(("Returns:", "Parameters created:")))]
    cell = "<br>".join(" ".join(part.split()) for part in parts)
    return re.sub(r"[|*]|<(?=name>)", r"\\\g<0>", cell)


def page() -> str:
    """The page as Markdown."""
    topic_of = {file: topic for topic, files in TOPICS.items() for file in files.split()}
    rows = defaultdict(list)
    for name in sorted(sym.__all__):
        member = getattr(sym, name)
        arguments = "" if inspect.isclass(member) else signature(member)
        arguments = arguments.replace(", name=None", "").replace(", *)", ")")
        summary = description(inspect.getdoc(member) or "")
        file = inspect.unwrap(member).__module__.rpartition(".")[2]
        rows[topic_of[file]].append(f"| `{name}{arguments}` | {summary} |")
    tables = ("\n".join([f"## {topic}\n", "| Call | Description |", "|---|---|", *rows[topic]]) for topic in TOPICS)
    return "\n\n".join([INTRO, *tables]) + "\n"


if __name__ == "__main__":
    sys.stdout.write(page())

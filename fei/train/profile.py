"""Measures the time of a training step, layer by layer."""

from __future__ import annotations

import dataclasses
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fei.backend.cpu.step import CpuStep
from fei.graph.core import Node, require, walk
from fei.graph.validation import check_int
from fei.keywords import suggests_keywords
from fei.optim import SGD, Optimizer
from fei.terminal_text import encodable, printable
from fei.train import checkpointing
from fei.train.module import Module
from fei.viz.flops import multiply_adds

if TYPE_CHECKING:
    from rich.table import Table


@dataclass
class LayerTime:
    """One layer's seconds, and the FLOPs of its matmuls and convolutions by the textbook formulas."""

    name: str
    kind: str
    forward: float = 0.0
    backward: float = 0.0
    forward_flops: int = 0
    backward_flops: int = 0


@dataclass
class Profile:
    """The result of `fei.profile`. A fused kernel counts toward one of its layers; `update` is the optimizer's time.

    A loop or a conditional is one layer. FLOPs inside a `cond` or a `while_loop` depend on values, and are left out.
    """

    layers: list[LayerTime]
    update: float

    @property
    def seconds(self) -> float:
        """The total time of all kernels in a step."""
        return self.update + sum(layer.forward + layer.backward for layer in self.layers)

    @property
    def flops(self) -> int:
        """The floating-point operations in a step."""
        return sum(layer.forward_flops + layer.backward_flops for layer in self.layers)

    def __rich__(self) -> Table:
        from rich import box
        from rich.table import Column, Table
        from rich.text import Text

        numbers = ["Forward\nms", "\nGFLOP/s", "Backward\nms", "\nGFLOP/s", "\nShare"]
        columns = [Column("\nLayer", overflow="fold"), "\nType", *(Column(text, justify="right") for text in numbers)]
        caption = f"{self.seconds * 1e3:.3g} ms a step, at {self.flops / self.seconds / 1e9:.0f} GFLOP/s"
        table = Table(*columns, box=box.SIMPLE_HEAD, caption=caption, pad_edge=False, show_edge=False)  # type: ignore[arg-type]
        for layer in self.layers:
            passes = (*_cells(layer.forward, layer.forward_flops), *_cells(layer.backward, layer.backward_flops))
            share = (layer.forward + layer.backward) / self.seconds
            table.add_row(Text(printable(layer.name)), Text(printable(layer.kind)), *passes, f"{share:.1%}")
        table.add_row("(update)", "", "", "", *_cells(self.update, 0), f"{self.update / self.seconds:.1%}")
        return table

    def __str__(self) -> str:
        from rich.console import Console

        console = Console(width=120, color_system=None)
        with console.capture() as captured:
            console.print(self)
        return encodable("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _cells(seconds: float, flops: int) -> tuple[str, str]:
    return f"{seconds * 1e3:.3f}" if seconds else "", f"{flops / seconds / 1e9:.0f}" if seconds and flops else ""


@suggests_keywords
def profile(module: Module, batch: Any, optimizer: Optimizer | None = None, *, steps: int = 10) -> Profile:
    """Times each layer of `train_step`, on the CPU and on a copy of the module.

    Args:
        module: The module to profile. It does not change.
        batch: The data and the labels.
        optimizer: The update rule. By default the module's last one, or SGD.
        steps: The number of timed steps. Each kernel's median is reported.

    Returns:
        The times and FLOPs by layer, which print as a table.

    Example:
        >>> y = sym.fully_connected(sym.variable("x"), 2, name="fc")
        >>> module = fei.Module(y, sym.mean(y * y), data={"x": (None, 3)})
        >>> result = fei.profile(module, np.ones((4, 3)), steps=1)
        >>> [layer.forward_flops for layer in result.layers if layer.name == "fc"]
        [48]
    """
    device, optimizer = module.binding.device, optimizer or module.optimizer or SGD(0)
    require(device.gpu is None, "profile times the kernels of the CPU. For a GPU, use NVIDIA's Nsight Systems.")
    with module.binding.lock:
        copy = Module(**checkpointing.arguments(checkpointing.capture(module, whole=True)))
    with tempfile.TemporaryDirectory() as folder:
        copy.binding.device = dataclasses.replace(device, profile_folder=folder)
        for _ in range(check_int(steps, "steps", 1) + 1):
            copy.train_step(batch, optimizer)
        step = copy.binding.latest_step.step
        assert isinstance(step, CpuStep)
        timed = step.timings()

    graph = copy.binding.graph
    layers = {node: LayerTime(graph.names[node], node.op.title) for node in graph.nodes}
    other, update = LayerTime("(other)", ""), 0.0
    for node, seconds in timed:
        layer = layers.get(node.origin, other) if node and node.origin else other
        if node is None or node.phase == "update":
            update += seconds
        elif node.phase == "forward":
            layer.forward += seconds
        else:
            layer.backward += seconds
    work: dict[tuple[Node | None, str], list[Node]] = defaultdict(list)
    for node in walk(step.program.roots()):
        work[node.origin, node.phase].append(node)
    for origin, layer in layers.items():
        counts = (2 * (multiply_adds(work[origin, phase], at_most=False) or 0) for phase in ("forward", "backward"))
        layer.forward_flops, layer.backward_flops = counts
    return Profile([x for x in (*layers.values(), other) if x.forward or x.backward or x.forward_flops], update)

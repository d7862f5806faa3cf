"""`fei.lora`: low-rank adaptation (Hu et al., 2021) as a rewrite of a model's graph."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

from fei.errors import BadArgument, suggest
from fei.formats.linear_layers import Linear, attention_projections, linear_layers
from fei.formats.net import Net
from fei.graph.core import Group, Node, Symbol, lift, require
from fei.graph.graph import Graph, with_loss
from fei.graph.naming import Label, scope, user_line
from fei.graph.types import Array
from fei.graph.validation import check_int, check_number
from fei.graph.variable import Variable
from fei.init import Initializer, Uniform, Zeros
from fei.keywords import suggests_keywords
from fei.ops.nn.linear import FullyConnected

NetT = TypeVar("NetT", bound=Net)

_ADAPTER = "__lora__"  # the attribute of each lora_A that holds its `Adapter`, as JSON


class Adapter(NamedTuple):
    """The adapter of one layer. `weight` and `is_transposed` are those of its `Linear`."""

    layer: str
    rank: int
    alpha: float
    weight: str
    is_transposed: bool

    @property
    def names(self) -> tuple[str, str]:
        """The names of A and B."""
        return f"{self.layer}.lora_A.weight", f"{self.layer}.lora_B.weight"

    def delta(self, params: Mapping[str, Array]) -> Array:
        """What merging adds to the layer's weight."""
        a, b = (params[name] for name in self.names)
        product: Array = b * (self.alpha / self.rank) @ a
        return product.T if self.is_transposed else product


@suggests_keywords
def lora(net: NetT, rank: int = 8, alpha: float = 16, targets: str | Iterable[str] | None = None) -> NetT:
    """Freeze a model, and add a trainable low-rank adapter to some of its linear layers.

    An adapted layer gives `layer(x) + alpha / rank * B(A(x))`. B starts at zero, so the model starts unchanged. A is
    drawn from the module's seed, uniformly within 1 / sqrt(inputs) as in PEFT. Neither is in `params`.

    Args:
        net: A model from `load_pretrained` or `load_onnx`.
        rank: The width between A and B.
        alpha: The adapter's scale, times `rank`.
        targets: Globs of layer names, such as "*.q_proj", or their last parts. By default, the attention projections.

    Parameters created:
        <layer>.lora_A.weight: (rank, inputs).
        <layer>.lora_B.weight: (units, rank).

    Returns:
        A `Net` of the same kind. Layers that are added to it train as usual.

    Example:
        >>> y = sym.fully_connected(sym.variable("x"), 4, name="fc")
        >>> fei.Module(y, data={"x": (None, 3)}).export_onnx("model.onnx")
        >>> net = fei.lora(fei.load_onnx("model.onnx"), rank=2, targets=["fc"])
        >>> [name for name in net.outputs.list_arguments() if name not in net.params]
        ['x', 'fc.lora_A.weight', 'fc.lora_B.weight']
    """
    require(isinstance(net, Net), f"lora takes a model from load_pretrained or load_onnx, not {net!r:.80}.")
    rank, alpha = check_int(rank, "rank", 1), check_number(alpha, "alpha", 0)
    require(alpha > 0, "alpha must be more than 0, or the adapters would have no effect.")
    graph = Graph(with_loss(net.outputs.values(), net.loss))
    require(not adapters_of(graph), "this model already has LoRA adapters. Train those, or start from its base.")
    layers = linear_layers(graph, lambda name: net.params[name].shape if name in net.params else None)
    chosen = _choose(targets, graph, layers)
    adapted = {layer.y.node: layer for layer in layers if layer.name in chosen}

    # Every node is made again in its order, so that whatever else the graph marks stays as it was.
    new: dict[Symbol, Symbol] = {}
    factors: dict[str, tuple[Symbol, Symbol]] = {}
    for node in graph.nodes:
        op, name, label = node.op, graph.names[node], node.label
        if isinstance(op, Variable) and name not in net.inputs and name not in net.labels:
            op = dataclasses.replace(net.base.mark(name, op) if net.base else op, trainable=False)
        if layer := adapted.get(node):
            label = Label(op.kind, name=f"{layer.name}.base_layer", automatic=True)
        copy = Node(op, [new[x] for x in node.inputs], label=label, location=node.location)
        new.update(zip(node.outputs, copy.outputs, strict=True))
        if layer:
            if layer.name not in factors:
                factors[layer.name] = _factors(layer, rank, alpha)
            (a, b), low = factors[layer.name], new[layer.x]
            with scope(layer.name):  # so that drawings keep the scaling inside its layer
                low = FullyConnected(rank).apply(low, a, label=a.node.label)[0] * lift(alpha / rank)
            total = new[layer.y] + FullyConnected(layer.units).apply(low, b, label=b.node.label)[0]
            # The sum takes the layer's name, so that a cut at that name includes the adapter.
            new[layer.y] = node.copy(total.node.inputs, total.node.op).outputs[0]
    outputs = Group({name: new[y] for name, y in net.outputs.items()})
    return dataclasses.replace(net, outputs=outputs, loss=None if net.loss is None else new[net.loss])


def adapters_of(graph: Graph) -> list[Adapter]:
    """The adapters in a graph."""
    records = (graph.variable(name).attrs.get(_ADAPTER) for name in graph.variables)
    return [Adapter(*json.loads(text)) for text in records if text]


def _factors(layer: Linear, rank: int, alpha: float) -> tuple[Symbol, Symbol]:
    def factor(name: str, shape: tuple[int, int], init: Initializer, **attrs: str) -> Symbol:
        variable = Variable({"__shape__": str(shape), "__init__": init.to_text(), **attrs}, "weight")
        return variable.apply(label=Label("fully_connected", name=f"{layer.name}.{name}"))[0]

    record = {_ADAPTER: json.dumps(Adapter(layer.name, rank, alpha, layer.weight, layer.is_transposed))}
    a = factor("lora_A", (rank, layer.inputs), Uniform(layer.inputs**-0.5), **record)
    return a, factor("lora_B", (layer.units, rank), Zeros())


def _choose(targets: str | Iterable[str] | None, graph: Graph, layers: list[Linear]) -> set[str]:
    names = list(dict.fromkeys(layer.name for layer in layers))
    require(names, "LoRA adapts linear layers with stored weights, and this model has none.")
    if targets is None:
        advice = f"Name the layers in targets, or give '*' for all. They include {', '.join(map(repr, names[:6]))}."
        require(found := attention_projections(graph, layers), f"this model has no attention projections. {advice}")
        return set(found)
    patterns = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    are_globs = patterns and all(isinstance(pattern, str) for pattern in patterns)
    require(are_globs, f"targets takes globs of layer names, such as ['*.q_proj'], not {targets!r:.80}.")
    chosen = set()
    for pattern in patterns:
        matches = [x for x in names if x == pattern or fnmatchcase(x, pattern) or fnmatchcase(x, f"*.{pattern}")]
        if not matches:
            endings = dict.fromkeys(f"*.{name.rpartition('.')[2]}" if "." in name else name for name in names)
            nearest = suggest(pattern, names if pattern.strip("*.").count(".") else endings)
            raise BadArgument(f"{pattern!r:.200} in targets matches no linear layer. {nearest}", location=user_line())
        chosen.update(matches)
    return chosen

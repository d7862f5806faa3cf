"""ResNet (He et al., 2015), in the layouts of transformers and of timm."""

from collections.abc import Sequence
from typing import Any, Literal

from fei import sym
from fei.errors import BadArgument, suggest
from fei.graph.core import Symbol
from fei.zoo.pretrained.family import (
    ACTIVATIONS,
    Activation,
    Keys,
    base_scope,
    block_input,
    block_output,
    class_count,
    register_family,
)

# timm's architectures: the blocks in each stage, and for bottlenecks the number of groups and each one's width.
_TIMM: dict[str, tuple[tuple[int, ...], tuple[int, int] | None]] = {
    "resnet18": ((2, 2, 2, 2), None),
    "resnet34": ((3, 4, 6, 3), None),
    "resnet26": ((2, 2, 2, 2), (1, 64)),
    "resnet50": ((3, 4, 6, 3), (1, 64)),
    "resnet101": ((3, 4, 23, 3), (1, 64)),
    "resnet152": ((3, 8, 36, 3), (1, 64)),
    "wide_resnet50_2": ((3, 4, 6, 3), (1, 128)),
    "wide_resnet101_2": ((3, 4, 23, 3), (1, 128)),
    "resnext50_32x4d": ((3, 4, 6, 3), (32, 4)),
    "resnext101_32x4d": ((3, 4, 23, 3), (32, 4)),
    "resnext101_32x8d": ((3, 4, 23, 3), (32, 8)),
    "resnext101_64x4d": ((3, 4, 23, 3), (64, 4)),
}


@register_family("resnet")
def resnet(
    keys: Keys,
    *,
    num_channels: int = 3,
    embedding_size: int = 64,
    hidden_sizes: Sequence[int] = (256, 512, 1024, 2048),
    depths: Sequence[int] = (3, 4, 6, 3),
    layer_type: Literal["basic", "bottleneck"] = "bottleneck",
    hidden_act: Activation = "relu",
    downsample_in_first_stage: bool = False,
    downsample_in_bottleneck: bool = False,
    id2label: dict[str, str] | None = None,
    num_labels: int = 2,
) -> dict[str, Symbol]:
    """ResNet as transformers stores it. `hidden_act` follows the stem and each sum; inside a block it is ReLU."""

    def conv(x: Symbol, filters: int, kernel: int, name: str, stride: int = 1) -> Symbol:
        return _conv_norm(x, filters, kernel, f"{name}.convolution", f"{name}.normalization", stride)

    x, channels = sym.variable("pixel_values", shape=(None, num_channels, None, None)), embedding_size
    with base_scope(keys, "resnet"):
        with sym.scope("embedder"):
            x = sym.max_pool(ACTIVATIONS[hidden_act](conv(x, channels, 7, "embedder", 2)), 3, stride=2, pad=1)
        for stage, (filters, depth) in enumerate(zip(hidden_sizes, depths, strict=True)):
            for block in range(depth):
                x = block_input(x)
                stride = 2 if block == 0 and (stage or downsample_in_first_stage) else 1
                with sym.scope("encoder"), sym.scope(f"stages.{stage}"), sym.scope(f"layers.{block}"):
                    if layer_type == "basic":
                        y = conv(sym.relu(conv(x, filters, 3, "layer.0", stride)), filters, 3, "layer.1")
                    else:
                        first, second = (stride, 1) if downsample_in_bottleneck else (1, stride)
                        y = sym.relu(conv(x, filters // 4, 1, "layer.0", first))
                        y = conv(sym.relu(conv(y, filters // 4, 3, "layer.1", second)), filters, 1, "layer.2")
                    shortcut = x if (channels, stride) == (filters, 1) else conv(x, filters, 1, "shortcut", stride)
                    x, channels = ACTIVATIONS[hidden_act](y + shortcut), filters
                x = block_output(x)
    return _outputs(keys, x, "classifier.1", class_count(id2label, num_labels))


@register_family("timm")
@register_family("timm_wrapper")
def timm_resnet(
    keys: Keys,
    *,
    architecture: str,
    num_classes: int = 1000,
    pretrained_cfg: dict[str, Any] | None = None,
    global_pool: Literal["avg"] | None = None,
    model_args: dict[Literal["in_chans"], int] | None = None,
) -> dict[str, Symbol]:
    """ResNet, Wide ResNet and ResNeXt as timm stores them."""
    if architecture not in _TIMM:
        raise BadArgument(f"fei does not know timm's architecture {architecture!r:.80}. {suggest('', _TIMM)}")
    (depths, bottleneck), channels = _TIMM[architecture], 64
    colours = (model_args or {}).get("in_chans") or (pretrained_cfg or {}).get("input_size", [3])[0]
    x = sym.variable("pixel_values", shape=(None, colours, None, None))
    x = sym.max_pool(sym.relu(_conv_norm(x, channels, 7, "conv1", "bn1", 2)), 3, stride=2, pad=1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            x = block_input(x)
            filters, stride = (256 if bottleneck else 64) << stage, 2 if stage and block == 0 else 1
            with sym.scope(f"layer{stage + 1}"), sym.scope(str(block)):
                if bottleneck is None:
                    y = _conv_norm(
                        sym.relu(_conv_norm(x, filters, 3, "conv1", "bn1", stride)), filters, 3, "conv2", "bn2"
                    )
                else:
                    groups, inner = bottleneck[0], bottleneck[0] * bottleneck[1] << stage
                    y = sym.relu(_conv_norm(x, inner, 1, "conv1", "bn1"))
                    y = sym.relu(_conv_norm(y, inner, 3, "conv2", "bn2", stride, groups))
                    y = _conv_norm(y, filters, 1, "conv3", "bn3")
                if (channels, stride) != (filters, 1):
                    x = _conv_norm(x, filters, 1, "downsample.0", "downsample.1", stride)
                x, channels = sym.relu(y + x), filters
            x = block_output(x)
    return _outputs(keys, x, "fc", num_classes)


def _conv_norm(x: Symbol, filters: int, kernel: int, conv: str, norm: str, stride: int = 1, groups: int = 1) -> Symbol:
    x = sym.convolution(x, filters, kernel, stride=stride, pad=kernel // 2, groups=groups, bias=False, name=conv)
    return sym.batch_norm(x, name=norm)


def _outputs(keys: Keys, x: Symbol, classifier: str, classes: int) -> dict[str, Symbol]:
    outputs = {"pooled": sym.global_avg_pool(x, name="pooled")}
    if f"{classifier}.weight" in keys:
        outputs["logits"] = sym.fully_connected(outputs["pooled"], classes, name=classifier)
    return outputs

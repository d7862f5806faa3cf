"""The front end of a raw export for images: what `image_folder` and its transforms do in evaluation, as ONNX nodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fei.errors import BadArgument
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import FLOAT32
from fei.train.export.resize import FLOAT64, UINT8, resize

_LUMA = np.array([[19595], [38470], [7471]], FLOAT32) / 65536  # Pillow's fixed-point weights, so the sums are exact


def prepare_images(onnx: Emitter, image: str, preprocessing: Mapping[str, Any]) -> tuple[str, list[int]]:
    """Turn uint8 (N, height, width, 3) into the network's float32 input. Returns it, and the shape of one row."""
    x, size = image, list(preprocessing["size"])
    if (channels := preprocessing["channels"]) == 1:
        gray = onnx.node("MatMul", onnx.node("Cast", x, to=FLOAT32), _LUMA)
        x = onnx.node("Cast", onnx.node("Floor", onnx.node("Add", gray, np.array(0.5, FLOAT32))), to=UINT8)
    x = _resize_and_crop(onnx, x, preprocessing)
    x = onnx.node("Cast", onnx.node("Transpose", x, perm=[0, 3, 1, 2]), to=FLOAT32)
    x = onnx.node("Div", x, np.array(255, FLOAT32))
    steps = [entry for saved in preprocessing.get("transforms", []) for entry in saved.items()]
    for name, settings in steps + [("normalize", preprocessing)] * ("mean" in preprocessing):
        if name == "normalize":
            mean, std = (np.array(settings[key], FLOAT32).reshape(-1, 1, 1) for key in ("mean", "std"))
            x = onnx.node("Div", onnx.node("Sub", x, mean), std)
        elif name in ("random_crop", "random_resized_crop"):
            # Negative padding crops, so one node pads and cuts the centre.
            old, size = np.array(size), np.broadcast_to(settings["size"] or size, 2).tolist()
            before = -((old - size) // 2)
            x = onnx.node("Pad", x, [0, 0, *before.tolist(), 0, 0, *(size - old - before).tolist()])
        elif name not in ("random_flip", "color_jitter"):  # which change nothing in evaluation
            raise BadArgument(
                f"the transform {name!r:.80} has no ONNX form. Export without raw, and apply it yourself."
            )
    return x, [channels, *size]


def _resize_and_crop(onnx: Emitter, x: str, preprocessing: Mapping[str, Any]) -> str:
    size, target = preprocessing["size"], preprocessing.get("resize")
    if isinstance(target, int):  # the shorter side
        old = onnx.node("Shape", x, start=1, end=3)
        sides = onnx.node("Div", onnx.node("Mul", old, [target]), onnx.node("ReduceMin", old))
    else:
        sides = onnx.name(list(target or size))
    half = onnx.node("Div", onnx.node("Cast", onnx.node("Sub", sides, size), to=FLOAT64), np.array(2.0))
    start = onnx.node("Round" if preprocessing.get("crop_rounding") == "even" else "Floor", half)
    return resize(onnx, x, sides, preprocessing.get("interpolation", "bilinear"), start, size)

"""Download two published models, and check their outputs and a gradient against numbers recorded from transformers.

The ResNet's were recorded from transformers' ResNetForImageClassification, given timm's weights. Needs no PyTorch.
"""

import numpy as np

import fei

IDS = np.array([[101, 1996, 2799, 2099, 7906, 7510, 1996, 4434, 1012, 102], [101, 2307, 999, 102, 0, 0, 0, 0, 0, 0]])
PIXELS = np.sin(np.arange(2 * 3 * 224 * 224) / 97).reshape(2, 3, 224, 224)


def check(
    name: str, batch: dict[str, np.ndarray], output: str, expected: list[list[float]], weight: str, norm: float
) -> None:
    """Check an output's first three columns, and the norm of their sum's gradient for one weight."""
    net = fei.load_pretrained(name)
    columns = net.outputs[output][:, :3]
    executor = fei.bind({"columns": columns, "sum": columns.sum()}, data=net.inputs, params=net.params)
    np.testing.assert_allclose(executor.forward(batch)["columns"], expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(executor.backward()[weight]), norm, rtol=1e-3)
    print(f"{name} agrees")


if __name__ == "__main__":
    check(
        "sentence-transformers/all-MiniLM-L6-v2",
        {"input_ids": IDS, "attention_mask": (IDS > 0) * 1, "token_type_ids": IDS * 0},
        "pooled",
        [[0.01376, -0.10724, 0.18991], [-0.11621, -0.3778, -0.46484]],
        "encoder.layer.0.attention.self.query.weight",
        0.812134,
    )
    check(
        "timm/resnet18.a1_in1k",
        {"pixel_values": PIXELS},
        "logits",
        [[-8.09827, -8.40602, -8.42846], [-8.09745, -8.41853, -8.46382]],
        "conv1.weight",
        45.1789,
    )

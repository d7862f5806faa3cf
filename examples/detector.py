"""A small one-stage detector, which finds squares, discs and crosses in noisy pictures.

Each cell of a grid predicts a class, and the distances from its centre to the sides of a box.
"""

import numpy as np

import fei
from fei import sym

SIDE, STRIDE, CLASSES, MOST = 32, 4, 3, 3
CELLS = SIDE // STRIDE
CENTRES = (np.indices((CELLS, CELLS))[::-1].reshape(2, -1).T + 0.5) * STRIDE  # (x, y) of each cell


def pictures(count: int, seed: int) -> dict[str, np.ndarray]:
    """Each object is x1, y1, x2, y2 and its class. The class -1 is padding."""
    random = np.random.default_rng(seed)
    images = random.normal(0, 0.1, (count, 1, SIDE, SIDE)).astype("float32")
    objects = np.full((count, MOST, 5), -1, "float32")
    for image, found in zip(images, objects, strict=True):
        for slot in range(MOST):
            size, kind = random.integers(7, 15), random.integers(CLASSES)
            x, y = corner = random.integers(0, SIDE - size + 1, 2)
            if ((found[:, :2] <= corner + size) & (found[:, 2:4] >= corner)).all(1).any():
                continue  # it would touch another shape
            u, v = abs(np.indices((size, size)) + 0.5 - size / 2) / (size / 2)
            shape = [u < 1, u * u + v * v < 1, np.minimum(u, v) < 0.35][kind]
            image[0, y : y + size, x : x + size] += shape * random.uniform(0.5, 1)
            found[slot] = x, y, x + size, y + size, kind
    return {"image": images, "objects": objects}


def loss_of(logits: sym.Symbol, boxes: sym.Symbol, objects: sym.Symbol) -> sym.Symbol:
    """The cells around an object's middle learn its class and box. The others learn the last class: background."""
    middles = (objects[:, None, :, :2] + objects[:, None, :, 2:4]) / 2
    near = (abs(CENTRES[:, None] - middles).max(-1) < STRIDE) & (objects[:, None, :, 4] >= 0)  # (batch, cells, objects)
    targets, has_object = sym.take_along_axis(objects, sym.argmax(near, -1, keepdims=True), 1), sym.any(near, -1)
    class_loss = sym.softmax_cross_entropy(logits, sym.where(has_object, targets[..., 4], CLASSES))
    return class_loss + 0.1 * sym.huber_loss(boxes, targets[..., :4], row_weights=has_object)


def detections_of(logits: sym.Symbol, boxes: sym.Symbol) -> sym.Symbol:
    """Up to eight rows of x1, y1, x2, y2, class and score for each picture, padded with -1."""
    chances = sym.softmax(logits)[..., :CLASSES]
    classes, scores = sym.argmax(chances, -1), chances.max(-1)
    kept = sym.nms(boxes, scores, 0.4, max_boxes=8, min_score=0.05)[..., None]
    candidates = sym.concatenate([boxes, classes[..., None], scores[..., None]], -1)
    return sym.where(kept >= 0, sym.take_along_axis(candidates, kept, 1), -1)


def main(epochs: int = 5) -> fei.History:
    x = sym.variable("image")
    for channels, stride in (16, 2), (32, 2), (32, 1):
        x = sym.relu(sym.batch_norm(sym.convolution(x, channels, 3, stride=stride, pad=1)))
    cells = sym.moveaxis(x, 1, -1).reshape(-1, CELLS * CELLS, 32)
    logits = sym.fully_connected(cells, CLASSES + 1)
    boxes = np.tile(CENTRES, 2) + (sym.fully_connected(cells, 4) + np.array([-1, -1, 1, 1])) * STRIDE

    loss = loss_of(logits, boxes, sym.variable("objects"))
    data, labels = {"image": (None, 1, SIDE, SIDE)}, {"objects": (None, MOST, 5)}
    module = fei.Module(detections_of(logits, boxes), loss, data=data, labels=labels)
    return module.fit_dataset(
        fei.data.ArrayDataset(pictures(1600, seed=0), batch_size=16, shuffle=True),
        fei.data.ArrayDataset(pictures(320, seed=1), batch_size=64),
        optimizer=fei.optim.Adam(1e-2),
        metrics=[fei.metrics.MeanAveragePrecision(iou=0.5)],
        epochs=epochs,
    )


if __name__ == "__main__":
    print(f"mean average precision on held-out pictures: {main()[-1]['val_map']:.3f}")

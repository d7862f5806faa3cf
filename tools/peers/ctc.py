"""`ctc_loss`, against PyTorch's in float64 and Optax's."""

import jax
import numpy as np
import optax
import torch
from torch.nn import functional

import fei
from fei import sym


def cases():
    """Rows of many lengths. Each case has an empty label, repeats, and labels padded with -1."""
    rng = np.random.default_rng(0)
    sizes = (8, 30, 5, 12, 0), (4, 50, 30, 10, 7), (3, 9, 3, 4, 2), (4, 1000, 9, 80, 0)
    for batch, time, classes, width, blank in sizes:
        logits = 2 * rng.standard_normal((batch, time, classes), "float32")
        lengths, label_lengths = rng.integers(2 * width, time + 1, batch), rng.integers(1, width + 1, batch)
        lengths[0], label_lengths[:2] = time, (width, 0)
        labels = rng.choice(np.delete(np.arange(classes), blank), (batch, width))
        labels[0, 1] = labels[0, 0]
        labels[np.arange(width) >= label_lengths[:, None]] = -1
        yield f"{time} steps, {classes} classes, blank {blank}", (logits, labels, lengths, label_lengths), blank


def ours(arrays, blank):
    def loss_and_gradient(logits, *others):
        loss = sym.ctc_loss(logits, *others, blank=blank)
        return loss, sym.grad(loss, logits)

    return fei.evaluate(loss_and_gradient)(*arrays)


def check_against_pytorch():
    for label, arrays, blank in cases():
        logits, others = torch.tensor(arrays[0]).double().requires_grad_(), map(torch.tensor, arrays[1:])
        expected = functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), *others, blank, reduction="none").mean()
        expected.backward()
        loss, gradient = ours(arrays, blank)
        yield f"PyTorch, {label}", loss, expected.item()
        yield f"PyTorch, {label}, gradient", gradient, logits.grad.numpy()


def check_against_optax():
    for label, arrays, blank in cases():
        logits, labels, lengths, _ = arrays
        others = np.arange(logits.shape[1]) >= lengths[:, None], np.maximum(labels, 0), labels < 0
        with jax.enable_x64():
            mean = jax.value_and_grad(lambda *inputs, blank=blank: optax.ctc_loss(*inputs, blank_id=blank).mean())
            expected = mean(logits.astype("float64"), others[0] * 1.0, others[1], others[2] * 1.0)
        loss, gradient = ours(arrays, blank)
        yield f"Optax, {label}", loss, expected[0]
        yield f"Optax, {label}, gradient", gradient, expected[1]

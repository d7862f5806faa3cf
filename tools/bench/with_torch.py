"""The workloads in PyTorch, eager or compiled. Run as a module, it saves starting weights and prints losses."""

import itertools
import json
import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from bench.torch_networks import NETWORKS, named_tensors
from bench.workloads import CHECKED_STEPS, WORKLOADS, Array, Step, Weights, Workload

Tensors = Sequence[torch.Tensor]
Train = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def sgd(parameters: Tensors, lr: float, momentum: float) -> Callable[[Tensors], None]:
    velocities = [torch.zeros_like(parameter) for parameter in parameters]

    def update(gradients: Tensors) -> None:
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            parameter.sub_(velocity.mul_(momentum).add_(gradient), alpha=lr)

    return update


def adam(parameters: Tensors, lr: float, weight_decay: float = 0) -> Callable[[Tensors], None]:
    means, squares = ([torch.zeros_like(parameter) for parameter in parameters] for _ in range(2))
    powers = torch.tensor([0.9, 0.999], dtype=torch.float64)  # of the betas; Inductor gives NaN for beta ** count
    betas = powers.clone()

    def update(gradients: Tensors) -> None:
        rate, scale = (lr / (1 - powers[0])).float(), (1 - powers[1]).rsqrt().float()
        powers.mul_(betas)
        for parameter, mean, square, gradient in zip(parameters, means, squares, gradients, strict=True):
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient * gradient, 0.001)
            if weight_decay and parameter.ndim > 1:
                parameter.mul_(1 - lr * weight_decay)
            parameter.sub_(rate * mean / (square.sqrt() * scale + 1e-8))

    return update


# The `step` of torch.optim would split the compiled graph.
TRACEABLE_OPTIMIZERS = {"SGD": sgd, "Adam": adam, "AdamW": adam}


def load_network(workload: Workload, weights: Weights) -> nn.Module:
    network = NETWORKS[workload.name]()
    for name, tensor in named_tensors(network).items():
        tensor.copy_(torch.from_numpy(weights[name]))
    return network.to(memory_format=torch.channels_last)


def compute_loss(network: nn.Module, data: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if data.ndim == 4:
        data = data.to(memory_format=torch.channels_last)
    return nn.functional.cross_entropy(network(data).flatten(0, -2), labels.flatten())


def eager_training(network: nn.Module, workload: Workload) -> Train:
    """The usual loop, with a fused optimizer."""
    groups: list[dict[str, object]] = [{"params": list(network.parameters())}]
    if workload.settings.get("weight_decay"):  # fei decays no biases or norms
        matrices, vectors = ([x for x in network.parameters() if (x.ndim > 1) == wanted] for wanted in (True, False))
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = getattr(torch.optim, workload.optimizer)(groups, **workload.settings, fused=True)

    def train(data: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute_loss(network, data, labels)
        loss.backward()
        optimizer.step()
        return loss

    return train


def compiled_training(network: nn.Module, workload: Workload) -> Train:
    """Forward, backward and update as one graph, which is faster than compiling the network alone."""
    torch._dynamo.config.trace_autograd_ops = True
    parameters = list(network.parameters())
    update = TRACEABLE_OPTIMIZERS[workload.optimizer](parameters, **workload.settings)

    @torch.compile(fullgraph=True, dynamic=False)
    def train(data: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = compute_loss(network, data, labels)
        gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            update(gradients)
        return loss.detach()

    return train


def make_step(
    workload: Workload, weights: Weights, compiled: bool = False, context: str = "cpu", precision: str = "float32"
) -> Step:
    """A step on channels-last images. `context` and `precision` are as in fei."""
    # The momentum of a dead unit decays into denormal numbers, which are slow.
    torch.set_flush_denormal(True)
    device = torch.device(context)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    train = (compiled_training if compiled else eager_training)(load_network(workload, weights).to(device), workload)

    def step(data: Array, labels: Array) -> float:
        return train(torch.as_tensor(data, device=device), torch.as_tensor(labels, device=device)).item()

    return step


def save_starting_weights(name: str, path: str) -> None:
    """PyTorch's default initialization is the starting point of every contender."""
    torch.manual_seed(0)
    np.savez(path, **{key: value.numpy() for key, value in named_tensors(NETWORKS[name]()).items()})


def float64_losses(workload: Workload, weights: Weights) -> list[float]:
    """The first losses with next to no rounding, which shows how much of a float32 loss is noise."""
    train = eager_training(load_network(workload, weights).double(), workload)
    batches = [map(torch.from_numpy, batch) for batch in itertools.islice(workload.batches(), CHECKED_STEPS)]
    return [train(data.double() if data.is_floating_point() else data, labels).item() for data, labels in batches]


if __name__ == "__main__":
    save_starting_weights(*sys.argv[1:])
    print(json.dumps(float64_losses(WORKLOADS[sys.argv[1]], dict(np.load(sys.argv[2])))))

"""Muon and the weights' average, against optax and PyTorch, on the same sequence of gradients."""

from unittest import mock

import numpy as np
import optax
import torch

import fei
from fei import sym

RNG = np.random.default_rng(0)
SHAPES = {"tall": (48, 20), "wide": (12, 33), "square": (16, 16), "vector": (7,)}
START = {name: RNG.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}
GRADIENTS = [{name: RNG.normal(size=shape).astype("float32") for name, shape in SHAPES.items()} for _ in range(10)]


def trained(optimizer: fei.optim.Optimizer) -> fei.Module:
    loss = sum(sym.sum(sym.variable(name, init=START[name]) * sym.variable(f"d_{name}")) for name in SHAPES)
    module = fei.Module(loss, loss, data={f"d_{name}": shape for name, shape in SHAPES.items()})
    for gradients in GRADIENTS:
        module.train_step({f"d_{name}": gradient for name, gradient in gradients.items()}, optimizer)
    return module


def torch_steps(params: dict[str, torch.nn.Parameter], optimizer: torch.optim.Optimizer):
    for gradients in GRADIENTS:
        for name, param in params.items():
            param.grad = torch.tensor(gradients[name])
        optimizer.step()
        yield


def changes(label: str, ours, theirs):
    """Compares the distance from the start, which would otherwise hide an error in the updates."""
    for name in theirs:
        yield f"{label}, {name}", ours[name] - START[name], np.asarray(theirs[name]) - START[name]


def check_muon_against_torch():
    for options in ({}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.8}):
        params = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in START.items() if x.ndim == 2}
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # it iterates in 8 bits of precision
            list(torch_steps(params, torch.optim.Muon(params.values(), 0.05, **options)))
        ours = trained(fei.optim.Muon(0.05, **options)).get_params()
        yield from changes(f"torch Muon in float32 {options}", ours, {name: x.detach() for name, x in params.items()})


def check_muon_against_optax():
    """optax stores a matrix as (inputs, outputs), so it gets the transposes. Its Nesterov momentum is debiased."""
    muon = optax.contrib.muon(0.05, nesterov=False, weight_decay=0.1, adam_weight_decay=0.1)
    params = {name: x.T for name, x in START.items()}
    state = muon.init(params)
    for gradients in GRADIENTS:
        updates, state = muon.update({name: x.T for name, x in gradients.items()}, state, params)
        params = optax.apply_updates(params, updates)
    ours = trained(fei.optim.Muon(0.05, nesterov=False)).get_params()
    yield from changes("optax muon", ours, {name: x.T for name, x in params.items()})


def check_average():
    ours = trained(fei.optim.SGD(0.1, ema_decay=0.9)).averaged().get_params()
    params, ema = dict(START), optax.ema(0.9)
    state = ema.init(params)
    for gradients in GRADIENTS:
        params = {name: x - 0.1 * gradients[name] for name, x in params.items()}
        averages, state = ema.update(params, state)
    yield from changes("optax ema", ours, averages)

    # PyTorch's average starts as the first weights, which leaves them an extra share. Here that is taken out.
    model = torch.nn.ParameterDict({name: torch.tensor(x) for name, x in START.items()})
    averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    for _ in torch_steps(model, torch.optim.SGD(model.parameters(), 0.1)):
        averaged.update_parameters(model)
    first, excess = {name: x - 0.1 * GRADIENTS[0][name] for name, x in START.items()}, 0.9 ** len(GRADIENTS)
    theirs = {name: (x.detach().numpy() - excess * first[name]) / (1 - excess) for name, x in averaged.module.items()}
    yield from changes("torch AveragedModel, debiased", ours, theirs)

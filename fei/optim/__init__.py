"""Optimizers: pure functions on symbols, which are compiled into the training step."""

from fei.optim.adagrad import Adadelta, Adagrad
from fei.optim.adam import LAMB, Adam, Adamax, AdamW
from fei.optim.from_function import from_function
from fei.optim.muon import Muon
from fei.optim.optimizer import OPTIMIZERS, Optimizer, Update
from fei.optim.rmsprop import RMSprop
from fei.optim.schedules import SCHEDULES, Constant, Cosine, Factor, MultiFactor, OneCycle, Polynomial, Schedule, Warmup
from fei.optim.serialization import describe, rebuild
from fei.optim.sgd import SGD

__all__ = [
    "LAMB",
    "OPTIMIZERS",
    "SCHEDULES",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Constant",
    "Cosine",
    "Factor",
    "MultiFactor",
    "Muon",
    "OneCycle",
    "Optimizer",
    "Polynomial",
    "RMSprop",
    "Schedule",
    "Update",
    "Warmup",
    "describe",
    "from_function",
    "rebuild",
]

"""Callbacks, which observe or control `Module.fit_dataset`."""

from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.callbacks.checkpoint import Checkpoint
from fei.train.callbacks.early_stopping import EarlyStopping
from fei.train.callbacks.learning_rate import LearningRate
from fei.train.callbacks.monitor import Monitor
from fei.train.callbacks.reduce_on_plateau import ReduceOnPlateau
from fei.train.callbacks.throughput import Throughput
from fei.train.run.context import Run

__all__ = [
    "CALLBACKS",
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "LearningRate",
    "Monitor",
    "ReduceOnPlateau",
    "Run",
    "Throughput",
]

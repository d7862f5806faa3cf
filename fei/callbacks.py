"""Objects that watch or steer `fit_dataset`."""

from fei.train.callbacks.logging import LearningRate, Monitor, Throughput
from fei.train.callbacks.monitored import Checkpoint, EarlyStopping, ReduceOnPlateau
from fei.train.run.context import CALLBACKS, Callback, Run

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

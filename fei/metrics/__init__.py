"""Metrics. Each reduces a batch to totals that add up, so an epoch's value is exact at any batch size."""

from fei.metrics.base import METRICS, Metric
from fei.metrics.classification import AUC, F1, MCC, Accuracy, CrossEntropy, Perplexity, TopK
from fei.metrics.custom import Custom
from fei.metrics.detection import MeanAveragePrecision
from fei.metrics.regression import MAE, MSE, R2, RMSE
from fei.metrics.statistics import Mean, Norm

__all__ = [
    "AUC",
    "F1",
    "MAE",
    "MCC",
    "METRICS",
    "MSE",
    "R2",
    "RMSE",
    "Accuracy",
    "CrossEntropy",
    "Custom",
    "Mean",
    "MeanAveragePrecision",
    "Metric",
    "Norm",
    "Perplexity",
    "TopK",
]

"""Tabular data: CSV parsing, data frames, and the preprocessing that turns columns into features."""

from fei.data.tables.dataset import TableDataset
from fei.data.tables.sources import csv, data_frame

__all__ = ["TableDataset", "csv", "data_frame"]

"""Losses and metrics. Every module here is imported, so a loss registers by being in one."""

import importlib
import pkgutil

from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import LOSSES, BaseLoss, task_of
from gpuensemble.objectives.custom import CustomLoss, CustomLossAdapter, CustomMetric, load_loss

__all__ = [
    "LOSSES",
    "BaseLoss",
    "CustomLoss",
    "CustomLossAdapter",
    "CustomMetric",
    "Dataset",
    "load_loss",
    "task_of",
]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

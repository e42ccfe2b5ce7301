"""The losses of new_losses.py are in the registry for the tests of this folder alone."""

import pytest

from gpuensemble.objectives import LOSSES
from tests.objectives.new_losses import Cloglog, SoftplusPoisson

NEW_LOSSES = [LOSSES[loss.task].pop(loss.name) for loss in (SoftplusPoisson, Cloglog)]
POINTWISE = "regression", "binary", "multiclass"
ALL_LOSSES = [loss for task in POINTWISE for loss in LOSSES[task].values()] + NEW_LOSSES


@pytest.fixture(autouse=True)
def _new_losses(monkeypatch):
    for loss in NEW_LOSSES:
        monkeypatch.setitem(LOSSES[loss.task], loss.name, loss)

"""XGBoost's objectives and metrics for times to an event."""

import math

import numpy as np
from scipy import stats

from gpuensemble.compat.data import Data
from gpuensemble.compat.metrics import Metric
from gpuensemble.compat.objectives import Objective, zeros

DISTRIBUTIONS = {"normal": stats.norm, "logistic": stats.logistic, "extreme": stats.gumbel_l}
LEAST_LIKELIHOOD = 1e-12

# A negative label is a time at which a row was censored.
COX = Objective(
    "cox-nloglik",
    "exp",
    "cox",
    options={"y_format": "event_time"},
    start=zeros,
    encode=lambda y: np.column_stack([y > 0, abs(y)]),
)


def aft(distribution: str, scale: float) -> Objective:
    """The labels are a lower and an upper bound."""
    return Objective(
        "aft-nloglik",
        "exp",
        "aft",
        options={"y_format": "bounds", "aft_distribution": distribution, "aft_scale": scale},
        start=lambda y, weights: np.array(math.log(0.5)),
        loss_factor=scale * scale,
    )


def _cox_loss(hazards: np.ndarray, data: Data) -> float:
    ranks, is_event = np.unique(abs(data.label), return_inverse=True)[1], data.label > 0
    at_risk = np.cumsum(np.bincount(ranks, hazards)[::-1])[::-1]
    return float(np.log(at_risk[ranks] / hazards)[is_event].mean())


def _coverage(times: np.ndarray, data: Data) -> float:
    is_within = (data.label[:, 0] <= times) & (times <= data.label[:, 1])
    return float(np.average(is_within, weights=data.weight))


def metrics(distribution: str, scale: float) -> dict[str, Metric]:
    def aft_loss(times: np.ndarray, data: Data) -> float:
        noise, (lower, upper) = DISTRIBUTIONS[distribution], data.label.T
        with np.errstate(all="ignore"):  # bounds may be 0 or infinite
            low, high = np.log(data.label.T / times) / scale
            density = noise.pdf(low) / (scale * lower)
            likelihood = np.where(lower == upper, density, noise.cdf(high) - noise.cdf(low))
        losses = -np.log(np.maximum(likelihood, LEAST_LIKELIHOOD))
        return float(np.average(losses, weights=data.weight))

    return {
        "cox-nloglik": Metric(_cox_loss),
        "aft-nloglik": Metric(aft_loss),
        "interval-regression-accuracy": Metric(_coverage, True),
    }

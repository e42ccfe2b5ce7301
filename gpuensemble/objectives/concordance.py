"""Harrell's concordance index, in O(n log n)."""

from gpuensemble.aliases import Array, ArrayLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base import parameters as valid
from gpuensemble.data.arrays import as_array, as_finite
from gpuensemble.data.censoring import FORMATS, Times, read_times
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.frames import warn_if_misaligned
from gpuensemble.objectives.metrics import Measure, prepared_metric
from gpuensemble.objectives.survival import SurvivalLoss, integer_weights

# Risks that are no further apart count as tied, as in scikit-survival.
TIE_TOLERANCE = 1e-8


def concordance_index(
    y: ArrayLike, risk: ArrayLike, sample_weight: ArrayLike = None, *, y_format: str = "auto"
) -> float:
    """Compute Harrell's concordance index of any model's risks.

    Two rows have a known order if one's event came before the other's time. A time that is censored
    at that of an event comes after it, and two events at one time have no order.

    Parameters
    ----------
    y : array-like of shape (n_samples, 2) or structured array
        The events and times, or the bounds of the times, as `GradientBoostingSurvival` takes them.
    risk : array-like of shape (n_samples,)
        Higher for an earlier event, so negate predicted times. Risks within 1e-8 count as tied.
    sample_weight : array-like of shape (n_samples,), default=None
        A pair weighs the product of its rows' weights.
    y_format : {"auto", "event_time", "time_event", "bounds"}, default="auto"
        What the columns of `y` are.

    Returns
    -------
    float
        Of the pairs whose order is known, the fraction that the risks get right. Ties count half.

    Examples
    --------
    >>> from gpuensemble import concordance_index
    >>> concordance_index([(True, 2.0), (True, 5.0), (False, 7.0), (False, 3.0)], [9, 4, 6, 1])
    0.75
    """
    valid.check_argument("y_format", y_format, valid.one_of(*FORMATS))
    warn_if_misaligned(risk, {"y": y, "sample_weight": sample_weight}, "risk")
    times = read_times(y, "y", y_format, takes_bounds=True, takes_zero=True)
    with (backend := backend_of(risk := as_array(risk, "risk"))).active():
        risk = as_finite(risk, "risk", len(times[0]), backend)
        data = read_dataset(backend, risk[:, None], times, sample_weight)
        return _prepare(backend, data, 1.0)(data.X.T)()


@prepared_metric("survival", greater_is_better=True)
def concordance(backend: Backend, loss: SurvivalLoss, data: Dataset) -> Measure:
    return _prepare(backend, data, loss.risk_sign)


def _prepare(backend: Backend, data: Dataset, risk_sign: float) -> Measure:
    """Rank the rows latest first. Those after a row's event are then the first `n_later`."""
    xp, times, n_rows = backend.xp, Times.of(data.target), data.n_rows
    weights, starts = integer_weights(backend, data), xp.sort(times.lower, stable=False)
    # Integers in the order of the lower bounds, and of the upper bounds among them.
    keys = 2 * xp.searchsorted(starts, times.lower) + to_int(~times.is_exact)
    left, right = (xp.searchsorted(starts, times.upper, side=side) for side in ("left", "right"))
    order = xp.argsort(-keys, stable=False)
    descending = xp.take(-keys, order)
    ranks = xp.searchsorted(descending, -keys)
    n_later = xp.searchsorted(descending, to_int(left == right) - 2 * left) * to_int(times.event)
    running = xp.cumulative_sum(xp.take(weights, order), include_initial=True)
    n_pairs = backend.deferred_sum(to_float(xp.take(running, n_later)) * to_float(weights))()
    if n_pairs == 0.0:
        raise ValueError(
            f"The concordance index needs an event that comes before another row's time, and "
            f"these {n_rows} row(s) have none."
        )

    def measure(raw: Array) -> Deferred[float]:
        risks = risk_sign * raw[0, :]
        order = xp.argsort(risks, stable=False)
        risks, rank, weight, bound = (xp.take(x, order) for x in (risks, ranks, weights, n_later))
        n_lower = xp.searchsorted(risks, risks - TIE_TOLERANCE)
        n_no_higher = xp.searchsorted(risks, risks + TIE_TOLERANCE, side="right")
        halves = sum(backend.dominance_sums(rank, weight, n, bound) for n in (n_lower, n_no_higher))
        total = backend.deferred_sum(to_float(halves) * to_float(weight))
        return lambda: total() / (2 * n_pairs)

    return measure

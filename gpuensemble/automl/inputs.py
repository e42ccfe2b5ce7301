"""The inputs of a linear model or a neural network: bounded, centred numbers with no gaps.

A number is standardised and clipped. It may also get a ramp between each two of its quantiles
(Gorishniy's piecewise-linear encoding). Frequent categories get an indicator, and a column of many
also their smoothed mean targets.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuensemble.automl.table import Rows
from gpuensemble.backends.rules.sampling import draw

QUANTILE_ROWS = 4_000
TAIL, MOST_DEVIATIONS = 0.002, 6.0  # where a number is clipped
SKEWED = 0.55  # a number is, if its middle 80% deviate by less than this fraction of all
MOST_INDICATORS, LEAST_ROWS = 32, 3  # of a column; of a category with an indicator
FEW_CATEGORIES, MOST_MEANS, PRIOR_ROWS, N_FOLDS = 12, 10, 8.0, 8  # for the mean targets
INDICATOR_SIZE, RAMP_SIZE = 1.5, 0.5  # beside a deviation of 1 for the others
RAMP, INDICATOR, MEAN = range(3)


class Inputs(NamedTuple):
    """All arrays but `means` have an entry for each input, and those of one kind are in a row."""

    kinds: np.ndarray  # ascending
    sources: np.ndarray  # columns of the matrix
    # A ramp rises from 0 to 1 between the two. An indicator is 1 at `low`, or where that is NaN
    # for missing values. The mean targets of a column's categories are `means[low:high]`.
    low: np.ndarray
    high: np.ndarray
    centres: np.ndarray  # subtracted; a ramp takes this value where its source is missing
    sizes: np.ndarray  # then multiplied
    means: np.ndarray  # for each column and output: one for missing values, then by category

    def compute(self, X: np.ndarray, dtype: type = np.float32) -> np.ndarray:
        """Of shape (n_rows, n_inputs), and laid out input by input."""
        values = X.T[self.sources].astype(np.float64, copy=False)
        ramps, flags, means = np.split(values, cuts := self.kinds.searchsorted([INDICATOR, MEAN]))
        lows, highs = (np.split(x[:, None], cuts) for x in (self.low, self.high))
        centres, missing = self.centres[:, None], np.isnan(flags) & np.isnan(lows[INDICATOR])
        np.clip(ramps, lows[RAMP], highs[RAMP], out=ramps)
        ramps -= lows[RAMP]
        ramps /= highs[RAMP] - lows[RAMP]
        np.copyto(ramps, centres[: len(ramps)], where=np.isnan(ramps))
        flags[...] = (flags == lows[INDICATOR]) | missing
        is_known = (means >= 0.0) & (means < highs[MEAN] - lows[MEAN] - 1.0)
        places = lows[MEAN] + np.where(is_known, means + 1.0, 0.0)
        means[...] = self.means[places.astype(np.intp)]
        values -= centres
        return np.multiply(values, self.sizes[:, None], out=np.empty(values.shape, dtype)).T


def fit_inputs(
    rows: Rows, columns: list[int], categorical: list[int], n_ramps: int, seed: int
) -> tuple[Inputs, np.ndarray]:
    """The inputs from those columns, and their values for the rows, with out-of-fold means."""
    entries: list[tuple[int, int, float, float, float]] = []  # a size of 0 is still to be found
    tables, out_of_fold, n_means = [np.zeros(0)], [], 0
    target, weights = rows.outputs(MOST_MEANS), rows.relative_weights()
    # By the numbers, so that copies of a row share a fold.
    folds = draw(seed, _row_keys(rows.X)) % N_FOLDS
    for j in columns:
        values = rows.X[:, j]
        if np.isnan(values).any():
            entries.append((INDICATOR, j, np.nan, np.nan, INDICATOR_SIZE))
        if j not in categorical:
            entries += [(RAMP, j, *ramp) for ramp in _ramps(values, n_ramps)]
            continue
        codes = np.nan_to_num(values + 1.0).astype(np.intp)
        counts = np.bincount(codes)[1:]
        frequent = np.argsort(-counts, kind="stable")[:MOST_INDICATORS]
        frequent = frequent[counts[frequent] >= LEAST_ROWS][: 1 if len(counts) == 2 else None]
        entries += [(INDICATOR, j, code, code, INDICATOR_SIZE) for code in frequent.tolist()]
        for output in target if np.count_nonzero(counts) > FEW_CATEGORIES else ():
            table, by_row = _target_means(codes, folds, output, weights)
            entries.append((MEAN, j, n_means, n_means := n_means + len(table), 0.0))
            tables.append(table)
            out_of_fold.append(by_row)
    entries.sort(key=lambda entry: entry[0])
    kinds, sources, low, high, sizes = np.array(entries).reshape(-1, 5).T
    zeros, means = np.zeros(len(kinds)), np.concatenate(tables)
    inputs = Inputs(
        kinds.astype(np.int64), sources.astype(np.int64), low, high, zeros, zeros + 1, means
    )
    values = inputs._replace(centres=zeros).compute(rows.X).T
    if out_of_fold:
        values[-len(out_of_fold) :] = out_of_fold
    is_known = (kinds != RAMP)[:, None] | ~np.isnan(rows.X.T)[inputs.sources]
    n_known = np.maximum(is_known.sum(axis=1), 1)
    centres = values.sum(axis=1, dtype=np.float64) / n_known
    values -= centres[:, None].astype(np.float32)
    values *= is_known
    deviations = np.sqrt(np.einsum("ij,ij->i", values, values) / n_known)
    sizes = np.where(sizes > 0.0, sizes, (deviations > 1e-6) / np.maximum(deviations, 1e-6))
    values *= sizes[:, None].astype(np.float32)
    return inputs._replace(centres=centres, sizes=sizes), np.ascontiguousarray(values.T)


def _row_keys(X: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        bits = X.astype(np.float32).view(np.uint32)
    return (bits @ np.arange(1, 2 * X.shape[1], 2, dtype=np.uint32)).astype(np.int64)


def _ramps(values: np.ndarray, n_ramps: int) -> list[tuple[float, float, float]]:
    """The ends of each ramp, and its size."""
    values = values.astype(np.float64)
    values = values[np.abs(values) < 1e300]
    if len(values) == 0 or (least := values.min()) == (most := values.max()):
        return []
    values = np.sort(values[:: len(values) // QUANTILE_ROWS + 1])

    def at(*fractions: float) -> list[float]:
        return values[np.rint(np.array(fractions) * (len(values) - 1)).astype(np.intp)].tolist()

    low, high = at(TAIL, 1 - TAIL)
    if low == high:
        return [(least, most, INDICATOR_SIZE)]
    unit = (values.clip(low, high) - low) / (high - low)
    top, bottom = (unit.mean() + sign * MOST_DEVIATIONS * unit.std() for sign in (1, -1))
    ramps = [(low + max(bottom, 0.0) * (high - low), high - max(1 - top, 0.0) * (high - low), 0.0)]
    first, last = at(0.1, 0.9)
    middle = (values.clip(first, last) - low) / (high - low)
    if first < last and middle.std() < SKEWED * unit.std():
        ramps.append((first, last, 0.0))
    knots = sorted(set(at(*np.linspace(0.0, 1.0, n_ramps + 1))))
    ramps += [(a, b, RAMP_SIZE) for a, b in pairwise(knots) if len(knots) > 2]
    return [ramp for ramp in ramps if ramp[0] < ramp[1]]


def _target_means(
    codes: np.ndarray, folds: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By category, and for each row from the other folds."""
    cells, size = codes * N_FOLDS + folds, (codes.max() + 1) * N_FOLDS
    centred = weights * (target - np.average(target, weights=weights))
    sums, counts = (np.bincount(cells, x, size).reshape(-1, N_FOLDS) for x in (centred, weights))
    total, count = sums.sum(axis=1, keepdims=True), counts.sum(axis=1, keepdims=True) + PRIOR_ROWS
    return (total / count)[:, 0], ((total - sums) / (count - counts)).ravel()[cells]

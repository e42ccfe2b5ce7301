"""A linear model to start boosting from, as one tree for each feature.

Trees need many rounds and many rows to learn a slope, and each step of their staircase has noise
of its own. Ridge regression learns it from all rows at once. It is fitted on the host to a sample,
with each feature rounded to equal steps, so that a tree over those steps holds its term.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules.sampling import DRAW_MASK, draw
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.base.algebra import pairwise_sum
from gpuensemble.base.ridge import ENTRY_BITS, as_integers, fit_ridge, product
from gpuensemble.boosting.settings import LARGEST_COUNT
from gpuensemble.data.binning import midway
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.structure import left_children
from gpuensemble.model.trees import Trees
from gpuensemble.objectives.base import BaseLoss, InitialScores

MOST_FEATURES = 256  # the solver takes cubic time
MOST_ROWS, MOST_CELLS = 1 << 14, 1 << 19  # of the sample
# The index of the sample's key under the seed. Trees take those from 0 up.
SAMPLE_INDEX = DRAW_MASK - 2
LAST_STEP = (1 << ENTRY_BITS) - 1
TAIL = 0.005  # the fraction of the rows at either end of a feature where its term is flat
PENALTIES = 2.0 ** np.arange(-6, 16, 2)  # in rows' worth of Hessian
NEWTON_STEPS, HALVINGS, LEAST_HESSIAN = 4, 8, 1e-3
# All the terms together may be rounded by about this fraction of the noise's deviation.
ROUNDING = 0.1


class Sample(NamedTuple):
    features: np.ndarray  # (n_features, n_rows)
    target: np.ndarray
    raw: np.ndarray  # the baseline plus any offset
    counts: np.ndarray  # how many independent rows each is worth
    weight_unit: float  # the weight in the whole table that a count of 1 stands for


class Steps(NamedTuple):
    """A feature's occupied steps in ascending order, and its missing values."""

    feature: int
    numbers: np.ndarray  # from 0 to LAST_STEP
    thresholds: np.ndarray  # between them
    by_row: np.ndarray  # the index of each row's step; one past the last if it is missing

    @property
    def has_missing(self) -> bool:
        return self.by_row.max() == len(self.numbers)

    def columns(self) -> np.ndarray:
        """Its columns of the design, by step and last for a missing value: (1 or 2, n + 1)."""
        slope = np.append(self.numbers - self.numbers[len(self.numbers) // 2], 0.0)
        is_missing = np.arange(len(slope)) == len(self.numbers)
        return np.array([slope, is_missing][: 1 + self.has_missing])


def check_linear_start(loss: BaseLoss, n_features: int) -> None:
    if not loss.takes_linear_start:
        raise ValueError(
            "linear_start needs the squared error of one target, or the log loss of two classes."
        )
    if n_features > MOST_FEATURES:
        raise ValueError(f"linear_start takes up to {MOST_FEATURES} features; X has {n_features}.")


def fit_linear_start(
    backend: Backend,
    loss: BaseLoss,
    data: Dataset,
    initial: InitialScores,
    features: np.ndarray,
    seed: int,
    fraction: float,
) -> Trees | None:
    """That fraction of a linear model of those features. None if it would add nothing."""
    if len(features) == 0:
        return None
    sample = _draw_sample(backend, data, features, draw(seed, SAMPLE_INDEX), initial.baseline[0])
    whole_counts = as_integers(sample.counts, 30)[0] + 1.0
    found = map(_find_steps, features.tolist(), sample.features, [whole_counts] * len(features))
    steps = [own for own in found if own is not None]
    if not steps:
        return None
    tables = [own.columns() for own in steps]
    columns = [table[:, own.by_row] for table, own in zip(tables, steps, strict=True)]
    design = np.concatenate([np.ones((1, len(sample.target))), *columns]).T
    del columns
    coefficients, noise, fall = _newton(loss, sample, design, initial)

    by_feature = np.split(coefficients[1:] * fraction, np.cumsum([len(x) for x in tables])[:-1])
    hessian = _derivatives(loss, sample, sample.raw, initial)[1] * sample.counts
    hessian, unit = as_integers(hessian, 30)
    precision, constant = ROUNDING * noise / math.sqrt(len(steps)), coefficients[0] * fraction
    terms = []
    for own, table, factors in zip(steps, tables, by_feature, strict=True):
        values, cover = pairwise_sum(table.T * factors), np.bincount(own.by_row, hessian + 1.0)
        values = values[: len(cover)]
        mean = pairwise_sum(values * cover) / cover.sum()
        constant += mean
        if np.ptp(values) > precision:
            term = _Term(own.feature, own.thresholds, values - mean, cover, own.has_missing)
            terms.append(term.merged(precision))
    if not terms:
        return None
    trees = _as_trees(terms, constant / len(terms), initial.gradient_scale)
    trees.cover *= unit * sample.weight_unit
    # Terms of correlated features cancel, so their own gains would add up to too much.
    trees.gain *= fall * fraction * (2.0 - fraction) * sample.weight_unit / exact_sum(trees.gain)
    return trees


def _draw_sample(
    backend: Backend, data: Dataset, features: np.ndarray, key: int, baseline: float
) -> Sample:
    size = min(data.n_rows, MOST_ROWS, MOST_CELLS // data.features.shape[1])
    bounds = np.arange(size + 1) * data.n_rows // size
    rows = bounds[:-1] + draw(key, np.arange(size)) % np.diff(bounds)
    X = data.features.host_rows(rows)
    X = (X.toarray() if issparse(X) else X).T[features]  # type: ignore[union-attr]
    part = data.without_features().take(backend, backend.from_host(rows))
    target = backend.to_host(part.target)[0].astype(np.float64)
    offset = np.zeros(size) if part.offset is None else backend.to_host(part.offset)[0]
    weights = backend.to_host(part.weights.times(backend.from_host(np.ones(size))))
    weights = weights / (largest := weights.max())
    total = exact_sum(weights)
    is_counted = part.weights.values is None and largest * total <= LARGEST_COUNT * size
    per_weight = (largest if is_counted else total / exact_sum(weights * weights)) / data.n_copies
    in_table = data.weights.total(data.n_rows) / data.weights.scale
    return Sample(X, target, baseline + offset, weights * per_weight, in_table / total / per_weight)


def _find_steps(feature: int, values: np.ndarray, counts: np.ndarray) -> Steps | None:
    distinct, by_row = np.unique(values.astype(np.float64) + 0.0, return_inverse=True)
    distinct, is_finite = distinct[~np.isnan(distinct)], np.isfinite(distinct)
    finite = np.flatnonzero(is_finite)
    if len(finite) < 2:
        return None
    below = np.cumsum(np.bincount(by_row, counts)[finite])
    first, last = finite[np.searchsorted(below, [TAIL * below[-1], (1 - TAIL) * below[-1]])]
    low, high = distinct[[first, last] if first < last else finite[[0, -1]]]
    if not (half_range := high / 2 - low / 2):
        return None
    numbers = np.rint((np.clip(distinct, low, high) / 2 - low / 2) / half_range * LAST_STEP)
    is_first = np.diff(numbers, prepend=-1.0) > 0
    firsts = np.flatnonzero(is_first)
    thresholds = midway(distinct[firsts[1:] - 1], distinct[firsts[1:]]) + 0.0
    by_distinct = np.append(np.cumsum(is_first) - 1, len(firsts))
    return Steps(feature, numbers[firsts], thresholds, by_distinct[by_row])


def _derivatives(
    loss: BaseLoss, sample: Sample, raw: np.ndarray, initial: InitialScores
) -> tuple[np.ndarray, np.ndarray, float]:
    """The gradients, the Hessians and the total loss, in the units of the kernels."""
    rules = loss.rules
    assert rules.inverse_link is not None
    arguments = rules.inverse_link(raw), sample.target, 0.0
    total = exact_sum(rules.value(*arguments, initial.loss_factor) * sample.counts)
    hessian = rules.hessian(*arguments) + np.zeros(len(raw))
    return rules.gradient(*arguments) / initial.gradient_scale, hessian, total


def _newton(
    loss: BaseLoss, sample: Sample, design: np.ndarray, initial: InitialScores
) -> tuple[np.ndarray, float, float]:
    """The coefficients, the deviation of the noise, and twice the fall in the loss."""
    n_rows, n_observations = len(design), exact_sum(sample.counts)
    variances = (design * design).sum(axis=0) / n_rows - (design.sum(axis=0) / n_rows) ** 2
    coefficients, penalties = np.zeros(design.shape[1]), PENALTIES
    gradient, hessian, total = _derivatives(loss, sample, sample.raw, initial)
    fitted, before, is_quadratic = np.zeros(n_rows), total, loss.has_constant_hessian
    for _ in range(1 if is_quadratic else NEWTON_STEPS):
        if not gradient.any():
            break
        hessian = np.maximum(hessian, LEAST_HESSIAN)
        problem = design, fitted - gradient / hessian, hessian * sample.counts, variances
        goal, penalty = fit_ridge(*problem, penalties, n_observations if is_quadratic else None)
        penalties = PENALTIES[(penalty / 4 <= PENALTIES) & (penalty * 4 >= PENALTIES)]
        for _ in range(HALVINGS):
            trial = product(design, goal)
            found = _derivatives(loss, sample, sample.raw + trial * initial.gradient_scale, initial)
            if found[2] < total:
                coefficients, fitted, (gradient, hessian, total) = goal, trial, found
                break
            goal = goal / 2 + coefficients / 2
    noise = math.sqrt(2.0 * total / n_observations) if is_quadratic else 1.0
    return coefficients, noise, 2.0 * (before - total)


class _Term(NamedTuple):
    """A step function of one feature. Any missing values have the last step."""

    feature: int
    thresholds: np.ndarray
    values: np.ndarray
    cover: np.ndarray  # whole numbers, so that their sums are exact
    has_missing: bool

    def merged(self, precision: float) -> "_Term":
        """Join the neighbouring steps whose values round alike."""
        is_first = np.diff(np.floor(self.values / max(precision, 2.0**-60)), prepend=np.inf) != 0
        is_first[-1] |= self.has_missing
        steps = np.cumsum(is_first) - 1
        cover = np.bincount(steps, self.cover)
        values = np.bincount(steps, self.cover * self.values) / cover
        thresholds = self.thresholds[is_first[1 : len(self.thresholds) + 1]]
        return self._replace(thresholds=thresholds, values=values, cover=cover)


def _as_trees(terms: list[_Term], constant: float, scale: float) -> Trees:
    """A balanced tree for each term. A node is a range of the steps of all terms in a row."""
    ends = np.cumsum([len(term.values) for term in terms])
    values = np.concatenate([term.values for term in terms])
    cover = np.concatenate([term.cover for term in terms])
    # Each step's upper bound. That of the last value parts the values from the missing ones.
    bounds = np.concatenate([[*x.thresholds, *[np.inf] * (1 + x.has_missing)] for x in terms])
    begin, end, levels = np.append(0, ends[:-1]), ends, []
    cut = np.where([term.has_missing for term in terms], end - 1, (begin + end) // 2)
    while len(begin):
        levels.append(np.array([begin, cut, end]))
        parents = levels[-1][:, end - begin > 1]
        begin, end = parents[:2].T.ravel(), parents[1:].T.ravel()
        cut = (begin + end) // 2
    table = np.concatenate(levels, axis=1)
    tree = np.searchsorted(ends, table[0], side="right")
    (begin, cut, end), tree = table[:, np.argsort(tree, kind="stable")], np.sort(tree)
    is_split = end - begin > 1
    covers, sums = (np.cumulative_sum(x, include_initial=True) for x in (cover, cover * values))
    left, right = covers[cut] - covers[begin], covers[end] - covers[cut]
    gap = (sums[cut] - sums[begin]) / np.maximum(left, 1.0) - (sums[end] - sums[cut]) / right
    start = np.cumulative_sum(np.bincount(tree), include_initial=True)
    threshold = np.where(is_split, bounds[cut - 1], 0.0)
    nodes = Nodes(
        start=start,
        output=np.zeros(len(terms), dtype=np.int32),
        feature=np.where(is_split, np.array([x.feature for x in terms])[tree], LEAF).astype("i4"),
        threshold=threshold,
        missing_left=is_split & (threshold < np.inf) & (left >= right),
        left=np.where(is_split, left_children(start, is_split), np.cumsum(~is_split) - 1).astype(
            "i4"
        ),
        value=(values[begin[~is_split], None] + constant) * scale,
    )
    return Trees(nodes, left + right, gap * gap * left * right / (left + right))

"""From the levels of categorical columns to the numbers that trees see.

A column of few levels keeps them, for splits on sets. In one of many, the best set would mostly fit
noise, so each level becomes a single number: the mean target of its rows, drawn towards the overall
mean. A training row gets that mean from the other folds only, and so never sees its own target.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.data.encoding import Blend, Encoding, Levels
from gpuensemble.data.examples import Examples
from gpuensemble.data.streams.stream import column_of, set_column

# What stands for a level of a column that has too many for sets. A rank among the means tells all
# levels apart, and is not cross-fitted: it is for a tree that has to reproduce its training rows.
Stand = Literal["mean", "rank", "frequency"]

N_FOLDS = 5
FOLD_KEY = 0x2545F491
SMOOTHING_RANGE = 1.0, 100.0
POWER_STEPS = 8
# The integer that the weight of all rows together becomes.
WHOLE = 2.0**60


def encode_levels(
    backend: Backend, data: Examples, encoding: Encoding, max_native: int, stand: Stand
) -> tuple[Examples, Encoding]:
    """Number the levels, unless an earlier fit has. `data.X` is from `data.features`, and changes.

    `max_native` is at most 255.
    """
    if not encoding.levels:
        return data, encoding
    xp, rows, fitted = backend.xp, _Rows(backend, data), {}
    for feature, levels in encoding.levels.items():
        # Group 0 has the missing values.
        groups = to_int(column_of(backend, data.X, feature)) + 1
        if levels.numbers is None:
            levels, groups = _by_first_appearance(backend, levels, groups)
            levels = _number(rows, levels, groups, max_native, stand)
        if levels.blend is not None:
            column = _cross_fitted(rows, groups, len(levels.names) + 1, levels.blend)
        else:
            column = xp.take(backend.from_host(np.roll(np.asarray(levels.numbers), 1)), groups)
        set_column(backend, data.X, feature, column)
        fitted[feature] = levels
    is_native = np.zeros(data.X.shape[1], dtype=np.bool_)
    is_native[[feature for feature, levels in fitted.items() if levels.is_native]] = True
    data = data._replace(is_categorical=is_native if is_native.any() else is_native[:0])
    return data, replace(encoding, levels=fitted)


class _Rows:
    """Exact weighted sums over groups of rows, and the targets' part in them."""

    def __init__(self, backend: Backend, data: Examples) -> None:
        xp = backend.xp
        self.backend, self.data, self.n_rows = backend, data, data.X.shape[0]
        self.ones = xp.ones(self.n_rows, dtype=xp.float64, device=backend.device)
        weights = data.weights.times(self.ones)
        weights = weights / xp.max(weights)
        self._weights = weights * (WHOLE / exact_sum(weights))

    @cached_property
    def folds(self) -> Array:
        every = self.backend.xp.arange(self.n_rows, device=self.backend.device)
        return (draw(FOLD_KEY, every) * N_FOLDS) >> 32

    def sums(self, groups: Array, n_groups: int, x: Array) -> np.ndarray:
        """Each group's sum of weight times x, for x within [-2, 2]."""
        groups = self.backend.xp.astype(groups, self.backend.xp.int32)
        return self.backend.group_sums(groups, to_int(x * self._weights), n_groups)

    def in_rows(self, sums: np.ndarray) -> np.ndarray:
        """Sums in units of the mean weight of a row."""
        return sums * (self.n_rows / WHOLE)

    def spread(self, by_group: np.ndarray, groups: Array) -> Array:
        return self.backend.xp.take(self.backend.from_host(by_group), groups)

    def centred(self, x: Array) -> Array:
        """x less its mean, scaled into [-1, 1]."""
        x = x - self.data.weights.mean(x)
        return x / (float(self.backend.xp.max(abs(x))) or 1.0)

    @cached_property
    def outputs(self) -> list[Array]:
        """Each output's class indices, or its values at mean 0 and variance 1."""
        columns = [self.data.target[:, k] for k in range(self.data.target.shape[1])]
        if self.data.classes:
            return list(map(to_int, columns))
        columns = list(map(self.centred, columns))
        return [x / (math.sqrt(self.data.weights.mean(x * x)) or 1.0) for x in columns]

    def project(self, direction: list[np.ndarray]) -> Array:
        """The targets as one centred number a row."""
        total = 0.0
        for output, part in zip(self.outputs, direction, strict=True):
            total += self.spread(part, output) if self.data.classes else output * float(part[0])
        return self.centred(total)

    def correlate(self, x: Array) -> list[np.ndarray]:
        """The direction in which the targets vary with a centred x."""
        if not self.data.classes:
            return [np.array([self.data.weights.mean(x * output)]) for output in self.outputs]
        by_output = zip(self.outputs, self.data.classes, strict=True)
        return [self.sums(output, len(classes), x) / WHOLE for output, classes in by_output]


def _by_first_appearance(backend: Backend, levels: Levels, groups: Array) -> tuple[Levels, Array]:
    """The levels that have rows, in an order that does not depend on their names."""
    xp, n_groups = backend.xp, len(levels.names) + 1
    sizes = backend.group_sums(xp.astype(groups, xp.int32), xp.ones_like(groups), n_groups)
    present = np.flatnonzero(sizes[1:]) + 1
    # Short keys are sorted by radix.
    order = xp.argsort(xp.astype(groups, xp.uint16) if n_groups <= 2**16 else groups, stable=True)
    firsts = xp.take(order, backend.from_host((np.cumsum(sizes) - sizes)[present]))
    present = present[np.argsort(backend.to_host(firsts))]
    renumbered = np.zeros(n_groups, dtype=np.int64)
    renumbered[present] = np.arange(1, len(present) + 1)
    names = [levels.names[group - 1] for group in present.tolist()]
    return Levels(names), xp.take(backend.from_host(renumbered), groups)


def _number(rows: _Rows, levels: Levels, groups: Array, max_native: int, stand: Stand) -> Levels:
    names, n_groups = levels.names, len(levels.names) + 1
    if 0 < len(names) <= max_native:
        return Levels(names, _with_missing(np.arange(len(names))), is_native=True)
    sizes = rows.in_rows(rows.sums(groups, n_groups, rows.ones))
    if stand == "frequency":
        return Levels(names, np.roll(sizes / rows.n_rows, -1).astype(np.float32))
    direction = _principal_direction(rows, groups, sizes)
    target = rows.project(direction)
    totals = rows.in_rows(rows.sums(groups, n_groups, target))
    smoothing = _smoothing(sizes, totals, rows.data.weights.mean(target * target), rows.n_rows)
    means = (totals / (sizes + smoothing))[1:]
    if stand == "rank":
        return Levels(names, _with_missing(np.argsort(np.argsort(means, kind="stable"))))
    return Levels(names, _with_missing(means), blend=Blend(direction, smoothing))


def _with_missing(numbers: np.ndarray) -> np.ndarray:
    return np.append(numbers, np.nan).astype(np.float32)


def _principal_direction(rows: _Rows, groups: Array, sizes: np.ndarray) -> list[np.ndarray]:
    """The mix of classes or outputs in which the levels differ most, by power iteration."""
    widths = list(map(len, rows.data.classes)) or [1] * len(rows.outputs)
    if widths in ([1], [2]):
        return [np.arange(1.0, widths[0] + 1)]
    # A start that no regular pattern of classes is orthogonal to.
    start = draw(FOLD_KEY, np.arange(sum(widths))) / 2.0**32
    direction = np.split(start, np.cumsum(widths)[:-1])
    for _ in range(POWER_STEPS):
        totals = rows.in_rows(rows.sums(groups, len(sizes), rows.project(direction)))
        means = totals / (sizes + SMOOTHING_RANGE[0])
        direction = rows.correlate(rows.centred(rows.spread(means, groups)))
    return direction


def _smoothing(sizes: np.ndarray, totals: np.ndarray, variance: float, n_rows: int) -> float:
    """The variance within levels over that between them, by a one-way analysis of variance."""
    least, most = SMOOTHING_RANGE
    sizes, totals = sizes[sizes > 0.0], totals[sizes > 0.0]
    explained = math.fsum((totals * totals / sizes).tolist())
    within = (variance * n_rows - explained) / max(n_rows - len(sizes), 1)
    between = (explained - (len(sizes) - 1) * within) / n_rows
    return most if within >= most * between or between <= 0.0 else max(within / between, least)


def _cross_fitted(rows: _Rows, groups: Array, n_groups: int, blend: Blend) -> Array:
    """A level that the other folds lack is missing, as an unseen one will be."""
    cells = groups * N_FOLDS + rows.folds

    def in_other_folds(x: Array) -> np.ndarray:
        sums = rows.sums(cells, n_groups * N_FOLDS, x).reshape(n_groups, N_FOLDS)
        return rows.in_rows(sums.sum(axis=1, keepdims=True) - sums)

    sizes, totals = in_other_folds(rows.ones), in_other_folds(rows.project(blend.direction))
    means = np.where(sizes > 0.0, totals / (sizes + blend.smoothing), np.nan)
    means[0] = np.nan
    return rows.spread(means.astype(np.float32).ravel(), cells)

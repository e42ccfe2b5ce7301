"""What an automatic ensemble is to learn: the rows, the metrics and the folds."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from gpuensemble.aliases import ArrayLike, EstimatorLike, TableLike
from gpuensemble.automl.selection import Selector
from gpuensemble.automl.table import Rows, host_backend, rows_of, sample_rows, target_of
from gpuensemble.base import parameters as valid
from gpuensemble.boosting.hold_out import HoldOut, split_by, stratified_masks
from gpuensemble.data.copies import copies_in
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.folds import Fold, read_folds, with_whole_groups
from gpuensemble.data.groups import by_first_appearance, with_groups
from gpuensemble.data.labels import require_two_classes
from gpuensemble.objectives.base import LOSSES, BaseLoss, task_of
from gpuensemble.objectives.eval_metric import choose_metrics
from gpuensemble.objectives.metrics import Metric, default_metric
from gpuensemble.stacking.folds import CrossValidation
from gpuensemble.stacking.members import FitData, HostCache

N_FOLDS = 5
# From this many rows a fold holds out a tenth, and never more than MOST_HELD_OUT.
MANY_ROWS, MOST_HELD_OUT = 8_000, 25_000
# A sparse matrix of no more cells is made dense, so that every member can take it.
MOST_DENSE_CELLS = 1 << 24
# With less time than this for each value of X, a sample of the rows gives the better model.
VALUES_PER_THREAD_SECOND, LEAST_ROWS = 750_000, 2_000
METRIC_TRIAL_ROWS = 10_000


class Task(NamedTuple):
    data: Dataset
    rows: Rows  # the same, as members take them
    groups: np.ndarray | None  # the ids of the user's
    loss: BaseLoss
    metrics: dict[str, Metric]  # the last decides

    @property
    def has_own_metric(self) -> bool:
        return [*self.metrics.values()][-1] != default_metric(self.loss)

    @property
    def fit_data(self) -> FitData:
        numbers = np.arange(self.data.n_rows) if self.data.kept is None else self.data.kept
        return FitData(HostCache(self.rows.X), HostCache(self.rows.y), numbers)

    def selector(self, rows: np.ndarray) -> Selector:
        held_out = self.data.without_features().take(host_backend(), rows)
        return Selector(held_out, self.loss, self.metrics)

    def folds(self, cv: CrossValidation, X: TableLike, y: ArrayLike, seed: int) -> list[Fold]:
        """X and y are as given. There are no folds if no row can be spared."""
        data, host = self.data, host_backend()
        if cv is None or valid.is_integer(cv):
            if self.groups is not None and not self.groups.any():
                raise ValueError("groups has a single group, so no rows can be held out.")
            fraction = min(0.1, MOST_HELD_OUT / data.n_rows) if data.n_rows >= MANY_ROWS else 0.2
            size = (1 / int(cv), int(cv)) if cv else (fraction, N_FOLDS)
            masks = stratified_masks(host, data, data.target[0], *size, seed)
            folds = [Fold(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
            if self.rows.n_classes:  # a short search takes only the first
                folds.sort(key=lambda fold: -np.count_nonzero(np.bincount(self.rows.y[fold.test])))
            return list(filter(self._is_usable, folds))
        if hasattr(cv, "split"):
            folds = split_by(host, cv, data, X, y, self.groups, "cv")
        else:
            folds = read_folds(cv, "cv", data.n_given, data.kept)
            folds = folds if data.groups is None else with_whole_groups(folds, data.groups, "cv")
        return list(filter(self._is_usable, HoldOut.of_splitter(folds, data.n_rows).chosen or []))

    def _is_usable(self, fold: Fold) -> bool:
        if len(fold.train) == 0 or len(fold.test) == 0:
            return False
        return not self.rows.n_classes or bool(np.ptp(self.rows.y[fold.train]))


def make_task(estimator: EstimatorLike, data: Dataset, groups: np.ndarray | None) -> Task:
    """The metrics are the estimator's. What is wrong with one shows here, before any search."""
    if data.classes:
        require_two_classes(data.classes[0])
    host, kind = host_backend(), task_of(data.classes)
    n_outputs = len(data.classes[0]) if kind == "multiclass" else 1
    loss = LOSSES[kind]["log_loss" if data.classes else "squared_error"].create(n_outputs, {})
    data = with_groups(host, data, groups, copies_in(data))
    if data.classes:
        data = data._replace(target=data.target.astype(np.float32))
    rows = rows_of(data)
    if issparse(rows.X) and math.prod(rows.X.shape) <= MOST_DENSE_CELLS:
        rows = rows._replace(X=rows.X.toarray())  # type: ignore[attr-defined]
    few = sample_rows(rows.y, min(data.n_rows, METRIC_TRIAL_ROWS), 0)
    at = host, loss, data.without_features().take(host, few)
    metrics = choose_metrics(estimator, loss, host)
    for name, metric in metrics.items():
        if metric.resolve:
            metrics[name] = metric.resolve(*at, name == [*metrics][-1])
        metrics[name].prepare(*at)
    return Task(data, rows, groups, loss, metrics)


def affordable_rows(
    data: Dataset, groups: np.ndarray | None, thread_seconds: float, seed: int
) -> tuple[Dataset, np.ndarray | None]:
    """All rows, or a sample if the time would be gone before much was learned from them."""
    most = thread_seconds * VALUES_PER_THREAD_SECOND / data.features.values_per_row
    if data.n_rows <= (most := max(most, LEAST_ROWS)):
        return data, groups
    rows = sample_rows(target_of(data), int(most), seed)
    kept = rows if data.kept is None else data.kept[rows]
    sample = data.take(host_backend(), rows)._replace(kept=kept, n_dropped=data.n_given - len(rows))
    return sample, None if groups is None else by_first_appearance(groups[rows])

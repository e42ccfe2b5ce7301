"""Which training rows a booster holds out. A group is held out whole or not at all."""

from typing import NamedTuple

import numpy as np
from sklearn.model_selection import BaseCrossValidator

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.sampling import DRAW_MASK, DRAW_RANGE, draw
from gpuensemble.boosting import auto
from gpuensemble.boosting.loop import Plan
from gpuensemble.data.categories.encoder import CategoryEncoder
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.folds import Fold, is_stock, read_folds, stock_folds, with_whole_groups

# The index of the hold-out's key under the seed. Trees take those from 0 up.
HOLD_OUT_INDEX = DRAW_MASK
# With fewer groups than this to a fold, they take turns, so that no fold is left empty.
FEW_GROUPS = 2
# Few groups make a hold-out noisy and call for more folds, but their rows still take time.
MOST_ROWS_PER_UNIT = 4

# For each fold, the rows to train on and those held out. Both ascend, and neither is empty.
Folds = list[tuple[Array, Array]]


class HoldOut(NamedTuple):
    fraction: float  # of the rows, in each fold
    n_folds: int
    is_last: bool = False  # whether the last rows are held out, rather than a stratified sample
    chosen: list[Fold] | None = None  # by the user's splitter
    is_required: bool = False  # whether the user has asked for it
    encoder: CategoryEncoder | None = None  # of the categorical columns, if there are any
    strata: Array | None = None  # by row, float32 classes to stratify by instead of the target

    @classmethod
    def drawn(
        cls, backend: Backend, data: Dataset, n_outputs: int, fraction: float | str, is_last: bool
    ) -> "HoldOut":
        n_rows = n_units = auto.n_distinct(data.n_rows, data.n_copies)
        if data.groups is not None:
            n_groups = int(backend.xp.max(data.groups)) + 1
            n_units = max(min(n_groups, n_rows), n_rows // MOST_ROWS_PER_UNIT)
        fraction = auto.validation_fraction(n_units) if fraction == "auto" else float(fraction)
        n_folds = min(auto.n_folds(n_units, n_outputs), int(1 / fraction))
        return cls(fraction, 1 if is_last else n_folds, is_last)

    @classmethod
    def of_splitter(cls, folds: list[Fold], n_rows: int) -> "HoldOut":
        """The fold with the most training rows comes first, the latest among equals."""
        folds = sorted(folds, key=lambda fold: len(fold.train))[::-1]
        return cls(max(len(fold.test) for fold in folds) / n_rows, len(folds), chosen=folds)

    @property
    def is_dispensable(self) -> bool:
        """Whether the held-out rows are few and like the others, so that a model can do without."""
        return self.fraction <= 0.05 and not self.is_last and self.chosen is None

    def folds(self, plan: Plan, data: Dataset) -> Folds:
        """There are none if no row can be spared, unless that is an error."""
        backend, xp, put = plan.backend, plan.backend.xp, plan.backend.from_host
        if self.chosen is not None:
            return [(put(np.unique(f.train)), put(f.test)) for f in self.chosen[: self.n_folds]]
        if self.is_last:
            masks = [_last(backend, data, self.fraction)]
        else:
            key = draw(plan.seed, HOLD_OUT_INDEX)
            strata = data.target[0, :] if self.strata is None else self.strata
            masks = stratified_masks(backend, data, strata, self.fraction, self.n_folds, key)
        pairs = [(xp.nonzero(~is_held)[0], xp.nonzero(is_held)[0]) for is_held in masks]
        folds = [pair for pair in pairs if all(side.shape[0] for side in pair)]
        if not folds and data.groups is not None:
            raise ValueError(
                "groups has a single group, so no rows can be held out. Pass X_val and y_val to "
                "fit, or set n_estimators to a number, without early_stopping_rounds."
            )
        if not folds and self.is_required:
            raise ValueError(
                f"Early stopping needs rows to hold out, and {data.n_rows} sample(s) are too few "
                f"for validation_fraction={self.fraction}. Pass X_val and y_val to fit."
            )
        return folds

    def divide(
        self, plan: Plan, data: Dataset, kept: Array, held: Array
    ) -> tuple[Plan, Dataset, Dataset, Encoding | None]:
        """The rows to train on and those held out, with categories coded by the former alone."""
        backend, encoding = plan.backend, None
        if self.encoder is not None:
            data = data._replace(features=data.features.for_recoding())
            encoding, orders = self.encoder.encode(data.features, kept)
            plan = plan._replace(categories=plan.categories and plan.categories.with_orders(orders))
        training, held_out = data.take(backend, kept), data.take(backend, held)
        if (budget := data.features.budget).limit is not None:
            limit = held_out_bytes(backend, (held_out.n_rows, len(plan.edges.features)))
            features = held_out.features.with_budget(budget.with_limit(limit))
            held_out = held_out._replace(features=features)
        return plan, training, held_out, encoding


def held_out_bytes(backend: Backend, shape: tuple[int, int]) -> int:
    """Return the limit for the bins of held-out rows, given the rows and the columns of bins."""
    return backend.least_memory(shape, 0, "validation") + 32 * shape[0]


def split_by(
    backend: Backend,
    cv: BaseCrossValidator,
    data: Dataset,
    X: TableLike,
    y: ArrayLike,
    groups: ArrayLike,
    name: str = "validation_split",
) -> list[Fold]:
    """The folds of a splitter. X and y are as given; `groups` are the user's, of the kept rows."""
    ids = None if data.groups is None else backend.to_host(data.groups)
    if is_stock(cv):
        return stock_folds(cv, name, backend.to_host(data.y[:, 0]), data.n_rows, groups, ids)
    labels = () if groups is None else (data.among_given(groups, -1),)
    folds = read_folds(cv.split(X, y, *labels), name, data.n_given, data.kept_on_host())
    return folds if ids is None else with_whole_groups(folds, ids, name)


def _last(backend: Backend, data: Dataset, fraction: float) -> Array:
    """By row, whether it is among the last, or its group among those that begin last."""
    xp, n_rows = backend.xp, data.n_rows
    cut = n_rows - max(round(fraction * n_rows), 1)
    if data.groups is None:
        return xp.arange(n_rows, device=backend.device) >= cut
    return data.groups >= max(int(xp.sort(data.groups, stable=False)[cut]), 1)


def stratified_masks(
    backend: Backend, data: Dataset, target: Array, fraction: float, n_folds: int, key: int
) -> list[Array]:
    """For each fold, whether each row is held out."""
    xp, groups = backend.xp, data.groups
    if groups is not None:  # each stands for its rows, with the target of the first
        by_group = xp.argsort(groups, stable=True)
        numbers = xp.arange(int(xp.max(groups)) + 1, device=backend.device)
        firsts = xp.take(by_group, xp.searchsorted(xp.take(groups, by_group), numbers))
        target = xp.take(target, firsts)
    every = xp.arange(target.shape[0], device=backend.device)
    # Picking evenly along the order of the target stratifies classes and quantities alike.
    order = xp.argsort(draw(key, every))
    order = xp.take(order, xp.argsort(xp.take(target, order), stable=True))
    place, n_units = xp.argsort(order, stable=False), target.shape[0]
    may_leave = every >= 0
    if target.dtype == xp.float32:  # one of each class always stays
        may_leave = xp.searchsorted(xp.take(target, order), target) != place
    step = int(fraction * DRAW_RANGE)
    if groups is not None and fraction * int(xp.count_nonzero(may_leave)) < FEW_GROUPS:
        place, n_parts = draw(key, 0) + place, min(max(round(1 / fraction), 2), n_units)
        masks = [(place + fold) % n_parts == 0 for fold in range(min(n_folds, n_parts))]
    else:
        turns = ((place + fold) * step + key for fold in range(n_folds))
        masks = [may_leave & ((turn & DRAW_MASK) < step) for turn in turns]
    if groups is None:
        return masks
    # Where a large group would take most rows with it, the others are held out instead.
    masks, most = [xp.take(is_held, groups) for is_held in masks], (1 + fraction) / 2 * data.n_rows
    return [~is_held if int(xp.count_nonzero(is_held)) > most else is_held for is_held in masks]

"""Which training rows a booster holds out. A group is held out whole or not at all."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.sampling import DRAW_MASK, DRAW_RANGE, draw
from gpuensemble.boosting import auto
from gpuensemble.data.dataset import Dataset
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
    share: float  # of the rows, in each fold
    n_folds: int
    is_last: bool = False  # whether the last rows are held out, rather than a stratified sample
    chosen: list[Fold] | None = None  # by the user's splitter

    @classmethod
    def drawn(
        cls, backend: Backend, data: Dataset, n_outputs: int, share: float | None, is_last: bool
    ) -> "HoldOut":
        """`share` is None for "auto"."""
        n_rows = n_units = auto.n_distinct(data.n_rows, data.n_copies)
        if data.groups is not None:
            n_units = max(
                min(int(backend.xp.max(data.groups)) + 1, n_rows), n_rows // MOST_ROWS_PER_UNIT
            )
        share = share or auto.held_out_share(n_units)
        n_folds = min(auto.n_folds(n_units, n_outputs), int(1 / share))
        return cls(share, 1 if is_last else n_folds, is_last)

    @classmethod
    def of_splitter(cls, folds: list[Fold], n_rows: int) -> "HoldOut":
        """The fold with the most training rows comes first, the latest among equals."""
        folds = sorted(folds, key=lambda fold: len(fold.train))[::-1]
        return cls(max(len(fold.test) for fold in folds) / n_rows, len(folds), chosen=folds)

    def folds(self, backend: Backend, rows: Dataset, seed: int) -> Folds:
        """There are none if no row can be spared."""
        xp = backend.xp
        if self.chosen is not None:
            put = backend.from_host
            return [
                (put(np.unique(fold.train)), put(fold.test)) for fold in self.chosen[: self.n_folds]
            ]
        if self.is_last:
            masks = [_last(backend, rows, self.share)]
        else:
            masks = _stratified(backend, rows, self.share, self.n_folds, draw(seed, HOLD_OUT_INDEX))
        pairs = [(xp.nonzero(~is_held)[0], xp.nonzero(is_held)[0]) for is_held in masks]
        return [pair for pair in pairs if all(side.shape[0] for side in pair)]


def split_by(
    backend: Backend, splitter: Any, data: Dataset, X: Any, y: Any, groups: np.ndarray | None
) -> list[Fold]:
    """The folds of a splitter. X and y are as given; `groups` are the user's, of the kept rows."""
    name, ids = "validation_split", None if data.groups is None else backend.to_host(data.groups)
    if is_stock(splitter):
        target = backend.to_host(data.y[:, 0])
        return stock_folds(splitter, name, target, len(target), groups, ids)
    labels = () if groups is None else (data.among_given(groups, -1),)
    folds = read_folds(splitter.split(X, y, *labels), name, data.n_given, data.kept_on_host())
    return folds if ids is None else with_whole_groups(folds, ids, name)


def _last(backend: Backend, rows: Dataset, share: float) -> Array:
    """By row, whether it is among the last, or its group among those that begin last."""
    xp, n_rows = backend.xp, rows.n_rows
    cut = n_rows - max(round(share * n_rows), 1)
    if rows.groups is None:
        return xp.arange(n_rows, device=backend.device) >= cut
    return rows.groups >= max(int(xp.sort(rows.groups, stable=False)[cut]), 1)


def _stratified(
    backend: Backend, rows: Dataset, share: float, n_folds: int, key: int
) -> list[Array]:
    """For each fold, whether each row is held out."""
    xp, target, groups = backend.xp, rows.target[0, :], rows.groups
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
    step = int(share * DRAW_RANGE)
    if groups is not None and share * int(xp.count_nonzero(may_leave)) < FEW_GROUPS:
        place, n_parts = draw(key, 0) + place, min(max(round(1 / share), 2), n_units)
        masks = [(place + fold) % n_parts == 0 for fold in range(min(n_folds, n_parts))]
    else:
        turns = ((place + fold) * step + key for fold in range(n_folds))
        masks = [may_leave & ((turn & DRAW_MASK) < step) for turn in turns]
    if groups is None:
        return masks
    # Where a large group would take most rows with it, the others are held out instead.
    masks, most = [xp.take(is_held, groups) for is_held in masks], (1 + share) / 2 * rows.n_rows
    return [~is_held if int(xp.count_nonzero(is_held)) > most else is_held for is_held in masks]

"""Which rows the members of a bagged ensemble draw from, with what weights, and how many."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.base import parameters as valid
from gpuensemble.data.arrays import MAX_ROWS
from gpuensemble.data.copies import Copies, Partition
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.hashing import row_hashes
from gpuensemble.tree.sampling import RowSample

# Weights with a larger mean, or none of 1 or less, are in some other unit than rows.
MAX_MEAN_COUNT = 10


class Duplicates(NamedTuple):
    """Duplicated rows. A bootstrap draws them as one, or they would never be out of bag."""

    first: np.ndarray  # by row, the first of its copies
    n_distinct: int


def find_duplicates(backend: Backend, data: Dataset, copies: Copies | None) -> Duplicates | None:
    """The `copies_in(data)` that also have the same targets."""
    if copies is None:
        return None
    alike = Partition.by(row_hashes(np.column_stack([copies.ids, backend.to_host(data.y)])))
    return Duplicates(alike.first[alike.ids], copies.n_distinct)


def row_sample(
    backend: Backend,
    data: Dataset,
    duplicates: Duplicates | None,
    seed: int,
    bootstrap: bool | str,
    max_samples: float | None,
) -> RowSample:
    """The last two arguments are the estimators' parameters."""
    n_rows = data.n_rows
    n_distinct = n_rows if duplicates is None else duplicates.n_distinct
    n_draws = n_distinct if max_samples is None else max_samples
    if not valid.is_integer(n_draws):
        n_counted = _count_rows(backend, data) * (n_distinct / n_rows) if bootstrap else n_rows
        n_draws = max(n_draws * n_counted, 1)
    if n_draws > (most := MAX_ROWS if bootstrap else n_rows):
        raise ValueError(
            f"max_samples={max_samples} asks for {n_draws:g} rows, but with "
            f"bootstrap={bootstrap!r} at most {most:,} can be drawn."
        )
    sample = RowSample(seed, n_rows, int(n_draws), replace=bool(bootstrap))
    if not sample.is_whole and (weights := _draw_weights(backend, data, duplicates)) is not None:
        sample = sample._replace(weights=weights, holds_out=sample.replace)
    if not isinstance(bootstrap, str):
        return sample
    if data.y.shape[1] > 1:
        raise ValueError(f"bootstrap={bootstrap!r} needs y to have a single output.")
    labels = backend.to_host(to_int(data.y[:, 0]))
    asked = None if max_samples is None else sample.n_draws
    return sample.by_class(labels, bootstrap == "balanced", asked)._replace(holds_out=True)


def _draw_weights(
    backend: Backend, data: Dataset, duplicates: Duplicates | None
) -> np.ndarray | None:
    weights = data.weights.as_integers()
    weights = None if weights is None else backend.to_host(weights)
    if duplicates is None:
        return weights
    # Sums of the weights are below 2**46, and so exact as floats.
    return np.bincount(duplicates.first, weights, len(duplicates.first)).astype(np.int64)


def _count_rows(backend: Backend, data: Dataset) -> float:
    """The sum of the weights if they can be counts of rows, or else the number of rows."""
    n_rows, weights = data.n_rows, data.weights
    least = float(backend.xp.min(weights.times(backend.xp.ones_like(data.y[:, 0]))))
    total = weights.total(n_rows)
    return total if least <= 1.0 and total <= MAX_MEAN_COUNT * n_rows else n_rows

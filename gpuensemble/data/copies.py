"""Finding rows that are copies of each other: duplicated, resampled or oversampled.

A model that is judged on copies of its training rows is rewarded for memorising them. But rows are
also equal by chance where the columns have few values, and new rows will then be so too. Those must
not be kept together. What tells the two apart is that copies are far more frequent than the
columns' values would make them, and that they agree in their targets.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules.elementary import exp, log
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.hashing import entry_hashes, row_hashes
from gpuensemble.data.matrix import Features, as_features

# The most rows, and about the most values, from which the columns' frequencies are estimated.
SAMPLE_ROWS = 1024
SAMPLE_VALUES = 1 << 17
# Fewer distinct rows than this say nothing by the pattern of their counts.
LEAST_DISTINCT = 20
# A table that has each row more often than this, on average, is a coarse one.
MOST_COPIES = 32
# So is one that has it more often than this, if a tenth of them also recur with another target.
MOST_UNEQUAL_COPIES = 4
# Cohen's kappa between the targets of rows with equal features, from which they count as agreeing.
LEAST_AGREEMENT = 0.6
# The share of distinct rows in a bootstrap sample, and the most equals beside which that shows.
BOOTSTRAP_SHARE = 0.632
MOST_BOOTSTRAP_EQUALS = 6


class Copies(NamedTuple):
    ids: np.ndarray  # integers by row, equal for rows that must stay together
    n_distinct: int  # the number of rows without their copies


class Partition(NamedTuple):
    """The rows partitioned into sets of equal keys."""

    first: np.ndarray  # by set, its first row
    ids: np.ndarray  # by row, its set
    sizes: np.ndarray  # by set

    @classmethod
    def by(cls, keys: np.ndarray) -> "Partition":
        """As `np.unique` has them, in half the memory."""
        order = np.argsort(keys, kind="stable")
        is_first = np.ones(len(keys), dtype=np.bool_)
        keys = keys[order]
        is_first[1:] = keys[1:] != keys[:-1]
        del keys
        ids = np.empty(len(order), dtype=np.int32)
        ids[order] = np.cumsum(is_first, dtype=np.int32) - 1
        first = order[is_first].astype(np.int32)
        del order
        return cls(first, ids, np.bincount(ids))

    def __len__(self) -> int:
        return len(self.sizes)


def find_copies(X: Matrix | Features, target: Matrix, has_classes: bool) -> Copies | None:
    """Find the copies among the rows, if any. `target` has a column for each output."""
    X = as_features(X)
    features = X.row_hashes()
    if features is None:
        return None
    by_x = Partition.by(features)
    del features
    by_y = Partition.by(row_hashes(target))
    by_both = Partition.by(by_x.ids * np.int64(len(by_y)) + by_y.ids)
    if (factor := _common_factor(by_both.sizes)) > 1:
        ids = np.empty_like(by_both.ids)
        ids[np.argsort(by_both.ids, kind="stable")] = np.arange(len(ids)) // factor
        return Copies(ids, len(ids) // factor)
    if len(by_both) == len(by_both.ids):
        # Discrete targets that never agree have been counted: a row and a weight for each value.
        is_counted = (len(by_both) - len(by_x)) * _chance_agreement(by_y) > LEAST_DISTINCT
        return Copies(by_x.ids, len(by_both)) if is_counted else None
    targets_vary = len(by_both) > 1.1 * len(by_x)
    # Targets that vary among equal features, and hardly ever recur elsewhere, identify their rows.
    if targets_vary and 2 * len(by_y) > len(by_both) > 10 * LEAST_DISTINCT:
        return Copies(by_both.ids, len(by_both))
    if len(by_x.ids) > (MOST_UNEQUAL_COPIES if targets_vary else MOST_COPIES) * len(by_x):
        return None
    # Oversampling copies the rows of some classes only.
    strata = by_y.ids if has_classes else np.zeros_like(by_y.ids)
    is_copied, agreement = _is_oversampled(by_both, strata), _agreement(by_x, by_y, by_both)
    if not is_copied.any() and agreement >= LEAST_AGREEMENT:
        is_copied = _exceeds_chance(_ChanceEstimate.of(X, by_x, by_both), by_x, by_both, strata)
    # By features alone. Otherwise a held-out row would meet only those equals that contradict it.
    if is_copied.any():
        sizes = np.where(is_copied[strata[by_both.first]], 1, by_both.sizes)
        return Copies(by_x.ids, int(sizes.sum()))
    if agreement >= LEAST_AGREEMENT / 4 and _is_bootstrap(X, by_x, by_both):
        return Copies(by_x.ids, round(BOOTSTRAP_SHARE * len(strata)))
    return None


def copies_in(data: Dataset) -> Copies | None:
    """`find_copies` for a dataset, whose categories must not be encoded yet."""
    return find_copies(data.features, data.y, bool(data.classes))


def _is_oversampled(by_both: Partition, strata: np.ndarray) -> np.ndarray:
    """By stratum, whether it has fewer distinct rows than another, but each far more often."""
    own = strata[by_both.first]
    n_distinct, ordered = np.bincount(own), by_both.sizes[np.lexsort((by_both.sizes, own))]
    medians = ordered[np.cumsum(n_distinct) - (n_distinct + 1) // 2]
    is_fewer = (n_distinct >= LEAST_DISTINCT) & (n_distinct < n_distinct.max())
    return is_fewer & (medians > 2 * medians[n_distinct.argmax()])


def _is_bootstrap(X: Features, by_x: Partition, by_both: Partition) -> bool:
    """Whether a row has about one more equal than chance gives it, as resampling makes it."""
    if len(by_x) < 10 * LEAST_DISTINCT or len(by_x.ids) > MOST_BOOTSTRAP_EQUALS * len(by_x):
        return False
    sample = _ChanceEstimate.of(X, by_x, by_both)
    n_equals = by_x.sizes[by_x.ids[sample.rows]] - 1
    excess = (n_equals - exp(np.maximum(sample.log_equals, -50.0)))[sample.is_typical].mean()
    return bool(0.6 < excess < 1.5)


def _common_factor(sizes: np.ndarray) -> int:
    """How often the whole table is repeated. Equal sizes could also be a replicated design."""
    is_telling = len(sizes) >= LEAST_DISTINCT and sizes.min() < sizes.max()
    return int(np.gcd.reduce(sizes)) if is_telling else 1


def _chance_agreement(by_y: Partition) -> float:
    return int(by_y.sizes @ by_y.sizes) / len(by_y.ids) ** 2


def _agreement(by_x: Partition, by_y: Partition, by_both: Partition) -> float:
    """Cohen's kappa between a row's target and that of another row with its features."""
    cells = by_x.ids[by_both.first]
    is_shared = (by_x.sizes > 1)[cells]
    same, others = by_both.sizes[is_shared], by_x.sizes[cells[is_shared]] - 1
    n_agreeing = exact_sum(same * (same - 1) / others)
    observed, chance = n_agreeing / int(same.sum()), _chance_agreement(by_y)
    return (observed - chance) / (1.0 - chance) if chance < 1.0 else 0.0


class _ChanceEstimate(NamedTuple):
    """Some typical rows and some repeated ones."""

    rows: np.ndarray
    is_typical: np.ndarray
    log_equals: np.ndarray  # of the equals that each would have if the columns were independent

    @classmethod
    def of(cls, X: Features, by_x: Partition, by_both: Partition) -> "_ChanceEstimate":
        n_rows = len(by_x.ids)
        width = X.values_per_row
        size = min(max(SAMPLE_VALUES // width, 64), SAMPLE_ROWS)
        order = np.argsort(draw(0, np.arange(n_rows)))
        typical, repeated = order[:size], order[(by_both.sizes > 1)[by_both.ids][order]][:size]
        rows = np.union1d(typical, repeated)
        is_typical = np.isin(rows, typical)
        table = csr_array(X.host_rows(rows).astype(np.float64))
        table.eliminate_zeros()
        chances = _log_chances(table, by_x.ids[rows], is_typical)
        return cls(rows, is_typical, log(np.float64(n_rows)) + chances)


def _exceeds_chance(
    sample: _ChanceEstimate, by_x: Partition, by_both: Partition, strata: np.ndarray
) -> np.ndarray:
    """By stratum, whether most repeated rows have far more equals than chance would give."""
    n_equals = by_both.sizes[by_both.ids[sample.rows]] - 1
    (asked,) = np.nonzero(n_equals)
    # Columns that depend on each other, such as dummies, fill fewer cells than chance has it. That
    # is the likelier reason the more often all rows recur.
    margin = max((len(strata) / len(by_x)) ** 2 / 2, 2.0)
    votes = np.where(log(n_equals[asked] / margin) > sample.log_equals[asked], 1, -1)
    return np.bincount(strata[sample.rows[asked]], votes, strata.max() + 1) > 0


def _log_chances(sample: csr_array, cells: np.ndarray, is_typical: np.ndarray) -> np.ndarray:
    """Of each row, if its values were drawn one by one from those of the typical rows.

    A fraction that only the row's own equals have is taken for a measurement that cannot recur.
    """
    n_typical, columns = int(is_typical.sum()), np.unique(sample.indices, return_inverse=True)[1]
    rows = np.repeat(np.arange(len(cells)), np.diff(sample.indptr))
    values = Partition.by(entry_hashes(sample.data, sample.indices)).ids
    counts = np.bincount(values, is_typical[rows])[values]
    own_cells = Partition.by(cells).ids
    is_alone = counts == np.bincount(own_cells, is_typical)[own_cells][rows]
    counts = np.where(is_alone & (np.floor(sample.data) < sample.data), 2.0**-30, counts.clip(1))
    zeros = log((n_typical - np.bincount(columns, is_typical[rows])).clip(1) / n_typical)
    return zeros.sum() + np.bincount(rows, log(counts / n_typical) - zeros[columns], len(cells))

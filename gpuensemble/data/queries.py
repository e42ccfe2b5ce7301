"""The queries of a ranking problem: reading their ids and weights, and computing within them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, ArrayLike
from gpuensemble.backends.portable.reductions import bounds_of_runs, sum_spans
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.ranking import QueryLayout
from gpuensemble.backends.rules.ops import exponent_of, power_of_two, to_float, to_int
from gpuensemble.backends.rules.sampling import DRAW_MASK, draw
from gpuensemble.data.arrays import as_array, on_host
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.groups import read_group_ids

SHUFFLE_KEY, SHUFFLE_STEP = 0x2545F491, 0x61C88647


def require_groups(groups: ArrayLike, what: str) -> None:
    if groups is None:
        raise ValueError(
            f"{what}, the query id of each row. scikit-learn's searches and cross-validation hand "
            "theirs on after sklearn.set_config(enable_metadata_routing=True)."
        )


def with_queries(backend: Backend, data: Dataset, groups: ArrayLike, name: str) -> Dataset:
    """Validate the query ids of the given rows, and number those of the kept ones."""
    labels = as_array(groups, name)
    if labels.ndim == 1 and labels.shape[0] != data.n_given:
        sizes = on_host(labels)
        if sizes.dtype.kind in "iuf" and sizes.sum() == data.n_given:
            raise ValueError(
                f"{name} seems to hold the sizes of {len(sizes)} queries, but must have each row's "
                "query id. Pass np.repeat(np.arange(len(sizes)), sizes)."
            )
    ids = np.asarray(read_group_ids(labels, data.n_given, data.kept_on_host(), name))
    return data._replace(queries=backend.from_host(ids))


def weights_by_row(weights: ArrayLike, groups: ArrayLike, suffix: str = "") -> ArrayLike:
    """Repeat the weights of queries for their rows. Any other weights come back as they are."""
    name = f"sample_weight{suffix}"
    if weights is None:
        return None
    labels = as_array(groups, f"groups{suffix}")
    given = weights if isinstance(weights, Mapping) else as_array(weights, name)
    if labels.ndim != 1 or getattr(given, "shape", ())[:1] == labels.shape:
        return weights
    labels = on_host(labels)
    ids = np.asarray(read_group_ids(labels, len(labels), None, f"groups{suffix}"))
    distinct = list(labels[np.unique(ids, return_index=True)[1]])
    if hasattr(weights, "to_dict") and set(distinct) == set(weights.to_dict()):
        given = weights.to_dict()  # a pandas series by id
    if isinstance(given, Mapping):
        if absent := [label for label in distinct if label not in given]:
            raise ValueError(f"{name} has no weight for the query {absent[0]}.")
        return np.array([given[label] for label in distinct])[ids]
    if tuple(given.shape) != (len(distinct),):
        return weights
    if len(set(map(type, distinct))) > 1 or distinct != sorted(distinct):
        raise ValueError(
            f"{name} has a weight for each query, but their order is ambiguous, since the ids do "
            "not come in ascending order. Pass a dict by id, or a weight for each row."
        )
    return on_host(given)[ids]


class Ties(NamedTuple):
    """By position in a ranking: the row, and the ranks that it shares with its equals."""

    rows: Array
    first: Array
    stop: Array


class Queries:
    """Rows listed query by query, as in `QueryLayout`. A *rank* is a position within its query."""

    def __init__(self, backend: Backend, ids: Array) -> None:
        xp, n_rows, put = backend.xp, ids.shape[0], backend.from_host
        rows = xp.argsort(ids, stable=True)
        self.backend, ordered = backend, xp.take(ids, rows)
        is_first = ordered != xp.concat([put(np.array([-1])), ordered])[:n_rows]
        firsts = xp.nonzero(is_first)[0]
        starts = xp.concat([firsts, put(np.array([n_rows]))])
        self.ids, self.sizes = xp.take(ordered, firsts), starts[1:] - firsts
        largest = int(xp.max(self.sizes)) if n_rows else 0
        self.layout = QueryLayout(rows, xp.cumulative_sum(to_int(is_first)) - 1, starts, largest)
        self.ranks = xp.arange(n_rows, device=backend.device) - self.spread(firsts)

    def shuffle(self) -> None:
        """Put each query's rows in a random order, which is then the order of equal scores."""
        rows, xp = self.layout.rows, self.backend.xp
        keys = draw(SHUFFLE_KEY, (self.spread(self.ids) * SHUFFLE_STEP + self.ranks) & DRAW_MASK)
        in_place = self.layout._replace(rows=xp.arange(rows.shape[0], device=self.backend.device))
        order = self.backend.sort_queries(in_place, to_float(keys))
        self.layout = self.layout._replace(rows=xp.take(rows, order))

    def spread(self, by_query: Array) -> Array:
        """By position."""
        return self.backend.xp.take(by_query, self.layout.queries)

    def by_rank(self, table: np.ndarray) -> Array:
        """By position, the entry of its rank."""
        return self.backend.xp.take(self.backend.from_host(table), self.ranks)

    def by_row(self, by_position: Array, rows: Array | None = None) -> Array:
        """`rows` are those of the positions; by default the layout's."""
        xp = self.backend.xp
        positions = xp.argsort(self.layout.rows if rows is None else rows, stable=False)
        return xp.take(by_position, positions)

    def firsts(self, by_position: Array) -> Array:
        return self.backend.xp.take(by_position, self.layout.starts[:-1])

    def sums(self, fractions: Array) -> Array:
        """By query, the sum of float64 from 0 to 1 by position, the same on every backend."""
        resolution = power_of_two(60 - exponent_of(to_float(self.sizes)))
        whole = to_int(fractions * self.spread(resolution))
        return to_float(sum_spans(whole, self.layout.starts)) / resolution

    def running_sums(self, amounts: Array) -> Array:
        """By position, the sum of the int64 amounts above it in its query."""
        before = self.backend.xp.cumulative_sum(amounts) - amounts
        return before - self.spread(self.firsts(before))

    def vary(self, by_row: Array) -> Array:
        """By query, whether its rows have two different values."""
        values = self.backend.xp.take(by_row, self.layout.rows)
        differs = values != self.spread(self.firsts(values))
        return sum_spans(to_int(differs), self.layout.starts) > 0

    def weights(self, by_row: Array | None) -> Array:
        """By query, an int64 in proportion to the mean of its rows' `Weights.integers`."""
        xp = self.backend.xp
        if by_row is None:
            return xp.ones_like(self.sizes)
        totals = sum_spans(xp.take(by_row, self.layout.rows), self.layout.starts)
        return (totals << 16) // self.sizes

    def ties(self, scores: Array) -> Ties:
        """Rank the rows by descending scores."""
        xp, rows = self.backend.xp, self.backend.sort_queries(self.layout, scores)
        scores = xp.take(scores, rows)
        is_first = (self.ranks == 0) | (scores != xp.roll(scores, 1))
        begins = self.spread(self.layout.starts)
        first, stop = bounds_of_runs(xp.cumulative_sum(to_int(is_first)))
        return Ties(rows, first - begins, stop - begins)

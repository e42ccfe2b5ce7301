"""The columns of bins in which boosting searches a categorical feature.

Sets of codes can follow any effect, but also any noise, so a node tries them only where the
evidence is strong. Other columns offer thresholds, on the codes in the order of each known effect.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, BinnedMatrix
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.splits import category_bin
from gpuensemble.data.matrix import Features

Orders = dict[int, list[np.ndarray]]  # those of a `Coding`


class CategoryColumns(NamedTuple):
    by_set: np.ndarray  # by column, whether it is split into sets
    # For the columns that do not keep the order of the codes: the rank of each code.
    ranks: dict[int, np.ndarray]

    @classmethod
    def added(cls, edges: Edges, by_feature: Orders) -> tuple[Edges, "CategoryColumns"]:
        """Add the columns to `edges`, which has one for each categorical feature."""
        sources: list[int] = []
        by_set, ranks = [], {}
        for column, feature in enumerate(edges.features.tolist()):
            orders = by_feature.get(feature)
            # The first order is the codes' own.
            own = [False] if orders is None else [False] * min(len(orders), 1) + [True]
            for order in [] if orders is None else orders[1:]:
                ranks[len(sources) + len(own)] = order
                own.append(False)
            sources += [column] * len(own)
            by_set += own
        parts = np.split(edges.values, edges.start[1:-1])
        start = np.cumulative_sum(np.diff(edges.start)[sources], include_initial=True)
        values = np.concatenate([parts[source] for source in sources])
        return Edges(values, start, edges.features[sources]), cls(np.array(by_set), ranks)

    def with_orders(self, orders: Orders) -> "CategoryColumns":
        """The same columns for another `Coding` of the same encoder."""
        ranks = (order for feature in sorted(orders) for order in orders[feature][1:])
        return self._replace(ranks=dict(zip(self.ranks, ranks, strict=True)))

    def encode(self, backend: Backend, X: Features, edges: Edges) -> BinnedMatrix:
        """`Backend.encode`, of X with the ranks as further features."""
        if not self.ranks:
            return backend.encode(X.matrix, edges)
        is_ranked = np.isin(np.arange(len(edges.features)), list(self.ranks))
        places = edges.features + np.cumsum(is_ranked)
        sources = np.zeros(places[-1] + 1, dtype=np.int64)
        sources[places] = edges.features
        ranks = {int(places[column]): own for column, own in self.ranks.items()}
        wide = X.transform(backend, partial(_widened, sources, ranks), len(sources))
        return backend.encode(wide, edges._replace(features=places))


def _widened(
    sources: np.ndarray, ranks: dict[int, np.ndarray], backend: Backend, X: Array
) -> Array:
    xp, put = backend.xp, backend.from_host
    by_column = xp.take(X.T, put(sources), axis=0)
    for place, own in ranks.items():
        by_bin = xp.astype(put(np.append(np.nan, own)), X.dtype)
        by_column[place, :] = xp.take(by_bin, category_bin(to_float(by_column[place, :])))
    return by_column.T

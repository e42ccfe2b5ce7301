"""Boosting on rows that lie in several shards, each with a workspace of its own.

The shards add up their integer sums and then take the same decisions, so they all grow the tree
that one workspace would grow on all rows. Whatever their backends, they add the same vectors in
the same order:

- When a workspace is made: `n_kept`, the number of a level's first nodes whose histograms are kept.
  Each shard offers what it can afford, and the least offer holds.
- In `take_gradients`: the counts of magnitudes as [output][gradient, Hessian][magnitude], and then
  the high and the low part of the loss.
- In `find_splits`: the histograms of the `nodes_to_sum`, max(n_kept, 1) at a time, as
  [node][column of the sample][bin that the column has][gradient, Hessian]. The root's sums are
  read from its histogram.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gpuensemble.backends.rules.splits import LEAF

NO_NODE = -1


class Communicator(Protocol):
    """The shards of a fit, as one of them sees them."""

    rank: int
    size: int

    def allreduce(self, vector: np.ndarray) -> None:
        """Replace a contiguous int64 vector by the sum of all the shards' vectors."""


class Shard(NamedTuple):
    """Some of a fit's rows, possibly none. They are dense; `TreeParameters` covers all rows."""

    communicator: Communicator
    rows: np.ndarray  # int64: the number of each among all rows
    n_rows: int  # of all shards
    n_bins: np.ndarray  # int64, by column: no code is this high

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of all the shards' integer arrays."""
        total = np.array(values, dtype=np.int64, order="C")
        self.communicator.allreduce(total.reshape(-1))
        return total

    def gather(self, value: np.int64 | np.float64) -> np.ndarray:
        """Return every shard's value, by rank."""
        values = np.zeros(self.communicator.size, dtype=value.dtype)
        values[self.communicator.rank] = value
        self.communicator.allreduce(values.view(np.int64))
        return values

    def agree_on_kept(self, offer: int) -> int:
        return int(self.gather(np.int64(offer)).min())


def nodes_to_sum(nodes: np.ndarray, parents: range, frontier: range, n_kept: int) -> np.ndarray:
    """The frontier's nodes whose histograms are summed from rows, as (n, 2).

    Of the children of a parent whose histogram was kept, that is the lighter one, and the other
    follows by subtraction. These come first. A line holds the node's place in the frontier, and
    that parent's place in the level above or else NO_NODE.
    """
    kept = np.flatnonzero(nodes["feature"][parents.start : parents.stop][:n_kept] != LEAF)
    hessians = nodes["hessian"][frontier.start : frontier.start + 2 * len(kept)]
    lines = np.full((len(frontier) - len(kept), 2), NO_NODE, dtype=np.int64)
    lines[: len(kept), 0] = 2 * np.arange(len(kept)) + (hessians[1::2] < hessians[::2])
    lines[: len(kept), 1] = kept
    lines[len(kept) :, 0] = np.arange(2 * len(kept), len(frontier))
    return lines

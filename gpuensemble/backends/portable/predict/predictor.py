"""Prediction by stepping all rows through a batch of trees, one level at a time."""

from collections.abc import Iterator

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.splits import LEAF, bitset_bin, is_in_bitset, value_goes_left

# Pairs of row and tree that are stepped together.
BATCH_SIZE = 1 << 20


class PortablePredictor:
    def __init__(self, backend: Backend, nodes: Nodes) -> None:
        self.output = nodes.output
        self.nodes = Nodes(*map(backend.from_host, nodes))

    def add(self, backend: Backend, X: Array, raw: Array, first: int, stop: int) -> None:
        xp, nodes = backend.xp, self.nodes
        for tree, node in enumerate(self._traverse(backend, X, first, stop), first):
            values = xp.take(nodes.value, xp.take(nodes.left, node), axis=0)
            output = int(self.output[tree])
            raw[output : output + values.shape[1], :] += values.T

    def leaves(self, backend: Backend, X: Array, first: int, stop: int) -> Array:
        xp = backend.xp
        reached = xp.stack(list(self._traverse(backend, X, first, stop)), axis=1)
        return xp.astype(reached - self.nodes.start[first:stop], xp.int32)

    def _traverse(self, backend: Backend, X: Array, first: int, stop: int) -> Iterator[Array]:
        """For each tree, the place in the table of the leaf that each row reaches."""
        xp, nodes = backend.xp, self.nodes
        n_rows = X.shape[0]
        batch = max(BATCH_SIZE // n_rows, 1)
        for begin in range(first, stop, batch):
            roots = nodes.start[begin : min(begin + batch, stop)]
            node = xp.broadcast_to(roots, (n_rows, roots.shape[0]))
            while xp.any(inner := nodes.feature[node] != LEAF):
                feature = to_int(xp.maximum(nodes.feature[node], 0))
                value = to_float(xp.take_along_axis(X, feature, axis=1))
                left = value_goes_left(value, nodes.threshold[node], nodes.missing_left[node])
                if nodes.sets.shape[0] > 0:
                    by_bitset = inner & nodes.is_categorical[feature]
                    bin_index = bitset_bin(value, nodes.sets.shape[1])
                    word = nodes.sets[
                        to_int(xp.where(by_bitset, nodes.threshold[node], 0.0)), bin_index >> 6
                    ]
                    left = xp.where(by_bitset, is_in_bitset(word, bin_index), left)
                node = xp.where(inner, roots + nodes.left[node] + to_int(~left), node)
            yield from xp.unstack(node, axis=1)

"""Trees and losses wait on the device until they are wanted, or their log is full."""

import numpy as np

from gpuensemble.backends.cuda.arrays import empty, zeros
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.protocol import GrownTree
from gpuensemble.backends.rules.fixed_point import LOSS_LOW_BITS
from gpuensemble.backends.rules.record import NODE_FIELDS, TERM_FIELDS

# A tree's entry is its number of nodes, its terms, nodes, gains and values. Floats are their bits.
HEADER = 1 + TERM_FIELDS
NODE_WORDS = NODE_FIELDS + 2
# The log has room for this many trees of the greatest size that the workspace provides for,
# unless they are larger than LOG_WORDS together, or than this part of the free memory.
LOG_TREES = 1024
LOG_WORDS = 1 << 21
LOG_SHARE = 1 / 16
LOG_LOSSES = 4096


class TreeLog:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._fetched: list[GrownTree] = []
        # Where each tree starts, and the values that replace its own.
        self._entries: list[tuple[int, np.ndarray | None]] = []
        self._used = 0
        self._newest = slice(0, 0)

    def allocate(self, capacity: int) -> None:
        """Provide for trees of up to that many nodes, in a new array `words`."""
        self.fetch()
        entry = HEADER + capacity * NODE_WORDS
        most = min(LOG_TREES * entry, LOG_WORDS, int(self._gpu.free_bytes() * LOG_SHARE) // 8)
        self.words = empty(self._gpu, max(most, entry), "int64")

    def reserve(self, n_nodes: int) -> int:
        """Where to write the next tree, which has at most that many nodes."""
        length = HEADER + n_nodes * NODE_WORDS
        if self._used + length > self.words.shape[0]:
            self.fetch()
        self._newest = slice(self._used, self._used + length)
        return self._used

    def newest(self) -> GrownTree:
        return _read_tree(self._gpu.download(self.words[self._newest]), None)

    def keep(self, values: np.ndarray | None) -> None:
        """Count the newest tree among those kept."""
        self._entries.append((self._newest.start, values))
        self._used = self._newest.stop

    def fetch(self) -> list[GrownTree]:
        """All the trees kept so far."""
        if self._entries:
            words = self._gpu.download(self.words[: self._used])
            self._fetched += [_read_tree(words[start:], values) for start, values in self._entries]
            self._entries, self._used = [], 0
        return self._fetched


def _read_tree(words: np.ndarray, values: np.ndarray | None) -> GrownTree:
    n_nodes = words[0]
    entry = words[: HEADER + n_nodes * NODE_WORDS].copy()
    nodes = entry[HEADER : -2 * n_nodes].reshape(n_nodes, NODE_FIELDS)
    gains, own_values = entry[-2 * n_nodes :].view(np.float64).reshape(2, n_nodes)
    terms = entry[1:HEADER].view(np.float64)
    return GrownTree(nodes, gains, own_values if values is None else values, terms)


class LossLog:
    """An entry of `words` is the sums of the high and the low parts of `fixed_loss`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._fetched: list[int] = []
        self._used = 0
        self.words = zeros(gpu, 2 * LOG_LOSSES, "int64")

    def reserve(self) -> int:
        """Where to sum the next loss."""
        if self._used == self.words.shape[0]:
            self.fetch()
        self._used += 2
        return self._used - 2

    def fetch(self) -> list[int]:
        """All the losses so far."""
        if self._used:
            parts = self._gpu.download(self.words[: self._used]).reshape(-1, 2).tolist()
            self._fetched += [(high << LOSS_LOW_BITS) + low for high, low in parts]
            self.words[: self._used] = 0
            self._used = 0
        return self._fetched

"""What becomes of a finished tree: it is logged on the device, and added to the raw scores."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.encode import ColumnCodes
from gpuensemble.backends.cuda.frontier import STOP, Tree
from gpuensemble.backends.cuda.jit.language import Pointer, bits_of_float, kernel
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.cuda.threads import grid_index, grid_size
from gpuensemble.backends.protocol import GrownTree
from gpuensemble.backends.rules import splits
from gpuensemble.backends.rules.splits import LAST_BIN, NODE_FIELDS, TERM_FIELDS

# An entry of the log is a tree's number of nodes, the bits of its terms, and its nodes.
HEADER = 1 + TERM_FIELDS
# The log has room for this many trees of the greatest size that the workspace provides for,
# unless they are larger than LOG_WORDS together.
LOG_TREES = 1024
LOG_WORDS = 1 << 21

# A node's test in one int64, negative at a leaf. From the top: feature, left child, high, low.
HIGH_SHIFT = 1
LEFT_SHIFT = 9
FEATURE_SHIFT = 40
LEFT_MASK = (1 << (FEATURE_SHIFT - LEFT_SHIFT)) - 1
MAX_FEATURES = 1 << (63 - FEATURE_SHIFT)


class PackedTree(NamedTuple):
    """A tree with one load per step of a walk."""

    tests: Pointer  # int64
    values: Pointer  # float64


class TreeLog:
    """Trees wait on the device until they are wanted, or the log is full."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._fetched: list[GrownTree] = []
        self._entries: list[int] = []
        self._used = 0

    def allocate(self, capacity: int) -> None:
        """Provide for trees of up to that many nodes, in a new array `words`."""
        self.fetch()
        entry = HEADER + capacity * NODE_FIELDS
        length = max(min(LOG_TREES * entry, LOG_WORDS), entry)
        self.words = self._gpu.xp.empty(length, dtype=self._gpu.xp.int64, device=self._gpu.device)

    def reserve(self, n_nodes: int) -> int:
        """Where to write the next tree, which has at most that many nodes."""
        length = HEADER + n_nodes * NODE_FIELDS
        if self._used + length > self.words.shape[0]:
            self.fetch()
        self._entries.append(self._used)
        self._used += length
        return self._entries[-1]

    def fetch(self) -> list[GrownTree]:
        """All the trees so far."""
        if self._entries:
            words = self._gpu.download(self.words[: self._used])
            for entry in self._entries:
                n_nodes = words[entry]
                terms = words[entry + 1 : entry + HEADER].view(np.float64)
                nodes = words[entry + HEADER : entry + HEADER + n_nodes * NODE_FIELDS]
                self._fetched.append(GrownTree(nodes.reshape(-1, NODE_FIELDS).copy(), terms.copy()))
            self._entries, self._used = [], 0
        return self._fetched


@kernel(threads=256)
def store_tree(tree: Tree, packed: PackedTree, log: Pointer, entry: int) -> None:
    n_nodes = tree.state[STOP]
    if grid_index() == 0:
        log[entry] = n_nodes
    if grid_index() < TERM_FIELDS:
        log[entry + 1 + grid_index()] = bits_of_float(tree.terms[grid_index()])
    for word in range(grid_index(), n_nodes * NODE_FIELDS, grid_size()):
        log[entry + HEADER + word] = tree.nodes[word]
    for node in range(grid_index(), n_nodes, grid_size()):
        record = tree.nodes + node * NODE_FIELDS
        test = record[splits.FEATURE] * (1 << FEATURE_SHIFT) + (record[splits.LEFT] << LEFT_SHIFT)
        packed.tests[node] = test + (record[splits.HIGH] << HIGH_SHIFT) + record[splits.LOW]
        packed.values[node] = splits.value_of_node(tree.nodes, node, tree.terms)


@kernel(threads=256)
def add_tree(packed: PackedTree, codes: ColumnCodes, raw: Pointer, output: int) -> None:
    """Walk every row from the root: neighbouring rows share their loads, a leaf's do not."""
    for row in range(grid_index(), codes.n_rows, grid_size()):
        node = 0
        test = packed.tests[0]
        while test >= 0:
            code = codes.bins[(test >> FEATURE_SHIFT) * codes.n_rows + row]
            is_left = splits.goes_left(code, test & 1, (test >> HIGH_SHIFT) & LAST_BIN)
            node = ((test >> LEFT_SHIFT) & LEFT_MASK) + (not is_left)
            test = packed.tests[node]
        raw[output * codes.n_rows + row] += packed.values[node]

"""Trees and losses wait on the device until they are wanted, or their log is full."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.boosting.partition import PackedTree, pack_test
from gpuensemble.backends.cuda.boosting.state import Tree
from gpuensemble.backends.cuda.runtime.buffers import empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import Pointer, bits_of_float, float_of_bits, kernel
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size
from gpuensemble.backends.protocol.boosting import GrownTree
from gpuensemble.backends.rules.fixed_point import join_loss
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.record import HESSIAN, NODE_FIELDS, Node, step_of

# A tree's entry is its number of nodes, two units, nodes, gains and values. Floats are their bits.
N_NODES, GRADIENT_UNIT, HESSIAN_UNIT, HEADER = range(4)
STRUCT_WORDS = Node.dtype.itemsize // 8
NODE_WORDS = NODE_FIELDS + 2
# The log holds this many trees of the greatest size that the workspace provides for,
# unless they are larger than LOG_WORDS together, or than this part of the free memory.
LOG_TREES = 1024
LOG_WORDS = 1 << 21
LOG_FRACTION = 1 / 16
LOG_LOSSES = 4096


class TreeLog:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._fetched: list[GrownTree] = []
        self._starts: list[int] = []
        self._used = 0
        self._newest = slice(0, 0)

    def allocate(self, capacity: int) -> None:
        """Provide for trees of up to that many nodes, in a new array `words`."""
        self.fetch()
        entry = HEADER + capacity * NODE_WORDS
        most = min(LOG_TREES * entry, LOG_WORDS, int(self._gpu.free_bytes() * LOG_FRACTION) // 8)
        self.words = empty(self._gpu, max(most, entry), "int64")

    def reserve(self, n_nodes: int) -> int:
        """Where to write the next tree, which has at most that many nodes."""
        length = HEADER + n_nodes * NODE_WORDS
        if self._used + length > self.words.shape[0]:
            self.fetch()
        self._newest = slice(self._used, self._used + length)
        return self._used

    def newest(self) -> GrownTree:
        return _read_tree(self._gpu.download(self.words[self._newest]))

    def newest_weights(self) -> Array:
        """As `Backend.node_weights` says."""
        entry = self.words[self._newest]
        weights = empty(self._gpu, (len(entry) - HEADER) // NODE_WORDS, "float64")
        launch_over(self._gpu, read_weights, len(weights), entry, weights)(len(weights))
        return weights

    def keep(self, values: Array | None) -> None:
        """Count the newest tree among those kept, with other values if given."""
        if values is not None:
            launch_over(self._gpu, write_values, len(values), self.words[self._newest], values)()
        self._starts.append(self._newest.start)
        self._used = self._newest.stop

    def fetch(self) -> list[GrownTree]:
        """All the trees kept so far."""
        if self._starts:
            words = self._gpu.download(self.words[: self._used])
            self._fetched += [_read_tree(words[start:]) for start in self._starts]
            self._starts, self._used = [], 0
        return self._fetched


def _read_tree(words: np.ndarray) -> GrownTree:
    n_nodes = words[N_NODES]
    entry = words[: HEADER + n_nodes * NODE_WORDS].copy()
    nodes = entry[HEADER : -2 * n_nodes].reshape(n_nodes, NODE_FIELDS)
    gains, values = entry[-2 * n_nodes :].view(np.float64).reshape(2, n_nodes)
    return GrownTree(nodes, gains, values, *entry[GRADIENT_UNIT:HEADER].view(np.float64))


@kernel(threads=256)
def store_tree(tree: Tree, words: Pointer, packed: PackedTree, log: Pointer, start: int) -> None:
    """Log the finished tree, whose nodes are these `words`, and pack it for `add_tree`."""
    n_nodes = tree.state.stop
    entry = log + start
    if grid_index() == 0:
        entry[N_NODES] = n_nodes
        entry[GRADIENT_UNIT] = bits_of_float(tree.penalties.gradient_unit)
        entry[HESSIAN_UNIT] = bits_of_float(tree.penalties.hessian_unit)
    for word in range(grid_index(), n_nodes * NODE_FIELDS, grid_size()):
        entry[HEADER + word] = words[word + word // NODE_FIELDS * (STRUCT_WORDS - NODE_FIELDS)]
    floats = entry + HEADER + n_nodes * NODE_FIELDS
    for node in range(grid_index(), n_nodes, grid_size()):
        value = step_of(tree.nodes[node], tree.penalties) * tree.penalties.learning_rate
        packed.tests[node] = pack_test(tree.nodes[node])
        packed.values[node] = value
        floats[node] = bits_of_float(tree.nodes[node].gain)
        floats[n_nodes + node] = bits_of_float(value)


@kernel(threads=256)
def read_weights(entry: Pointer, weights: Pointer, length: int) -> None:
    unit = float_of_bits(entry[HESSIAN_UNIT])
    for node in range(grid_index(), length, grid_size()):
        weights[node] = 1.0
        if node < entry[N_NODES]:
            weights[node] = to_float(max(entry[HEADER + node * NODE_FIELDS + HESSIAN], 1)) * unit


@kernel(threads=256)
def write_values(entry: Pointer, values: Pointer) -> None:
    n_nodes = entry[N_NODES]
    for node in range(grid_index(), n_nodes, grid_size()):
        entry[HEADER + n_nodes * (NODE_WORDS - 1) + node] = bits_of_float(values[node])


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
            self._fetched += [join_loss(high, low) for high, low in parts]
            self.words[: self._used] = 0
            self._used = 0
        return self._fetched

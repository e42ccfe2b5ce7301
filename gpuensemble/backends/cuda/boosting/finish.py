"""What becomes of a finished tree: it is logged on the device, and added to the raw scores."""

from typing import NamedTuple

from gpuensemble.backends.cuda.binning.sparse import sparse_code
from gpuensemble.backends.cuda.boosting.gradients import number_of
from gpuensemble.backends.cuda.boosting.logs import HEADER
from gpuensemble.backends.cuda.boosting.state import STOP, Tree, sends_left
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    bits_of_float,
    kernel,
    thread_index,
)
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size
from gpuensemble.backends.protocol.backend import BinnedMatrix
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.best_first import undo_unchosen
from gpuensemble.backends.rules.record import FLOAT_FIELDS, NODE_FIELDS, PENALTY_FIELDS
from gpuensemble.backends.rules.sampling import is_sampled
from gpuensemble.backends.rules.splits import LAST_BIN, goes_left

# A node's test in one int64, negative at a leaf. From the top: column, left child, high, low.
# No range ends at bin 0, so that `high` stands for a set.
HIGH_SHIFT = 1
LEFT_SHIFT = 9
COLUMN_SHIFT = 40
LEFT_MASK = (1 << (COLUMN_SHIFT - LEFT_SHIFT)) - 1
MAX_COLUMNS = 1 << (63 - COLUMN_SHIFT)


class PackedTree(NamedTuple):
    """A tree with one load per step of a walk."""

    tests: Pointer  # int64
    values: Pointer  # float64


@kernel(threads=WARP)
def undo_splits(tree: Tree) -> None:
    if thread_index() == 0:
        tree.state[STOP] = undo_unchosen(tree.nodes, tree.floats)


@kernel(threads=256)
def store_tree(tree: Tree, packed: PackedTree, log: Pointer, entry: int) -> None:
    n_nodes = tree.state[STOP]
    if grid_index() == 0:
        log[entry] = n_nodes
    if grid_index() < PENALTY_FIELDS:
        log[entry + 1 + grid_index()] = bits_of_float(tree.terms[grid_index()])
    for word in range(grid_index(), n_nodes * NODE_FIELDS, grid_size()):
        log[entry + HEADER + word] = tree.nodes[word]
    floats = log + entry + HEADER + n_nodes * NODE_FIELDS
    for node in range(grid_index(), n_nodes, grid_size()):
        fields = tree.nodes + node * NODE_FIELDS
        test = fields[record.FEATURE] * (1 << COLUMN_SHIFT) + (fields[record.LEFT] << LEFT_SHIFT)
        packed.tests[node] = test + (max(fields[record.HIGH], 0) << HIGH_SHIFT) + fields[record.LOW]
        step = record.step_of_node(tree.nodes, tree.floats, tree.terms, node)
        value = step * tree.terms[record.STEP]
        packed.values[node] = value
        floats[node] = bits_of_float(tree.floats[node * FLOAT_FIELDS + record.GAIN])
        floats[n_nodes + node] = bits_of_float(value)


def code_of(codes: BinnedMatrix, row: int, column: int) -> int:
    if codes.is_sparse:
        return sparse_code(codes, row, column)
    return codes.bins[column * codes.n_rows + row]


def leaf_of(packed: PackedTree, nodes: Pointer | None, codes: BinnedMatrix, row: int) -> int:
    """`nodes` is the tree's record if it may have sets."""
    node = 0
    test = packed.tests[0]
    while test >= 0:
        code = code_of(codes, row, test >> COLUMN_SHIFT)
        high = (test >> HIGH_SHIFT) & LAST_BIN
        is_left = goes_left(code, test & 1, high)
        if nodes is not None:  # noqa: SIM102 - this test is made at compile time
            if high == 0:
                is_left = sends_left(nodes + node * NODE_FIELDS, code, True)
        node = ((test >> LEFT_SHIFT) & LEFT_MASK) + (not is_left)
        test = packed.tests[node]
    return node


@kernel(threads=256)
def add_tree(
    packed: PackedTree, nodes: Pointer | None, codes: BinnedMatrix, raw: Pointer, output: int
) -> None:
    """Walk every row from the root: neighbouring rows share their loads, a leaf's do not."""
    for row in range(grid_index(), codes.n_rows, grid_size()):
        raw[output * codes.n_rows + row] += packed.values[leaf_of(packed, nodes, codes, row)]


@kernel(threads=256)
def note_leaves(
    packed: PackedTree,
    nodes: Pointer | None,
    codes: BinnedMatrix,
    out: Pointer,
    row_numbers: Pointer | None,
    row_threshold: int,
    row_key: int,
) -> None:
    for row in range(grid_index(), codes.n_rows, grid_size()):
        is_in = is_sampled(row_key, number_of(row_numbers, row), row_threshold)
        out[row] = leaf_of(packed, nodes, codes, row) if is_in else -1

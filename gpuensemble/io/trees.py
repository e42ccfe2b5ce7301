"""The stored form of `Trees`: blocks that fit in a cache and can be shared among threads.

A block has no links between nodes. They follow from the breadth-first order, in which a tree's
k-th split has the children 2k + 1 and 2k + 2. So do the rows of values and of bitsets.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from gpuensemble.aliases import EstimatorLike
from gpuensemble.backends.jobs import count_threads
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.base import parameters as valid
from gpuensemble.io.arrays import narrowed
from gpuensemble.io.fields import LARGEST, Fields, Record, Writer, unpacked
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.structure import bitset_splits, count_words, with_bitsets
from gpuensemble.model.trees import LEAF_SAMPLES, Leaves, Trees

BLOCK_NODES = 1 << 18
LARGEST_COVER = 2**62

Item = TypeVar("Item")
Result = TypeVar("Result")


def _each(
    work: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None
) -> list[Result]:
    if len(items) == 1:
        return [work(items[0])]
    with ThreadPoolExecutor(count_threads(n_jobs if valid.N_JOBS.holds(n_jobs) else 1)) as threads:
        return list(threads.map(work, items))


def _flips(missing_left: np.ndarray) -> np.ndarray:
    """A stored bitset has the categories that do not go with the missing values, which are few."""
    return -missing_left.astype(np.int64)[:, None]


def write_trees(trees: Trees, writer: Writer, n_jobs: int | None) -> Record:
    def write_block(numbers: range) -> Record:
        arrays = _block_arrays(trees, numbers)
        if trees.is_boosted and not writer.is_file:  # these are small, and packing takes time
            return arrays
        return {name: writer.packed(array) for name, array in arrays.items()}

    nodes = trees.nodes
    firsts = np.flatnonzero(np.diff(nodes.start[:-1] // BLOCK_NODES, prepend=-1)).tolist()
    blocks = _each(write_block, [range(*pair) for pair in pairwise([*firsts, len(trees)])], n_jobs)
    record = {"is_categorical": nodes.is_categorical, "blocks": blocks, "units": trees.units}
    if trees.is_boosted:
        return record
    return record | {"pure_value": nodes.value[: trees.outputs.n_shared]}


def _block_arrays(trees: Trees, numbers: range) -> dict[str, np.ndarray]:
    nodes, own = (
        trees.nodes.slice(numbers),
        slice(*trees.nodes.start[[numbers.start, numbers.stop]]),
    )
    is_split = ~nodes.is_leaf
    splits, leaves = np.flatnonzero(is_split), np.flatnonzero(~is_split)
    feature, threshold, missing_left = (part.take(splits) for part in nodes[2:5])
    by_bitset, rows = bitset_splits(feature, nodes.is_categorical), nodes.left.take(leaves)
    bitsets = nodes.sets[threshold[by_bitset].astype(np.intp)] ^ _flips(missing_left[by_bitset])
    arrays = {
        "n_splits": np.diff(nodes.start) // 2,
        "is_split": is_split,
        "feature": narrowed(feature),
        "threshold": np.delete(threshold, by_bitset) if len(by_bitset) else threshold,
        "missing_left": missing_left,
        "gain": trees.gain[own].take(splits),
        "bitsets": bitsets.astype("<i8").view(np.uint8),
    }
    if trees.is_boosted:
        return arrays | {"cover": trees.cover[own], "value": nodes.value.take(rows, axis=0)}
    (value, is_mixed, loss, samples), n_shared = trees.leaves, trees.outputs.n_shared
    stop = int(rows.max()) + 1
    own_rows = slice(stop - np.count_nonzero(rows >= n_shared), stop)
    arrays["cover"] = narrowed(trees.cover[own].take(leaves))
    arrays["n_rows"], arrays["value"] = narrowed(trees.n_rows[own].take(leaves)), value[own_rows]
    if n_shared:
        arrays["pure_class"] = narrowed(np.minimum(rows, n_shared))
    if not trees.outputs.n_classes or len(loss) > 0:  # clipped probabilities hide their losses
        first = np.count_nonzero(is_mixed[: own_rows.start])
        mixed = slice(first, first + np.count_nonzero(is_mixed[own_rows]))
        arrays |= {"is_mixed": is_mixed[own_rows], "loss": loss[mixed], "samples": samples[mixed]}
    return arrays


def read_trees(fields: Fields, model: EstimatorLike, outputs: Outputs | int) -> Trees:
    """`outputs` are a forest's, or the number of raw scores among which boosted trees take turns.

    All that a kernel indexes with is checked or derived here.
    """
    is_boosted, columns = isinstance(outputs, int), model.columns_
    n_turns, outputs = (outputs, Outputs(1)) if isinstance(outputs, int) else (1, outputs)
    is_categorical, n_shared = fields.array("is_categorical", "b1", (None,)), outputs.n_shared
    native = sorted(f for f, one in columns.encoding.categories.items() if one.is_native)
    is_sound = len(is_categorical) == (columns.n_features if native else 0)
    is_sound = is_sound and np.flatnonzero(is_categorical).tolist() == native
    fields.require(is_sound, "is_categorical does not match the categories")
    blocks, n_words = fields.records("blocks", least=1), count_words(columns.encoding.categories)
    n_splits = [block.indices("n_splits", (None,), LARGEST // 2) for block in blocks]
    fields.require(all(map(len, n_splits)), "a block has no tree")
    sizes = [2 * int(counts.sum()) + len(counts) for counts in n_splits]
    is_split = [b.packed("is_split", "b1", (size,)) for b, size in zip(blocks, sizes, strict=True)]
    values = [block.packed("value", "f8", (None, outputs.width)) for block in blocks]
    first_node = list(accumulate(sizes, initial=0))
    first_row = list(accumulate((part.shape[0] for part in values), initial=n_shared))
    fields.require(first_row[-1] <= LARGEST, "there are too many leaves")
    shared = np.empty((0, 1))
    if not is_boosted:
        shared = fields.array("pure_value", "f8", (n_shared, outputs.width))

    # Only now are the sizes known to be backed by the file's bytes.
    n_nodes, value = first_node[-1], np.empty((first_row[-1], outputs.width))
    value[:n_shared] = shared
    feature, left = np.empty(n_nodes, np.int32), np.empty(n_nodes, np.int32)
    threshold, missing_left = np.zeros(n_nodes), np.zeros(n_nodes, np.bool_)
    cover = np.empty(n_nodes, "f8" if is_boosted else "i8")
    gain = np.zeros(n_nodes, "f8" if is_boosted else "f4")
    n_rows = np.empty(0 if is_boosted else n_nodes, np.int32)

    def read_block(number: int) -> np.ndarray:
        """Fill in a block's part of those arrays, and return its bitsets."""
        block, own = blocks[number], slice(*first_node[number : number + 2])
        mask, (first, stop) = unpacked(is_split[number]), first_row[number : number + 2]
        splits, leaves = np.flatnonzero(mask), np.flatnonzero(~mask)
        roots, children = _link(block, n_splits[number], splits, left[own])
        if is_boosted:
            cover[own] = block.array("cover", "f8", mask.shape)
        else:
            cover[own][leaves] = block.indices("cover", leaves.shape, LARGEST_COVER)
            n_rows[own][leaves] = block.integers("n_rows", leaves.shape, 0, LARGEST).astype("i4")
            _add_up(roots, splits, children, [cover[own], n_rows[own]])
        if n_shared:
            rows = block.integers("pure_class", leaves.shape, 0, n_shared)
            left[own][leaves] = rows.astype(np.int32)
            leaves = leaves.compress(rows == n_shared)
        block.require(len(leaves) == stop - first, "value does not have a row for each leaf")
        left[own][leaves] = np.arange(first, stop, dtype=np.int32)
        value[first:stop] = unpacked(values[number])

        tested = block.integers("feature", splits.shape, 0, columns.n_features - 1)
        by_bitset = bitset_splits(tested, is_categorical)
        feature[own] = LEAF
        feature[own][splits] = tested.astype(np.int32)
        missing_left[own][splits] = goes_left = block.array("missing_left", "b1", splits.shape)
        gain[own][splits] = block.array("gain", gain.dtype.str, splits.shape)
        bounds = block.array("threshold", "f8", (len(splits) - len(by_bitset),))
        block.require(not np.isnan(bounds).any(), "a threshold is NaN")
        threshold[own][np.delete(splits, by_bitset) if len(by_bitset) else splits] = bounds
        bitsets = block.array("bitsets", "u1", (len(by_bitset), 8 * n_words))
        block.require(not (bitsets[:, 0] & 1).any(), "a bitset contradicts missing_left")
        return bitsets.view("<i8") ^ _flips(goes_left[by_bitset])

    bitsets = np.concatenate(_each(read_block, range(len(blocks)), model.n_jobs))
    start = np.cumulative_sum(2 * np.concatenate(n_splits) + 1, include_initial=True)
    output = np.arange(len(start) - 1, dtype=np.int32) % n_turns
    nodes = Nodes(start, output, feature, threshold, missing_left, left, value)
    nodes = with_bitsets(nodes, is_categorical, bitsets)
    units = fields.array("units", "f8", (len(output), 2)) if fields.has("units") else None
    if is_boosted:
        return Trees(nodes, cover, gain, units=units)
    fields.require(units is not None, "units is missing")
    leaves = Leaves.of(value)
    if not outputs.n_classes or blocks[0].has("loss"):
        parts = [_read_mixed(b, part.shape[0]) for b, part in zip(blocks, values, strict=True)]
        is_mixed, loss, samples = map(np.concatenate, zip(*parts, strict=True))
        leaves = Leaves(value, np.pad(is_mixed, (n_shared, 0)), loss, samples)
    return Trees(nodes, cover, gain, n_rows, leaves, units, outputs)


def _link(
    block: Fields, n_splits: np.ndarray, splits: np.ndarray, left: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Check that the trees are trees, set `left` at splits, and return roots and left children."""
    before = np.cumulative_sum(n_splits, include_initial=True)
    start = 2 * before + np.arange(len(before))
    block.require(np.array_equal(splits.searchsorted(start), before), "a tree has a wrong size")
    children = np.arange(1, 2 * len(splits), 2) + np.repeat(np.arange(len(n_splits)), n_splits)
    # With that, every node but a root has one parent, and every path ends.
    block.require((children > splits).all(), "a split stands after its children")
    left[splits] = (children - np.repeat(start[:-1], n_splits)).astype(np.int32)
    return start[:-1], children


def _read_mixed(block: Fields, n_leaves: int) -> tuple[np.ndarray, ...]:
    is_mixed = block.array("is_mixed", "b1", (n_leaves,))
    n_mixed = int(np.count_nonzero(is_mixed))
    samples = block.array("samples", "f8", (n_mixed, None))
    block.require(samples.shape[1] in (0, LEAF_SAMPLES), "samples has a bad shape")
    return is_mixed, block.array("loss", "f4", (n_mixed,)), samples


def _add_up(
    roots: np.ndarray, splits: np.ndarray, children: np.ndarray, amounts: list[np.ndarray]
) -> None:
    """Give each split the sum of its children. A tree's splits of one depth are a run of them."""
    layers, trees = [], np.arange(len(roots))
    begin, end = (splits.searchsorted(roots + n) for n in (0, 1))
    while (goes_on := begin < end).any():
        begin, end, trees = begin[goes_on], end[goes_on], trees[goes_on]
        run: slice | np.ndarray = slice(begin[0], end[0])
        if len(trees) > 1:
            ends = np.cumsum(end - begin)
            run = np.repeat(end - ends, end - begin) + np.arange(ends[-1])
        layers.append((splits[run], children[run]))
        begin, end = end, splits.searchsorted(2 * end + trees + 1)
    for amount in amounts:
        for parents, left in reversed(layers):
            amount[parents] = amount.take(left) + amount[1:].take(left)

"""Tables of trees, in blocks that fit in a cache and can be shared among threads.

A block has no links between nodes. They follow from the order of the levels, in which a tree's
k-th split has the children 2k + 1 and 2k + 2. So do the rows of values and of sets.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF
from gpuensemble.forest.quantiles import LEAF_SAMPLES
from gpuensemble.io.arrays import narrowed, pack
from gpuensemble.io.fields import LARGEST, Fields, Record
from gpuensemble.model.bitsets import set_splits
from gpuensemble.model.forest_table import ForestTable, Leaves
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.table import TreeTable

BLOCK_NODES = 1 << 18
SET_BYTES = 8 * BITSET_WORDS
LARGEST_COVER = 2**62


def _each(work: Callable[[Any], Any], items: list[Any], n_jobs: int | None) -> list[Any]:
    if len(items) == 1:
        return [work(items[0])]
    cores, wanted = cpu_count(), int(n_jobs or -1)
    n_threads = min(wanted, cores) if wanted > 0 else max(cores + 1 + wanted, 1)
    with ThreadPoolExecutor(n_threads) as threads:
        return list(threads.map(work, items))


def write_table(table: TreeTable, n_jobs: int | None) -> Record:
    nodes = table.nodes
    firsts = np.flatnonzero(np.diff(nodes.start[:-1] // BLOCK_NODES, prepend=-1)).tolist()
    groups = [range(*pair) for pair in pairwise([*firsts, table.n_trees])]
    blocks = _each(lambda trees: _write_block(table, trees), groups, n_jobs)
    record = {"is_categorical": nodes.is_categorical, "blocks": blocks}
    if not table.is_boosted:
        record |= {"units": table.units, "pure_value": nodes.value[: table.outputs.n_shared]}
    return record


def _write_block(table: TreeTable, trees: range) -> Record:
    nodes = table.nodes
    start = nodes.start[trees.start : trees.stop + 1]
    own = slice(start[0], start[-1])
    is_split = nodes.feature[own] != LEAF
    splits, leaves = np.flatnonzero(is_split), np.flatnonzero(~is_split)
    feature, threshold, missing_left, gain, rows = (
        *(part[own].take(splits) for part in (nodes.feature, nodes.threshold, nodes.missing_left)),
        table.gain[own].take(splits),
        nodes.left[own].take(leaves),
    )
    by_set = set_splits(feature, nodes.is_categorical)
    sets = nodes.sets[threshold[by_set].astype(np.intp)] ^ _flips(missing_left[by_set])
    arrays = {
        "n_splits": np.diff(start) // 2,
        "is_split": is_split,
        "feature": narrowed(feature),
        "threshold": np.delete(threshold, by_set) if len(by_set) else threshold,
        "missing_left": missing_left,
        "gain": gain,
        "sets": sets.astype("<i8").view(np.uint8),
    }
    if not table.is_boosted:
        arrays["cover"] = narrowed(table.cover[own].take(leaves))
        arrays["n_rows"] = narrowed(table.n_rows[own].take(leaves))
        arrays |= _leaf_arrays(table, rows)
    else:
        arrays |= {"cover": table.cover[own], "value": nodes.value.take(rows, axis=0)}
    return {name: pack(array) for name, array in arrays.items()}


def _leaf_arrays(table: ForestTable, rows: np.ndarray) -> dict[str, np.ndarray]:
    """`rows` are those of the values of some consecutive leaves."""
    (value, is_mixed, loss, samples), n_shared = table.leaves, table.outputs.n_shared
    stop = int(rows.max()) + 1
    own = slice(stop - np.count_nonzero(rows >= n_shared), stop)
    if n_shared:
        return {"value": value[own], "pure_class": narrowed(np.minimum(rows, n_shared))}
    if table.outputs.n_classes:
        return {"value": value[own]}
    first = np.count_nonzero(is_mixed[: own.start])
    mixed = slice(first, first + np.count_nonzero(is_mixed[own]))
    parts = value[own], is_mixed[own], loss[mixed], samples[mixed]
    return dict(zip(("value", "is_mixed", "loss", "samples"), parts, strict=True))


def _flips(missing_left: np.ndarray) -> np.ndarray:
    """A file lists the levels that do not go with the missing values, since those are few."""
    return -missing_left.astype(np.int64)[:, None]


class _Block(NamedTuple):
    """A block whose trees are known to be trees."""

    fields: Fields
    own: slice  # of the table's nodes
    roots: np.ndarray  # like the next three, counted from the block's first node
    splits: np.ndarray
    children: np.ndarray  # each split's left one
    leaves: np.ndarray


class _Assembly:
    """A table in the making. All that a kernel indexes with is checked or derived here."""

    def __init__(self, fields: Fields, model: Any, width: int, dtypes: tuple[str, str]) -> None:
        self.n_features, self.n_jobs = model.n_features_in_, model.n_jobs
        self.is_categorical = fields.array("is_categorical", "b1", (None,))
        native = sorted(f for f, levels in model._encoding.categories.items() if levels.is_native)
        fields.require(
            len(self.is_categorical) == (self.n_features if native else 0)
            and np.flatnonzero(self.is_categorical).tolist() == native,
            "is_categorical does not match the levels",
        )
        self.blocks = fields.records("blocks", least=1)
        self.n_splits = [b.indices("n_splits", (None,), LARGEST // 2) for b in self.blocks]
        fields.require(all(map(len, self.n_splits)), "a block has no tree")
        sizes = [2 * int(counts.sum()) + len(counts) for counts in self.n_splits]
        by_block = zip(self.blocks, sizes, strict=True)
        self.is_split = [block.packed("is_split", "b1", (size,)) for block, size in by_block]
        self.values = [block.packed("value", "f8", (None, width)) for block in self.blocks]
        self.first_node = list(accumulate(sizes, initial=0))
        # Only now are the sizes known to be backed by the file's bytes.
        n_nodes = self.first_node[-1]
        self.feature, self.left = np.empty(n_nodes, np.int32), np.empty(n_nodes, np.int32)
        self.threshold, self.missing_left = np.zeros(n_nodes), np.zeros(n_nodes, np.bool_)
        self.cover, self.gain = np.empty(n_nodes, dtypes[0]), np.zeros(n_nodes, dtypes[1])

    def nodes(
        self, shared: np.ndarray, n_outputs: int, fill: Callable[[_Block, int, int], None]
    ) -> Nodes:
        """`fill` sets a block's leaves and covers, given its first and last row of values."""
        rows = list(accumulate((part.shape[0] for part in self.values), initial=len(shared)))
        self.blocks[0].require(rows[-1] <= LARGEST, "there are too many leaves")
        value = np.empty((rows[-1], shared.shape[1]))
        value[: len(shared)] = shared

        def read_block(number: int) -> tuple[np.ndarray, np.ndarray]:
            block, (first, stop) = self._shape(number), rows[number : number + 2]
            value[first:stop] = self.values[number].unpacked()
            fill(block, first, stop)
            return self._read_tests(block)

        by_block = _each(read_block, list(range(len(self.blocks))), self.n_jobs)
        by_set, sets = map(np.concatenate, zip(*by_block, strict=True))
        self.threshold[by_set] = np.arange(len(sets))
        sizes = 2 * np.concatenate(self.n_splits) + 1
        return Nodes(
            start=np.cumulative_sum(sizes, include_initial=True),
            output=np.arange(len(sizes), dtype=np.int32) % n_outputs,
            feature=self.feature,
            threshold=self.threshold,
            missing_left=self.missing_left,
            left=self.left,
            value=value,
            is_categorical=self.is_categorical,
            sets=sets,
        )

    def _shape(self, number: int) -> _Block:
        fields, n_splits = self.blocks[number], self.n_splits[number]
        own = slice(*self.first_node[number : number + 2])
        is_split = self.is_split[number].unpacked()
        splits, leaves = np.flatnonzero(is_split), np.flatnonzero(~is_split)
        before = np.cumulative_sum(n_splits, include_initial=True)
        start = 2 * before + np.arange(len(before))
        fields.require(
            np.array_equal(np.searchsorted(splits, start), before), "a tree has a wrong size"
        )
        roots = np.repeat(start[:-1], n_splits)
        children = np.arange(1, 2 * len(splits), 2) + np.repeat(np.arange(len(n_splits)), n_splits)
        # With that, every node but a root has one parent, and every path ends.
        fields.require((children > splits).all(), "a split stands after its children")
        self.left[own][splits] = (children - roots).astype(np.int32)
        return _Block(fields, own, start[:-1], splits, children, leaves)

    def _read_tests(self, block: _Block) -> tuple[np.ndarray, np.ndarray]:
        """Fill in the splits, and return the places and the sets of the categorical ones."""
        fields, own, splits = block.fields, block.own, block.splits
        feature = fields.integers("feature", splits.shape, 0, self.n_features - 1)
        missing_left = fields.array("missing_left", "b1", splits.shape)
        self.feature[own] = LEAF
        self.feature[own][splits] = feature.astype(np.int32)
        self.missing_left[own][splits] = missing_left
        self.gain[own][splits] = fields.array("gain", self.gain.dtype.str, splits.shape)
        by_set = set_splits(feature, self.is_categorical)
        threshold = fields.array("threshold", "f8", (len(splits) - len(by_set),))
        fields.require(not np.isnan(threshold).any(), "a threshold is NaN")
        self.threshold[own][np.delete(splits, by_set) if len(by_set) else splits] = threshold
        sets = fields.array("sets", "u1", (len(by_set), SET_BYTES))
        fields.require(not (sets[:, 0] & 1).any(), "a set contradicts missing_left")
        return own.start + splits[by_set], sets.view("<i8") ^ _flips(missing_left[by_set])

    def number_leaves(self, block: _Block, leaves: np.ndarray, first: int, stop: int) -> None:
        block.fields.require(len(leaves) == stop - first, "value does not have a row for each leaf")
        self.left[block.own][leaves] = np.arange(first, stop, dtype=np.int32)


def read_boosted(fields: Fields, model: Any, n_outputs: int) -> TreeTable:
    table = _Assembly(fields, model, 1, ("f8", "f8"))

    def fill(block: _Block, first: int, stop: int) -> None:
        table.number_leaves(block, block.leaves, first, stop)
        cover = table.cover[block.own]
        cover[:] = block.fields.array("cover", "f8", cover.shape)

    return TreeTable(table.nodes(np.empty((0, 1)), n_outputs, fill), table.cover, table.gain)


def read_forest(fields: Fields, model: Any, outputs: Outputs) -> ForestTable:
    table, n_shared = _Assembly(fields, model, outputs.width, ("i8", "f4")), outputs.n_shared
    n_rows = np.empty(len(table.cover), dtype=np.int32)

    def fill(block: _Block, first: int, stop: int) -> None:
        leaves, cover, counts = block.leaves, table.cover[block.own], n_rows[block.own]
        cover[leaves] = block.fields.indices("cover", leaves.shape, LARGEST_COVER)
        counts[leaves] = block.fields.integers("n_rows", leaves.shape, 0, LARGEST).astype(np.int32)
        _add_up(block, (cover, counts))
        if n_shared:
            rows = block.fields.integers("pure_class", leaves.shape, 0, n_shared)
            table.left[block.own][leaves] = rows.astype(np.int32)
            leaves = leaves.compress(rows == n_shared)
        table.number_leaves(block, leaves, first, stop)

    shared = fields.array("pure_value", "f8", (n_shared, outputs.width))
    nodes = table.nodes(shared, 1, fill)
    leaves = Leaves.of(nodes.value)
    if not outputs.n_classes:
        by_block = zip(table.blocks, table.values, strict=True)
        parts = [_read_mixed(block, value.shape[0]) for block, value in by_block]
        leaves = Leaves(nodes.value, *map(np.concatenate, zip(*parts, strict=True)))
    units = fields.array("units", "f8", (len(nodes.output), 2))
    return ForestTable(nodes, table.cover, table.gain, n_rows, leaves, units, outputs)


def _read_mixed(block: Fields, n_leaves: int) -> tuple[np.ndarray, ...]:
    is_mixed = block.array("is_mixed", "b1", (n_leaves,))
    n_mixed = int(np.count_nonzero(is_mixed))
    samples = block.array("samples", "f8", (n_mixed, None))
    block.require(samples.shape[1] in (0, LEAF_SAMPLES), "samples has a bad shape")
    return is_mixed, block.array("loss", "f4", (n_mixed,)), samples


def _add_up(block: _Block, amounts: Iterable[np.ndarray]) -> None:
    """Give each split the sum of its children. A level of a tree is a run of the block's splits."""
    levels, trees = [], np.arange(len(block.roots))
    begin, end = (np.searchsorted(block.splits, block.roots + n) for n in (0, 1))
    while (goes_on := begin < end).any():
        begin, end, trees = begin[goes_on], end[goes_on], trees[goes_on]
        run: Any = slice(begin[0], end[0])
        if len(trees) > 1:
            ends = np.cumsum(end - begin)
            run = np.repeat(end - ends, end - begin) + np.arange(ends[-1])
        levels.append((block.splits[run], block.children[run]))
        begin, end = end, np.searchsorted(block.splits, 2 * end + trees + 1)
    for left in amounts:
        right = left[1:]
        for parents, children in reversed(levels):
            left[parents] = left.take(children) + right.take(children)

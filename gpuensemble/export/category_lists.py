"""Splits on categorical columns as lists of codes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import bitset_bin, value_goes_left
from gpuensemble.data.encoding import CategoryEncoding
from gpuensemble.model.ensemble import Columns
from gpuensemble.model.structure import unpack_bitsets

# Pairs of node and category that are tested together.
BATCH_SIZE = 2**22
# A gigabyte of 32-bit codes, of which a runtime makes several copies as it loads.
MOST_CODES = 2**28


class CategoryLists(NamedTuple):
    """A split lists the categories that do not go with the missing values.

    So a code that is in no list goes where an unseen category would.
    """

    has_list: np.ndarray  # bool, by node
    missing_left: np.ndarray  # bool, by node, whether it has a list or not
    start: np.ndarray  # (n_nodes + 1,): node i lists the codes from start[i] to start[i + 1]
    codes: np.ndarray  # int32, ascending within a list

    def of_nodes(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those nodes' lists, one after the other, and their sizes."""
        sizes = self.start[indices + 1] - self.start[indices]
        shifts = self.start[indices + 1] - np.cumsum(sizes)
        return self.codes[np.repeat(shifts, sizes) + np.arange(sizes.sum())], sizes

    def never_empty(self, spare_code: int) -> "CategoryLists":
        """With a code that no category has in each list that had none."""
        is_empty = self.has_list & (np.diff(self.start) == 0)
        return self._replace(
            start=self.start + np.cumulative_sum(is_empty, include_initial=True),
            codes=np.insert(self.codes, self.start[:-1][is_empty], spare_code),
        )


def category_lists(
    columns: Columns, nodes: Nodes, codes: Mapping[int, np.ndarray]
) -> CategoryLists:
    """Lists for the splits on the features of `codes`, which has a code for each category.

    Categories may share a code if they share their number.
    """
    has_list, missing_left = np.isin(nodes.feature, list(codes)), nodes.missing_left.copy()
    sizes, batches, n_codes = np.zeros(len(has_list), dtype=np.int64), [], 0
    for feature, own_codes in codes.items():
        ascending, order = np.unique(own_codes.astype(np.int32), return_index=True)
        for splits, goes_left in _sides(
            nodes, feature, columns.encoding.categories[feature], order
        ):
            is_listed = goes_left[:, :-1] != goes_left[:, -1:]
            missing_left[splits], sizes[splits] = goes_left[:, -1], is_listed.sum(axis=1)
            batches.append((splits, np.broadcast_to(ascending, is_listed.shape)[is_listed]))
            if (n_codes := n_codes + len(batches[-1][1])) > MOST_CODES:
                raise ValueError(
                    f"The splits on categorical columns, such as {columns.feature_names[feature]!r}"
                    f" with its {len(own_codes):,} categories, would list more than {MOST_CODES:,} "
                    "codes. Fit fewer or smaller trees, or use to_onnx, whose lists are short."
                )
    start = np.cumulative_sum(sizes, include_initial=True)
    joined = np.empty(n_codes, dtype=np.int32)
    for splits, listed in batches:
        shifts = start[splits + 1] - np.cumsum(sizes[splits])
        joined[np.repeat(shifts, sizes[splits]) + np.arange(len(listed))] = listed
    return CategoryLists(has_list, missing_left, start, joined)


def _sides(
    nodes: Nodes, feature: int, categories: CategoryEncoding, order: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of a feature's splits, and whether each category and last NaN goes left."""
    numbers = np.asarray(categories.numbers, dtype=np.float64)[np.append(order, -1)]
    every = np.flatnonzero(nodes.feature == feature)
    size = BATCH_SIZE // max(len(numbers), 64 * nodes.sets.shape[1]) + 1
    for first in range(0, len(every), size):
        splits = every[first : first + size]
        threshold, missing_left = nodes.threshold[splits], nodes.missing_left[splits]
        if categories.is_native:
            bins = bitset_bin(numbers, nodes.sets.shape[1])
            yield splits, unpack_bitsets(nodes.sets[threshold.astype(np.intp)])[:, bins]
        else:
            yield splits, value_goes_left(numbers, threshold[:, None], missing_left[:, None])

"""From trees as other libraries number them to a checked table of `Nodes`."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.model.structure import by_node, left_children


class UnsupportedError(ValueError):
    """The model may be sound, but holds what our estimators cannot express."""


class SourceTree(NamedTuple):
    """Arrays by node, in any order that has the root first. Nodes out of reach are dropped."""

    left: np.ndarray  # -1 at a leaf
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray  # for `value_goes_left`
    missing_left: np.ndarray
    value: np.ndarray  # (n_nodes, width)
    cover: np.ndarray
    gain: np.ndarray
    listed: Mapping[int, np.ndarray] = MappingProxyType({})  # the codes of categorical splits


class Table(NamedTuple):
    nodes: Nodes  # without bitsets. Each leaf has its own value, and all trees the output 0.
    cover: np.ndarray
    gain: np.ndarray
    listed: dict[int, np.ndarray]  # by node of the table
    source: np.ndarray  # each node's index among those of all the source trees


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def make_table(trees: Sequence[SourceTree], n_features: int) -> Table:
    """All that a kernel indexes with is checked here."""
    if not trees:
        raise UnsupportedError("it has no trees.")
    sizes = [len(tree.left) for tree in trees]
    are_whole = (len(set(map(len, tree[:-1]))) == 1 for tree in trees)
    require(min(sizes) > 0 and all(are_whole), "the arrays of a tree differ in length")
    left, right, *fields = map(np.concatenate, zip(*(tree[:-1] for tree in trees), strict=True))
    first = np.cumulative_sum(sizes, include_initial=True)
    start, source = _breadth_first(first, np.column_stack([left, right]))
    feature, threshold, missing_left, value, cover, gain = (field[source] for field in fields)
    is_split = left[source] != -1
    require(((feature >= 0) & (feature < n_features))[is_split].all(), "a feature is out of range")

    position = np.full(first[-1], -1)
    position[source[is_split]] = np.flatnonzero(is_split)
    listed = {
        int(position[root + node]): codes
        for root, tree in zip(first.tolist(), trees, strict=False)
        for node, codes in tree.listed.items()
    }
    listed.pop(-1, None)
    threshold = np.where(is_split, threshold, 0.0)
    threshold[list(listed)] = 0.0
    require(not np.isnan(threshold).any(), "a threshold is NaN")
    require(np.isfinite(value[~is_split]).all(), "the value of a leaf is not finite")
    require(np.isfinite(cover).all(), "the weight of a node is not finite")
    links = np.where(is_split, left_children(start, is_split), np.cumsum(~is_split) - 1)
    nodes = Nodes(
        start=start,
        output=np.zeros(len(trees), dtype=np.int32),
        feature=np.where(is_split, feature, LEAF).astype(np.int32),
        threshold=threshold,
        missing_left=is_split & (missing_left != 0),
        left=links.astype(np.int32),
        value=value[~is_split].astype(np.float64),
    )
    gain = np.where(is_split & np.isfinite(gain), gain, 0.0)
    return Table(nodes, cover.astype(np.float64), gain.astype(np.float64), listed, source)


def _breadth_first(first: np.ndarray, children: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each tree starts in that order, and the node at each place."""
    is_split, size = children[:, 0] != -1, by_node(first, np.diff(first))[:, None]
    require(((children >= 0) & (children < size))[is_split].all(), "a child is out of range")
    children = children + by_node(first, first[:-1])[:, None]
    # With that, no path comes back to a node.
    n_parents = np.bincount(np.append(children[is_split], first[:-1]))
    require(n_parents.max() == 1, "a node has several parents, or is its own ancestor")
    layers = [first[:-1]]
    while len(splits := layers[-1][is_split[layers[-1]]]):
        layers.append(children[splits].ravel())
    source = np.concatenate(layers)
    tree = first.searchsorted(source, "right") - 1
    start = np.cumulative_sum(np.bincount(tree), include_initial=True)
    return start, source[np.argsort(tree, kind="stable")]


def last_rounding_to(single: np.ndarray) -> np.ndarray:
    """The largest float64 that rounds to each float32.

    So `float32(x) <= single` exactly where `x <= last_rounding_to(single)`.
    """
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        above = np.nextafter(single, np.float32(np.inf))
        # For rounding, infinity stands where the next power of two would.
        low, high = (np.clip(x.astype(np.float64), -(2.0**128), 2.0**128) for x in (single, above))
        middle = 0.5 * (low + high)
        last = np.where(middle.astype(np.float32) == single, middle, np.nextafter(middle, -np.inf))
    return np.where(single == np.inf, np.inf, last)


def last_rounding_below(single: np.ndarray) -> np.ndarray:
    """The largest float64 x for which `float32(x) < single`."""
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        return last_rounding_to(np.nextafter(single, np.float32(-np.inf)))

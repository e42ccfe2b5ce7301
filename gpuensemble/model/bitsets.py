"""The sets of a forest's table. Each categorical split has its own, in the order of the nodes."""

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import N_BINS


def set_splits(feature: np.ndarray, is_categorical: np.ndarray) -> np.ndarray:
    """The places of the nodes that split on a categorical feature."""
    if not is_categorical.any():
        return np.zeros(0, dtype=np.intp)
    return np.flatnonzero(np.append(is_categorical, False)[feature])  # LEAF indexes the last


def with_sets(nodes: Nodes, is_categorical: np.ndarray, sets: np.ndarray) -> Nodes:
    """The nodes with those sets, whose numbers are written into the thresholds in place."""
    if not is_categorical.any():
        return nodes
    nodes.threshold[set_splits(nodes.feature, is_categorical)] = np.arange(len(sets))
    return nodes._replace(is_categorical=is_categorical, sets=sets)


def as_flags(sets: np.ndarray) -> np.ndarray:
    """Whether each bin goes left: bool (n_sets, N_BINS)."""
    return np.unpackbits(sets.astype("<i8").view(np.uint8), axis=1, bitorder="little") == 1


def shrink_sets(nodes: Nodes) -> dict[str, np.ndarray]:
    """Only the bytes in which some level does not go with the missing values."""
    odd_ones = (nodes.sets ^ -(nodes.sets[:, :1] & 1)).astype("<i8").view(np.int8)
    width = np.flatnonzero(odd_ones.any(axis=0)).max(initial=0) + 1
    return {
        "is_categorical": nodes.is_categorical,
        "has_byte": odd_ones[:, :width] != 0,
        "set_bytes": odd_ones[odd_ones != 0],
    }


def restore_sets(nodes: Nodes, arrays: dict[str, np.ndarray]) -> Nodes:
    """Undo `shrink_sets`."""
    is_categorical, has_byte = arrays["is_categorical"], arrays["has_byte"]
    odd_ones = np.zeros((len(has_byte), N_BINS // 8), dtype=np.int8)
    odd_ones[:, : has_byte.shape[1]][has_byte] = arrays["set_bytes"]
    missing_left = nodes.missing_left[set_splits(nodes.feature, is_categorical), None]
    return with_sets(nodes, is_categorical, odd_ones.view("<i8") ^ -missing_left.astype(np.int64))

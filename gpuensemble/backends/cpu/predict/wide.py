"""Binning the rows for an imported model whose bitsets have more bits than a column has bins.

Its categorical features make way for columns that each tell the sides of a few splits.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cpu.binning.encode import Encoder, encode_rows, make_encoder
from gpuensemble.backends.cpu.runtime.intrinsics import get, keep_scalar, on_stack, put
from gpuensemble.backends.cpu.runtime.jit import routine
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.ops import minimum, to_float
from gpuensemble.backends.rules.splits import BITSET_WORDS, N_BINS, bitset_bin

# The ways through this many splits always fit in a column's bins.
SPLITS_PER_COLUMN = 8
# Beyond this, the tables would take more memory than they are worth.
MOST_BITS = 1 << 28
ROWS_TOGETHER = 512


class Lookups(NamedTuple):
    """By new column."""

    features: np.ndarray  # ascending
    bins: np.ndarray  # uint8 (n_columns, bits of a bitset): by the feature's `bitset_bin`


class WideEncoder(NamedTuple):
    numeric: Encoder
    lookups: Lookups


def narrowed(nodes: Nodes) -> tuple[Nodes, Lookups]:
    """The trees with short bitsets, on new features that follow the model's own."""
    splits, n_features = np.flatnonzero(nodes.has_bitset), len(nodes.is_categorical)
    feature, features, tables = nodes.feature.copy(), list[int](), []
    goes_left = np.zeros((len(nodes.sets), N_BINS), dtype=np.bool_)
    for own in np.unique(feature[splits]).tolist():
        every = splits[nodes.feature[splits] == own]
        rows = nodes.threshold[every].astype(np.intp)
        sides = np.unpackbits(nodes.sets[rows].view(np.uint8), axis=1, bitorder="little")
        # A feature with few categories keeps its one column.
        is_short = (sides[:, N_BINS:] == sides[:, N_BINS - 1 : N_BINS]).all()
        size = len(every) if is_short else SPLITS_PER_COLUMN
        for group in (slice(first, first + size) for first in range(0, len(every), size)):
            feature[every[group]] = n_features + len(features)
            features.append(own)
            if is_short:
                tables.append(np.minimum(np.arange(sides.shape[1]), N_BINS - 1).astype(np.uint8))
                goes_left[rows] = sides[:, :N_BINS]
            else:
                tables.append(np.packbits(sides[group], axis=0, bitorder="little")[0])
                goes_left[rows[group]] = (
                    np.arange(N_BINS) >> np.arange(len(rows[group]))[:, None] & 1
                )
    sets = np.packbits(goes_left, axis=1, bitorder="little").view(np.int64)
    is_categorical = np.arange(n_features + len(features)) >= n_features
    lookups = Lookups(np.array(features), np.array(tables))
    return nodes._replace(feature=feature, is_categorical=is_categorical, sets=sets), lookups


def is_wide(nodes: Nodes) -> bool:
    return len(nodes.sets) > 0 and nodes.sets.shape[1] > BITSET_WORDS


def make_wide_encoder(edges: Edges, lookups: Lookups, dtype: np.dtype) -> Record[WideEncoder]:
    """`edges` are those of the `narrowed` trees, so the new columns come last."""
    n_numeric = len(edges.features) - len(lookups.features)
    start = edges.start[: n_numeric + 1]
    numeric = Edges(edges.values[: start[-1]], start, edges.features[:n_numeric])
    return Record(WideEncoder(make_encoder(numeric, dtype).nested, lookups))


@routine
def encode_wide_rows(
    encoder: WideEncoder, X: Array, begin: int, end: int, columns: np.ndarray, offset: int
) -> None:
    """As `encode_rows`."""
    features, bins = encoder.lookups.features, encoder.lookups.bins
    first_column, bits = len(encoder.numeric.features), on_stack(np.int32, ROWS_TOGETHER)
    if first_column > 0:
        encode_rows(encoder.numeric, X, begin, end, columns, offset)
    for row in range(begin, end, ROWS_TOGETHER):
        n_rows = minimum(ROWS_TOGETHER, end - row)
        for column in range(len(features)):
            if column == 0 or features[column] != features[column - 1]:
                for i in range(n_rows):
                    value = to_float(X[row + i, features[column]])
                    put(bits, i, bitset_bin(value, bins.shape[1] // 64))
            at = (first_column + column) * columns.shape[1] + offset + row - begin
            for i in range(n_rows):
                keep_scalar()
                put(columns, at + i, get(bins, column * bins.shape[1] + get(bits, i)))

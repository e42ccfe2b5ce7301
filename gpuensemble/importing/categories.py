"""From splits that list the codes of categories to encodings and bitsets."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import LAST_BIN
from gpuensemble.data.columns import Cell
from gpuensemble.data.encoding import CategoryEncoding
from gpuensemble.importing.trees import Table, UnsupportedError, require
from gpuensemble.model.structure import count_words, with_bitsets

# Codes and features beyond this are taken for damage. So float32 holds every category's number.
MOST_CODES = 2**24
# Up to here, a feature whose categories have no names keeps the codes that no split lists too.
DENSE_CODES = 2**16 - 1
MOST_LISTED, MOST_BITS = 2**27, 2**33

# By categorical feature: the name of each code, or None if the model has only the codes.
Names = Mapping[int, list[Cell] | None]


def with_categories(
    table: Table, names: Names, n_features: int, is_xgboost: bool
) -> tuple[Nodes, dict[int, CategoryEncoding]]:
    """The nodes with their bitsets, and the encoding of each categorical feature.

    XGBoost sends the listed codes right, and an unseen one left. The others send the listed codes
    left, and an unseen one with the missing values.
    """
    nodes, listed = table.nodes, table.listed
    splits_of: dict[int, list[int]] = defaultdict(list, {feature: [] for feature in names})
    for node in sorted(listed):
        splits_of[int(nodes.feature[node])].append(node)
    if not splits_of:
        return nodes, {}
    require(max(splits_of) < n_features <= MOST_CODES, "the number of features is wrong")
    is_categorical = np.zeros(n_features, dtype=np.bool_)
    is_categorical[list(splits_of)] = True
    splits = np.flatnonzero(nodes._replace(is_categorical=is_categorical).has_bitset)
    if len(splits) != len(listed):
        raise UnsupportedError("it splits one feature both by categories and at thresholds.")
    _check_size(sum(map(len, listed.values())), MOST_LISTED)

    encodings, rows, numbers = {}, [], []
    for feature, own in sorted(splits_of.items()):
        split = np.repeat(np.arange(len(own)), [len(listed[node]) for node in own])
        codes = np.concatenate([np.empty(0, np.int64), *(listed[node] for node in own)])
        encodings[feature], own_numbers = _encode(names.get(feature), split, codes)
        if not is_xgboost:
            encodings[feature] = replace(encodings[feature], unseen=np.nan)
        rows.append(splits.searchsorted(own)[split])
        numbers.append(own_numbers)
    n_words = count_words(encodings)
    bitsets = _bits(np.concatenate(rows), np.concatenate(numbers) + 1, len(splits), n_words)
    bitsets = ~bitsets if is_xgboost else bitsets
    bitsets[:, 0] = bitsets[:, 0] & ~1 | nodes.missing_left[splits]
    return with_bitsets(nodes, is_categorical, bitsets), encodings


def _encode(
    names: list[Cell] | None, split: np.ndarray, codes: np.ndarray
) -> tuple[CategoryEncoding, np.ndarray]:
    """A feature's encoding, and the number of each listed code."""
    largest = int(codes.max(initial=0))
    require(codes.min(initial=0) >= 0 and largest < MOST_CODES, "a category is out of range")
    if names is not None:
        require(len(set(names)) == len(names), "the names of categories repeat")
        require(not len(codes) or largest < len(names), "a category has no name")
        known = np.arange(len(names))
    else:
        known = np.arange(largest + 1) if largest < DENSE_CODES else np.unique(codes)
        names = (known := np.append(known, largest + 1)).tolist()
    places = known.searchsorted(codes)
    numbers = np.arange(len(known) + 1)  # the last is for the codes that no split lists
    if len(numbers) > LAST_BIN:
        # Categories that no split tells apart share a number, since short bitsets are quicker.
        lists = _bits(places, split, len(numbers), int(split.max(initial=0)) // 64 + 1)
        numbers = np.unique(lists.view(f"V{lists[0].nbytes}"), return_inverse=True)[1].ravel()
    by_name = np.append(numbers[:-1], np.nan).astype(np.float32)
    encoding = CategoryEncoding(names, by_name, is_native=True, unseen=float(numbers[-1]))
    return encoding, numbers[places]


def _bits(rows: np.ndarray, bits: np.ndarray, n_rows: int, n_words: int) -> np.ndarray:
    """An int64 bitset for each row, in which those bits are set."""
    _check_size(64 * n_rows * n_words, MOST_BITS)
    bitsets = np.zeros((n_rows, n_words), dtype=np.int64)
    np.bitwise_or.at(bitsets, (rows, bits >> 6), 1 << (bits & 63))
    return bitsets


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise UnsupportedError("its splits on categories would take more than a gigabyte.")


def codes_in(words: np.ndarray) -> np.ndarray:
    """The members of a bitset of 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))

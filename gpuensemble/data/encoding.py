"""What a fitted model remembers of the columns that do not hold plain numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import bitset_bin, value_goes_left
from gpuensemble.data.columns import MISSING, Cell
from gpuensemble.data.text.format import TextFormat


class DatetimeEncoding(NamedTuple):
    """A column of times, which trees see as seconds after `origin`."""

    kind: str  # MOMENTS or DURATIONS
    origin: int  # in seconds; datetimes count from 1970 in UTC


@dataclass(frozen=True, eq=False)
class CategoryEncoding:
    """A categorical column."""

    names: list[Cell]  # in order of first appearance, unless `is_ordered`
    # What trees see for each category, and last for a missing or unseen one. None while fitting.
    numbers: np.ndarray | None = None
    is_native: bool = False  # whether they split on sets of categories, or at thresholds
    is_ordered: bool = False  # whether the column's type orders the names; `numbers` are then ranks
    unseen: float = np.nan  # the number of a code beyond the names, in a model from XGBoost

    @classmethod
    def ordered(cls, names: list[Cell]) -> "CategoryEncoding":
        ranks = np.append(np.arange(len(names)), np.nan).astype(np.float32)
        return cls(names, ranks, is_ordered=True)

    @classmethod
    def union(cls, parts: list["CategoryEncoding"]) -> "CategoryEncoding":
        """All their names."""
        names = (name for part in parts for name in part.names)
        return cls(list(dict.fromkeys(names))) if parts[1:] else parts[0]

    @cached_property
    def _places(self) -> dict[Cell, int]:
        return {name: place for place, name in enumerate(self.names)}

    @cached_property
    def number_of(self) -> dict[Cell, float]:
        """`numbers` by name, and under None the last."""
        return dict(zip([*self.names, None], np.asarray(self.numbers).tolist(), strict=True))

    @cached_property
    def types(self) -> set[type]:
        return set(map(type, self.names))

    def places(self, values: list[Cell]) -> np.ndarray:
        """Return each value's index among the names, or MISSING; then one more MISSING."""
        find = self._places.get
        return np.array([*(find(value, MISSING) for value in values), MISSING])


class Sides(NamedTuple):
    """A split on a categorical column. Unseen categories go with the missing values."""

    left: list[Cell]
    right: list[Cell]
    missing_left: bool


class Conventions(NamedTuple):
    """How the library that a model was imported from reads X. `data.conventions` applies them."""

    library: str  # "XGBoost" or "LightGBM"
    missing: tuple[float, float] | None = None  # the range of the values that count as missing
    marked: tuple[int, ...] | None = None  # the features in which they do; None for all
    unnamed: tuple[int, ...] = ()  # the categorical features whose names are only their codes
    # The categories of the categorical columns of LightGBM's training frame, in their order.
    frame_categories: list[list[Cell]] | None = None


@dataclass(frozen=True)
class Encoding:
    """By feature. Those that are neither categorical nor times hold numbers."""

    categories: Mapping[int, CategoryEncoding] = field(default_factory=dict)
    datetimes: Mapping[int, DatetimeEncoding] = field(default_factory=dict)
    # Of the numbers and times that came as text.
    formats: Mapping[int, TextFormat] = field(default_factory=dict)
    # The categorical columns of identifiers or free text, whose rare values were not kept.
    identifiers: frozenset[int] = frozenset()
    conventions: Conventions | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the trees take a dense matrix of floats as it is."""
        has_marker = self.conventions is not None and self.conventions.missing is not None
        return not self.categories and not self.datetimes and not has_marker

    @property
    def has_plain_cells(self) -> bool:
        """Whether a value means what it would to a model of our own, given its column's name."""
        if (own := self.conventions) is None:
            return True
        n_lists = len(own.frame_categories or self.categories)
        return not (own.missing or own.unnamed) and n_lists == len(self.categories)

    def is_native(self, n_features: int) -> np.ndarray:
        """By feature, whether a model's splits on it are sets."""
        is_native = np.zeros(n_features, dtype=np.bool_)
        is_native[[feature for feature, one in self.categories.items() if one.is_native]] = True
        return is_native

    def of_columns(self, columns: Sequence[int]) -> "Encoding":
        """Return the encoding of a table that has only those features."""
        return Encoding(
            {i: self.categories[c] for i, c in enumerate(columns) if c in self.categories},
            {i: self.datetimes[c] for i, c in enumerate(columns) if c in self.datetimes},
            {i: self.formats[c] for i, c in enumerate(columns) if c in self.formats},
            frozenset(i for i, c in enumerate(columns) if c in self.identifiers),
        )

    def sides(self, nodes: Nodes, node: int) -> Sides:
        """Return where the categories go at a node that splits on a categorical feature."""
        column = self.categories[int(nodes.feature[node])]
        numbers = np.asarray(column.numbers, dtype=np.float64)
        if column.is_native:
            code = bitset_bin(numbers, nodes.sets.shape[1])
            is_left = (nodes.sets[int(nodes.threshold[node]), code // 64] >> code % 64) & 1 == 1
        else:
            is_left = value_goes_left(numbers, nodes.threshold[node], nodes.missing_left[node])
        left, right = (np.flatnonzero(side[:-1]).tolist() for side in (is_left, ~is_left))
        names = column.names
        return Sides([names[i] for i in left], [names[i] for i in right], bool(is_left[-1]))


PLAIN = Encoding()

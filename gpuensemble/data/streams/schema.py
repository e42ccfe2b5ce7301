"""Learning the columns from batches, as `learn_features` would from all of them at once."""

from collections import Counter
from collections.abc import Container, Iterable

import numpy as np

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends.rules.splits import LAST_BIN
from gpuensemble.data import frames
from gpuensemble.data.arrays import EXACT_INTEGERS, as_array, check_objects_told_apart, on_host
from gpuensemble.data.column_labels import labels_of
from gpuensemble.data.columns import CATEGORIES, NUMBERS, Cell, common_order, has_nanoseconds
from gpuensemble.data.encoding import PLAIN, CategoryEncoding, DatetimeEncoding, Encoding
from gpuensemble.data.features import NOT_NUMBERS, learn_features
from gpuensemble.data.streams.reading import RowBatch, Schema, check_is_dense
from gpuensemble.data.text import inference

# Of a column of numbers or times as text, no more distinct values than this are held.
MOST_TEXTS = 10_000


class TextColumn:
    """The values of a column in the batches where it has text."""

    def __init__(self, label: str) -> None:
        self.label = label  # of the first such batch
        self.counts = Counter[Cell]()
        self.is_whole = True  # False once numbers or times have been cut down to a few
        self._limit = MOST_TEXTS

    def add(self, counts: inference.Counts, is_whole: bool = True) -> None:
        self.counts.update(counts)
        self.is_whole &= is_whole
        if len(self.counts) > self._limit:
            if self.kind() != CATEGORIES:
                self.counts, self.is_whole = Counter(inference.representatives(self.counts)), False
            self._limit = max(2 * len(self.counts), MOST_TEXTS)

    def kind(self) -> str:
        """What the values so far are; CATEGORIES also while that is ambiguous."""
        try:
            return inference.infer_kind(self.counts, "")[0]
        except (TypeError, ValueError):
            return CATEGORIES


class SchemaLearner:
    """What the batches so far say. A column in which all is missing says next to nothing."""

    def __init__(self, categorical_features: ArrayLike) -> None:
        self.categorical_features = categorical_features
        self.first: Schema | None = None
        self.kinds: dict[int, tuple[str, str]] = {}  # each with the batch that showed it
        self.guesses: dict[int, str] = {}  # of the kinds, for columns that stay empty
        self.categories: dict[int, dict[Cell, None]] = {}
        self.orders: dict[int, list[list[Cell] | None]] = {}  # the distinct ones; None for no order
        self.texts: dict[int, TextColumn] = {}
        self.origins: dict[int, int] = {}
        self.integers: dict[int, set[int]] = {}  # of columns that float64 may round

    def add(self, batch: RowBatch) -> np.ndarray:
        """Learn from a batch, and return its matrix under an encoding of its own."""
        check_is_dense(batch.X)
        names = labels_of(batch.X) if frames.is_frame(batch.X) else None
        X, texts = self._in_order(batch, names), dict[int, inference.Counts]()
        with batch.named_in_errors():
            matrix, encoding = learn_features(X, self.categorical_features, texts)
        matrix = on_host(matrix)
        self.first = self.first or Schema(names, matrix.shape[1], PLAIN, fitting=True)
        kinds = dict.fromkeys(encoding.categories, CATEGORIES)
        kinds |= {feature: datetime.kind for feature, datetime in encoding.datetimes.items()}
        self.guesses = kinds | self.guesses
        for feature in range(matrix.shape[1]):
            kind, column = kinds.get(feature, NUMBERS), matrix[:, feature]
            if self.kinds.get(feature, "?")[0] != kind and _has_values(column, kind):
                self._note_kind(feature, kind, batch.label)
        for feature, known in encoding.categories.items():
            self.categories.setdefault(feature, {}).update(dict.fromkeys(known.names))
            if known.names:
                self._note_order(feature, known.names if known.is_ordered else None)
        for feature, counts in texts.items():
            self.texts.setdefault(feature, TextColumn(batch.label)).add(counts)
        for feature, datetime in encoding.datetimes.items():
            seconds = matrix[:, feature]
            if datetime.origin or has_nanoseconds(seconds[(seconds >= 0) & (seconds < 1)]).any():
                self.origins.setdefault(feature, datetime.origin)
        if matrix.dtype == np.float64:
            self._note_integers(X, matrix, kinds)
        return matrix

    def merge(self, later: "SchemaLearner") -> None:
        """Take in what the next part showed."""
        if later.first is None:
            return
        if self.first is not None and self.first[:2] != later.first[:2]:
            raise ValueError(
                f"X has the columns {self.first.names or self.first.n_features} in one part, "
                f"but {later.first.names or later.first.n_features} in another."
            )
        self.first = self.first or later.first
        for feature, (kind, label) in later.kinds.items():
            self._note_kind(feature, kind, label)
        for feature, names in later.categories.items():
            self.categories.setdefault(feature, {}).update(names)
        for feature, orders in later.orders.items():
            for order in orders:
                self._note_order(feature, order)
        for feature, column in later.texts.items():
            own = self.texts.setdefault(feature, TextColumn(column.label))
            own.add(column.counts, column.is_whole)
        for feature, integers in later.integers.items():
            self.integers.setdefault(feature, set()).update(integers)
        self.guesses, self.origins = later.guesses | self.guesses, later.origins | self.origins

    def unsettled(self) -> list[int]:
        """List the columns with text about which only all their values can decide."""
        unsettled = []
        for feature, column in self.texts.items():
            typed = self.kinds.get(feature, (None,))[0]
            if typed in (None, CATEGORIES) and column.is_whole:
                continue
            kind = column.kind()
            if kind == CATEGORIES or typed not in (None, kind):
                unsettled.append(feature)
        return unsettled

    def settle(self, parts: Iterable[dict[int, Counter[Cell]]]) -> None:
        """Take the values of the `unsettled` columns, counted in each part."""
        totals: dict[int, Counter[Cell]] = {}
        for part in parts:
            for feature, counts in part.items():
                totals.setdefault(feature, Counter()).update(counts)
        for feature, counts in totals.items():
            column = self.texts[feature]
            has_numerals = any(map(inference.has_digits, map(str, column.counts)))
            column.counts = counts
            if feature in self.kinds and not has_numerals and column.kind() == CATEGORIES:
                typed = self.kinds[feature]
                self.kinds[feature] = CATEGORIES, column.label
                self._note_kind(feature, *typed)

    def schema(self) -> Schema:
        assert self.first is not None
        kinds = self.guesses | {feature: kind for feature, (kind, _) in self.kinds.items()}
        for feature, integers in self.integers.items():
            check_objects_told_apart(list(integers), self._label(feature))
        categories, datetimes, formats, identifiers = {}, {}, {}, frozenset[int]()
        for feature, column in sorted(self.texts.items()):
            if self.kinds.get(feature, "?")[0] == CATEGORIES:  # a category dtype in some batch
                self.categories[feature].update(dict.fromkeys(column.counts))
                self._note_order(feature, None)
                continue
            kinds[feature], its_format = inference.infer_kind(column.counts, self._label(feature))
            if kinds[feature] != CATEGORIES:
                is_discrete = its_format.is_discrete and feature not in self.kinds
                formats[feature] = its_format._replace(is_discrete=is_discrete)
            elif self.first.names is None:
                raise ValueError(f"{self._label(feature)} {NOT_NUMBERS}")
            else:
                names = inference.categories_of(column.counts, self._label(feature))
                self.categories[feature] = dict.fromkeys(names)
                if inference.drops_texts(column.counts, names):
                    identifiers |= {feature}
                self._note_order(feature, None)
        for feature, kind in sorted(kinds.items()):
            if kind == CATEGORIES and (order := common_order(self.orders.get(feature, []))):
                categories[feature] = CategoryEncoding(order, is_ordered=True)
            elif kind == CATEGORIES:
                categories[feature] = CategoryEncoding(list(self.categories[feature]))
            elif kind != NUMBERS:
                datetimes[feature] = DatetimeEncoding(kind, self.origins.get(feature, 0))
        return self.first._replace(encoding=Encoding(categories, datetimes, formats, identifiers))

    def _in_order(self, batch: RowBatch, names: list[Cell] | None) -> TableLike:
        """Return the batch's X, with its columns in the order of the first batch's."""
        if self.first is None:
            return batch.X
        if (names is None) != (self.first.names is None):
            now, before = ("an array", "a frame")[:: 1 if names is None else -1]
            raise ValueError(f"X is {now} in {batch.label}, but was {before} before.")
        if names and self.first.names and (odd := set(names) ^ set(self.first.names)):
            differences = [name for name in [*self.first.names, *names] if name in odd]
            raise ValueError(
                f"X has other columns in {batch.label} than before. Missing or new: {differences}."
            )
        return self.first.select(batch)

    def _note_kind(self, feature: int, kind: str, label: str) -> None:
        known, shown_by = self.kinds.setdefault(feature, (kind, label))
        if known != kind:
            raise ValueError(
                f"{self._label(feature)} holds {known} in {shown_by}, but {kind} in {label}. "
                "Give it one type."
            )

    def _note_order(self, feature: int, order: list[Cell] | None) -> None:
        if order not in (known := self.orders.setdefault(feature, [])):
            known.append(order)

    def _note_integers(self, X: TableLike, matrix: np.ndarray, others: Container[int]) -> None:
        """Integers that float64 merges may each be alone in their batch."""
        if isinstance(X, np.ndarray) and X.dtype.kind == "f":
            return
        sizes = np.fmax(np.fmax.reduce(matrix), -np.fmin.reduce(matrix))
        for feature in np.flatnonzero(sizes >= EXACT_INTEGERS).tolist():
            known = self.integers.setdefault(feature, set())
            if feature in others or len(set(map(float, known))) >= LAST_BIN:
                continue
            if frames.is_frame(X):
                column = frames.series_as_array(frames.series_of(X)[feature])
            else:
                column = on_host(as_array(X, "X"))[:, feature]
            known.update(value for value in column.tolist() if type(value) is int)

    def _label(self, feature: int) -> str:
        names = self.first and self.first.names
        return f"Column {names[feature] if names else feature!r} of X"


def _has_values(column: np.ndarray, kind: str) -> bool:
    if kind == CATEGORIES:
        return bool(column.max() >= 0)
    return not (np.isnan(column[0]) and np.isnan(column).all())

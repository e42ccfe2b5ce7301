"""Rows as a service gets them: dicts, or a frame of very few rows.

Reading column by column takes tens of microseconds a column, however few the rows. `read_cells`
takes the usual values one by one instead, and leaves every doubt and every error to that path.
"""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from importlib.util import find_spec
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from gpuensemble.aliases import TableLike
from gpuensemble.data.arrays import as_array, is_column
from gpuensemble.data.column_labels import Label, as_label, check_none_missing
from gpuensemble.data.columns import DATETIMES, TIMES, Cell, is_missing, split_time
from gpuensemble.data.encoding import DatetimeEncoding, Encoding
from gpuensemble.data.text.numbers import is_scale
from gpuensemble.data.text.times import iso_date

# A pandas frame is read cell by cell up to this many rows, or if all are numbers this many cells.
FEW_ROWS, FEW_CELLS = 8, 256

# What NumPy makes a float of as it stands. None becomes NaN.
_NUMBERS = {float, int, bool, type(None)} | {np.dtype(code).type for code in "?bhilqBHILQefd"}
_is_numeral = re.compile(r"-?[0-9]{1,25}(?:\.[0-9]{1,25})?(?:[eE][-+]?[0-9]{1,3})?").fullmatch


class Records(NamedTuple):
    """The values of dicts, in the order of a fit's columns."""

    rows: list[Sequence[Cell]]
    names: list[Label]
    has_labels: bool  # whether the fit had a frame

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.names)

    def as_objects(self) -> np.ndarray:
        return np.fromiter(chain.from_iterable(self.rows), dtype=object).reshape(self.shape)

    def as_table(self) -> TableLike:
        """For other libraries' estimators: a frame or an array, whichever the fit had."""
        if not self.has_labels:
            return as_array(self.rows, "X")
        if find_spec("pandas"):
            import pandas

            return pandas.DataFrame(self.rows, columns=self.names)
        columns = dict(zip(map(str, self.names), self.as_objects().T.tolist(), strict=True))
        library = nw.Implementation.from_string("polars" if find_spec("polars") else "pyarrow")
        return nw.from_dict(columns, backend=library.to_native_namespace()).to_native()


def is_records(X: TableLike) -> bool:
    """Whether X is a dict or a list of them. SciPy's DOK matrix is a dict too."""
    if isinstance(X, list | tuple):
        return len(X) > 0 and isinstance(X[0], Mapping)
    return isinstance(X, Mapping) and not hasattr(X, "shape")


def match(X: TableLike, labels: list[Label] | None, n_features: int, name: str) -> Records:
    """Find a fit's columns in a dict that is a row, a list of those, or a dict of columns."""
    names: list[Label] = labels or [f"x{feature}" for feature in range(n_features)]
    given = X if isinstance(X, list | tuple) else [X]
    take = itemgetter(*names) if n_features > 1 else lambda row: (row[names[0]],)
    rows: list[Sequence[Cell]] = []
    for row in given:
        try:  # other mappings may make up what they lack
            rows.append(take(row if type(row) is dict else {}))
        except KeyError:
            where = f"Row {len(rows)} of {name}" if given is X else name
            rows.append(_find(row, names, labels is not None, where))
    if given is not X and all(map(is_column, rows[0])):
        if len(set(map(len, rows[0]))) > 1:
            raise ValueError(f"The columns of {name} have different lengths.")
        rows = list(zip(*rows[0], strict=True))
    return Records(rows, names, labels is not None)


def _find(row: Mapping[Cell, Cell], names: list[Label], has_labels: bool, where: str) -> list[Cell]:
    """As in a frame, the key "2021" matches the label 2021."""
    if not isinstance(row, Mapping):
        raise TypeError(f"{where} is a {type(row).__name__}, but the first is a dict.")
    by_key, keys = {str(as_label(key)): value for key, value in row.items()}, list(map(str, names))
    if not has_labels and keys[0] not in by_key:
        keys = list(map(str, range(len(names))))
        if "0" not in by_key:
            raise ValueError(
                f"{where} is a dict, but the model was fitted without column names. Fit it to a "
                "frame, pass a list of the values, or name the keys x0, x1 and so on."
            )
    check_none_missing(by_key, keys, where)
    return [by_key[key] for key in keys]


def read_cells(
    rows: list[Sequence[Cell]], encoding: Encoding, allows_unseen: bool
) -> np.ndarray | None:
    """What `read_features` gives, in float64; None if some value is not a plain case."""
    categories, datetimes, formats = encoding.categories, encoding.datetimes, encoding.formats
    if formats and any(is_scale(one.unit) or one.decimal == "," for one in formats.values()):
        return None
    read = []
    try:
        for cells in rows:
            row = list(cells)
            for feature, known in categories.items():
                if (number := known.number_of.get(value := row[feature])) is None:
                    is_unseen = type(value) in (str, int) and known.types <= {type(value)}
                    is_allowed = allows_unseen or feature in encoding.identifiers
                    if not (is_unseen and is_allowed) and not is_missing(value):
                        return None
                    number = known.number_of[None]
                row[feature] = number
            for feature, datetime in datetimes.items():
                row[feature] = _seconds(row[feature], datetime)
            if not _NUMBERS.issuperset(map(type, row)):
                row = [value if type(value) in _NUMBERS else _number(value) for value in row]
            read.append(row)
        return np.array(read, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        return None


def _number(value: Cell) -> float:
    if type(value) is str and _is_numeral(value):
        return float(value)
    return _missing(value)


def _seconds(value: Cell, known: DatetimeEncoding) -> float:
    time = iso_date(value) if type(value) is str and known.kind == DATETIMES else value
    if not isinstance(time, TIMES[known.kind]):
        return _missing(value)
    whole, fraction = split_time(time)
    return (whole - known.origin) + fraction


def _missing(value: Cell) -> float:
    # An array would pass for missing, as it does not compare to itself as True.
    if (type(value) is str and not value) or (isinstance(value, Hashable) and is_missing(value)):
        return math.nan
    raise ValueError

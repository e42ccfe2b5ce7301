"""Derived features: how each is computed from the columns before it, and what it is called."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

DAY = 86_400
# Dates are held within about a million years, which NumPy's calendar covers.
LAST_SECOND = 2.0**45
# Two few-valued columns make one key, in which these keep them and their missing values apart.
PAIR_FACTOR, PAIR_MISSING = 1048583.318309886, -0.5772156649015329


class Recipe(NamedTuple):
    operation: str  # one of FORMATS
    left: int
    right: int  # the same as `left` if there is one operand
    factor: float = 1.0  # on the right operand of a sum or difference; of a date, its origin
    keys: np.ndarray = np.zeros(0)  # ascending: the pairs or values that occur more than once
    counts: np.ndarray = np.zeros(0)  # how often

    @property
    def is_categorical(self) -> bool:
        return self.operation == "pair"

    def operand(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """What `keys` are values of."""
        left, right = (np.where(np.isfinite(x), x, PAIR_MISSING) for x in (left, right))
        return left * PAIR_FACTOR + right if self.is_categorical else left

    def with_keys(self, left: np.ndarray, right: np.ndarray) -> "Recipe":
        if self.operation not in ("pair", "count"):
            return self
        with np.errstate(over="ignore"):
            keys, counts = np.unique(self.operand(left, right), return_counts=True)
        return self._replace(keys=keys[counts > 1], counts=counts[counts > 1].astype(np.float64))

    def compute(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """From float64 operands. What is not finite comes out as missing."""
        with np.errstate(all="ignore"):
            if self.operation in ARITHMETIC:
                values = ARITHMETIC[self.operation](left, right * self.factor)
                return np.where(np.isfinite(values), values, np.nan)
            if self.operation in CALENDAR:
                is_known = np.abs(left + self.factor) < LAST_SECOND
                seconds = np.floor(np.where(is_known, left + self.factor, 0.0)).astype(np.int64)
                return np.where(is_known, CALENDAR[self.operation](seconds), np.nan)
            operand = self.operand(left, right)
        places = np.searchsorted(self.keys, operand)
        is_known = np.append(self.keys, np.nan)[places] == operand
        if self.is_categorical:
            return np.where(is_known, places, np.nan)
        return np.where(is_known, np.append(self.counts, 1.0)[places], 1.0)

    def name(self, names: Sequence[str]) -> str:
        right = names[self.right]
        if self.operation in ARITHMETIC and self.factor != 1.0:
            right = f"{self.factor:g} * {right}"
        return FORMATS[self.operation].format(names[self.left], right)


def _since(start: str, unit: str) -> Callable[[np.ndarray], np.ndarray]:
    """The number of the month or day, from 1, within its year or month."""

    def part(seconds: np.ndarray) -> np.ndarray:
        moments = (seconds // DAY).astype("M8[D]").astype(f"M8[{unit}]")
        return (moments - moments.astype(f"M8[{start}]")).astype(np.int64) + 1

    return part


ARITHMETIC = {"difference": np.subtract, "sum": np.add, "product": np.multiply, "ratio": np.divide}
CALENDAR: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "month": _since("Y", "M"),
    "day": _since("M", "D"),
    "day_of_year": _since("Y", "D"),
    "weekday": lambda seconds: (seconds // DAY + 3) % 7,  # 1970 began on a Thursday
    "hour": lambda seconds: seconds % DAY / 3600,
}
FORMATS = {
    "difference": "{} - {}",
    "sum": "{} + {}",
    "product": "{} * {}",
    "ratio": "{} / {}",
    "pair": "{} & {}",
    "count": "count({})",
    **{part: part + "({})" for part in CALENDAR},
}


def derived_columns(X: np.ndarray, recipes: Sequence[Recipe]) -> list[np.ndarray]:
    """A recipe's operands are numbered among the columns of X and those of earlier recipes."""
    derived: list[np.ndarray] = []

    def column(j: int) -> np.ndarray:
        return X[:, j].astype(np.float64) if j < X.shape[1] else derived[j - X.shape[1]]

    for recipe in recipes:
        derived.append(recipe.compute(column(recipe.left), column(recipe.right)))
    return derived


def with_derived(X: np.ndarray, recipes: Sequence[Recipe]) -> np.ndarray:
    return np.vstack([X.T, *derived_columns(X, recipes)]).T if recipes else X


def to_sources(amounts: np.ndarray, recipes: Sequence[Recipe]) -> np.ndarray:
    """Share each derived column's amount between its operands."""
    amounts, n_given = amounts.copy(), len(amounts) - len(recipes)
    for j, recipe in reversed(list(enumerate(recipes, n_given))):
        np.add.at(amounts, [recipe.left, recipe.right], amounts[j] / 2)
    return amounts[:n_given]

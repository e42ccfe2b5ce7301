"""Checks of parameters, whose messages give the valid choices."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from gpuensemble.aliases import Seed
from gpuensemble.backends.rules.sampling import DRAW_RANGE

CategoricalFeatures = Sequence[int | str | bool] | np.ndarray | None
ClassWeight = Mapping[Any, float] | Sequence[Mapping[Any, float]] | str | None
OobScore = bool | Callable[[np.ndarray, np.ndarray], float]


class Valid(NamedTuple):
    """The valid values of a parameter: their description, and a predicate."""

    text: str
    holds: Callable[[Any], bool]

    def __or__(self, other: "Valid") -> "Valid":
        return Valid(f"{self.text} or {other.text}", lambda x: self.holds(x) or other.holds(x))


def is_integer(x: object) -> bool:
    return isinstance(x, Integral) and not isinstance(x, bool)


def is_estimator(x: object) -> bool:
    needed = "fit", "get_params", "__sklearn_tags__"
    return not isinstance(x, type) and all(hasattr(x, name) for name in needed)


def integer(low: int, high: float = math.inf) -> Valid:
    text = f"an integer from {low} " + ("up" if high == math.inf else f"to {high}")
    return Valid(text, lambda x: is_integer(x) and low <= x <= high)


def number(interval: str, low: float, high: float) -> Valid:
    """A real number in an interval whose brackets are given, such as "(]"."""

    def holds(x: object) -> bool:
        if not isinstance(x, Real) or isinstance(x, bool):
            return False
        at_end = (x == low and interval[0] == "[") or (x == high and interval[1] == "]")
        return at_end or low < float(x) < high

    return Valid(f"a number in {interval[0]}{low}, {high}{interval[1]}", holds)


def fraction(interval: str, low: float, high: float) -> Valid:
    """As `number`, where an integer would mean a count."""
    within = number(interval, low, high)
    text = within.text.replace("number", "float")
    return Valid(text, lambda x: not is_integer(x) and within.holds(x))


def one_of(*choices: str) -> Valid:
    return Valid(" or ".join(map(repr, choices)), lambda x: isinstance(x, str) and x in choices)


NONE = Valid("None", lambda x: x is None)
BOOLEAN = Valid("True or False", lambda x: isinstance(x, bool | np.bool_))
NON_NEGATIVE = number("[)", 0, math.inf)
POSITIVE = number("()", 0, math.inf)
PROPORTION = number("(]", 0, 1)
HANDLE_UNKNOWN = one_of("missing", "error")
N_JOBS = NONE | Valid("an integer other than 0", lambda x: is_integer(x) and x != 0)
RANDOM_STATE = (
    NONE
    | integer(0, DRAW_RANGE - 1)
    | Valid(
        "a NumPy RandomState or Generator",
        lambda x: isinstance(x, np.random.RandomState | np.random.Generator),
    )
)


def check_argument(name: str, value: object, valid: Valid) -> None:
    if not valid.holds(value):
        raise ValueError(f"{name} must be {valid.text}; got {value!r}.")


def check_parameters(estimator: object, valid: Mapping[str, Valid]) -> None:
    for name, values in valid.items():
        check_argument(name, getattr(estimator, name), values)


def draw_seed(random_state: Seed) -> int:
    """The key from which every random draw of a fit is hashed."""
    if isinstance(random_state, Integral):
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(DRAW_RANGE))
    return int(check_random_state(random_state).randint(DRAW_RANGE, dtype=np.int64))

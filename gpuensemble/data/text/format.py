"""How a column writes its numbers or times as text."""

import datetime
from typing import NamedTuple

Value = float | datetime.datetime | datetime.timedelta

_TO_NINES = str.maketrans("012345678", "9" * 9)


class TextFormat(NamedTuple):
    """What a fit found out, so that later rows are read alike. A default means no evidence."""

    decimal: str = ""  # "." or ","
    unit: str = ""  # or currency
    day_first: bool | None = None
    na_values: tuple[str, ...] = ()  # words for a missing value, beyond the usual ones
    # Whether there were only a few whole numbers, so that "4+" is like an unseen category.
    is_discrete: bool = False


class Parsed(NamedTuple):
    """The distinct texts of a column under one format."""

    values: dict[str, Value]  # of the texts that could be read
    format: TextFormat
    ambiguity: str = ""  # a value that has two readings, and how to settle it
    is_measured: bool = True  # False for bare whole numbers, which might be codes
    are_codes: bool = False
    n_other_units: int = 0  # texts that are numbers too, but in another unit


def by_shape(texts: list[str]) -> dict[str, list[str]]:
    """The texts, grouped by what they are with a 9 for each digit."""
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(text.translate(_TO_NINES), []).append(text)
    return groups

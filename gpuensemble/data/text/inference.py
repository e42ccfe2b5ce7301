"""What a column of text holds: numbers, times, categories, or free text and identifiers.

All is decided from the distinct values and their counts, so batches give what the whole table does.
"""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from gpuensemble.data.columns import (
    CATEGORIES,
    DATETIMES,
    DURATIONS,
    MISSING,
    NUMBERS,
    Cell,
    DictionaryColumn,
    is_missing,
    kind_of_values,
)
from gpuensemble.data.text.format import Parsed, TextFormat, by_shape
from gpuensemble.data.text.numbers import parse_numbers, plain_number
from gpuensemble.data.text.times import parse_dates, parse_durations

# Distinct values with the number of rows of each. None is missing.
Counts = Mapping[Cell, int]

# The values that are tried first, which spares most categorical columns the rest.
SAMPLE_SIZE = 200
# Up to this many numbers beside other texts, as in 1, 2, 3, "4+", do well as categories.
FEW_NUMBERS = 32
# That many values like "V57" make the numbers beside them codes too.
MIN_CODES = 3
# Further words that may stand for a missing value, and the share of the rows that several may have.
MAX_NA_WORDS = 10
NA_WORD_SHARE = 0.1
# A value is rare below this many rows. It takes that many rare values to make identifiers.
FREQUENT = 10
MIN_IDENTIFIERS = 50
# Of the rows with rare values, the share whose value no other row has.
UNIQUE_SHARE = 0.9
# This many rare texts of that mean length are free text, even with that many rows each.
MIN_PROSE = 10
PROSE_LENGTH = 40
PROSE_WORDS = 5
PROSE_REPEATS = 2.5
# Decimal fractions amid at most this many different texts are amounts.
MAX_WORDINGS = 4

_PARSERS = {NUMBERS: parse_numbers, DATETIMES: parse_dates, DURATIONS: parse_durations}
# East Asian keyboards type digits and punctuation in these forms.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
# Punctuation alone, a spreadsheet's error in any language, or a usual word.
_NA = re.compile(
    r"[\W_]*|#[^\W\d][\w/¡ ]*[!?]?|#¡.*!|err:\d{3}|0000-00-00[ 0:]*|\\n|[<(\[-]?"
    r"(?:n[./]?[ad]\.?|nan|nat|null|none|nil|missing|unknown|undefined|blank|empty|error|tbd"
    r"|no data|not available|not applicable)[>)\]]?"
)
_AMOUNT = re.compile(r"\D{0,20}(?:\d+,)*\d+[.,]\d+(?:\s.{0,20}|\D{0,20})$")
_TIMESTAMP = re.compile(r"(?=.*(?:19|20)\d\d)[^:]{6,30}\d:\d\d(?::\d\d)?[\w .+/:-]{0,20}")
_NO_DIGITS = str.maketrans("", "", "0123456789")
_CODE = re.compile(r"(?:[A-Z]+|[a-z])[-_]?\d[\w.-]*|\d+(?![kmbKMB])[A-Za-z]|\d{5}-\d{4}")
_AS_CATEGORIES = (
    "If it holds categories, give it a category dtype or list it in categorical_features."
)

has_digits = re.compile(r"\d").search


def has_text(column: object) -> bool:
    return isinstance(column, DictionaryColumn) and any(isinstance(v, str) for v in column.values)


def is_na(text: str) -> bool:
    """Whether a text stands for a missing value, if it stands among numbers or times."""
    return bool(_NA.fullmatch(text.strip().lower()))


def count_values(column: DictionaryColumn) -> dict[Cell, int]:
    codes = np.add(column.codes, 1, dtype=np.intp)
    sizes = np.bincount(codes, minlength=len(column.values) + 1)[1:].tolist()
    pairs = zip(column.values, sizes, strict=True)
    return {value: n for value, n in pairs if n and (type(value) is str or not is_missing(value))}


def infer_kind(counts: Counts, label: str) -> tuple[str, TextFormat]:
    """What a column with text holds. Raises ValueError where that is ambiguous."""
    texts = [value for value in counts if isinstance(value, str)]
    others = [v for v in counts if not isinstance(v, str)] if len(texts) < len(counts) else []
    kind = kind_of_values(others, label) or _likeliest_kind(texts)
    if kind != CATEGORIES:
        parsed = _parse_texts(texts, kind, None)
        na_values = _find_na_values(
            parsed, _unread(texts, parsed), counts, len(others), kind, label
        )
        if na_values is not None:
            _check_is_clear(parsed, label)
            is_discrete = (
                not (parsed.is_measured or parsed.format.unit) and len(counts) <= FEW_NUMBERS
            )
            return kind, parsed.format._replace(na_values=na_values, is_discrete=is_discrete)
        if others:
            kind_of_values([*others, ""], label)  # refuses times among categories
    return CATEGORIES, TextFormat()


def parse(column: DictionaryColumn, kind: str, known: TextFormat, label: str) -> DictionaryColumn:
    """The column with numbers or times in place of its texts."""
    counts = count_values(column)
    texts = [value for value in counts if isinstance(value, str)]
    parsed = _parse_texts(texts, kind, known)
    unread = [text for text in _unread(texts, parsed) if text not in known.na_values]
    n_read = len(parsed.values) + len(counts) - len(texts)
    # A stray word is missing, as it would have been in fit. Many are the wrong column.
    wrong = unread if len(unread) > min(n_read, MAX_NA_WORDS) else list(filter(has_digits, unread))
    if wrong and not known.is_discrete:
        unit = f" in {known.unit!r}" if known.unit else ""
        raise ValueError(
            f"{label} must hold {kind}{unit}, but has {min(wrong)!r}. "
            "Correct that value, or make it missing."
        )
    _check_is_clear(parsed, label)
    find = parsed.values.get
    return DictionaryColumn(
        column.codes, [find(v) if isinstance(v, str) else v for v in column.values]
    )


def match_spellings(values: list[Cell], names: list[Cell], label: str) -> list[int] | None:
    """For numbers, the places of the names that spell them; for texts, of the numbers they spell.

    A CSV reader turns "01234" into 1234 in one file and not in another. None if the texts have
    nothing to do with numbers.
    """
    if isinstance(values[0], str):
        numbers = list(map(plain_number, values))
        if all(map(is_missing, numbers)) and not all(map(is_na, values)):
            return None
        places = {name: i for i, name in enumerate(names) if not isinstance(name, str)}
        return [places.get(number, MISSING) for number in numbers]
    spellings: dict[float, list[int]] = {}
    for i, name in enumerate(names):
        if isinstance(name, str) and not is_missing(number := plain_number(name)):
            spellings.setdefault(number, []).append(i)
    found = [spellings.get(value, [MISSING]) for value in values]
    for value, places_of_value in zip(values, found, strict=True):
        if len(places_of_value) > 1:
            raise ValueError(
                f"{label} has the number {value!r}, which may be any of the categories "
                f"{[names[i] for i in places_of_value]}. Read the column as text."
            )
    return [own[0] for own in found] if spellings else None


def categories_of(counts: Counts, label: str) -> list[Cell]:
    """The values worth keeping: of free text and identifiers, only those that are frequent."""
    names = list(counts)
    if len(set(map(type, names))) > 1:
        # A reader that guesses types chunk by chunk gives both 7 and "7".
        spelled = {plain_number(name) for name in names if isinstance(name, str)}
        names = [name for name in names if isinstance(name, str) or name not in spelled]
    rare = [name for name in names if counts[name] < FREQUENT]
    if len(rare) < MIN_PROSE:
        return names
    sizes = Counter(map(counts.__getitem__, rare))
    n_rows = sum(size * n for size, n in sizes.items())
    is_prose = n_rows <= PROSE_REPEATS * len(rare) and _are_long(rare)
    if is_prose or sizes[1] >= max(UNIQUE_SHARE * n_rows, MIN_IDENTIFIERS):
        _check_can_be_dropped([name for name in rare if isinstance(name, str)], label)
        return [name for name in names if counts[name] >= FREQUENT]
    return names


def drops_texts(counts: Counts, names: list[Cell]) -> bool:
    """Whether those, its `categories_of`, took a column for identifiers or free text."""
    return len(names) < len(counts) and any(isinstance(v, str) for v in counts.keys() - names)


def representatives(counts: Counts) -> dict[Cell, int]:
    """A few values of a column of numbers or times, with every way in which it writes them."""
    texts = [value for value in counts if isinstance(value, str)]
    kept = [*_sample(list(counts)), *(group[0] for group in by_shape(texts).values())]
    return {value: counts[value] for value in kept}


def _parse_texts(texts: list[str], kind: str, known: TextFormat | None) -> Parsed:
    if all(map(str.isascii, texts)):
        return _PARSERS[kind](texts, known)
    narrow = [text.translate(_FULL_WIDTH) for text in texts]
    parsed = _PARSERS[kind](narrow, known)
    pairs = zip(texts, narrow, strict=True)
    return parsed._replace(values={a: parsed.values[b] for a, b in pairs if b in parsed.values})


def _check_can_be_dropped(texts: list[str], label: str) -> None:
    """Numbers and times in a form that is not read must not pass for identifiers."""
    sample = _sample(texts)
    wordings = {text.translate(_NO_DIGITS) for text in sample}
    are_numbers = len(wordings) <= MAX_WORDINGS and all(map(_AMOUNT.match, sample))
    if sample and (are_numbers or all(map(_TIMESTAMP.fullmatch, sample))):
        kind = NUMBERS if are_numbers else DATETIMES
        raise ValueError(
            f"{label} seems to hold {kind}, but {min(texts)!r} cannot be read as one. Convert the "
            f"column or drop it. {_AS_CATEGORIES}"
        )


def _are_long(values: list[Cell]) -> bool:
    texts = [value for value in values if isinstance(value, str)]
    n_characters, n_words = sum(map(len, texts)), sum(len(text.split()) for text in texts)
    return n_characters >= PROSE_LENGTH * len(values) or n_words >= PROSE_WORDS * len(values)


def _sample(values: list[Cell]) -> list[Cell]:
    return values[:: len(values) // SAMPLE_SIZE + 1]


def _likeliest_kind(texts: list[str]) -> str:
    sample = _sample(texts)
    with_digits = list(filter(has_digits, sample))
    if with_digits:
        for kind in _PARSERS:
            parsed = _parse_texts(with_digits, kind, None)
            if 3 * (len(parsed.values) + parsed.n_other_units) > len(with_digits):
                return kind
    return CATEGORIES


def _unread(texts: list[str], parsed: Parsed) -> list[str]:
    return [text for text in texts if text not in parsed.values and not is_na(text)]


def _find_na_values(
    parsed: Parsed, unread: list[str], counts: Counts, n_typed: int, kind: str, label: str
) -> tuple[str, ...] | None:
    """The further words that stand for a missing value; None if the column holds categories."""
    n_read, n_rows = len(parsed.values) + n_typed, sum(counts.values())
    if parsed.are_codes or not n_read:
        return None
    if not unread:
        return ()
    n_alike, n_odd = n_read + parsed.n_other_units, len(unread) - parsed.n_other_units
    is_repeated = n_rows >= 2 * len(counts)
    if n_alike <= FEW_NUMBERS and (is_repeated or n_read < 5 * len(unread)):
        return None
    with_digits = list(filter(has_digits, unread))
    are_few = len(unread) == 1 or (
        len(unread) <= MAX_NA_WORDS
        and sum(map(counts.__getitem__, unread)) <= NA_WORD_SHARE * n_rows
    )
    if are_few and not with_digits:
        return tuple(sorted(unread))
    codes = list(filter(_CODE.fullmatch, with_digits)) if kind == NUMBERS else []
    if len(codes) >= (1 if is_repeated and not parsed.is_measured else MIN_CODES):
        return None
    if n_alike < (1 if parsed.is_measured else 9) * n_odd:
        return None
    example = min(parsed.values, default=None)
    raise ValueError(
        f"{label} holds {kind}{f' such as {example!r}' if example else ''}, but also "
        f"{min(with_digits or unread)!r}. Write such values as the others are, or make them "
        f"missing. {_AS_CATEGORIES}"
    )


def _check_is_clear(parsed: Parsed, label: str) -> None:
    if parsed.ambiguity:
        raise ValueError(f"{label} has {parsed.ambiguity}. {_AS_CATEGORIES}")

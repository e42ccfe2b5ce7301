"""Numbers as people and spreadsheets write them: "1,234.50", "12,5 kg", "($40)", "7%"."""

import math
import re
from collections import Counter
from typing import NamedTuple

from gpuensemble.data.text.format import Parsed, TextFormat, Value, by_shape

# Texts with more different endings than this are not measurements in several units.
MAX_UNITS = 8
# float64 merges whole numbers that are this long, and they are card or account numbers.
CODE_DIGITS = 16
# The share of zero-padded values from which they are no slip.
PADDED_SHARE = 0.05
# That many values with exactly three digits after a point are no chance.
MANY_TRIPLES = 10

_CURRENCY = (
    "[A-Z]{0,2}[$¢-¥฿₠-⃀￥]|USD|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR|BRL|SEK|NOK|DKK|PLN|"
    "MXN|ZAR|NZD|SGD|HKD|KRW|RUB|TRY|CZK|HUF|AED|kr\\.?|Rs\\.?"
)
_MINUS = "-\N{MINUS SIGN}\N{EN DASH}"
_GAP = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = re.compile(
    rf"""\s*(?:'|=?(?P<quote>"))?\s*
    (?P<open>\()?(?P<sign>[{_MINUS}+])?\s*(?P<currency>{_CURRENCY})?\s*
    (?P<inner_open>\()?(?P<inner_sign>[{_MINUS}])?
    (?P<digits>[.,]?\d(?:[\d.,{_GAP}]*\d)?\.?(?:[eE][-+]?\d{{1,3}})?)
    (?P<last_sign>-)?(?P<space>\s*)
    (?P<unit>{_CURRENCY}|[%‰"]|(?:°\s?|/)?[^\W\d_]+(?:(?:[.\ ]|/9*)[^\W\d_]+)?(?:\.|(?<=[mt])9)?|°)?
    (?P<close>\))?(?(quote)")\s*""",
    re.VERBOSE,
)
# By decimal mark. Groups of two digits are those of lakhs and crores.
_DIGITS = {
    mark: re.compile(
        rf"(?:\d*|\d{{1,3}}([{other}{_GAP}])(?:(?:\d{{3}}\1)*|(?:\d\d\1)*)\d{{3}})"
        rf"(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_TO_PLAIN = {mark: str.maketrans(mark, ".", other + _GAP) for mark, other in (".,", ",.")}
_SCALE = re.compile(
    r"[%‰]$|^(?:pct|percent)$|(?:^|\W)(?:[kKMB]|bn|mn|mio|\w+illion|thousand)$|\Wm$"
)
_INFINITIES = {
    f"{sign}{word}": float(f"{sign}inf") for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_TRUTHS = {"true": 1.0, "false": 0.0}
_LONGEST = 64


class _Group(NamedTuple):
    """Texts of one shape."""

    texts: list[str]
    digits: slice
    sign: float
    unit: str
    decimals: str  # the decimal marks under which they are numbers
    separators: str  # the points and commas that they have
    is_spaced: bool  # whether the unit is a currency or stands apart, unlike the letter of a code

    @property
    def example(self) -> str:
        return min(self.texts)

    @property
    def is_bare_integer(self) -> bool:
        return not self.unit and self.texts[0][self.digits].isdigit()


def is_scale(unit: str) -> bool:
    """Whether a number means something else without that unit: is 0.5 then 50% or 0.5%?"""
    return bool(_SCALE.search(unit))


def parse_numbers(texts: list[str], known: TextFormat | None) -> Parsed:
    """`known` is None while a fit is finding the format."""
    groups, values = [], dict[str, Value]()
    words = _INFINITIES if known is None else _INFINITIES | _TRUTHS
    for shape, members in by_shape(texts).items():
        if group := _as_group(shape, members):
            groups.append(group)
        elif (word := shape.strip().lower()) in words:
            values[shape] = words[word]
    units = Counter[str]()
    for group in groups:
        units[group.unit] += len(group.texts)
    is_measured = any(group.is_spaced or group.separators for group in groups)
    unit, takes_bare = _choose_unit(units, known, is_measured)
    groups = [group for group in groups if group.unit == unit or (takes_bare and not group.unit)]
    n_other_units = units.total() - sum(len(group.texts) for group in groups)
    decimal, ambiguity = _choose_decimal(groups, known.decimal if known else "")
    to_plain = _TO_PLAIN[decimal or "."]
    for members, digits, sign, _, decimals, *_ in groups:
        if (decimal or ".") in decimals:
            values |= {text: sign * float(text[digits].translate(to_plain)) for text in members}
    return Parsed(
        values,
        TextFormat(decimal, unit),
        ambiguity,
        is_measured,
        known is None and _are_codes(groups),
        n_other_units if is_measured and len(units) <= MAX_UNITS else 0,
    )


def plain_number(text: str) -> float:
    """What a CSV reader would make of a text in a column of numbers or of booleans; else NaN."""
    try:
        return math.nan if "_" in text else int(text) if text.isdigit() else float(text)
    except ValueError:
        return _TRUTHS.get(text.lower(), math.nan)


def _as_group(shape: str, texts: list[str]) -> _Group | None:
    match = _NUMBER.fullmatch(shape) if len(shape) <= _LONGEST else None
    if match is None or bool(match["open"] or match["inner_open"]) != bool(match["close"]):
        return None
    digits = match["digits"]
    decimals = "".join(mark for mark, pattern in _DIGITS.items() if pattern.fullmatch(digits))
    if not decimals:
        return None
    separators = "".join(mark for mark in ".," if mark in digits)
    if match["last_sign"] and not separators:  # "65-" is a range
        return None
    is_negative = match["sign"] not in (None, "+") or any(
        match.group("close", "inner_sign", "last_sign")
    )
    unit = texts[0][slice(*match.span("unit"))] if match["unit"] else ""
    if "9" in (match["unit"] or "") and len({t[slice(*match.span("unit"))] for t in texts}) > 1:
        return None  # digits that vary, unlike those of "m2"
    if unit.isalpha() and len(unit) > 1:  # "KG" is "kg", and "days" is "day"
        unit = unit.lower().removesuffix("s") if len(unit) > 2 else unit.lower()
    return _Group(
        texts,
        slice(*match.span("digits")),
        -1.0 if is_negative else 1.0,
        " ".join(filter(None, [(match["currency"] or "").lower(), unit])),
        decimals,
        separators,
        bool(match["currency"] or (unit and (match["space"] or not unit.isalpha()))),
    )


def _choose_unit(
    units: Counter[str], known: TextFormat | None, is_measured: bool
) -> tuple[str, bool]:
    """The column's unit, and whether a value that has none is in it too."""
    if known and known.unit:
        return known.unit, not is_scale(known.unit)
    named = [unit for unit in units if unit]
    if len(named) == 1 and not is_scale(named[0]):
        # Letters on a few of the whole numbers make codes, such as 12a.
        is_usual = units[named[0]] >= units[""] and (len(named[0]) > 1 or not units[""])
        if is_measured or is_usual:
            return named[0], True
    return ("" if known else max(sorted(units), key=units.__getitem__, default="")), False


def _choose_decimal(groups: list[_Group], known: str) -> tuple[str, str]:
    """The decimal mark, if anything shows it, and `Parsed.ambiguity`."""
    votes, open_groups = Counter[str](), []
    for group in groups:
        if len(group.decimals) == 1:
            votes[group.decimals] += len(group.texts)
        elif group.separators and any(text[group.digits][0] == "0" for text in group.texts):
            votes[group.separators] += len(group.texts)
        elif group.separators:
            open_groups.append(group)
    if votes:
        return "," if votes[","] > votes["."] else ".", ""
    if known or not open_groups:
        return known, ""
    if open_groups[0].unit in ("$", "us$", "£", "¥", "₹"):
        return ".", ""
    unclear = [group.example for group in open_groups if group.separators == ","]
    # "1.234" is what float() says, unless it stands among others like it and "950".
    if not unclear and sum(len(group.texts) for group in open_groups) >= MANY_TRIPLES:
        whole = (group.texts[0][group.digits] for group in groups if not group.separators)
        unclear = [group.example for group in open_groups] if 3 in map(len, whole) else []
    if not unclear:
        return ".", ""
    return "", (
        f"{min(unclear)!r}, whose separator may mark thousands or decimals. Convert the column to "
        "numbers, as pandas.read_csv does with thousands= or decimal="
    )


def _are_codes(groups: list[_Group]) -> bool:
    """Whether whole numbers are zero-padded, as postcodes are, or too long to be amounts."""
    if not groups or not all(group.is_bare_integer for group in groups):
        return False
    numerals = [text[group.digits] for group in groups for text in group.texts]
    widths = {group.digits.stop - group.digits.start for group in groups}
    padded = [len(numeral) for numeral in numerals if numeral[0] == "0" and len(numeral) > 1]
    if max(widths) >= CODE_DIGITS:
        return True
    return bool(padded) and (
        min(padded) == min(widths) or len(padded) >= PADDED_SHARE * len(numerals)
    )

"""Dates and times as text: ISO 8601, "3/14/24 1:05 PM", "14.03.2024", "Mar 14, 2024", "13:05"."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta

from gpuensemble.data.text.format import Parsed, TextFormat, Value

# Outside these years, "1234-05" is a code and not a month.
MONTH_YEARS = range(1800, 2200)

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:|T\d\d$|$)|\d{8}T\d{4}")
_TIME = re.compile(
    r"(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)\s?(?:(?P<half>[ap])\.?m\.?)?"
    r"\s?(?P<utc>z|utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)?$"
)
_NOISE = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th|t$)|\bat$")
_CTIME = re.compile(r"(\d\d:\d\d:\d\d(?: utc| gmt| [+-]\d{4})?) (\d{4})$")  # has the year last
_YEAR_MONTH_DAY = str.maketrans("年月日년월일", "-" * 6)
_NUMERIC_DAY = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})")
_NUMERIC_MONTH = re.compile(r"\d{4}[-/]\d\d|\d\d?/\d{4}")
_NAMED_DAY = re.compile(r"(?:\d{1,4}[-/. ]*)?[a-z]{3,9}(?:[-/., ]+\d{1,4}){0,2}|\d\d[a-z]{3}\d{4}")
_QUARTER = re.compile(r"(\d{4})[- ]?q([1-4])|q([1-4])[-/ ](\d{4})")
# By the lengths of the numbers, and with "b" for the month's name.
_NAMED_FORMATS = {
    "2b4": "%d %b %Y",
    "2b2": "%d %b %y",
    "4b2": "%Y %b %d",
    "b24": "%b %d %Y",
    "b22": "%b %d %y",
    "b4": "%b %Y",
    "4b": "%Y %b",
}
_DURATION = re.compile(r"(?:(-?\d{1,6}) days?,? \+?)?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_ISO_DURATION = re.compile(
    r"(-?)p(?=t?\d)(?:(\d{1,6})d)?(?:t(?:(\d{1,6})h)?(?:(\d{1,9})m)?(?:(\d{1,9}(?:\.\d+)?)s)?)?"
)
_LONGEST = 64


def iso_date(text: str) -> datetime | None:
    """None for another form than ISO 8601. A day that does not exist raises ValueError."""
    is_iso = _ISO.match(text) and not text.endswith(("C", "T", "M", "m"))
    return datetime.fromisoformat(text) if is_iso else None


def parse_dates(texts: list[str], known: TextFormat | None) -> Parsed:
    """`known` is None while a fit is finding the format."""
    values: dict[str, Value] = {}
    by_day: dict[str, list[tuple[str, time]]] = {}
    for text in texts:
        stripped = text.strip().lstrip("'")
        try:
            if moment := iso_date(stripped):
                values[text] = moment
            elif len(stripped) <= _LONGEST:
                day, of_day = _split_time(_CTIME.sub(r"\2 \1", stripped.lower()))
                by_day.setdefault(day, []).append((text, of_day))
        except ValueError:
            continue
    days, day_first, unclear = _parse_days(list(by_day), known.day_first if known else None)
    for day, midnight in days.items():
        values |= {text: datetime.combine(midnight, of_day) for text, of_day in by_day[day]}
    ambiguity = unclear and (
        f"{by_day[unclear][0][0]!r}, in which the order of day, month and year is not clear. "
        "Convert the column to dates, as pandas.to_datetime does with format="
    )
    return Parsed(values, TextFormat(day_first=day_first), ambiguity)


def parse_durations(texts: list[str], known: TextFormat | None) -> Parsed:
    """Times of day, and durations as hours, minutes and seconds."""
    values: dict[str, Value] = {}
    for text in texts:
        stripped = text.strip().lower()
        if match := _DURATION.fullmatch(stripped):
            days, hours, minutes, seconds = map(float, match.groups("0"))
            values[text] = timedelta(days, seconds, minutes=minutes, hours=hours)
        # As JSON has them. Only in a column of durations is "P1D" surely no code.
        elif known and (match := _ISO_DURATION.fullmatch(stripped)):
            days, hours, minutes, seconds = map(float, match.groups("0")[1:])
            length = timedelta(days, seconds, minutes=minutes, hours=hours)
            values[text] = -length if match[1] else length
        elif _TIME.match(stripped):
            with suppress(ValueError):
                of_day = _split_time(stripped)[1].replace(tzinfo=None)
                values[text] = datetime.combine(datetime.min, of_day) - datetime.min
    return Parsed(values, TextFormat())


def _split_time(text: str) -> tuple[str, time]:
    """What stands before the time of day, and that time."""
    if (match := _TIME.search(text)) is None:
        return text, time()
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "p")
    zone = match["offset"] or ("Z" if match["utc"] else "")
    return text[: match.start()], time.fromisoformat(f"{hour:02}{match['rest']}{zone}")


def _parse_days(
    days: list[str], known: bool | None
) -> tuple[dict[str, datetime], bool | None, str]:
    """The dates, whether the day stands before the month, and a text that leaves this open."""
    orders = (True, False) if known is None else (known,)
    readings = [
        {day: date for day in days if (date := _parse_day(day, day_first))} for day_first in orders
    ]
    best = max(readings, key=len)
    if known is not None or readings[0] == readings[1]:
        return best, known, ""
    if len(readings[0]) == len(readings[1]):
        return best, None, min(day for day in best if best[day] != readings[1].get(day))
    # In "24/03/15" the year may come first, and is then the field that varies least.
    short = [m for day in best if (m := _NUMERIC_DAY.search(day)) and len(m[1] + m[4]) == 4]
    firsts, lasts = ({int(match[field]) for match in short} for field in (1, 4))
    if best is readings[0] and len(firsts) < len(lasts) and max(lasts) <= 31:
        return best, None, min(match.string for match in short)
    return best, best is readings[0], ""


def _parse_day(text: str, day_first: bool) -> datetime | None:
    text = _NOISE.sub("", text.strip()).translate(_YEAR_MONTH_DAY).strip(" ,:-")
    fields = re.findall(r"\d+|[a-z]+", text)
    if match := _NUMERIC_DAY.fullmatch(text):
        order = "%d %m" if day_first else "%m %d"
        if len(match[1]) == 4:
            pattern = "%Y %m %d"
        elif len(match[4]) == 4:
            pattern = f"{order} %Y"
        elif match[2] == "/" or len(text) == 8:  # "1.2.10" is a version
            pattern = f"{order} %y"
        else:
            return None
    elif _NUMERIC_MONTH.fullmatch(text) and max(map(int, fields)) in MONTH_YEARS:
        pattern = "%Y %m" if len(fields[0]) == 4 else "%m %Y"
    elif match := _QUARTER.fullmatch(text):
        pattern, fields = "%Y %m", [match[1] or match[4], str(3 * int(match[2] or match[3]) - 2)]
    elif _NAMED_DAY.fullmatch(text):
        key = "".join("b" if f.isalpha() else str(max(len(f), 2)) for f in fields)
        fields = ["sep" if field == "sept" else field for field in fields]
        is_full = any(field.isalpha() and len(field) > 3 for field in fields)
        pattern = _NAMED_FORMATS.get(key, "").replace("%b", "%B" if is_full else "%b")
    else:
        return None
    try:
        return datetime.strptime(" ".join(fields), pattern)
    except ValueError:
        return None

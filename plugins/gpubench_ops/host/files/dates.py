"""Parses dates as people and spreadsheets spell them."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone
from typing import Literal

Order = Literal["day", "month"]

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_TIME = re.compile(
    r"(?:t|,? +(?:at +)?)(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,]\d+)?)? *([ap]m)? *"
    r"(?:z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +")
_YEAR_FIRST = re.compile(r"(\d{4})([-/. ]?)(\d\d)\2(\d\d)|(\d{4})[-/.] ?(\d\d?)[-/.] ?(\d\d?)\.?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_SHORT = re.compile(r"(\d\d)([-/])(\d\d)\2(\d\d)")
_FIRST_YEAR = 2020
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)


def _split(text: str) -> tuple[str, re.Match[str] | None]:
    text = _WEEKDAY.sub("", " ".join(text.lower().split()))
    time = _TIME.search(text)
    return (text[: time.start()] if time else text), time


def _year(digits: str) -> int:
    return int(digits) + (2000 if len(digits) == 2 else 0)


def _with_month_name(text: str) -> tuple[int, int, int] | None:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", text))
    numbers = re.findall(r"\d+", text)
    if len(words) != 1 or len(words[0]) < 3 or len(numbers) != 2:
        return None
    day, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
    months = [number for number, name in enumerate(_MONTHS, 1) if name.startswith(words[0])]
    return (_year(year), months[0], int(day)) if months and len(year) in (2, 4) else None


def _calendar_day(text: str, order: Order) -> tuple[int, int, int] | None:
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day = match.group(1, 3, 4) if match[1] else match.group(5, 6, 7)
        return int(year), int(month), int(day)
    if match := _YEAR_LAST.fullmatch(text):
        day, month = match.group(1, 3) if order == "day" else match.group(3, 1)
        return _year(match[4]), int(month), int(day)
    return _with_month_name(text)


def _at_time(day: tuple[int, int, int], time: re.Match[str] | None) -> datetime:
    if time is None:
        return datetime(*day, tzinfo=UTC)
    hour = int(time[1]) % 12 + (12 if time[4] == "pm" else 0) if time[4] else int(time[1])
    offset = timedelta(hours=int(time[6] or 0), minutes=int(time[7] or 0))
    zone = timezone(-offset if time[5] == "-" else offset)
    return datetime(*day, hour, int(time[2]), int(time[3] or 0), tzinfo=zone)


def parse_moment(text: str, order: Order) -> datetime | None:
    """Returns the moment that `text` spells (in UTC, unless it says otherwise), or None."""
    if len(text) > 60:
        return None
    if re.fullmatch(r"[3-6]\d{4}(?:[.,]\d+)?", text):
        return _SPREADSHEET_EPOCH + timedelta(days=float(text.replace(",", ".")))
    if re.fullmatch(r"1\d{9}(?:\d{3})?", text):
        return datetime.fromtimestamp(int(text[:10]), UTC)
    day_text, time = _split(text)
    day = _calendar_day(day_text, order)
    try:
        return _at_time(day, time) if day else None
    except ValueError:
        return None


def orders(cells: Iterable[str]) -> set[Order]:
    """Returns which of day and month these cells prove to come first. Dots alone mean the day."""
    proven: set[Order] = set()
    separators = set()
    for cell in set(cells):
        if match := _YEAR_LAST.fullmatch(_split(cell)[0]):
            separators.add(match[2])
            if int(match[1]) > 12 >= int(match[3]):
                proven.add("day")
            elif int(match[3]) > 12 >= int(match[1]):
                proven.add("month")
    return proven or ({"day"} if separators == {"."} else set())


def with_short_year_first(text: str) -> datetime | None:
    """Reads 26-01-10 as a day of 2026, if that is a year in which a benchmark can have run."""
    day_text, time = _split(text)
    match = _SHORT.fullmatch(day_text)
    if not (match and _FIRST_YEAR <= _year(match[1]) <= datetime.now(UTC).year):
        return None
    try:
        return _at_time((_year(match[1]), int(match[3]), int(match[4])), time)
    except ValueError:
        return None


def may_be_year_first(cells: Iterable[str]) -> bool:
    return all(with_short_year_first(cell) for cell in set(cells) if _SHORT.fullmatch(_split(cell)[0]))

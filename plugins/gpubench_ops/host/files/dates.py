"""Parses dates as people and spreadsheets spell them."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Literal

from dateutil import parser

Order = Literal["day", "month"]

_TIME = re.compile(
    r"(?:t|,? +(?:at +)?)(\d{1,2}:\d\d(?::\d\d)?)(?:[.,]\d+)? *([ap]m)? *"
    r"(?:z|utc|gmt)?([-+]\d\d:?(?:\d\d)?)?$"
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


class _Spellings(parser.parserinfo):
    def month(self, name: str) -> int | None:
        is_start = any(names[-1].lower().startswith(name) for names in self.MONTHS)
        return super().month(name[:3]) if is_start else None

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """By default, the meaning of a year of two digits would change with today's date."""
        return year if century_specified or year > 99 else 2000 + year


def _parse(day: str, time: re.Match[str] | None, *, day_first: bool = False) -> datetime | None:
    """The library fills in what a text leaves out, so it is asked twice, with different defaults."""
    clock, half, zone = time.groups("") if time else ("0:00", "", "")
    clock += f" {half if int(clock.partition(':')[0]) <= 12 else ''} {zone.rstrip(':') or 'Z'}"
    try:
        first, second = (
            parser.parse(
                f"{day} {clock}", _Spellings(dayfirst=day_first), default=datetime(year, n, n, tzinfo=UTC)
            )
            for year, n in ((2000, 1), (2004, 3))
        )
        return first if first == second and first.utcoffset() is not None else None
    except (ValueError, OverflowError):
        return None


def parse_moment(text: str, order: Order) -> datetime | None:
    """Returns the moment that `text` spells (in UTC, unless it says otherwise), or None."""
    if len(text) > 60:
        return None
    if re.fullmatch(r"[3-6]\d{4}(?:[.,]\d+)?", text):
        return _SPREADSHEET_EPOCH + timedelta(days=float(text.replace(",", ".")))
    if re.fullmatch(r"1\d{9}(?:\d{3})?", text):
        return datetime.fromtimestamp(int(text[:10]), UTC)
    day, time = _split(text)
    if match := _YEAR_LAST.fullmatch(day):
        # The library would swap an impossible month with the day, or take the day for the year.
        moment = _parse(f"{match[1]}/{match[3]}/{match[4]}", time, day_first=order == "day")
        return moment if moment and getattr(moment, order) == int(match[1]) else None
    if match := _YEAR_FIRST.fullmatch(day):
        return _parse("".join(part.zfill(2) for part in match.group(1, 3, 4, 5, 6, 7) if part), time)
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", day))
    numbers = [word for word in words if word.isdigit()]
    if len(words) != 3 or len(numbers) != 2 or not any(map(_Spellings().month, words)):
        return None
    number, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
    moment = _parse(" ".join(words), time)
    return moment if moment and moment.day == int(number) and len(year) in (2, 4) else None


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
    if not (match and _FIRST_YEAR <= 2000 + int(match[1]) <= datetime.now(UTC).year):
        return None
    return _parse(f"20{match[1]}{match[3]}{match[4]}", time)


def may_be_year_first(cells: Iterable[str]) -> bool:
    return all(with_short_year_first(cell) for cell in set(cells) if _SHORT.fullmatch(_split(cell)[0]))

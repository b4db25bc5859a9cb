"""Reads numbers from what a user's command printed."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from gpubench_ops.llama.logs.text import plain
from gpubench_ops.records.units import UNKNOWN_UNIT, conversion_factor
from gpubench_ops.suites.command.settings import OwnMetric

_QUOTED_CHARACTERS = 200
_OBJECT_START = re.compile(r'\{\s*"')
_UNIT_AFTER = re.compile(r"[ \t]*(?!min\b)([^\W\d]+(?:/s)?)(?![\w=:])")  # `min` may as well be a minimum
_MOST_FALSE_STARTS = 200  # each may read to the end of the output


class NoNumber(Exception):
    """The output lacks a number. The message says what is there instead."""


Cases = dict[str, list[float] | NoNumber]  # each one's samples, or why it has none


def quoted(text: str) -> str:
    """Returns the end of some output, on one line."""
    words = " ".join(plain(text[-10 * _QUOTED_CHARACTERS :]).split())
    return (
        repr("..." * (len(words) > _QUOTED_CHARACTERS) + words[-_QUOTED_CHARACTERS:]) if words else "nothing"
    )


def json_objects(text: str) -> list[dict[str, Any]]:
    """Returns the JSON objects in a text, whatever else is around them."""
    found, decoder, at, false_starts = [], json.JSONDecoder(), 0, 0
    while (start := _OBJECT_START.search(text, at)) and false_starts < _MOST_FALSE_STARTS:
        try:
            document, at = decoder.raw_decode(text, start.start())
            found.append(document)
        except (ValueError, RecursionError) as error:
            # Past the fault, so that a part of a broken object is not taken for a whole one.
            at, false_starts = max(getattr(error, "pos", 0), start.end()), false_starts + 1
    return found


def number(value: object, what: str) -> float:
    try:
        if (
            not isinstance(value, bool)
            and isinstance(value, str | int | float)
            and math.isfinite(float(value))
        ):
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise NoNumber(
        f"{what} is not a number: {quoted(value if isinstance(value, str) else json.dumps(value))}"
    )


def _values_at(document: object, key: str) -> Iterator[object]:
    """Yields the value at a key, in which dots lead into objects and lists."""
    if isinstance(document, list):
        document = {str(index): item for index, item in enumerate(document)}
    if not isinstance(document, dict):
        return
    if key in document:
        yield document[key]
    elif "." in key:
        first, _, rest = key.partition(".")
        yield from _values_at(document.get(first), rest)


def _matched(name: str, metric: OwnMetric, match: re.Match[str]) -> float:
    """Returns a match's number in the metric's unit. Programs change their unit as a time grows."""
    group: str | int = "value" if metric.has_group("value") else 1
    value, wanted = number(match[group] or "", name), metric.named(name).unit
    if metric.has_group("unit") and (unit := (match["unit"] or "").strip()):
        if (factor := conversion_factor(unit, wanted)) is None:
            raise NoNumber(f"{name}: {unit!r} does not convert to {wanted}, in {quoted(match[0])}")
        return float(Fraction(value) * factor)
    after = _UNIT_AFTER.match(match.string, match.end(group))
    if after and metric.unit != UNKNOWN_UNIT and (factor := conversion_factor(after[1], wanted)):
        return float(Fraction(value) * factor)
    return value * (metric.factor(name) or 1)


def _matches(name: str, pattern: str, text: str) -> list[re.Match[str]]:
    if not (found := list(re.finditer(pattern, plain(text), re.MULTILINE))):
        raise NoNumber(f"{name}: nothing matches {pattern!r}; the output ends with {quoted(text)}")
    return found


def cases_of(name: str, metric: OwnMetric, text: str) -> Cases:
    """Returns the values of each case that the group `test` names. Raises NoNumber."""
    by_test: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in _matches(name, metric.pattern or "", text):
        if not (test := " ".join((match["test"] or "").split())):
            raise NoNumber(f"{name}: the group `test` is empty in {quoted(match[0])}")
        by_test[test].append(match)
    cases: Cases = {}
    for test, own in by_test.items():
        try:
            cases[test] = [_matched(name, metric, match) for match in own]
        except NoNumber as fault:
            cases[test] = fault
    return cases


def samples_of(name: str, metric: OwnMetric, text: str) -> list[float]:
    """Returns every value of a metric in one process's output. Raises NoNumber."""
    if metric.pattern:
        return [_matched(name, metric, match) for match in _matches(name, metric.pattern, text)]
    key = metric.key or name
    found = (value for document in json_objects(plain(text)) for value in _values_at(document, key))
    if not (values := [one for value in found for one in (value if isinstance(value, list) else [value])]):
        raise NoNumber(f"{name}: no JSON object has {key!r}; the output ends with {quoted(text)}")
    return [number(value, name) * (metric.factor(name) or 1) for value in values]

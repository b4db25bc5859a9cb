"""Reads numbers from what a user's command printed."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from gpubench_ops.llama.logs.text import plain
from gpubench_ops.suites.command.settings import OwnMetric

_QUOTED_CHARACTERS = 200
_OBJECT_START = re.compile(r'\{\s*"')
_MOST_FALSE_STARTS = 200  # each may read to the end of the output


class NoNumber(Exception):
    """The output lacks a number. The message says what is there instead."""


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


def samples_of(name: str, metric: OwnMetric, text: str) -> list[float]:
    """Returns every value of a metric in one process's output. Raises NoNumber."""
    values: list[object]
    if metric.pattern:
        values = re.findall(metric.pattern, plain(text), re.MULTILINE)
        lack = f"nothing matches {metric.pattern!r}"
    else:
        key = metric.key or name
        found = (value for document in json_objects(plain(text)) for value in _values_at(document, key))
        values = [one for value in found for one in (value if isinstance(value, list) else [value])]
        lack = f"no JSON object has {key!r}"
    if not values:
        raise NoNumber(f"{name}: {lack}; the output ends with {quoted(text)}")
    return [number(value, name) * (metric.factor(name) or 1) for value in values]

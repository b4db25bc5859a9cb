"""Results to send to somebody. A bundle is a stranger's file, so every field of it is bounded."""

import datetime as dt
import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from gpubench_ops.records.base import Record, content_id
from gpubench_ops.records.change import Outcome, Ruling
from gpubench_ops.records.measurement import Direction
from gpubench_ops.records.status import Status

FORMAT = "gpubench bundle"
LIMIT_MIB, MOST_ROWS, MOST_REPEATS, LONGEST_TEXT = 2, 5000, 30, 300
# Pasted into an issue, these would become a link or call somebody.
_LINK_OR_MENTION = re.compile(r"://|www\.|@\w", re.IGNORECASE)


def is_plain(text: str) -> bool:
    return len(text) <= LONGEST_TEXT and text.isprintable() and not _LINK_OR_MENTION.search(text)


def _plain(text: str) -> str:
    if not is_plain(text):
        raise ValueError(
            f"should be one line of {LONGEST_TEXT} printable characters at most, with no link or @name"
        )
    return text


Text = Annotated[str, AfterValidator(_plain)]
Number = Annotated[float, Field(ge=-1e30, le=1e30, allow_inf_nan=False)]
Mark = Literal["unstable", "throttled"]
Position = Annotated[int, Field(ge=0, le=10**6)]


class Setup(Record):
    """What some values were measured on and with. Each is empty where it is not known, or may not be told."""

    environment: Text = ""
    backend: Text = ""
    build: Text = ""
    image: Text = ""
    gpu_name: Text = ""
    cpu: Text = ""
    driver: Text = ""
    kernel: Text = ""
    power_limit_w: Text = ""

    @property
    def hardware(self) -> str:
        return (self.cpu if self.backend == "cpu" else self.gpu_name) or "unknown"


class Value(Record):
    setup: Position  # in the bundle's `setups`
    value: Number | None = None
    repeats: tuple[Number, ...] = Field((), max_length=MOST_REPEATS)
    marks: tuple[Mark, ...] = Field((), max_length=2)
    failure: Status | None = None  # without its reason, which may quote a path


class BundledSeries(Record):
    """One series: its value, or its two sides and the change between them."""

    model: Text
    model_hash: Text = ""
    test: Text
    metric: Text
    unit: Text
    better: Direction
    new: Value
    old: Value | None = None
    outcome: Outcome | None = None
    change_pct: Number | None = None
    low_pct: Number | None = None
    high_pct: Number | None = None
    pairs: Position = 0


class Bundle(Record):
    format: Literal["gpubench bundle"]
    version: Literal[1]
    date: dt.date
    gate: Ruling | None = None  # of a comparison
    setups: tuple[Setup, ...] = Field(max_length=MOST_ROWS)
    rows: tuple[BundledSeries, ...] = Field(min_length=1, max_length=MOST_ROWS)

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        for at, row in enumerate(self.rows):
            if any(side and side.setup >= len(self.setups) for side in (row.old, row.new)):
                raise ValueError(f"rows.{at} names a setup that is not there")
            if not bool(row.old) == bool(row.outcome) == bool(self.gate):
                raise ValueError(
                    f"rows.{at}: a comparison has a gate, and each row an old side and an outcome"
                )
        return self

    @property
    def id(self) -> str:
        return content_id(self.model_dump(mode="json", exclude_defaults=True))


class Contribution(NamedTuple):
    name: str  # whose it is, as the person who imported it said
    bundle: Bundle

"""What a suite learns besides numbers."""

from typing import Self

from pydantic import ConfigDict

from gpubench_ops.records.base import Record
from gpubench_ops.records.measurement import Point
from gpubench_ops.records.result import Result

MODEL_BYTES = "model_bytes"  # the key under which any result gives its model's size


class Facts(Record):
    """A typed view of some keys of `Result.facts`. Give each field a default: a job may end before it is known."""

    model_config = ConfigDict(extra="ignore")  # the other keys are other writers'

    @classmethod
    def of(cls, result: Result) -> Self:
        return cls.model_validate(result.facts)


class ListedFacts(Facts):
    """The points that a case turns out to have."""

    listed: tuple[Point, ...] = ()


class ProfileFacts(Facts):
    """Each kernel's time in one sample, in microseconds, by test. The warm-up is left out."""

    profiles: dict[str, dict[str, float]] = {}

"""The keys of the `command` suite."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gpubench_ops.records import PEAK_RAM_MIB, PEAK_VRAM_MIB, WALL_S, Direction, Metric, Record
from gpubench_ops.records.units import UNKNOWN_UNIT, conversion_factor
from gpubench_ops.runner.registry import all_metrics
from gpubench_ops.runner.suite import SuiteSettings
from gpubench_ops.runner.user_commands import UserCommand, UserProject

Format = Literal["google-benchmark", "pytest-benchmark"]
FREE_METRICS = (WALL_S, PEAK_VRAM_MIB, PEAK_RAM_MIB)


def _one_group(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if groups != 1:
        raise ValueError(f"needs one group in brackets, around the number, and has {groups}")
    return pattern


def _metric_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII):
        raise ValueError("a metric's name is letters, digits and '_'; `key` can name any field")
    return name


class OwnMetric(Record):
    """With no `pattern`, it is a field of a JSON object: `key`, or else the one of the metric's own name."""

    better: Direction
    unit: str = UNKNOWN_UNIT
    pattern: Annotated[str, AfterValidator(_one_group)] | None = None
    key: str | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.pattern and self.key:
            raise ValueError("give a pattern or a key, not both")
        return self

    def named(self, name: str) -> Metric:
        """Returns the metric. A name that gpubench has too keeps gpubench's unit."""
        return all_metrics().get(name) or Metric(name=name, unit=self.unit, better=self.better)

    def factor(self, name: str) -> float | None:
        """Returns what converts the command's number to the metric's unit."""
        factor = 1 if self.unit == UNKNOWN_UNIT else conversion_factor(self.unit, self.named(name).unit)
        return None if factor is None else float(factor)


class Benchmark(UserProject):
    command: Annotated[UserCommand, Field(min_length=1)]
    metrics: dict[Annotated[str, AfterValidator(_metric_name)], OwnMetric] = {}
    format: Format | None = None
    tests: tuple[str, ...] = ("*",)  # patterns of the format's benchmarks
    warm_up: bool = False

    @model_validator(mode="after")
    def _agrees_with_known_metrics(self) -> Self:
        for name, own in self.metrics.items():
            known = own.named(name)
            if known in FREE_METRICS:
                raise ValueError(f"{name} is measured for every command; give your own another name")
            if known.better != own.better or own.factor(name) is None:
                raise ValueError(
                    f"gpubench has {name} in {known.unit}, and {known.better} is better; agree, or use another name"
                )
        return self


class CommandSettings(SuiteSettings):
    benchmarks: dict[str, Benchmark] = {}

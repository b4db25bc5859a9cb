"""The keys of the `command` suite."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gpubench_ops.records import PEAK_RAM_MIB, PEAK_VRAM_MIB, WALL_S, Direction, Metric, Record
from gpubench_ops.records.units import UNKNOWN_UNIT, conversion_factor
from gpubench_ops.runner.registry import all_metrics
from gpubench_ops.runner.suite import SuiteSettings
from gpubench_ops.runner.user_commands import UserCommand, UserProject

Format = Literal["google-benchmark", "pytest-benchmark", "hyperfine", "criterion"]
FREE_METRICS = (WALL_S, PEAK_VRAM_MIB, PEAK_RAM_MIB)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


def _finds_a_number(pattern: str) -> str:
    compiled = _compiled(pattern)
    if compiled.groups != 1 and "value" not in compiled.groupindex:
        raise ValueError(
            f"needs one group in brackets, around the number, or one named `value`, and has {compiled.groups}"
        )
    if compiled.groups > 1 and (unknown := compiled.groupindex.keys() - {"test", "value", "unit"}):
        raise ValueError(f"has a group named `{min(unknown)}`; the names are `test`, `value` and `unit`")
    return pattern


def _finds_some_lines(pattern: str) -> str:
    if _compiled(pattern).search(""):
        raise ValueError("matches an empty line, so every run would be wrong")
    return pattern


def _metric_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII):
        raise ValueError("a metric's name is letters, digits and '_'; `key` can name any field")
    return name


class OwnMetric(Record):
    """With no `pattern`, it is a field of a JSON object: `key`, or else the one of the metric's own name."""

    better: Direction
    unit: str = UNKNOWN_UNIT
    pattern: Annotated[str, AfterValidator(_finds_a_number)] | None = None
    key: str | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.pattern and self.key:
            raise ValueError("give a pattern or a key, not both")
        if self.has_group("unit") and self.unit == UNKNOWN_UNIT:
            raise ValueError("its pattern has the group `unit`, so give the `unit` to convert to")
        return self

    def has_group(self, name: str) -> bool:
        """A pattern's only group is its number, whatever its name."""
        compiled = re.compile(self.pattern or "")
        return compiled.groups > 1 and name in compiled.groupindex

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
    tests: tuple[str, ...] = ("*",)  # patterns of its named cases
    wrong: Annotated[str, AfterValidator(_finds_some_lines)] | None = None
    warm_up: bool = False

    @model_validator(mode="after")
    def _agrees_with_known_metrics(self) -> Self:
        for name, own in self.metrics.items():
            known = own.named(name)
            if known in FREE_METRICS:
                raise ValueError(f"{name} is measured for every command; give your own another name")
            if self.format and name == "iteration_us" and own.has_group("test"):
                raise ValueError(f"{name} is read from {self.format}'s JSON; give your own another name")
            if known.better != own.better or own.factor(name) is None:
                raise ValueError(
                    f"gpubench has {name} in {known.unit}, and {known.better} is better; agree, or use another name"
                )
        return self


class CommandSettings(SuiteSettings):
    benchmarks: dict[str, Benchmark] = {}

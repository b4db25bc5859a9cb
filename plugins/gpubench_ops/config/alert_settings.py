"""The `alerts` section of gpubench.yaml."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, SecretStr, model_validator

from gpubench_ops.records import Metric, Point, Record
from gpubench_ops.records.metric import DEFAULT_MIN_CHANGE_PCT
from gpubench_ops.runner.registry import metric_of

Severity = Literal["critical", "warning", "info", "low"]


class Route(Record):
    url: SecretStr
    severities: tuple[Severity, ...] = ("critical", "warning", "info")


class Budget(Record):
    metric: str
    at_most: float | None = None
    at_least: float | None = None
    environments: tuple[str, ...] = ("*",)
    models: tuple[str, ...] = ("*",)
    tests: tuple[str, ...] = ("*",)

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.at_most is None and self.at_least is None:
            raise ValueError("give at_most or at_least")
        return self


class AlertSettings(Record):
    routes: dict[str, Route] = {}
    min_change_pct: dict[str, NonNegativeFloat] = {}
    budgets: tuple[Budget, ...] = ()
    confirm_minutes: float | None = Field(None, ge=0)
    control: bool = True
    thorough: bool = False
    heartbeat: SecretStr | None = None
    digest: bool = False
    base_url: str | None = None

    def metric(self, point: Point) -> Metric:
        """Returns the point's metric, with the smallest change that matters as these settings have it."""
        metric = metric_of(point)
        usual = metric.min_change_pct
        if usual == DEFAULT_MIN_CHANGE_PCT:
            usual = self.min_change_pct.get("default", usual)
        chosen = self.min_change_pct.get(metric.name, usual)
        return metric if chosen == metric.min_change_pct else metric.replace(min_change_pct=chosen)

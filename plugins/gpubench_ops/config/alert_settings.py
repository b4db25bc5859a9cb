"""The `alerts` section of gpubench.yaml."""

import os
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, SecretStr, model_validator

from gpubench_ops.records import Record

Severity = Literal["critical", "warning", "info", "low"]

# Load times and host memory move by a few percent with the disk and the allocator.
_MIN_CHANGE_PCT = {"default": 1.0, "load_s": 5.0, "wall_s": 5.0, "peak_ram_mib": 5.0}


def revealed(url: SecretStr) -> str:
    """`${NAME}` stands for an environment variable, which keeps a token out of the file."""
    return os.path.expandvars(url.get_secret_value())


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
    thorough: bool = False
    heartbeat: SecretStr | None = None
    digest: bool = False
    base_url: str | None = None

    def min_change(self, metric: str) -> float:
        chosen = self.min_change_pct
        return chosen.get(
            metric, _MIN_CHANGE_PCT.get(metric, chosen.get("default", _MIN_CHANGE_PCT["default"]))
        )

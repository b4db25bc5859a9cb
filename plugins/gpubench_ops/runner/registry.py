"""Finds the suites and their metrics. A suite is a folder of `gpubench_ops/suites/` whose `suite.py` sets `SUITE`."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

from gpubench_ops.discovery import suite_modules
from gpubench_ops.records import Job, Metric, Point
from gpubench_ops.records.metric import GPU_VRAM_MIB, SHARED_METRICS

if TYPE_CHECKING:
    from gpubench_ops.runner.suite import Needs, Sides, Suite


@cache
def all_suites() -> "dict[str, Suite[Any]]":
    return {name: module.SUITE for name, module in suite_modules("suite").items()}


def needs_of(job: Job) -> "Needs":
    """Returns what a job that measures cannot run without."""
    suite = all_suites()[job.suite]
    return suite.needs_for(suite.settings_type.model_validate(job.settings), job.model)


def programs_of(suites: Iterable[str]) -> tuple[str, ...]:
    """Returns the llama.cpp programs that these suites run."""
    return tuple(sorted({program for name in suites for program in all_suites()[name].needs.programs}))


def checking_suites(only: "Sides | None" = None) -> tuple[str, ...]:
    """Returns the suites that comparisons add to check each model's output: all, or those with this `checks`."""
    return tuple(name for name, one in all_suites().items() if one.checks and only in (None, one.checks))


def container_suites() -> dict[str, str]:
    """Returns the suites that a container must pass to replace another, and what each shows."""
    return {name: suite.shows for name, suite in all_suites().items() if suite.shows}


def runs_a_build(job: Job) -> bool:
    """Tells whether a job that measures runs code with commits: llama.cpp, or a project of the user's."""
    return bool(all_suites()[job.suite].needs.programs or job.environment.project)


@cache
def all_metrics() -> dict[str, Metric]:
    """Returns the shared metrics and every suite's own, by name."""
    own = [metric for suite in all_suites().values() for metric in suite.metrics]
    return {metric.name: metric for metric in (*own, *SHARED_METRICS, GPU_VRAM_MIB)}


def headlines_of(suite: str) -> dict[str, Point]:
    """An import, or a suite that has been removed, has none."""
    return dict(all_suites()[suite].headlines) if suite in all_suites() else {}


def metric_of(point: Point) -> Metric:
    """Returns a point's metric. One that no suite declares, as an import may have, is as the point says."""
    stated = Metric(name=point.metric, unit=point.unit, better=point.better, watched=point.watched)
    return all_metrics().get(point.metric, stated)

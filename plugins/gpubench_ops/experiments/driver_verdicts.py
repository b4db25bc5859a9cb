"""What a driver verdict from a backfill and one from pairs share."""

from collections.abc import Iterable
from pathlib import Path

from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.records import Job, Point, Result
from gpubench_ops.records.change import Change, Comparison, SeriesChange
from gpubench_ops.reports.driver_verdict import driver_verdict_markdown


def named(change: Change, old: Job, new: Job, point: Point) -> SeriesChange:
    return SeriesChange(
        **dict(change),
        host=new.host,
        gpu=new.gpu.name,
        old_gpu=None if old.gpu.name == new.gpu.name else old.gpu.name,
        environment=new.environment.label,
        suite=new.suite,
        model=" / ".join(filter(None, [new.model.name, new.part])),
        test=point.label,
        metric=point.metric,
        unit=point.unit,
    )


def differences(pairs: Iterable[tuple[Result, Result]]) -> dict[str, tuple[str, str]]:
    """Returns the fingerprint fields that differ, as the latest pair to differ has them."""
    found: dict[str, tuple[str, str]] = {}
    for old, new in pairs:
        found |= changed_fields(old.fingerprint.flat(), new.fingerprint.flat())
    return dict(sorted(found.items()))


def with_driver(environment: str, driver: str | None) -> str:
    return f"{environment} ({driver})" if driver else environment


def report_path(verdict: Comparison) -> Path:
    return state_folder("verdicts") / f"{verdict.id}.md"


def write_report(verdict: Comparison) -> Path:
    write_atomically(report_path(verdict), driver_verdict_markdown(verdict))
    return report_path(verdict)

"""The parts of a verdict that both ways of pairing share."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

from gpubench_ops.analysis.paired import PairedVerdict
from gpubench_ops.experiments.backfill.targets import is_same_commit
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.records import Job, Measurement, Point, Result, Status
from gpubench_ops.records.verdict import Change, Failure, Verdict
from gpubench_ops.reports.verdict import verdict_markdown

ALPHA = 0.05  # the chance of any false "worse" or "better" in one comparison, shared among its rows


def failed(measurement: Measurement) -> bool:
    return measurement.is_failure and measurement.status is not Status.CANCELLED


def _model(job: Job) -> str:
    return " / ".join(filter(None, [job.model.name, job.part]))


def change_at(
    job: Job,
    point: Point,
    pairs: Sequence[tuple[float, float]],
    judged: PairedVerdict,
    noise: float | None = None,
) -> Change:
    old, new = (median(side) for side in zip(*pairs, strict=True))
    names = {"suite": job.suite, "model": _model(job), "test": point.label, "metric": point.metric}
    return Change(**names, **asdict(judged), unit=point.unit, old=old, new=new, night_noise_pct=noise)


def failure_of(result: Result, measurement: Measurement) -> Failure:
    return Failure(
        suite=result.job.suite,
        model=_model(result.job),
        test=measurement.point.label,
        status=measurement.status,
        reason=measurement.reason,
        builds=(result.fingerprint.build,) if result.fingerprint.build else (),
    )


def merged(failures: Iterable[Failure]) -> tuple[Failure, ...]:
    """One for each test, whatever the number of its metrics and commits."""
    by_test: dict[tuple[str, str, str], Failure] = {}
    for failure in failures:
        key = failure.suite, failure.model, failure.test
        builds = (*by_test.get(key, failure).builds, *failure.builds)
        by_test[key] = failure.replace(builds=tuple(dict.fromkeys(builds)))
    return tuple(by_test.values())


def differences(pairs: Iterable[tuple[Result, Result]]) -> dict[str, tuple[str, str]]:
    """The fingerprint fields that differ, as the latest pair to differ has them."""
    found: dict[str, tuple[str, str]] = {}
    for old, new in pairs:
        before, after = old.fingerprint.flat(), new.fingerprint.flat()
        found |= {k: (before[k], after[k]) for k in before.keys() & after.keys() if before[k] != after[k]}
    if "build" in found and is_same_commit(*found["build"]):
        del found["build"]
    return dict(sorted(found.items()))


def report_path(verdict: Verdict) -> Path:
    return state_folder("verdicts") / f"{verdict.id}.md"


def write_report(verdict: Verdict) -> Path:
    write_atomically(report_path(verdict), verdict_markdown(verdict))
    return report_path(verdict)

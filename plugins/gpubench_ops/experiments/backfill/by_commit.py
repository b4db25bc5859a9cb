"""Judges backfilled dates: each new result against an old one of the same llama.cpp commit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from statistics import median

from sqlalchemy.orm import Session

from gpubench_ops.experiments.backfill import findings
from gpubench_ops.experiments.backfill.night_noise import Row, judge_row
from gpubench_ops.experiments.backfill.planning import BackfillDate
from gpubench_ops.experiments.backfill.targets import INTERRUPTED, Target, results_of, stack_of
from gpubench_ops.records import Measurement, Point, Result, content_id
from gpubench_ops.records.verdict import Comparison, Failure, Side, Verdict
from gpubench_ops.warehouse.results import StoredResult, read_results
from gpubench_ops.warehouse.tables.results import ResultRow

MinChange = Callable[[str], float]


@dataclass
class _Case:
    """One case at one commit, which several dates may share."""

    target: Target
    new: list[StoredResult]
    dates: list[date] = field(default_factory=list)


def judge_backfill(session: Session, dates: Sequence[BackfillDate], min_change: MinChange) -> Verdict:
    notes = [note for day in dates for note in day.notes]
    environments: dict[str, dict[tuple[str, str | None], _Case]] = defaultdict(dict)
    for day in sorted(dates, key=lambda day: day.night):
        for target in day.targets:
            job = target.job
            cases = environments[content_id(job.host, job.environment.label, target.stack)]
            if (job.case, target.commit) not in cases:
                found = [s for s in results_of(session, job, target.commit) if target.is_met_by(s.result)]
                cases[job.case, target.commit] = _Case(target, _answers(found))
            cases[job.case, target.commit].dates.append(day.night)
    comparisons: list[Comparison] = []
    baselines = {t.baseline.environment.label for day in dates for t in day.targets if t.baseline}
    for cases in environments.values():
        notes += _unmeasured(session, cases.values())
        measured = [case for case in cases.values() if case.new]
        made = [c for own in (False, True) if (c := _against(session, measured, min_change, own_past=own))]
        comparisons += made
        if measured and not made and (label := measured[0].target.job.environment.label) not in baselines:
            notes.append(
                f"{label} has no result of these commits on another driver, and none in a `baseline`."
            )
    nights = tuple(sorted({day.night for day in dates}))
    notes = list(dict.fromkeys(notes))
    return Verdict(
        id=content_id(nights, [comparison.result_ids for comparison in comparisons], notes),
        kind="backfill",
        dates=nights,
        comparisons=tuple(comparisons),
        notes=tuple(notes),
    )


def _answers(results: Iterable[StoredResult]) -> list[StoredResult]:
    """Those that give a number or a failure for some watched point, in an environment that started."""
    return [
        stored
        for stored in results
        if stack_of(stored.result)
        and any(m.watched for m in (*stored.valid, *filter(findings.failed, stored.result.measurements)))
    ]


def _unmeasured(session: Session, cases: Iterable[_Case]) -> list[str]:
    notes = []
    for case in cases:
        answered = {m.point for s in case.new for m in s.result.measurements if m.status not in INTERRUPTED}
        job = case.target.job
        if any(point.watched and point not in answered for point in job.points):
            attempts = read_results(session, ResultRow.job_id == job.id)
            reasons = [
                reason for s in attempts for reason in (s.result.detail, *s.held_back.values()) if reason
            ]
            why = reasons[-1] if reasons else "it did not run"
            notes.append(f"Not measured in full for {case.dates[0]}: {job.label}: {why}")
    return notes


def _old_results(session: Session, target: Target, *, own_past: bool) -> list[StoredResult]:
    job = target.job if own_past else target.baseline
    if job is None:
        return []

    def usable(commit: str | None) -> list[StoredResult]:
        found = _answers(results_of(session, job, commit))
        return [stored for stored in found if not (own_past and target.same_stack(stored.result))]

    exact = [stored for stored in usable(target.commit) if target.same_commit(stored.result)]
    # Where llama.cpp comes with the environment, there may be no old result of its commit, ever.
    return exact or ([] if target.job.revision else usable(None))


def _old_driver(
    candidates: Sequence[Sequence[StoredResult]], now: str | None, *, own_past: bool
) -> str | None:
    """The driver that was measured last. In an environment's own past, another one than now comes first."""
    results = [stored.result for found in candidates for stored in found]
    latest = max(results, key=lambda r: (own_past and r.fingerprint.driver != now, r.started_at))
    return latest.fingerprint.driver


def _partners(case: _Case, candidates: Sequence[StoredResult], driver: str | None) -> list[StoredResult]:
    """The results on that driver, with the same model file and the latest image, kernel and build."""
    model_hash = case.new[-1].result.fingerprint.model_hash
    fitting = [
        stored
        for stored in candidates
        if stored.result.fingerprint.driver == driver and stored.result.fingerprint.model_hash == model_hash
    ]
    states = [(stack_of(stored.result), stored.result.fingerprint.build) for stored in fitting]
    return [stored for stored, state in zip(fitting, states, strict=True) if state == states[-1]]


def _against(
    session: Session, cases: Sequence[_Case], min_change: MinChange, *, own_past: bool
) -> Comparison | None:
    candidates = [_old_results(session, case.target, own_past=own_past) for case in cases]
    if not any(candidates):
        return None
    first = cases[0].target
    driver = _old_driver(candidates, first.stack.get("driver"), own_past=own_past)
    rows: dict[tuple[str, Point], Row] = {}
    no_partner: dict[date, list[str]] = defaultdict(list)
    paired: list[tuple[list[StoredResult], list[StoredResult]]] = []
    for case, found in zip(cases, candidates, strict=True):
        if old := _partners(case, found, driver):
            paired.append((old, case.new))
            _add_pairs(rows, case, old)
        else:
            for day in case.dates:
                no_partner[day].append(f"{case.target.job.suite} / {case.target.job.model.name}")
    changed = findings.differences((old[-1].result, new[-1].result) for old, new in paired)
    old_job = first.job if own_past or not first.baseline else first.baseline
    other_build = "The two sides ran different builds of llama.cpp, so the driver may not be the cause."
    return Comparison(
        host=first.job.host,
        old=Side(environment=old_job.environment.label, driver=driver),
        new=Side(environment=first.job.environment.label, driver=first.stack.get("driver")),
        changed=changed,
        changes=tuple(
            judge_row(session, row, point, min_change(point.metric), findings.ALPHA / len(rows))
            for (_, point), row in rows.items()
        ),
        new_failures=findings.merged(f for old, new in paired for f in _fails_only_in(new, old)),
        mended_failures=findings.merged(f for old, new in paired for f in _fails_only_in(old, new)),
        no_partner={day: tuple(names) for day, names in no_partner.items()},
        notes=(other_build,) if "build" in changed else (),
        result_ids=tuple(sorted({s.result.id for old, new in paired for s in (*old, *new)})),
    )


def _add_pairs(rows: dict[tuple[str, Point], Row], case: _Case, old: Sequence[StoredResult]) -> None:
    for point in (point for point in case.target.job.points if point.watched):
        before, after = (
            [(stored.result, m) for stored in side for m in stored.valid if m.point == point]
            for side in (old, case.new)
        )
        if before and after:
            row = rows.setdefault((case.target.job.case, point), Row(old[-1].result.job))
            row.pairs.append((_pooled(m for _, m in before), _pooled(m for _, m in after)))
            row.old += [result for result, _ in before]
            row.new += [result for result, _ in after]


def _pooled(measurements: Iterable[Measurement]) -> float:
    """The median over all their processes, so that a thorough baseline weighs more than one night."""
    return median(median(process) for m in measurements for process in m.samples or [[m.value or 0]])


def _fails_only_in(side: Sequence[StoredResult], other: Sequence[StoredResult]) -> list[Failure]:
    """By each side's last word on a point: a crash that its retry got over does not count."""

    def last_words(results: Sequence[StoredResult]) -> dict[Point, tuple[Result, Measurement]]:
        said = (
            (s.result, m)
            for s in results
            for m in (*s.valid, *filter(findings.failed, s.result.measurements))
        )
        return {measurement.point: (result, measurement) for result, measurement in said}

    worked = {point for point, (_, measurement) in last_words(other).items() if measurement.value is not None}
    return [
        findings.failure_of(result, measurement)
        for point, (result, measurement) in last_words(side).items()
        if point.watched and point in worked and measurement.is_failure
    ]

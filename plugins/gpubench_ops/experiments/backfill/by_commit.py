"""Judges backfilled dates: each new result against an old one of the same llama.cpp commit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import partial
from statistics import median
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.gating import gate_of, gated, needs_more_runs
from gpubench_ops.analysis.noise import Noise, gate_noise
from gpubench_ops.experiments.backfill.planning import BackfillDate
from gpubench_ops.experiments.backfill.targets import (
    INTERRUPTED,
    SAYS_NOTHING,
    Target,
    is_same_stack,
    results_of,
    stack_in,
    stack_of,
)
from gpubench_ops.experiments.driver_verdicts import differences, named, with_driver
from gpubench_ops.records import Job, Metric, Point, Purpose, Result, content_id, utc_now
from gpubench_ops.records.change import (
    Change,
    Comparison,
    Gate,
    Observation,
    Pair,
    Part,
    SeriesChange,
    observations_of,
    worst_first,
)
from gpubench_ops.records.hidden import may_be_equal
from gpubench_ops.reports.comparison import what_differs
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.loading import series_key
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import StoredResult, read_results
from gpubench_ops.warehouse.tables.results import ResultRow, Series

MetricOf = Callable[[Point], Metric]
# Measurements this far apart fall in different nights, whenever a night begins.
_ANOTHER_NIGHT = timedelta(hours=16)
_IF_NOISY = (
    "gpubench backfill --again adds runs, which helps where processes differ.",
    "If both sides can be installed at once, pairs can settle it: gpubench compare OLD NEW --measure.",
)


@dataclass
class _CaseAtCommit:
    """One case at one commit, which several dates may share."""

    target: Target
    new: list[StoredResult]
    dates: list[date] = field(default_factory=list)


class _Series(NamedTuple):
    """A row before its alpha is known, which takes all of a verdict's rows."""

    change_at: Callable[[float], Change]
    metric: Metric
    old: Job
    new: Job
    point: Point


class _Judged(NamedTuple):
    part: Part
    series: list[_Series]
    result_ids: list[str]
    notes: list[str]
    unjudged: list[str]


def judge_backfill(
    session: Session, dates: Sequence[BackfillDate], metric_of: MetricOf, tolerance_pct: float | None = None
) -> Comparison:
    notes = [note for day in dates for note in day.notes]
    environments: dict[str, dict[tuple[str, str | None], _CaseAtCommit]] = defaultdict(dict)
    for day in sorted(dates, key=lambda day: day.night):
        for target in day.targets:
            job = target.job
            cases = environments[content_id(job.host, job.environment.label, target.stack)]
            if (job.case, target.commit) not in cases:
                found = [s for s in results_of(session, job, target.commit) if target.is_met_by(s.result)]
                cases[job.case, target.commit] = _CaseAtCommit(target, _answers(found))
            cases[job.case, target.commit].dates.append(day.night)
    judged: list[_Judged] = []
    unchanged: list[str] = []
    unjudged = [
        f"{day.host} could not plan {day.night}: see its plan task." for day in dates if not day.is_planned
    ]
    unjudged += (line for day in dates for line in day.unjudged)
    baselines = {t.baseline.environment.label for day in dates for t in day.targets if t.baseline}
    for cases in environments.values():
        unjudged += _unmeasured(session, cases.values())
        if not (measured := [case for case in cases.values() if case.new]):
            continue
        first = measured[0].target
        label = first.job.environment.label
        is_unchanged = any(is_same_stack(case.target.old_stack, case.target.stack) for case in measured)
        made = {
            False: _against(session, measured, metric_of, own_past=False),
            True: None if is_unchanged else _against(session, measured, metric_of, own_past=True),
        }
        judged += filter(None, made.values())
        if first.baseline and not made[False]:
            old = first.baseline.environment.label
            unjudged.append(f"{label} is not judged against {old}, which has no result of these commits.")
        elif any(made.values()) or label in baselines:
            continue
        elif is_unchanged:
            unchanged.append(f"{label} has not changed since the baseline, so no upgrade is in effect.")
        else:
            # Where the dates' own nights ran on this very driver, there is no upgrade to judge.
            purposes = {stored.result.job.purpose for case in measured for stored in case.new}
            (unchanged if Purpose.NIGHTLY in purposes else unjudged).append(
                f"{label} has no result of these commits on another driver, and none in a `baseline`."
            )
    (notes if judged else unjudged).extend(unchanged)
    return _verdict(judged, sorted({day.night for day in dates}), notes, unjudged, tolerance_pct)


def _gate(rows: Sequence[SeriesChange], unjudged: Sequence[str], tolerance_pct: float | None) -> Gate:
    gate = gate_of(rows, tolerance_pct, unchecked=unjudged)
    if all(row.outcome == "not measured" for row in rows):  # that is no fault of the new side's
        gate = gate.replace(result="undecided", reasons=unjudged or gate.reasons)
    is_noisy = gate.result == "undecided" and any(map(needs_more_runs, rows))
    return gate.replace(advice=_IF_NOISY * is_noisy)


def _verdict(
    judged: Sequence[_Judged],
    nights: Sequence[date],
    notes: Sequence[str],
    unjudged: Sequence[str],
    tolerance_pct: float | None,
) -> Comparison:
    series = [(index, one) for index, own in enumerate(judged) for one in own.series]
    rows = worst_first(
        gated(
            named(change_at(ALPHA / len(series)), old, new, point), change_at, metric, tolerance_pct
        ).replace(part=index)
        for index, (change_at, metric, old, new, point) in series
    )
    unjudged = list(dict.fromkeys([*unjudged, *(line for own in judged for line in own.unjudged)]))
    gate = _gate(rows, unjudged, tolerance_pct)
    said = dict.fromkeys([*unjudged, *(note for own in judged for note in own.notes), *notes])
    parts, result_ids = (
        [own.part for own in judged],
        sorted({id_ for own in judged for id_ in own.result_ids}),
    )
    kinds = {part.by for part in parts}
    span = f"{nights[0]} to {nights[-1]} ({len(nights)} dates)" if len(nights) > 1 else nights[0]
    return Comparison(
        by=kinds.pop() if len(kinds) == 1 else "machine",
        old="; ".join(dict.fromkeys(part.old for part in parts)),
        new="; ".join(dict.fromkeys(part.new for part in parts)),
        evidence=f"a backfill of {span}, paired by commit; the intervals allow for night-to-night noise",
        series=rows,
        gate=gate,
        parts=parts,
        notes=[line for line in said if line not in gate.reasons],
        result_ids=result_ids,
        dates=nights,
        id=content_id(nights, [part.title for part in parts], result_ids, list(said), tolerance_pct),
        made_at=utc_now(),
    )


def _answered(stored: StoredResult) -> dict[Point, Observation]:
    said = observations_of(stored.result, stored.quarantined)
    return {point: one for point, one in said.items() if one.failure or one.value is not None}


def _answers(results: Iterable[StoredResult]) -> list[StoredResult]:
    """Those that give a number or a failure for some watched point, in an environment that started."""
    return [
        stored
        for stored in results
        if stack_of(stored.result) and any(point.watched for point in _answered(stored))
    ]


def _unmeasured(session: Session, cases: Iterable[_CaseAtCommit]) -> list[str]:
    lines = []
    for case in cases:
        answered = {
            one.point
            for stored in case.new
            for position, one in enumerate(stored.result.measurements)
            if one.status not in INTERRUPTED and position not in stored.quarantined
        }
        job = case.target.job
        if any(point.watched and point not in answered for point in job.points):
            last = read_results(session, ResultRow.job_id == job.id)[-1:]
            reasons = (
                reason for s in last for reason in (*s.quarantined.values(), s.result.detail) if reason
            )
            why = next(reasons, "it did not run on this driver")
            lines.append(f"Not measured in full for {case.dates[0]}: {job.label}: {why}")
    return lines


def _unpaired(matched: Sequence[tuple[_CaseAtCommit, list[StoredResult]]], old: str) -> list[str]:
    """Says which tests no commit has on both sides, and which fail at a commit that has no old result."""
    compared, lacking = set(), {}
    for case, olds in matched:
        before, after = (
            {point: one for stored in side for point, one in _answered(stored).items()}
            for side in (olds, case.new)
        )
        job = case.target.job
        tried = (one.point for stored in case.new for one in stored.result.measurements if one.point.watched)
        for point in tried:
            was, now = before.get(point), after.get(point)
            if was and now and not (was.failure and now.failure):
                compared.add((job.label, point))
            elif now and now.failure:
                there = "fails too" if was else "has no result of that commit"
                # No other commit makes up for a failure that may be new.
                key = job.label, point, not was
                lacking[key] = f"it ends in {now.failure}, and {old} {there}"
            elif was or now:
                why = f"{old} has no result to pair with" if now else "the new side gave no valid value"
                lacking.setdefault((job.label, point, False), why)
    tests: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (label, point, stands_alone), why in lacking.items():
        if stands_alone or (label, point) not in compared:
            tests[label, why].append(point.label)
    return [
        f"Not judged: {label} ({', '.join(dict.fromkeys(names))}): {why}."
        for (label, why), names in tests.items()
    ]


def _old_results(
    session: Session, target: Target, *, own_past: bool, only_baseline: bool = False
) -> list[StoredResult]:
    job = target.job if own_past else target.baseline
    if job is None:
        return []

    def usable(commit: str | None) -> list[StoredResult]:
        return [
            stored
            for stored in _answers(results_of(session, job, commit))
            if any(one.failure not in SAYS_NOTHING for one in _answered(stored).values())
            and (not own_past or is_earlier_driver(stored.result))
        ]

    def is_earlier_driver(result: Result) -> bool:
        is_earlier = (
            target.was_its_baseline(result) if only_baseline else result.started_at < target.planned_at
        )
        return is_earlier and not target.same_stack(result)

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


def _partners(
    case: _CaseAtCommit, candidates: Sequence[StoredResult], driver: str | None
) -> list[StoredResult]:
    """The results on that driver, with the same model file and the latest image, kernel and build."""
    model_hash = case.new[-1].result.fingerprint.model_hash
    fitting = [
        stored
        for stored in candidates
        if stored.result.fingerprint.driver == driver
        and may_be_equal(stored.result.fingerprint.model_hash or "", model_hash or "")
    ]
    states = [(stack_of(stored.result), stored.result.fingerprint.build) for stored in fitting]
    return [stored for stored, state in zip(fitting, states, strict=True) if state == states[-1]]


def _change_named(changed: Mapping[str, tuple[str, str]], old: str, new: str) -> tuple[str, str, str]:
    """Returns the field that an environment's upgrade is known by, with its old and new value."""
    if upgraded := stack_in(changed):
        field, values = next(iter(upgraded.items()))
        return field, *what_differs(field, *values)
    return "environment", old, new


def _against(
    session: Session, cases: Sequence[_CaseAtCommit], metric_of: MetricOf, *, own_past: bool
) -> _Judged | None:
    olds = partial(_old_results, session, own_past=own_past)
    candidates = [olds(case.target, only_baseline=True) for case in cases if own_past]
    notes = []
    if any(candidates):
        taken_at = max(case.target.old_until for case in cases if case.target.old_until)
        notes.append(f"The old side is the machine as the baseline of {taken_at:%Y-%m-%d} found it.")
    else:
        candidates = [olds(case.target) for case in cases]
    if not any(candidates):
        return None
    first = cases[0].target
    driver = _old_driver(candidates, first.stack.get("driver"), own_past=own_past)
    no_partner: dict[date, list[str]] = defaultdict(list)
    paired: list[tuple[list[StoredResult], list[StoredResult]]] = []
    matched = [(case, _partners(case, found, driver)) for case, found in zip(cases, candidates, strict=True)]
    for case, old in matched:
        if old:
            paired.append((old, case.new))
        else:
            for day in case.dates:
                no_partner[day].append(f"{case.target.job.suite} / {case.target.job.model.name}")
    changed = differences((old[-1].result, new[-1].result) for old, new in paired)
    old_job = first.job if own_past or not first.baseline else first.baseline
    if "build" in changed:
        notes.append("The two sides ran different builds, so the driver may not be the cause.")
    label = first.job.environment.label
    names = with_driver(old_job.environment.label, driver), with_driver(label, first.stack.get("driver"))
    by, before, after = _change_named(changed if own_past else {}, *names)
    part = Part(
        by=by,
        old=before,
        new=after,
        host=first.job.host,
        environment=label,
        changed=changed,
        no_partner=no_partner,
    )
    result_ids = [stored.result.id for old, new in paired for stored in (*old, *new)]
    return _Judged(part, _series(session, paired, metric_of), result_ids, notes, _unpaired(matched, names[0]))


def _series(
    session: Session, paired: Sequence[tuple[list[StoredResult], list[StoredResult]]], metric_of: MetricOf
) -> list[_Series]:
    """Gives each series a row over all the commits, and one more for any commit that fails on one side."""
    nights = [_nights_measured(stored.result for pair in paired for stored in pair[side]) for side in (0, 1)]
    series: dict[tuple[str, Point], list[Pair]] = defaultdict(list)
    jobs: dict[str, tuple[Job, Job]] = {}
    for old, new in paired:
        before, after, case = _pooled(old, nights[0]), _pooled(new, nights[1]), new[-1].result.job.case
        jobs[case] = old[-1].result.job, new[-1].result.job
        for point in (point for point in after if point.watched and point in before):
            series[case, point].append((before[point], after[point]))
    rows = []
    for (case, point), pairs in series.items():
        metric = metric_of(point)
        history_id = session.scalar(select(HISTORY_ID).where(Series.key == series_key(jobs[case][0], point)))
        noise = gate_noise(observe_histories(session, [history_id])[history_id] if history_id else [], metric)
        for failing in ((False, False), (False, True), (True, False)):
            if alike := [(a, b) for a, b in pairs if (bool(a.failure), bool(b.failure)) == failing]:
                olds, news = zip(*alike, strict=True)
                change_at = partial(_change, olds, news, metric, noise)
                rows.append(_Series(change_at, metric, *jobs[case], point))
    return rows


def _change(
    olds: Sequence[Observation], news: Sequence[Observation], metric: Metric, noise: Noise, alpha: float
) -> Change:
    return change_between(olds, news, metric, "matched pairs", alpha=alpha, noise=(noise, noise))


def _nights_measured(results: Iterable[Result]) -> dict[str, date]:
    """Dates each result by the clock: a backfill measures many dates in one night, and they share its noise."""
    nights, start = {}, None
    for result in sorted(results, key=lambda result: result.started_at):
        if start is None or result.started_at - start >= _ANOTHER_NIGHT:
            start = result.started_at
        nights[result.id] = start.date()
    return nights


def _pooled(results: Sequence[StoredResult], nights: Mapping[str, date]) -> dict[Point, Observation]:
    """Takes the median over all processes, so that a thorough baseline weighs more than one night.

    A failure stands only as the last word: a crash that its retry got over does not count.
    """
    pooled: dict[Point, Observation] = {}
    for stored in results:
        for point, one in _answered(stored).items():
            repeats = (*pooled.get(point, Observation(None)).repeats, *one.repeats)
            value = median(repeats) if repeats and not one.failure else one.value
            pooled[point] = one._replace(value=value, repeats=repeats, night=nights[stored.result.id])
    return pooled

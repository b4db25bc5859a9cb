"""Alerts that have no series: results that never came, a silent host, a failed command around the night."""

import statistics
from collections import defaultdict
from datetime import date, datetime, timedelta
from itertools import pairwise, takewhile

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from gpubench_ops.alerts.lifecycle import alert_of, open_alert, settle, span_of
from gpubench_ops.analysis.verdict.limits import TIMES_RUNNING
from gpubench_ops.records import Job, Purpose, Status, Task, content_id
from gpubench_ops.records.history import latest_possible_night
from gpubench_ops.records.job import HOST_COMMANDS
from gpubench_ops.warehouse.tables.alerts import AlertMember
from gpubench_ops.warehouse.tables.results import PlannedJob, ResultRow

LOOK_BACK = timedelta(days=60)
# A failed build is not among them: every job that needed it fails, and that is the alert.
_ALERTING_TASKS = (Task.GPU_CHECK, *HOST_COMMANDS)
_LONGEST_NIGHT = timedelta(hours=24)
_NIGHTLY = Purpose.NIGHTLY.value


def _member(
    case: str, host: str, gpu: str, environment: str, model: str, night: date, evidence: str, status: str
) -> AlertMember:
    names = {"case": case, "host": host, "gpu": gpu, "environment": environment, "model": model}
    flags = {"provisional": False, "imported": False, "proven_by_pairs": False}
    return AlertMember(
        **names, **flags, first_bad_date=night, alerted_date=night, evidence=evidence, status=status
    )


def check_absences(session: Session, now: datetime) -> None:
    found = [*_missing_jobs(session, now), *_silent_hosts(session, now), *_failed_tasks(session, now)]
    query = select(AlertMember).where(AlertMember.series_id.is_(None), AlertMember.resolved_date.is_(None))
    told = {member.case: member for member in session.scalars(query)}
    for kind, member in found:
        if told.pop(member.case, None) is None:
            signature = content_id(kind, member.host, member.status, member.test)
            alert = alert_of(
                session, kind, signature, None, span_of(None, member.first_bad_date, None), member
            )
            member.alert = alert or open_alert(session, kind, signature)
            session.add(member)
            session.flush()
            settle(member.alert, now.date())
    for member in told.values():
        member.resolved_date, member.resolution = now.date(), "recovered"
        settle(member.alert, now.date())


def _recent(night: InstrumentedAttribute[date], now: datetime) -> ColumnElement[bool]:
    return night.between(now.date() - LOOK_BACK, latest_possible_night())


def _missing_jobs(session: Session, now: datetime) -> list[tuple[str, AlertMember]]:
    plan = PlannedJob
    newest = (
        select(plan.host, func.max(plan.night))
        .where(plan.purpose == _NIGHTLY, _recent(plan.night, now))
        .group_by(plan.host)
    )
    latest = {row[0]: row[1] for row in session.execute(newest)}
    answered = exists().where(ResultRow.job_id == plan.id, ResultRow.status != Status.CANCELLED.value)
    query = select(plan.case, plan.night, plan.host, plan.planned_at, plan.id, answered)
    query = query.where(plan.purpose == _NIGHTLY, plan.deferred.is_(None), _recent(plan.night, now))
    nights: dict[str, dict[date, str | None]] = defaultdict(dict)  # the unanswered job's id, or None
    for case, night, host, planned_at, job_id, was_answered in session.execute(query):
        is_over = night < latest[host] or now - planned_at > _LONGEST_NIGHT
        if was_answered:
            nights[case][night] = None
        elif is_over:
            nights[case].setdefault(night, job_id)
    found = []
    for case, by_night in nights.items():
        unanswered = list(takewhile(by_night.get, sorted(by_night, reverse=True)))
        if len(unanswered) >= TIMES_RUNNING:
            job = Job.model_validate(session.get_one(PlannedJob, by_night[unanswered[0]]).job)
            evidence = f"{job.suite} was planned {len(unanswered)} times running, and no result arrived"
            names = (job.host, job.gpu.name, job.environment.label, job.model.name)
            found.append(("missing", _member(case, *names, unanswered[-1], evidence, "no result")))
    return found


def _silent_hosts(session: Session, now: datetime) -> list[tuple[str, AlertMember]]:
    """A host whose worker is gone plans nothing, so none of its jobs is ever seen to be missing."""
    query = select(PlannedJob.host, PlannedJob.night).distinct().order_by(PlannedJob.night)
    nights: dict[str, list[date]] = defaultdict(list)
    for host, night in session.execute(
        query.where(PlannedJob.purpose == _NIGHTLY, _recent(PlannedJob.night, now))
    ):
        nights[host].append(night)
    found = []
    for host, planned in nights.items():
        gaps = [(later - earlier).days for earlier, later in pairwise(planned)]
        if len(gaps) >= 2 and (now.date() - planned[-1]).days > TIMES_RUNNING * statistics.median(gaps):
            evidence = f"no night has run since {planned[-1]}"
            member = _member(
                content_id("silent", host),
                host,
                "",
                "",
                "",
                planned[-1] + timedelta(days=1),
                evidence,
                "silent",
            )
            found.append(("missing", member))
    return found


def _failed_tasks(session: Session, now: datetime) -> list[tuple[str, AlertMember]]:
    query = select(ResultRow).where(ResultRow.suite.in_(_ALERTING_TASKS), _recent(ResultRow.night, now))
    query = query.where(
        ResultRow.purpose != Purpose.IMPORTED.value, ResultRow.status != Status.CANCELLED.value
    )
    found = []
    for row in {row.case: row for row in session.scalars(query.order_by(ResultRow.started_at))}.values():
        if Status(row.status).is_failure:
            member = _member(
                row.case,
                row.host,
                row.gpu,
                row.environment,
                row.model,
                row.night,
                row.detail or "",
                row.status,
            )
            member.test, member.bad_result_id = row.suite, row.id
            found.append(("failure", member))
    return found

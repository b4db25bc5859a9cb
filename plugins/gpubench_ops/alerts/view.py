"""An alert with all that is known about it, for messages, the command line and the dashboard."""

import shlex
from collections.abc import Sequence
from datetime import date, datetime
from functools import cache
from typing import get_args

from pydantic import ConfigDict, Field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.kernels import kernels_slowed_between
from gpubench_ops.alerts.lagging import hosts_ahead
from gpubench_ops.alerts.lifecycle import LISTED, RESOLVED, WITHDRAWN, standing
from gpubench_ops.alerts.neighbours import did_not_move
from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.config.alert_settings import Severity
from gpubench_ops.records import Job, Record, Scalar, Status, Task
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.commits import is_commit
from gpubench_ops.records.kernels import KernelFacts
from gpubench_ops.records.measurement import point_label
from gpubench_ops.reports.answer import kernel_line
from gpubench_ops.runner.registry import all_metrics, all_suites
from gpubench_ops.warehouse.catalogue import read_fingerprints
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, Watch
from gpubench_ops.warehouse.tables.facts import TriageStep
from gpubench_ops.warehouse.tables.results import ResultRow, Series

_CRITICAL_PCT = 10
_KERNELS_SHOWN = 3


class SeriesView(Record):
    model_config = ConfigDict(serialize_by_alias=True)

    series_id: int | None
    host: str
    environment: str
    variant: str = ""
    model: str
    test: str | None
    params: dict[str, object] = {}
    metric: str | None
    change_pct: float | None
    low_pct: float | None = None
    high_pct: float | None = None
    first_bad_date: date
    last_good_date: date | None = None
    resolved_date: date | None = None
    resolution: str | None = None  # fixed or recovered
    ended_by: str | None = None
    accepted: bool = False
    lapsed: str | None = None  # stale or withdrawn
    verified: bool = (
        True  # false while the alert's commit has not been measured against its parent on this series
    )
    partly_fixed: str | None = Field(None, serialization_alias="partly_mended")
    revert_pct: float | None = None  # what reverting the commit on a later build gives back
    status: str | None = None
    evidence: str
    good_result_id: str | None = None
    bad_result_id: str | None = None
    ran: tuple[str, ...] = ()  # for a single operation: its kernels before and now, and its command

    @property
    def environment_label(self) -> str:
        return f"{self.environment}+{self.variant}" if self.variant else self.environment

    @property
    def test_label(self) -> str:
        return point_label(self.test or "", self.params)


class StepView(Record):
    at: datetime | None
    who: str | None
    action: str
    note: str | None

    @classmethod
    def of(cls, step: TriageStep) -> "StepView":
        action = f"{step.action} until {step.until}" if step.until else step.action
        return cls(at=step.at, who=step.who, action=action, note=step.note)

    def __str__(self) -> str:
        said = " ".join(
            filter(
                None, [self.action, self.who and f"by {self.who}", f"on {self.at:%F}" if self.at else None]
            )
        )
        return f"{said}: {self.note}" if self.note else said


class AlertView(Record):
    model_config = ConfigDict(serialize_by_alias=True)

    id: int
    kind: str
    state: str
    resolution: str | None = None  # fixed or recovered, once it is resolved
    ended_with: dict[str, tuple[str, str]] = {}  # what changed on the night on which it ended
    severity: Severity
    provisional: bool
    cause: str
    changed: dict[str, tuple[str, str]]
    series: tuple[SeriesView, ...]  # the largest change first
    opened_at: datetime
    muted_until: date | None
    note: str | None  # the latest
    triage: tuple[StepView, ...] = ()
    bisection: Bisection | None
    # Environments whose pairs showed the same test to be `same`.
    unmoved: tuple[str, ...] = Field(serialization_alias="held")
    # The same for other settings, in the lead's own environment.
    unmoved_settings: tuple[str, ...] = Field((), serialization_alias="held_settings")
    project: str | None = None  # whose builds these are, where that is known
    flags: dict[str, Scalar] = {}  # of the lead's preset
    kernels: tuple[str, ...]
    gains: tuple[SeriesView, ...] = ()  # the series that the same commit is proven to improve
    reproduce: str | None


def severity_of(alert: Alert) -> Severity:
    if alert.kind == "improvement":
        return "low"
    members = [member for member in alert.members if member.is_open] or alert.members
    large = any(abs(m.change_pct or 0) >= _CRITICAL_PCT and not m.provisional for m in members)
    host_stopped = any(member.test == Task.GPU_CHECK and member.series_id is None for member in alert.members)
    is_wrong = any(member.status == Status.WRONG_OUTPUT for member in alert.members)
    return "critical" if host_stopped or is_wrong or (large and alert.kind == "regression") else "warning"


def most_urgent_first(session: Session) -> list[Alert]:
    """Returns the alerts that are not over."""

    def urgency(alert: Alert) -> tuple[object, ...]:
        largest = max((abs(member.change_pct or 0) for member in alert.members), default=0)
        severity = get_args(Severity).index(severity_of(alert))
        return alert.kind == "improvement", LISTED.index(alert.state), severity, -largest, -alert.id

    return sorted(session.scalars(select(Alert).where(Alert.state.in_(LISTED))), key=urgency)


def bisection_of(alert: Alert) -> Bisection | None:
    return Bisection.model_validate(alert.bisection.document) if alert.bisection else None


def _series_view(session: Session, member: AlertMember) -> SeriesView:
    fields = {name: getattr(member, name) for name in SeriesView.model_fields if hasattr(member, name)}
    if member.series_id:
        series = session.get_one(Series, member.series_id)
        fields |= {"environment": series.environment, "variant": series.variant, "params": series.params}
    fields["verified"] = member.verified or not member.alert.culprit
    return SeriesView(**fields, accepted=member.acceptance_id is not None)


def _with_kernels(session: Session, series: Sequence[SeriesView]) -> list[SeriesView]:
    @cache
    def facts(result_id: str | None) -> KernelFacts:
        row = session.get(ResultRow, result_id) if result_id else None
        return KernelFacts.model_validate(row.document.get("facts", {}) if row else {})

    checked = {name for name, metric in all_metrics().items() if metric.checked}
    return [
        one.replace(ran=facts(one.bad_result_id).since(facts(one.good_result_id), one.test or ""))
        if one.metric in checked
        else one
        for one in series
    ]


def _resolution(alert: Alert) -> str | None:
    """It is fixed if that was shown on every series that its cause was proven on."""
    ended = [member for member in alert.members if member.resolved_date]
    known = [member for member in ended if member.verified] or ended
    is_fixed = all(member.resolution == "fixed" for member in known)
    return None if alert.state != RESOLVED else "fixed" if is_fixed else "recovered"


def _ended_with(session: Session, members: list[AlertMember]) -> dict[str, tuple[str, str]]:
    """Compares the night on which a series was well again with the last fields known before it."""
    member = next((member for member in members if member.series_id and member.resolved_date), None)
    if not (member and member.series_id and member.resolved_date):
        return {}
    history = read_histories(session, [member.series_id])[member.series_id]
    nights = [one for one in history if member.first_bad_date <= one.night <= member.resolved_date]
    if len(nights) < 2 or nights[-1].night != member.resolved_date:
        return {}
    fingerprints = read_fingerprints(session, (night.fingerprint_id for night in nights))
    *before, after = (fingerprints[night.fingerprint_id] for night in nights)
    return changed_fields({name: value for fields in before for name, value in fields.items()}, after)


def _gains(session: Session, alert: Alert) -> list[SeriesView]:
    if not alert.culprit or alert.kind == "improvement":
        return []
    query = select(AlertMember).join(Alert).where(Alert.culprit == alert.culprit, Alert.kind == "improvement")
    members = session.scalars(
        query.where(AlertMember.verified, AlertMember.lapsed.is_distinct_from(WITHDRAWN))
    )
    return sorted(
        (_series_view(session, member) for member in members), key=lambda one: -abs(one.change_pct or 0)
    )


def _least_pct(member: AlertMember) -> float:
    """Returns the change that is sure. Of many series that moved alike, the noisiest seems to have moved most."""
    if member.low_pct is None or member.high_pct is None:
        return abs(member.change_pct or 0)
    return max(member.low_pct, -member.high_pct, 0)


def view_alert(session: Session, alert: Alert, *, brief: bool = False) -> AlertView:
    """A `brief` view is for a list: it does not say what did not move, which takes every neighbour's history."""
    members = sorted(
        alert.members,
        key=lambda m: (not m.is_open, not m.stands, m.lapsed == WITHDRAWN, -_least_pct(m), m.id),
    )
    lead = members[0] if members else None
    bisection = bisection_of(alert)
    changed = dict(alert.changed)
    if bisection and bisection.culprit and alert.cause == "code":
        changed["build"] = (bisection.culprit.against, bisection.culprit.commit)
    is_regression, moved = alert.kind == "regression", {member.series_id for member in members}
    unmoved = did_not_move(session, lead, moved) if lead and is_regression and not brief else ((), ())
    kernels = (
        kernels_slowed_between(session, members, changed["build"])
        if is_regression and "build" in changed
        else []
    )
    job = _job_of(session, lead)
    return AlertView(
        **{
            name: getattr(alert, name)
            for name in ("id", "kind", "state", "cause", "opened_at", "muted_until", "note")
        },
        triage=tuple(map(StepView.of, alert.steps)),
        resolution=_resolution(alert),
        ended_with=_ended_with(session, members) if alert.state == RESOLVED else {},
        gains=tuple(_gains(session, alert)),
        severity=severity_of(alert),
        provisional=bool(members) and all(member.provisional for member in standing(alert) or members),
        changed=changed,
        series=tuple(_with_kernels(session, [_series_view(session, member) for member in members])),
        bisection=bisection,
        unmoved=tuple(name for name in unmoved[0] if all(name != member.environment for member in members)),
        unmoved_settings=unmoved[1],
        project=_project_of(job),
        flags=job.flags if job else {},
        kernels=tuple(map(kernel_line, kernels[:_KERNELS_SHOWN])),
        reproduce=_reproduce(session, lead, job, changed.get("build") if alert.cause == "code" else None)
        if lead
        else None,
    )


def triage_of_result(session: Session, result_id: str) -> list[StepView]:
    return list(
        map(
            StepView.of,
            session.scalars(select(TriageStep).filter_by(result_id=result_id).order_by(TriageStep.id)),
        )
    )


def view_suspects(session: Session) -> list[SeriesView]:
    """The series that look worse, but have not been proven so. The largest change comes first."""
    query = select(Watch, Series).join(Series).where(Watch.first_bad_date.is_not(None))
    rows = session.execute(query.order_by(func.coalesce(func.abs(Watch.change_pct), 0).desc(), Series.id))
    return [
        SeriesView(
            **{name: getattr(series, name) for name in ("host", "model", "test", "params", "metric")},
            series_id=series.id,
            environment=series.environment,
            variant=series.variant,
            change_pct=watch.change_pct,
            first_bad_date=watch.first_bad_date or date.min,
            bad_result_id=watch.new_result_id,
            evidence="waits for later nights" if watch.next_step == "wait" else "waits to be measured again",
        )
        for watch, series in rows
    ]


def _job_of(session: Session, member: AlertMember | None) -> Job | None:
    row = session.get(ResultRow, member.bad_result_id) if member and member.bad_result_id else None
    return Job.model_validate(row.document["job"]) if row else None


def _project_of(job: Job | None) -> str | None:
    suite = all_suites().get(job.suite) if job else None
    return (job and job.environment.project) or ("llama.cpp" if suite and suite.needs.programs else None)


def _reproduce(
    session: Session, lead: AlertMember, job: Job | None, builds: tuple[str, str] | None
) -> str | None:
    if lead.series_id is None:
        return "gpubench doctor"
    if lead.imported:
        dates = [str(lead.last_good_date), str(lead.first_bad_date)]
        return (
            shlex.join(["gpubench", "compare", *dates, "--env", lead.environment, "--model", lead.model])
            if lead.last_good_date
            else None
        )
    series = session.get_one(Series, lead.series_id)
    where = ["--env", lead.environment, "--model", lead.model]
    if ahead := hosts_ahead(lead):
        return shlex.join(["gpubench", "compare", f"host={ahead[0]}", f"host={lead.host}", *where])
    where += [
        word for name, value in (job.flags if job else {}).items() for word in ("--flag", f"{name}={value}")
    ]
    if builds and lead.proven_by_pairs and lead.alert.bisection_id and job and job.environment.recipe:
        commits = [commit[:12] if is_commit(commit) else commit for commit in builds]
        return shlex.join(["gpubench", "compare", *commits, "--measure", *where, "--test", series.test])
    return shlex.join(["gpubench", "run", series.suite, *where])

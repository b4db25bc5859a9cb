"""An alert with all that is known about it, for messages, the command line and the dashboard."""

import shlex
from datetime import date, datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import standing
from gpubench_ops.analysis.attribution import slowed_kernels
from gpubench_ops.analysis.change import ALPHA
from gpubench_ops.analysis.noise import night_noise
from gpubench_ops.config.alert_settings import Severity
from gpubench_ops.records import Record, Task
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.runner.registry import metric_of
from gpubench_ops.warehouse.comparison import latest_change
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, BisectionRow, Watch
from gpubench_ops.warehouse.tables.results import ResultRow, Series

_CRITICAL_PCT = 10
# An environment held if its next night, within a week, rules out half of the alert's change, and 5% at most.
_HELD_SOON, _HELD_WITHIN_PCT = timedelta(days=7), 5
_KERNELS_SHOWN = 3
_PROFILED = ("tokens_per_s", "kernel_us")


class SeriesView(Record):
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
    status: str | None = None
    evidence: str
    good_result_id: str | None = None
    bad_result_id: str | None = None

    @property
    def environment_label(self) -> str:
        return f"{self.environment}+{self.variant}" if self.variant else self.environment

    @property
    def test_label(self) -> str:
        return " ".join(
            [self.test or "", *(f"{name}={value}" for name, value in sorted(self.params.items()))]
        )


class AlertView(Record):
    id: int
    kind: str
    state: str
    severity: Severity
    provisional: bool
    cause: str
    changed: dict[str, tuple[str, str]]
    series: tuple[SeriesView, ...]  # the largest change first
    opened_at: datetime
    muted_until: date | None
    note: str | None
    bisection: Bisection | None
    held: tuple[str, ...]  # environments that ran the same test, and did not move
    kernels: tuple[str, ...]
    reproduce: str | None


def severity_of(alert: Alert) -> Severity:
    if alert.kind == "improvement":
        return "low"
    large = any(abs(m.change_pct or 0) >= _CRITICAL_PCT and not m.provisional for m in alert.members)
    host_stopped = any(member.test == Task.GPU_CHECK and member.series_id is None for member in alert.members)
    return "critical" if host_stopped or (large and alert.kind == "regression") else "warning"


def read_bisection(session: Session, bisection_id: str | None) -> Bisection | None:
    row = session.get(BisectionRow, bisection_id) if bisection_id else None
    return Bisection.model_validate(row.document) if row else None


def _series_view(session: Session, member: AlertMember) -> SeriesView:
    fields = {name: getattr(member, name) for name in SeriesView.model_fields if hasattr(member, name)}
    if member.series_id:
        series = session.get_one(Series, member.series_id)
        fields |= {"environment": series.environment, "variant": series.variant, "params": series.params}
    return SeriesView(**fields)


def view_alert(session: Session, alert: Alert) -> AlertView:
    members = sorted(
        alert.members, key=lambda m: (m.resolved_date is not None, -abs(m.change_pct or 0), m.id)
    )
    lead = members[0] if members else None
    bisection = read_bisection(session, alert.bisection_id)
    changed = dict(alert.changed)
    if bisection and bisection.culprit:
        changed["build"] = (bisection.culprit.against, bisection.culprit.commit)
    return AlertView(
        **{
            name: getattr(alert, name)
            for name in ("id", "kind", "state", "cause", "opened_at", "muted_until", "note")
        },
        severity=severity_of(alert),
        provisional=bool(members) and all(member.provisional for member in standing(alert) or members),
        changed=changed,
        series=tuple(_series_view(session, member) for member in members),
        bisection=bisection,
        held=_environments_that_held(session, alert, lead) if lead and alert.kind == "regression" else (),
        kernels=_slowed_kernels(session, members) if alert.kind == "regression" else (),
        reproduce=_reproduce(session, lead, changed.get("build") if alert.cause == "code" else None)
        if lead
        else None,
    )


def view_suspects(session: Session) -> list[SeriesView]:
    """The series that look worse, but have not been proven so."""
    told = select(AlertMember.series_id).where(AlertMember.provisional, AlertMember.resolved_date.is_(None))
    query = select(Watch, Series).join(Series).where(Watch.next_step.is_not(None), Series.id.not_in(told))
    rows = session.execute(query.order_by(Series.id))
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


def _environments_that_held(session: Session, alert: Alert, lead: AlertMember) -> tuple[str, ...]:
    """Returns the other environments that are shown not to have moved, either way, when the lead series did."""
    own = session.get_one(Series, lead.series_id)
    query = select(Series).filter_by(
        host=own.host, suite=own.suite, model=own.model, test=own.test, metric=own.metric
    )
    others = {
        s.id: s for s in session.scalars(query.where(Series.joins_id.is_(None))) if s.params == own.params
    }
    metric = metric_of(point_of(own))
    lenient = metric.replace(min_change_pct=min(abs(lead.change_pct or 0) / 2, _HELD_WITHIN_PCT))
    held, moved = set[str](), {member.environment for member in alert.members}
    for series_id, nights in observe_histories(session, others).items():
        before = [one for one in nights if one.night and one.night < lead.first_bad_date]
        after = [
            one
            for one in nights[len(before) :][:1]
            if one.night and one.night <= lead.first_bad_date + _HELD_SOON
        ]
        if before and after:
            noise = night_noise(nights, metric)
            stayed, barely = (
                latest_change(before, after, m, (noise, noise), ALPHA).outcome for m in (metric, lenient)
            )
            is_held = stayed == "same" or (stayed == "undecided" and barely == "same")
            (held if is_held else moved).add(others[series_id].environment_label)
    return tuple(sorted(held - moved))


def _slowed_kernels(session: Session, members: list[AlertMember]) -> tuple[str, ...]:
    for member in (member for member in members[:20] if member.metric in _PROFILED and member.good_result_id):
        old, new = (
            session.get_one(ResultRow, result_id).document.get("facts", {}).get("kernels_us")
            for result_id in (member.good_result_id, member.bad_result_id)
        )
        if old and new:
            slowed = slowed_kernels(old, new)[:_KERNELS_SHOWN]
            return tuple(
                f"{k.name} ({'new' if k.change_pct is None else f'{k.change_pct:+.0f}%'})" for k in slowed
            )
    return ()


def _reproduce(session: Session, lead: AlertMember, builds: tuple[str, str] | None) -> str | None:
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
    if builds and lead.rerunnable and lead.status is None:
        commits = [commit if commit.startswith("tree-") else commit[:12] for commit in builds]
        return shlex.join(["gpubench", "compare", *commits, "--measure", *where, "--test", series.test])
    return shlex.join(["gpubench", "run", series.suite, *where])

"""Files one series' findings under their causes' alerts, so that a verdict keeps its id and its triage."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import (
    ACCEPTED,
    ACKNOWLEDGED,
    MUTED,
    STALE,
    WITHDRAWN,
    Span,
    alert_of,
    began_within,
    open_alert,
    settle,
    span_of,
)
from gpubench_ops.analysis.verdict import Verdict
from gpubench_ops.analysis.verdict.evidence import Finding
from gpubench_ops.analysis.verdict.trials import BY_CHANCE
from gpubench_ops.records import Purpose, content_id, utc_now
from gpubench_ops.records.history import Night
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, BisectionRow
from gpubench_ops.warehouse.tables.results import Series

_NAMES_THE_CAUSE = {"driver": {"driver"}, "environment": {"image"}}


def _way_of_failing(status: str | None) -> str | None:
    return BY_CHANCE[0] if status in BY_CHANCE else status


def _signature(finding: Finding, host: str) -> str:
    """Series are measured on different nights, so their old values may differ while the cause is the same."""
    status = _way_of_failing(finding.status)
    if finding.cause == "code":
        is_narrowed = finding.bisection and finding.bisection.conclusion
        return content_id(finding.kind, status, "code", finding.changed["build"][1] if is_narrowed else None)
    new = {name: values[1] for name, values in finding.changed.items() if name != "build"}
    telling = _NAMES_THE_CAUSE.get(finding.cause, set()) & new.keys()
    cause = {name: new[name] for name in telling or new}
    return content_id(finding.kind, status, finding.cause, cause, None if finding.cause == "driver" else host)


def _span(finding: Finding) -> Span:
    last_good = finding.last_good and finding.last_good.night
    return span_of(last_good, finding.first_bad.night, finding.change.change_pct if finding.change else None)


def _likeness(member: AlertMember, finding: Finding) -> int:
    """Rates a member as the record of a finding. It is 0 if they are different things."""
    if member.alert.kind != finding.kind or _way_of_failing(member.status) != _way_of_failing(finding.status):
        return 0
    if member.verified and finding.verified:
        return 5 * (member.alert.culprit == finding.culprit)
    ended = member.resolved_date
    if (ended and ended < finding.first_bad.night) or (finding.over and finding.over < member.first_bad_date):
        return 0
    if member.first_bad_date == finding.first_bad.night:
        return 3 + (member.alert.cause == finding.cause and member.alert.culprit == finding.culprit)
    if finding.kind in ("budget", "missing"):
        return int(member.stands)
    # What was only a range of commits, or a first sight, may turn out to have begun earlier.
    is_tentative = member.stands and (member.provisional or (member.rerunnable and not member.verified))
    return 2 if began_within(member, _span(finding)) else int(is_tentative and not finding.over)


def record(
    session: Session,
    series: Series,
    verdict: Verdict | None,
    members: list[AlertMember],
    nights: Sequence[Night],
) -> None:
    """Brings a series' members in line with its verdict. With none, the series is no longer measured."""
    findings = verdict.findings if verdict else []
    ranked = sorted(
        (
            (-likeness, bool(finding.over), at, member.id, member)
            for at, finding in enumerate(findings)
            for member in members
            if (likeness := _likeness(member, finding))
        ),
        key=lambda match: match[:4],
    )
    matched: dict[int, AlertMember] = {}
    for _, _, at, _, member in ranked:
        if at not in matched and member not in matched.values():
            matched[at] = member
    touched = {member.alert for member in members}
    for member in (m for m in members if m not in matched.values() and m.resolved_date is None):
        _lapse(member, verdict, nights)
    is_unsettled = bool(verdict and any(request.aim != "link" for request in verdict.requests))
    for at, finding in enumerate(findings):
        if at not in matched and not finding.over:
            members.append(_new_member(series, finding, nights))
            matched[at] = members[-1]
        if at in matched:
            touched |= _update(session, series, matched[at], finding, nights, hold=is_unsettled)
    for alert in touched:
        settle(alert)
        if not (alert.members or alert.told):
            session.delete(alert)


def _lapse(member: AlertMember, verdict: Verdict | None, nights: Sequence[Night]) -> None:
    """Ends a member that has no finding. Only a limit that a later result keeps to counts as resolved."""
    if verdict is None:
        member.lapsed = member.lapsed or STALE
    elif member.alert.kind in ("budget", "missing") and nights and nights[-1].night > member.first_bad_date:
        member.resolved_date, member.lapsed = nights[-1].night, None
    else:
        member.lapsed = WITHDRAWN


def _new_member(series: Series, finding: Finding, nights: Sequence[Night]) -> AlertMember:
    names = {name: getattr(series, name) for name in ("host", "gpu", "model", "test", "metric")}
    return AlertMember(
        **names, series_id=series.id, environment=series.environment_label, alerted_date=nights[-1].night
    )


def _update(
    session: Session,
    series: Series,
    member: AlertMember,
    finding: Finding,
    nights: Sequence[Night],
    *,
    hold: bool,
) -> set[Alert]:
    """Writes a finding into its member, and returns the alerts that this touched."""
    former: Alert | None = member.alert
    if former and finding.over and member.resolved_date:
        return set()
    member.lapsed, member.imported = None, nights[-1].purpose == Purpose.IMPORTED
    if former and not (former.state == ACCEPTED and finding.kind == "regression"):
        member.resolved_date = finding.over
    is_searching = (
        not finding.bisection.done
        if finding.bisection
        else finding.kind == "failure" and not finding.by_experiment
    )
    # A proof is not given up for less: a search that starts again, or the history behind a carried-over alert.
    keeps_its_cause = (member.verified and is_searching) or (member.inherited and not finding.by_experiment)
    if former and (finding.over or keeps_its_cause):
        return {former}
    with session.no_autoflush:
        alert = _alert_for(session, series, member, finding)
        if hold and (alert is not former or member.verified != finding.verified):
            alert.held_since = alert.held_since or utc_now()
        _copy(finding, member)
        member.alert = alert
        session.add(member)
    session.flush()
    lead = max((m for m in alert.members if m.stands), key=lambda m: (m.verified, -m.id), default=member)
    if lead is member:
        alert.cause, alert.changed = (
            finding.cause,
            {name: list(both) for name, both in finding.changed.items()},
        )
        if finding.bisection:
            case = f"{series.environment_label} / {series.model} / {series.test_label}"
            document = finding.bisection.replace(case=case).model_dump(mode="json")
            session.merge(BisectionRow(id=f"alert {alert.id}", document=document))
            session.flush()
        alert.bisection_id = f"alert {alert.id}" if finding.bisection else None
    return {alert, *filter(None, [former])}


def _alert_for(session: Session, series: Series, member: AlertMember, finding: Finding) -> Alert:
    """Returns the alert of the finding's cause. When that cause has just come to light, the alert keeps its id."""
    former: Alert | None = member.alert
    signature = _signature(finding, series.host)
    if former and former.culprit == finding.culprit and (finding.culprit or former.signature == signature):
        return former
    found = alert_of(session, finding.kind, signature, finding.culprit, _span(finding))
    if found and not _is_accepted_for_others(found, series):
        return found
    is_unexplained = former and not former.culprit
    others = [other for other in former.members if other.stands and other is not member] if former else []
    if former and is_unexplained and (not others or (former.cause == "code" and finding.culprit)):
        alert = former
    else:
        alert = open_alert(session, finding.kind, signature)
        if former and is_unexplained and former.state in (ACKNOWLEDGED, MUTED, ACCEPTED):
            alert.state, alert.muted_until, alert.note = former.state, former.muted_until, former.note
    alert.signature, alert.culprit = signature, finding.culprit
    return alert


def _is_accepted_for_others(alert: Alert, series: Series) -> bool:
    """Accepting a loss whose cause is not known yet says nothing of another series, whose cause may differ."""
    is_vague = alert.cause in ("code", "unknown") and not alert.culprit and alert.kind == "regression"
    return alert.state == ACCEPTED and is_vague and all(m.series_id != series.id for m in alert.members)


def _copy(finding: Finding, member: AlertMember) -> None:
    first_bad, last_good, change = finding.first_bad, finding.last_good, finding.change
    member.first_bad_date, member.bad_result_id = first_bad.night, first_bad.result_id
    member.last_good_date = last_good.night if last_good else None
    member.good_result_id = last_good.result_id if last_good else None
    member.baseline = change.old if change else None
    for name in ("change_pct", "low_pct", "high_pct"):
        setattr(member, name, getattr(change, name, None))
    for name in ("status", "evidence", "provisional", "verified", "partly_mended"):
        setattr(member, name, getattr(finding, name))
    member.rerunnable = finding.by_experiment and finding.cause == "code"
    member.inherited = bool(member.inherited) and finding.inherited

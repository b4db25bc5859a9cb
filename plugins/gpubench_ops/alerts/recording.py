"""Files one series' findings under their causes' alerts, so that a verdict keeps its id and its triage."""

from collections.abc import Sequence
from datetime import date

from sqlalchemy.orm import Session

from gpubench_ops.alerts.announcing import told_of
from gpubench_ops.alerts.lifecycle import (
    STALE,
    WITHDRAWN,
    Span,
    alert_of,
    began_within,
    new_member,
    open_alert,
    span_of,
)
from gpubench_ops.analysis.attribution import cause_signature
from gpubench_ops.analysis.verdict import Verdict
from gpubench_ops.analysis.verdict.commits import IMPROVEMENT_SHOWN
from gpubench_ops.analysis.verdict.findings import Finding
from gpubench_ops.analysis.verdict.trials import way_of_failing
from gpubench_ops.records import Purpose, content_id, utc_now
from gpubench_ops.records.history import Night
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, BisectionRow
from gpubench_ops.warehouse.tables.facts import TriageStep
from gpubench_ops.warehouse.tables.results import Series


def _signature(finding: Finding, host: str) -> str:
    status = way_of_failing(finding.status)
    if finding.cause == "code":
        is_narrowed = finding.bisection and finding.bisection.conclusion
        return content_id(finding.kind, status, "code", finding.changed["build"][1] if is_narrowed else None)
    return cause_signature(finding.kind, status, finding.cause, finding.changed, host)


def _span(finding: Finding) -> Span:
    last_good = finding.last_good and finding.last_good.night
    return span_of(last_good, finding.first_bad.night, finding.change.change_pct if finding.change else None)


def _likeness(member: AlertMember, finding: Finding) -> int:
    """Rates a member as the record of a finding. It is 0 if they are different things."""
    if member.alert.kind != finding.kind or way_of_failing(member.status) != way_of_failing(finding.status):
        return 0
    if member.verified and finding.verified:
        return 5 * (member.alert.culprit == finding.culprit)
    if member.proven_by_pairs and finding.by_experiment and member.builds == list(finding.builds or ()):
        return 5
    ended = member.resolved_date
    if (ended and ended < finding.first_bad.night) or (finding.over and finding.over < member.first_bad_date):
        return 0
    if member.first_bad_date == finding.first_bad.night:
        return 3 + (member.alert.cause == finding.cause and member.alert.culprit == finding.culprit)
    if finding.kind in ("budget", "missing"):
        return int(member.stands)
    # What was only a range of commits may turn out to have begun on another night.
    is_a_range = member.stands and member.proven_by_pairs and not member.verified and finding.cause == "code"
    return 2 if began_within(member, _span(finding)) else int(is_a_range and not finding.over)


def record(
    session: Session,
    series: Series,
    verdict: Verdict,
    members: list[AlertMember],
    nights: Sequence[Night],
    *,
    is_retired: bool,
) -> list[Alert]:
    """Brings a series' members in line with its verdict, and returns the alerts whose state may have changed."""
    findings, matched = verdict.findings, dict[int, AlertMember]()
    likenesses = ((_likeness(m, finding), at, m) for at, finding in enumerate(findings) for m in members)
    for likeness, at, member in sorted(
        likenesses, key=lambda x: (-x[0], bool(findings[x[1]].over), x[1], x[2].id)
    ):
        if likeness and at not in matched and member not in matched.values():
            matched[at] = member
    touched = {member.alert for member in members}
    for member in (m for m in members if m not in matched.values()):
        if member.resolved_date and _is_tonights_guess(member, nights):
            member.resolved_date = member.resolution = member.ended_by = None
        if member.resolved_date is None:
            _lapse(member, nights)
    hold = any(request.aim != "link" for request in verdict.requests)
    for at, finding in enumerate(findings):
        if at not in matched:
            members.append(new_member(series, nights[-1].night))
        member = matched.get(at, members[-1])
        member.lapsed = STALE if is_retired and not finding.over else None
        member.imported = nights[-1].purpose == Purpose.IMPORTED
        touched.add(_file(session, series, member, finding, hold=hold and not finding.over))
    # One that has lost its members to another, and that nobody has seen, leaves no trace.
    unseen = {alert for alert in touched if not (alert.members or alert.told or alert.steps)}
    for alert in unseen:
        session.delete(alert)
    return list(touched - unseen)


def _is_tonights_guess(member: AlertMember, nights: Sequence[Night]) -> bool:
    """What is over stays on record, unless a verdict only supposed it between two steps of tonight's search."""
    is_unproven = member.alert.kind == "regression" and member.proven_by_pairs and not member.verified
    return is_unproven and bool(nights) and member.alerted_date == nights[-1].night


def _lapse(member: AlertMember, nights: Sequence[Night]) -> None:
    """Ends a member that has no finding. Only a limit that a later result keeps to counts as resolved.

    A gain that an earlier release proved is no less true for lying under a regression, so it stays for its time.
    """
    alert, tonight = member.alert, nights[-1].night if nights else date.min
    is_carried = member.first_bad_date <= told_of(alert).gains_until
    if alert.kind == "improvement" and member.proven_by_pairs and is_carried and not member.lapsed:
        if tonight > (end := member.first_bad_date + IMPROVEMENT_SHOWN):
            member.resolved_date, member.resolution = end, "recovered"
    elif alert.kind in ("budget", "missing") and tonight > member.first_bad_date:
        member.resolved_date, member.resolution, member.lapsed = tonight, "recovered", None
    else:
        member.lapsed = WITHDRAWN


def _file(session: Session, series: Series, member: AlertMember, finding: Finding, *, hold: bool) -> Alert:
    """Writes a finding into its member, under the alert of its cause."""
    former: Alert | None = member.alert
    if former and finding.over and member.resolved_date:  # what is over stays where it was told
        member.resolved_date, member.resolution, member.ended_by = finding.ending or (None, None, None)
        member.acceptance_id = finding.acceptance
        return former
    if former and hold and member.verified and not finding.culprit:
        return former  # a proof stands until it has been run again
    with session.no_autoflush:
        alert = _alert_for(session, series, member, finding)
        if hold and (alert is not former or member.verified != finding.verified):
            alert.waiting_since = alert.waiting_since or utc_now()
        _copy(finding, member)
        member.alert = alert
        session.add(member)
    if alert is not former:
        session.flush()
    if member is max(alert.members, key=lambda m: (m.verified and not m.lapsed, m.stands, -m.id)):
        alert.cause, alert.changed = (
            finding.cause,
            {name: list(both) for name, both in finding.changed.items()},
        )
        bisection = finding.bisection
        # The search of an earlier release cannot be told again from its pairs.
        if bisection and not (alert.bisection and bisection.proof and not bisection.proof.pairs):
            case = f"{series.environment_label} / {series.model} / {series.test_label}"
            name = f"alert {alert.id}"
            document = bisection.replace(case=case).model_dump(mode="json")
            alert.bisection = alert.bisection or session.get(BisectionRow, name) or BisectionRow(id=name)
            alert.bisection.document = document
        elif not bisection and alert.bisection:
            session.delete(alert.bisection)
            alert.bisection = None
    return alert


def _alert_for(session: Session, series: Series, member: AlertMember, finding: Finding) -> Alert:
    """Returns the alert of the finding's cause. When that cause has just come to light, the alert keeps its id."""
    former: Alert | None = member.alert
    signature = _signature(finding, series.host)
    if former and former.culprit == finding.culprit and (finding.culprit or former.signature == signature):
        return former
    if found := alert_of(
        session, finding.kind, signature, finding.culprit, _span(finding), member, finding.builds
    ):
        return found
    others = [other for other in former.members if other.stands and other is not member] if former else []
    is_unexplained = former and not former.culprit
    if (former and is_unexplained and (not others or (former.cause == "code" and finding.culprit))) or (
        former and member.verified and len(former.members) == 1
    ):
        alert = former
    else:
        alert = open_alert(session, finding.kind, signature)
        if former and is_unexplained:  # what somebody did about the symptom holds for its cause
            alert.note = former.note
            alert.steps = [
                TriageStep(at=s.at, who=s.who, action=s.action, until=s.until, note=s.note)
                for s in former.steps
            ]
    alert.signature, alert.culprit = signature, finding.culprit
    return alert


def _copy(finding: Finding, member: AlertMember) -> None:
    first_bad, last_good, change = finding.first_bad, finding.last_good, finding.change
    member.first_bad_date, member.bad_result_id = first_bad.night, first_bad.result_id
    member.last_good_date = last_good.night if last_good else None
    member.good_result_id = last_good.result_id if last_good else None
    for name in ("change_pct", "low_pct", "high_pct"):
        setattr(member, name, getattr(change, name, None))
    for name in ("status", "evidence", "provisional", "verified", "revert_pct", "machine"):
        setattr(member, name, getattr(finding, name))
    member.resolved_date, member.resolution, member.ended_by = finding.ending or (None, None, None)
    member.gain_date, member.partly_fixed = finding.gain or (None, None)
    member.builds, member.acceptance_id = list(finding.builds) if finding.builds else None, finding.acceptance
    member.proven_by_pairs = finding.by_experiment and finding.cause == "code"

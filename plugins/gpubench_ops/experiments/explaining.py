"""Finds the commit behind an alert, and checks that it is behind all of the alert's series."""

import logging

from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import Lifecycle, standing
from gpubench_ops.alerts.view import read_bisection
from gpubench_ops.experiments.bisecting import Bisector, Symptom, trial
from gpubench_ops.experiments.loop import Experimenter
from gpubench_ops.experiments.stored_jobs import build_of, job_of
from gpubench_ops.records import Status, content_id
from gpubench_ops.records.bisection import Bisection, BisectionStep
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember
from gpubench_ops.warehouse.tables.results import ResultRow, Series

log = logging.getLogger(__name__)


def _cost(session: Session, member: AlertMember) -> float:
    """The pairs that a verdict takes grow with the square of noise over change."""
    result = session.get_one(
        ResultRow, member.bad_result_id if member.status is None else member.good_result_id
    )
    process_s = (result.finished_at - result.started_at).total_seconds() / max(
        1, len(result.document.get("runs", []))
    )
    if not member.change_pct or member.low_pct is None or member.high_pct is None:
        return process_s
    return process_s * (1 + (member.high_pct - member.low_pct) / abs(member.change_pct)) ** 2


def _kind_of(member: AlertMember) -> tuple[str, str, str | None, str | None]:
    """Returns what must be alike for two series to be taken as slowed by the same commit."""
    return member.host, member.environment, member.test, member.metric


def members_to_explain(session: Session, alert: Alert) -> list[AlertMember]:
    """The series on which to go on, cheapest first: the search's own, then one of each other kind."""
    members = sorted((m for m in standing(alert) if m.rerunnable), key=lambda member: _cost(session, member))
    bisection = read_bisection(session, alert.bisection_id)
    if bisection is None:
        return members
    if not bisection.done:
        return [member for member in members if member.id in bisection.checked_members[:1]] or members[:1]
    if not bisection.culprit or alert.kind != "regression":
        return []
    checked = {_kind_of(member) for member in alert.members if member.id in bisection.checked_members}
    return list({_kind_of(m): m for m in reversed(members) if _kind_of(m) not in checked}.values())[::-1]


def explain(experimenter: Experimenter, warehouse: Warehouse, alert_id: int, member_id: int) -> Bisection:
    """Takes the alert's search as far as this series can. Raises OutOfTime."""
    with warehouse.reading() as session:
        member = session.get_one(AlertMember, member_id)
        point = point_of(session.get_one(Series, member.series_id))
        good, bad = build_of(session, member.good_result_id), build_of(session, member.bad_result_id)
        job = job_of(session, experimenter.config, str(member.bad_result_id))
    symptom = Symptom(job, point, member.change_pct, Status(member.status) if member.status else None)
    bisector = Bisector(experimenter, warehouse, f"alert {alert_id}", symptom, str(good), str(bad))
    with warehouse.writing() as session:
        session.get_one(Alert, alert_id).bisection_id = f"alert {alert_id}"
    if culprit := bisector.state.culprit:
        step = trial(experimenter, symptom, BisectionStep(commit=culprit.commit, against=culprit.against))
        if step.verdict == "good":
            _split_off(warehouse, member_id, culprit.commit, (str(good), str(bad)))
        bisector.save(bisector.state.replace(checked_members=(*bisector.state.checked_members, member_id)))
        return bisector.state
    bisector.save(bisector.state.replace(checked_members=(member_id,)))
    if symptom.status and not _failure_is_the_codes(warehouse, bisector, alert_id):
        return bisector.state
    return bisector.run()


def _failure_is_the_codes(warehouse: Warehouse, bisector: Bisector, alert_id: int) -> bool:
    step = bisector.measure(bisector.state.bad)
    if step.verdict != "bad":
        bisector.conclude(step.reason or "the new build ran when it was tried again")
        return False
    with warehouse.writing() as session:
        session.get_one(Alert, alert_id).cause = "code"
    return True


def _split_off(warehouse: Warehouse, member_id: int, innocent: str, builds: tuple[str, str]) -> None:
    """Two commits of one night may slow different things, and neither must be blamed for the other."""
    with warehouse.writing() as session:
        member = session.get_one(AlertMember, member_id)
        alert, lifecycle = member.alert, Lifecycle(session)
        signature = content_id(alert.signature, innocent)
        for moved in [other for other in standing(alert) if _kind_of(other) == _kind_of(member)]:
            with session.no_autoflush:
                lifecycle.add(
                    moved, alert.kind, signature, cause="code", changed={"build": builds}, hold=True
                )

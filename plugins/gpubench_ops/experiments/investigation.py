"""From new results to delivered alerts: detect, measure again, find the cause, tell."""

import logging
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts import outbox
from gpubench_ops.alerts.announcing import announce
from gpubench_ops.alerts.detection import analyse
from gpubench_ops.alerts.lifecycle import MUTED, active_alerts, standing
from gpubench_ops.config import Config
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.errors import JobFailed
from gpubench_ops.experiments.confirmation import NEEDS_RUNS, Confirmation
from gpubench_ops.experiments.explaining import explain, members_to_explain
from gpubench_ops.experiments.loop import Experimenter, OutOfTime
from gpubench_ops.experiments.stored_jobs import build_of
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.rotation import MEASURING_SHARE
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Job, Purpose, utc_now
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.tables.alerts import Watch
from gpubench_ops.warehouse.tables.results import PlannedJob, ResultRow

log = logging.getLogger(__name__)

Place = tuple[str, str]  # a host, and one of its GPUs


def places_with_work(session: Session) -> set[Place]:
    suspected = (
        select(ResultRow.host, ResultRow.gpu)
        .join(Watch, Watch.new_result_id == ResultRow.id)
        .where(NEEDS_RUNS)
    )
    places = {(host, gpu) for host, gpu in session.execute(suspected)}
    for alert in active_alerts(session):
        members = standing(alert) if alert.held_since else members_to_explain(session, alert)
        places |= {(member.host, member.gpu) for member in members if alert.state != MUTED}
    return places


def _window_end(session: Session, config: Config, host: str) -> datetime | None:
    query = select(PlannedJob.job).filter_by(host=host, purpose=Purpose.NIGHTLY.value, deferred=None)
    document = session.scalar(query.order_by(PlannedJob.planned_at.desc()).limit(1))
    job = Job.model_validate(document) if document else None
    if not (job and job.deadline):
        return None
    kept = timedelta(hours=config.hosts[host].window_hours) * (1 - MEASURING_SHARE)
    return job.deadline if job.pinned else job.deadline + kept


def _deadline(session: Session, config: Config, host: str, *, within_window: bool) -> datetime:
    """Re-runs have what is left of the night's window; asked for by hand, a fifth of one."""
    end = _window_end(session, config, host) if within_window else None
    end = end or utc_now() + timedelta(hours=config.hosts[host].window_hours) * (1 - MEASURING_SHARE)
    limit = config.alerts.confirm_minutes
    return end if limit is None else min(end, utc_now() + timedelta(minutes=limit))


def investigate(config: Config, warehouse: Warehouse, place: Place, *, within_window: bool = True) -> None:
    """Does the re-runs and bisections that one GPU owes. What the time does not allow goes on next night."""
    with warehouse.reading() as session:
        deadline = _deadline(session, config, place[0], within_window=within_window)
        build_cache.protect(_builds_in_use(session))
    try:
        if utc_now() < deadline:
            with host_taken(config, place[0], Purpose.CONFIRMATION, spool_folder()):
                _use_the_time(config, warehouse, place, deadline)
    except OutOfTime as reason:
        log.info("Still undecided, and goes on next night: %s", reason)
    load_spool(warehouse)
    with warehouse.writing() as session:
        for alert in active_alerts(session):
            if any((member.host, member.gpu) == place for member in alert.members):
                alert.held_since = None


def _builds_in_use(session: Session) -> set[str]:
    members = [member for alert in active_alerts(session) for member in standing(alert) if member.rerunnable]
    results = {result for member in members for result in (member.good_result_id, member.bad_result_id)}
    results |= set(session.scalars(select(Watch.good_result_id).where(Watch.good_result_id.is_not(None))))
    return {build for result in results if (build := build_of(session, result))}


def _use_the_time(config: Config, warehouse: Warehouse, place: Place, deadline: datetime) -> None:
    confirmation = Confirmation(
        Experimenter(config, Purpose.CONFIRMATION, spool_folder(), deadline), warehouse, *place
    )
    bisector = Experimenter(config, Purpose.BISECTION, spool_folder(), deadline)
    # When everything slowed at once, naming the commit is worth more than confirming one more series.
    a_third_gone = utc_now() + (deadline - utc_now()) / 3
    confirmation.run(until=lambda: utc_now() > a_third_gone)
    _explain_all(bisector, warehouse, place)
    confirmation.run()
    _explain_all(bisector, warehouse, place)


def _explain_all(experimenter: Experimenter, warehouse: Warehouse, place: Place) -> None:
    impossible: set[int] = set()
    while True:
        with warehouse.reading() as session:
            alerts = [alert for alert in active_alerts(session) if alert.state != MUTED]
            members = [member for alert in alerts for member in members_to_explain(session, alert)]
        member = next((m for m in members if (m.host, m.gpu) == place and m.id not in impossible), None)
        if member is None:
            return
        try:
            explain(experimenter, warehouse, member.alert_id, member.id)
        except JobFailed as failure:
            log.warning("Cannot bisect alert %d: %s", member.alert_id, failure.reason)
            impossible.add(member.id)


def tell(warehouse: Warehouse, settings: AlertSettings) -> list[outbox.Undelivered]:
    with warehouse.writing() as session:
        announce(session, settings)
    return outbox.deliver(warehouse, settings)


def follow_up_night(config: Config, warehouse: Warehouse, host: str, *, within_window: bool = True) -> None:
    """All that the analysis DAG does, for this machine."""
    analyse(warehouse, config.alerts)
    with warehouse.reading() as session:
        places = sorted(place for place in places_with_work(session) if place[0] == host)
    for place in places:
        investigate(config, warehouse, place, within_window=within_window)
    tell(warehouse, config.alerts)

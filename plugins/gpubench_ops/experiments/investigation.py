"""From new results to delivered alerts: detect, measure again, find the cause, tell."""

import logging
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts import outbox
from gpubench_ops.alerts.announcing import announce
from gpubench_ops.alerts.detection import analyse, judge_new_results
from gpubench_ops.alerts.lifecycle import active_alerts, standing
from gpubench_ops.alerts.needs import needed_builds
from gpubench_ops.config import Config
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.experiments.investigator import Investigator
from gpubench_ops.experiments.loop import Experimenter, OutOfTime
from gpubench_ops.experiments.operations import Explainer
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.report_head import add_alerts
from gpubench_ops.night.rotation import MEASURING_SHARE
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Job, Purpose, utc_now
from gpubench_ops.records.history import latest_possible_night
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.tables.alerts import Watch
from gpubench_ops.warehouse.tables.results import PlannedJob, ResultRow

log = logging.getLogger(__name__)

Place = tuple[str, str]  # a host, and one of its GPUs


def places_with_work(session: Session) -> set[Place]:
    """Returns the GPUs with runs pending for a verdict, or whose alerts wait to hear that there is no time."""
    asking = select(ResultRow.host, ResultRow.gpu).join(Watch, Watch.new_result_id == ResultRow.id)
    places = set(session.execute(asking.where(Watch.request.is_not(None))))
    waiting = (alert for alert in active_alerts(session) if alert.waiting_since)
    return places | {(member.host, member.gpu) for alert in waiting for member in standing(alert)}


def _window_end(session: Session, config: Config, host: str) -> datetime | None:
    query = select(PlannedJob.job).filter_by(host=host, purpose=Purpose.NIGHTLY.value, deferred=None)
    query = query.where(PlannedJob.night <= latest_possible_night())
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
    """Does the re-runs and bisections that are pending on one GPU. What the time does not allow goes on next night."""
    with warehouse.reading() as session:
        deadline = _deadline(session, config, place[0], within_window=within_window)
        build_cache.protect(needed_builds(session))
    experimenter = Experimenter(config, spool_folder(), deadline, gated=False, warms_up=False)
    investigator = Investigator(experimenter, warehouse, *place)
    try:
        if utc_now() < deadline:
            with host_taken(config, place[0], Purpose.CONFIRMATION, spool_folder()):
                investigator.run()
                Explainer(experimenter, warehouse).explain(*place)
    except OutOfTime as reason:
        log.info("Still undecided, and goes on next night: %s", reason)
    load_spool(warehouse)
    judge_new_results(warehouse, config.alerts)
    investigator.run(with_the_gpu=False)  # what git can tell takes none of the night
    with warehouse.writing() as session:
        for alert in active_alerts(session):
            if any((member.host, member.gpu) == place for member in alert.members):
                alert.waiting_since = None


def tell(warehouse: Warehouse, settings: AlertSettings) -> list[outbox.Undelivered]:
    with warehouse.writing() as session:
        announce(session, settings)
    with warehouse.reading() as session, suppress(OSError):  # a report must not keep a message back
        add_alerts(session)
    return outbox.deliver(warehouse, settings)


def follow_up_night(config: Config, warehouse: Warehouse, host: str, *, within_window: bool = True) -> None:
    """All that the analysis DAG does, for this machine."""
    analyse(warehouse, config.alerts)
    with warehouse.reading() as session:
        places = sorted(place for place in places_with_work(session) if place[0] == host)
    for place in places:
        investigate(config, warehouse, place, within_window=within_window)
    tell(warehouse, config.alerts)

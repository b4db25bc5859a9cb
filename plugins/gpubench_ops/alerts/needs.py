"""The results and builds that controls, open alerts and suspicions still need, however old they are."""

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import active_alerts
from gpubench_ops.warehouse.tables.alerts import AlertMember, Watch
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series


def needed_builds(session: Session) -> set[str]:
    plans = session.scalars(select(Watch.control_plan).where(Watch.control_plan.is_not(None)))
    builds = {build for plan in plans if plan for build in plan["needed"]}
    builds |= {build for alert in active_alerts(session) for build in alert.changed.get("build", ())}
    ends = select(FingerprintRow.build).join(ResultRow).where(ResultRow.id.in_(_ends(session)))
    return builds.union(filter(None, session.scalars(ends)))


def needed_results(session: Session) -> set[str]:
    members = [member for alert in active_alerts(session) for member in alert.members]
    return _ends(session).union(*(_since_last_good(session, member) for member in members))


def _ends(session: Session) -> set[str]:
    """Returns the results on either side of each open alert's change, and the latest of each suspect."""
    members = [member for alert in active_alerts(session) for member in alert.members]
    ends = [id_ for member in members for id_ in (member.good_result_id, member.bad_result_id)]
    return set(
        filter(
            None, [*ends, *session.scalars(select(Watch.new_result_id).where(Watch.next_step.is_not(None)))]
        )
    )


def _since_last_good(session: Session, member: AlertMember) -> set[str]:
    """Returns a member's results of every purpose, so confirmations and bisections too."""
    since = member.last_good_date or member.first_bad_date
    if member.series_id is None:
        return set(
            session.scalars(
                select(ResultRow.id).where(ResultRow.case == member.case, ResultRow.night >= since)
            )
        )
    history = select(Series.id).where(or_(Series.id == member.series_id, Series.joins_id == member.series_id))
    query = select(MeasurementRow.result_id).where(
        MeasurementRow.series_id.in_(history), MeasurementRow.night >= since
    )
    return set(session.scalars(query))

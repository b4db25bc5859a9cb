"""The results and builds that open alerts and suspicions still need, however old they are."""

from dataclasses import dataclass

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import active_alerts
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.warehouse.tables.alerts import AlertMember, BisectionRow, Watch
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series


@dataclass(frozen=True)
class Needs:
    results: set[str]
    commits: set[str]


def read_needs(session: Session) -> Needs:
    alerts = active_alerts(session)
    members = [member for alert in alerts for member in alert.members]
    suspected = session.scalars(select(Watch).where(Watch.next_step.is_not(None))).all()
    pairs = [(member.good_result_id, member.bad_result_id) for member in members]
    pairs += [(watch.good_result_id, watch.new_result_id) for watch in suspected]
    ends = {id_ for pair in pairs for id_ in pair if id_}
    build_of = select(FingerprintRow.build).join(ResultRow)
    commits = {build for id_ in ends if (build := session.scalar(build_of.where(ResultRow.id == id_)))}
    for row in filter(None, (session.get(BisectionRow, a.bisection_id) for a in alerts if a.bisection_id)):
        bisection = Bisection.model_validate(row.document)
        commits |= {bisection.good, bisection.bad, *(bisection.narrowed or ())}
    return Needs(ends.union(*(_since_last_good(session, member) for member in members)), commits)


def _since_last_good(session: Session, member: AlertMember) -> set[str]:
    """Of every purpose, so confirmations and bisections too."""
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

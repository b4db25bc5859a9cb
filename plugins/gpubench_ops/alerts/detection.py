"""Asks the warehouse what is new, and brings the alerts up to date. It runs nothing on a GPU."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime, timedelta

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session, joinedload

from gpubench_ops.alerts import troubles
from gpubench_ops.alerts.absences import check_absences
from gpubench_ops.alerts.lifecycle import ACCEPTED, MUTED, OPEN, Lifecycle, resolve
from gpubench_ops.alerts.regressions import Regressions
from gpubench_ops.alerts.watched import Finding, Kind, Lookups, Suspect, Watched
from gpubench_ops.analysis.paired import night_alpha
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import WATCHED_PURPOSES, utc_now
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.history import HISTORY_ID, read_histories
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, Rerun, Watch
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow, Series

RETIRED_AFTER = timedelta(days=60)
_IMPROVEMENT_SHOWN = timedelta(days=14)
_SERIES_AT_A_TIME = 200
_IS_WATCHED = ResultRow.purpose.in_([purpose.value for purpose in WATCHED_PURPOSES])


def analyse(warehouse: Warehouse, settings: AlertSettings, *, now: datetime | None = None) -> None:
    """Safe to repeat, to interrupt, and to run twice at once."""
    now = now or utc_now()
    with warehouse.writing() as session:
        _follow_joins(session)
        _note_what_is_new(session)
        expired = (Alert.state == MUTED) & (Alert.muted_until <= now.date())
        session.execute(update(Alert).where(expired).values(state=OPEN, muted_until=None))
        check_absences(session, Lifecycle(session), now)
    while True:
        with warehouse.writing() as session:
            stale = (
                select(Watch.series_id).where(Watch.stale).order_by(Watch.series_id).limit(_SERIES_AT_A_TIME)
            )
            if not (series_ids := session.scalars(stale).all()):
                return
            examine(session, series_ids, settings)


def _follow_joins(session: Session) -> None:
    """An alias or a first live night can make an alert's series part of another's history."""
    moved = select(AlertMember, Series.joins_id).join(Series).where(Series.joins_id.is_not(None))
    for member, history_id in session.execute(moved).all():
        member.series_id = history_id
    for watch, history_id in session.execute(
        select(Watch, Series.joins_id).join(Series).where(Series.joins_id.is_not(None))
    ).all():
        head = session.get(Watch, history_id) or Watch(series_id=history_id)
        head.stale, head.baseline_from = (
            True,
            max(filter(None, [head.baseline_from, watch.baseline_from]), default=None),
        )
        session.add(head)
        session.delete(watch)
        session.flush()


def _note_what_is_new(session: Session) -> None:
    new = select(HISTORY_ID).distinct().select_from(ResultRow).join(MeasurementRow).join(Series)
    series_ids = set(session.scalars(new.where(~ResultRow.analysed, _IS_WATCHED)))
    if series_ids:  # newer data may have retired a series that has an alert or is suspected
        series_ids |= set(session.scalars(select(Watch.series_id).where(Watch.next_step.is_not(None))))
        series_ids |= {
            id_
            for id_ in session.scalars(
                select(AlertMember.series_id).where(AlertMember.resolved_date.is_(None))
            )
            if id_
        }
    watches = {watch.series_id: watch for watch in session.scalars(select(Watch))} if series_ids else {}
    for series_id in series_ids:
        watch = watches.get(series_id) or Watch(series_id=series_id)
        watch.stale = True
        session.add(watch)
    session.connection().execute(update(ResultRow).where(~ResultRow.analysed).values(analysed=True))


def examine(session: Session, series_ids: Sequence[int], settings: AlertSettings) -> None:
    """Judges these histories as they stand, with whatever re-runs there are."""
    members: dict[int | None, list[AlertMember]] = defaultdict(list)
    query = (
        select(AlertMember)
        .where(AlertMember.series_id.in_(series_ids))
        .options(joinedload(AlertMember.alert))
    )
    for member in session.scalars(query):
        members[member.series_id].append(member)
    reruns: dict[int, list[Rerun]] = defaultdict(list)
    for rerun in session.scalars(select(Rerun).where(Rerun.series_id.in_(series_ids)).order_by(Rerun.id)):
        reruns[rerun.series_id].append(rerun)
    histories = read_histories(session, series_ids)
    newest = session.scalar(
        select(ResultRow.night).where(_IS_WATCHED).order_by(ResultRow.night.desc()).limit(1)
    )
    alpha = night_alpha(
        session.scalar(select(func.count()).select_from(Series).where(Series.nightly, Series.watched)) or 1
    )
    lifecycle, lookups = Lifecycle(session), Lookups(session)
    rows = select(Watch, Series).join(Series).where(Watch.series_id.in_(series_ids)).order_by(Series.id)
    for watch, series in session.execute(rows).all():
        nights = histories[series.id]
        suspected = None
        if nights and newest and newest - nights[-1].night <= RETIRED_AFTER:
            watched = Watched(
                series,
                nights,
                watch.baseline_from,
                members[series.id],
                reruns[series.id],
                lookups,
                settings,
                alpha,
            )
            suspected = _judge(watched, lifecycle)
        else:
            for member in (member for member in members[series.id] if not member.resolved_date):
                resolve(member, newest or date.min, "its series are no longer measured")
        _remember(watch, suspected)


def _remember(watch: Watch, suspected: Suspect | None) -> None:
    watch.stale = False
    watch.next_step = suspected.next_step if suspected else None
    watch.first_bad_date = suspected.first_bad.night if suspected else None
    watch.change_pct = suspected.change_pct if suspected else None
    watch.new_result_id = suspected.new.result_id if suspected else None
    watch.good_result_id = suspected.good.result_id if suspected and suspected.good else None


def _judge(watched: Watched, lifecycle: Lifecycle) -> Suspect | None:
    tonight = watched.nights[-1]

    def keep_up(kind: Kind, finding: Finding | None, *, is_over: bool) -> None:
        members = watched.members_of(kind, standing=True)
        if finding and not members:
            lifecycle.raise_finding(watched, finding)
        for member in members if is_over else ():
            resolve(member, tonight.night)

    failure = troubles.failure(watched)
    keep_up("failure", failure if isinstance(failure, Finding) else None, is_over=not tonight.failed)
    keep_up("missing", troubles.quarantined(watched), is_over=tonight.quarantine is None)
    budget = troubles.over_budget(watched)
    keep_up("budget", budget, is_over=budget is None)
    suspected = _judge_level(watched, lifecycle) if watched.series.watched else None
    if not tonight.valid:  # an older point cannot be measured again as "tonight's"
        return failure if isinstance(failure, Suspect) else None
    return suspected


def _judge_level(watched: Watched, lifecycle: Lifecycle) -> Suspect | None:
    levels, tonight = Regressions(watched), watched.nights[-1].night
    regression, suspected = levels.regression()
    for member in watched.members_of("regression", standing=True):
        settled = member.provisional and regression and not regression.provisional
        if not settled and levels.has_recovered(member):
            resolve(member, tonight)
    still_bad = watched.members_of("regression", standing=True)
    if regression and not (regression.provisional and any(member.provisional for member in still_bad)):
        lifecycle.raise_finding(watched, regression)
    for member in watched.members_of("improvement", standing=True):
        if regression or tonight - member.alerted_date > _IMPROVEMENT_SHOWN:
            resolve(member, tonight, state=ACCEPTED)
    if improvement := levels.improvement():
        lifecycle.raise_finding(watched, improvement)
    return suspected

"""Asks the warehouse what is new, works out those series' verdicts again, and brings the alerts up to date."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime, timedelta

from sqlalchemy import bindparam, or_, select, update
from sqlalchemy.orm import Session, contains_eager

from gpubench_ops.alerts.absences import check_absences
from gpubench_ops.alerts.budgets import covers
from gpubench_ops.alerts.culprits import Proven, offer_culprits, read_culprits
from gpubench_ops.alerts.evidence import read_evidence
from gpubench_ops.alerts.lagging import check_lagging
from gpubench_ops.alerts.lifecycle import MUTED, OPEN, WITHDRAWN, judge_again, settle
from gpubench_ops.alerts.recording import record
from gpubench_ops.analysis.verdict import Verdict, judge
from gpubench_ops.analysis.verdict.evidence import Evidence
from gpubench_ops.analysis.verdict.limits import Limits
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.records.history import LONGEST_TURN, Night
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.evidence import (
    EVIDENCE_PURPOSES,
)
from gpubench_ops.warehouse.facts import add_steps
from gpubench_ops.warehouse.garbage import without_collecting
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.moves import latest_move
from gpubench_ops.warehouse.nights import night_before
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import LAGGING, Alert, AlertMember, Watch
from gpubench_ops.warehouse.tables.results import MeasurementRow, ResultRow, Series

# A series is no longer measured once it has missed three turns.
_STALE_TURNS, _STALE_LATEST = 3, timedelta(days=60)
_SERIES_AT_A_TIME = 200

# An investigation judges after every step, and building a statement costs more than running it.
_NEW = (
    select(HISTORY_ID, Watch.series_id)
    .distinct()
    .select_from(ResultRow)
    .join(MeasurementRow)
    .join(Series)
    .outerjoin(Watch, Watch.series_id == HISTORY_ID)
    .where(~ResultRow.analysed, ResultRow.purpose.in_([purpose.value for purpose in EVIDENCE_PURPOSES]))
)
_MARK_DIRTY = update(Watch).where(Watch.series_id == bindparam("id")).values(dirty=True)
_MARK_ANALYSED = update(ResultRow).where(~ResultRow.analysed).values(analysed=True)
_DIRTY = (
    select(Watch, Series).join(Series).where(Watch.dirty).order_by(Watch.series_id).limit(_SERIES_AT_A_TIME)
)
_MEMBERS = (
    select(AlertMember)
    .join(Alert)
    .where(AlertMember.series_id.in_(bindparam("ids")), Alert.kind != LAGGING)
    .order_by(AlertMember.id)
    .options(contains_eager(AlertMember.alert))
)


def analyse(warehouse: Warehouse, settings: AlertSettings, *, now: datetime | None = None) -> None:
    """Judges whatever is new. It is safe to repeat, to interrupt, and to run twice at once."""
    now = now or utc_now()
    with warehouse.writing() as session:
        _follow_joins(session)
        _note_what_is_new(session, and_open_questions=True)
        check_absences(session, now)
        expired = session.scalars(
            select(Alert).where(Alert.state == MUTED, Alert.muted_until <= now.date())
        ).all()
        for alert in expired:
            settle(alert, now.date())
            judge_again(session, alert)
    _examine_dirty(warehouse, settings, now.date())
    check_lagging(warehouse, settings, now.date())


def judge_new_results(warehouse: Warehouse, settings: AlertSettings) -> None:
    """Judges only the series that have new results, as between two steps of an investigation."""
    with warehouse.writing() as session:
        _note_what_is_new(session, and_open_questions=False)
        may_be_more = _examine_some(session, settings, today := utc_now().date())
    if may_be_more:
        _examine_dirty(warehouse, settings, today)


def _examine_dirty(warehouse: Warehouse, settings: AlertSettings, today: date) -> None:
    may_be_more = True
    while may_be_more:
        with warehouse.writing() as session:
            may_be_more = _examine_some(session, settings, today)


def _examine_some(session: Session, settings: AlertSettings, today: date) -> bool:
    """Judges as many series as fit in one writer's turn, and tells whether any may be left."""
    if not (rows := session.execute(_DIRTY).all()):
        return False
    culprits = read_culprits(session)
    with without_collecting():
        _examine(session, rows, settings, today, culprits)
    if new := read_culprits(session).beyond(culprits):
        offer_culprits(session, new)
    return bool(new) or len(rows) == _SERIES_AT_A_TIME


def _follow_joins(session: Session) -> None:
    """An alias or a first live night can make an alert's series part of another's history."""
    moved = select(AlertMember, Series.joins_id).join(Series).where(Series.joins_id.is_not(None))
    for member, history_id in session.execute(moved).all():
        member.series_id = history_id
    joined = select(Watch, Series.joins_id).join(Series).where(Series.joins_id.is_not(None))
    for watch, history_id in session.execute(joined).all():
        head = session.get(Watch, history_id) or Watch(series_id=history_id)
        head.dirty = True
        session.add(head)
        session.delete(watch)
        session.flush()


def _note_what_is_new(session: Session, *, and_open_questions: bool) -> None:
    """Marks the series to judge. Newer data may also have retired one, or cleared its commit elsewhere."""
    new = session.connection().execute(_NEW).all()
    session.add_all(Watch(series_id=id_, dirty=True) for id_, watched in new if watched is None)
    if known := [{"id": id_} for _, id_ in new if id_ is not None]:
        session.connection().execute(_MARK_DIRTY, known)
    if new and and_open_questions:
        alerted = select(AlertMember.series_id).where(
            AlertMember.resolved_date.is_(None), AlertMember.lapsed.is_distinct_from(WITHDRAWN)
        )
        is_open = or_(Watch.next_step.is_not(None), Watch.series_id.in_(alerted))
        session.connection().execute(update(Watch).where(is_open).values(dirty=True))
    session.connection().execute(_MARK_ANALYSED)


def _examine(
    session: Session,
    rows: Sequence[tuple[Watch, Series]],
    settings: AlertSettings,
    today: date,
    culprits: Proven,
) -> None:
    members: dict[int | None, list[AlertMember]] = defaultdict(list)
    for member in session.scalars(_MEMBERS, {"ids": [series.id for _, series in rows]}):
        members[member.series_id].append(member)
    newest = night_before(session) or date.min
    evidence = read_evidence(session, [series for _, series in rows], settings, culprits)
    for watch, series in rows:
        own, nights = members[series.id], evidence[series.id].nights
        verdict = (
            judge(evidence[series.id], _limits(series, settings), watch.bookmark) if nights else Verdict()
        )
        if is_retired := bool(nights) and _is_retired(nights, newest):
            verdict = Verdict(verdict.findings, steps=verdict.steps, bookmark=verdict.bookmark)
        add_steps(session, series.id, verdict.steps)
        for alert in record(session, series, verdict, own, nights, is_retired=is_retired):
            settle(alert, today)
        _remember(watch, verdict, evidence[series.id], own)
        watch.moved_night, watch.moved_pct = latest_move(nights, series) if series.watched else (None, None)
    session.flush()


def _is_retired(nights: Sequence[Night], newest: date) -> bool:
    patience = _STALE_LATEST
    if len(nights) > 1 and nights[-1].purpose != Purpose.IMPORTED:
        patience = min(max(_STALE_TURNS * (nights[-1].night - nights[-2].night), LONGEST_TURN), patience)
    return newest - nights[-1].night > patience


def _limits(series: Series, settings: AlertSettings) -> Limits:
    return [
        (budget.at_least, budget.at_most)
        for budget in settings.budgets
        if covers(budget, (series.environment, series.environment_label), series.model, point_of(series))
    ]


def _remember(watch: Watch, verdict: Verdict, evidence: Evidence, members: Sequence[AlertMember]) -> None:
    """Keeps what the verdict wants measured, and what the next night's plan needs."""
    # A muted commit that has not been tried on this series may not be its cause.
    states = {
        member.alert.state if member.verified or not member.alert.culprit else OPEN
        for member in members
        if member.stands and member.alert.kind != "improvement"
    }
    requests = [r for r in verdict.requests if not (states == {MUTED} and r.aim in ("list", "search"))]
    suspect = verdict.suspect
    sizes = [
        suspect and suspect.change_pct,
        *(f.change.change_pct for f in verdict.findings if f.change and not f.over),
    ]
    watch.dirty, watch.bookmark = False, verdict.bookmark
    watch.next_step = requests[0].aim if requests else "wait" if suspect else None
    watch.request = list(requests[0]) if requests else None
    watch.first_bad_date = suspect.first_bad.night if suspect else None
    watch.change_pct = suspect.change_pct if suspect else max(filter(None, sizes), key=abs, default=None)
    watch.new_result_id = evidence.latest.result_id if watch.next_step else None
    is_live = verdict.control_plan and evidence.is_live
    watch.control_plan = (
        verdict.control_plan.model_dump(mode="json") if verdict.control_plan and is_live else None
    )

"""All that may be wrong though no alert is open for it. Whatever says "no open alerts" must say this too."""

from collections import Counter
from collections.abc import Iterable
from datetime import date
from typing import Any, NamedTuple

from sqlalchemy import Select, exists, func, or_, select
from sqlalchemy.orm import Session, aliased

from gpubench_ops.alerts.lifecycle import ACCEPTED, MUTED, STALE, WITHDRAWN
from gpubench_ops.records import WATCHED_PURPOSES
from gpubench_ops.records.history import LONGEST_TURN
from gpubench_ops.warehouse.catalogue import is_excluded
from gpubench_ops.warehouse.nights import IS_WATCHED, night_before
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, Watch
from gpubench_ops.warehouse.tables.facts import TriageStep
from gpubench_ops.warehouse.tables.results import ResultRow

NOT_ANALYSED = "the results have not been analysed yet"


def phrases(counts: Iterable[tuple[int, str, str]]) -> list[str]:
    """Words each count but zero, with its singular or its plural."""
    return [f"{count:,} {one if count == 1 else many}" for count, one, many in counts if count]


class Caveats(NamedTuple):
    doubts: list[str]  # with any of these, all is not known to be well
    accepted: int  # regressions that still stand, and that a person has made the baseline

    def said(self, *first: str) -> str:
        """Returns them as a sentence that starts with `first`, or nothing."""
        accepted = phrases([(self.accepted, "accepted regression remains", "accepted regressions remain")])
        said = ", ".join([*first, *self.doubts, *accepted])
        return said and f"{said}."

    @property
    def when_none_is_open(self) -> str:
        return f"No alert is open, but {said}" if (said := self.said()) else "No open alerts."


def _count(session: Session, query: Select[Any]) -> int:
    return session.scalar(select(func.count()).select_from(query.subquery())) or 0


def _latest_excluded(session: Session) -> int:
    """Counts the cases whose latest result is excluded, so that nobody knows how they stand."""
    later, night = aliased(ResultRow), night_before(session)
    is_superseded = exists().where(
        later.case == ResultRow.case,
        later.night >= ResultRow.night,
        later.started_at > ResultRow.started_at,
        later.purpose.in_([purpose.value for purpose in WATCHED_PURPOSES]),
        ~is_excluded(later),
    )
    triaged = select(ResultRow.case).distinct().where(ResultRow.id.in_(select(TriageStep.result_id)))
    query = triaged.where(IS_WATCHED, is_excluded(ResultRow), ~is_superseded)
    return _count(session, query.where(ResultRow.night >= night - LONGEST_TURN)) if night else 0


def _is_being_analysed(session: Session) -> bool:
    # Triage has its series judged again too, but there is nothing new in them.
    triaged = select(AlertMember.series_id).join(TriageStep, TriageStep.alert_id == AlertMember.alert_id)
    untriaged = Watch.series_id.not_in(triaged.where(AlertMember.series_id.is_not(None)))
    waiting = exists().where(~ResultRow.analysed, IS_WATCHED), exists().where(Watch.dirty, untriaged)
    return bool(session.scalar(select(or_(*waiting))))


def read_caveats(session: Session) -> Caveats:
    stands = Alert.members.any(AlertMember.resolved_date.is_(None) & AlertMember.lapsed.is_(None))
    is_quiet = or_(Alert.state.in_((MUTED, STALE)), (Alert.state == ACCEPTED) & stands)
    query = select(Alert.state, Alert.kind).where(is_quiet, Alert.kind != "improvement")
    quiet = Counter((state, kind == "regression") for state, kind in session.execute(query))
    suspected = _count(session, select(Watch.series_id).where(Watch.first_bad_date.is_not(None)))
    counts = [
        (quiet[MUTED, True], "regression is muted", "regressions are muted"),
        (quiet[MUTED, False], "other alert is muted", "other alerts are muted"),
        (quiet[ACCEPTED, False], "accepted problem goes on", "accepted problems go on"),
        (
            quiet[STALE, True] + quiet[STALE, False],
            "alert is no longer measured",
            "alerts are no longer measured",
        ),
        (_latest_excluded(session), "job's latest result is excluded", "jobs' latest results are excluded"),
        (suspected, "series is suspected", "series are suspected"),
    ]
    waiting = [NOT_ANALYSED] * _is_being_analysed(session)
    return Caveats([*phrases(counts), *waiting], quiet[ACCEPTED, True])


def regressions_on(session: Session, night: date) -> int:
    """Counts the regressions that are now known to have stood on a night, whatever has become of them."""
    stood = Alert.members.any(
        (AlertMember.first_bad_date <= night)
        & or_(AlertMember.resolved_date.is_(None), AlertMember.resolved_date > night)
        & AlertMember.lapsed.is_distinct_from(WITHDRAWN)
    )
    return _count(session, select(Alert.id).where(Alert.kind == "regression", stood))

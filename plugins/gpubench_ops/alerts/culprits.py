"""The commits that are proven to cost some series, which other series then try first."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import select, tuple_, update
from sqlalchemy.orm import Session, aliased

from gpubench_ops.analysis.verdict.evidence import Culprits
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, Watch
from gpubench_ops.warehouse.tables.results import Series

# Series that differ only in their test and its parameters.
_CASE = ("host", "gpu", "environment", "variant", "suite", "model", "metric")
_PROVEN = (
    select(Alert.kind, Alert.culprit, AlertMember.change_pct, AlertMember.resolved_date)
    .add_columns(*(getattr(Series, name) for name in _CASE))
    .join_from(Alert, AlertMember)
    .outerjoin(Series, AlertMember.series_id == Series.id)
    .where(Alert.kind != "improvement", AlertMember.verified, AlertMember.lapsed.is_(None))
    .where(Alert.culprit.is_not(None))
)


class Proven(NamedTuple):
    """Each culprit is a kind of alert and a commit."""

    changes: Culprits
    by_case: dict[tuple[object, ...], set[tuple[str, str]]]
    standing_failures: set[str]

    def in_the_case_of(self, series: Series) -> Collection[tuple[str, str]]:
        return self.by_case.get(tuple(getattr(series, name) for name in _CASE), ())

    def beyond(self, earlier: "Proven") -> set[tuple[str, str]]:
        """Returns the culprits that are new to some case."""
        return {one for case, own in self.by_case.items() for one in own - earlier.by_case.get(case, set())}


def read_culprits(session: Session) -> Proven:
    changes, by_case, standing_failures = defaultdict(list), defaultdict(set), set()
    for kind, culprit, change_pct, resolved, *case in session.connection().execute(_PROVEN):
        changes[kind, str(culprit)].append(change_pct or 0)
        by_case[tuple(case)].add((kind, str(culprit)))
        if kind == "failure" and not resolved:
            standing_failures.add(str(culprit))
    return Proven(dict(changes), dict(by_case), standing_failures)


def offer_culprits(session: Session, culprits: Collection[tuple[str, str]]) -> None:
    """Marks the series that should try these commits: those that search, and others of the same environment."""
    unsure = select(AlertMember.series_id).where(
        AlertMember.proven_by_pairs, ~AlertMember.verified, AlertMember.resolved_date.is_(None)
    )
    is_searching = Watch.next_step.in_(("list", "search")) | Watch.series_id.in_(unsure)
    proven_on = aliased(Series)
    places = (
        select(proven_on.host, proven_on.environment, proven_on.variant)
        .join_from(AlertMember, proven_on)
        .join_from(AlertMember, Alert)
        .where(AlertMember.verified, tuple_(Alert.kind, Alert.culprit).in_(sorted(culprits)))
    )
    beside = select(Series.id).where(tuple_(Series.host, Series.environment, Series.variant).in_(places))
    unexplained = (
        select(AlertMember.series_id)
        .join(Alert)
        .where(Alert.kind == "failure", Alert.culprit.is_(None), AlertMember.resolved_date.is_(None))
    )
    can_try = Watch.control_plan.is_not(None) | Watch.series_id.in_(unexplained)
    is_beside = can_try & Watch.series_id.in_(beside)
    session.execute(update(Watch).where(is_searching | is_beside).values(dirty=True))

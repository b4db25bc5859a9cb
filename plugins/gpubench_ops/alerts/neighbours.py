"""What the other environments on a host did when one series changed."""

from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.change import ALPHA
from gpubench_ops.analysis.noise import night_noise
from gpubench_ops.analysis.scale import percent_change
from gpubench_ops.analysis.verdict.evidence import Finding
from gpubench_ops.records.change import Observation
from gpubench_ops.records.commits import same_commit
from gpubench_ops.runner.registry import metric_of
from gpubench_ops.warehouse.comparison import latest_change
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import AlertMember
from gpubench_ops.warehouse.tables.results import Series

# An environment held if its next night, within a week, rules out half of the alert's change, and 5% at most.
_HELD_SOON, _HELD_WITHIN_PCT = timedelta(days=7), 5


def _neighbours(session: Session, own: Series) -> list[tuple[str, list[Observation]]]:
    """Returns the other environments that run the same test, each with its nights."""
    query = select(Series).filter_by(
        host=own.host, suite=own.suite, model=own.model, test=own.test, metric=own.metric
    )
    found = session.scalars(query.where(Series.joins_id.is_(None), Series.id != own.id))
    others = {series.id: series.environment_label for series in found if series.params == own.params}
    return (
        [(others[id_], nights) for id_, nights in observe_histories(session, others).items()]
        if others
        else []
    )


def unless_contradicted(session: Session, series: Series, finding: Finding) -> Finding:
    """Takes the blame off the code if no experiment put it there, and the same builds did no harm elsewhere."""
    if finding.cause != "code" or finding.by_experiment or finding.over:
        return finding
    size, spared = finding.change and finding.change.change_pct, set()
    for environment, nights in _neighbours(session, series):
        olds, news = (
            [one.value for one in nights if one.value is not None and same_commit(one.build or "", build)]
            for build in finding.changed["build"]
        )
        if news and (not size or (olds and percent_change(olds[-1], news[0]) / size < 0.5)):
            spared.add(environment)
    if not spared:
        return finding
    evidence = f"{finding.evidence}; the same builds did no such thing in {', '.join(sorted(spared))}"
    return replace(finding, cause="unknown", evidence=evidence)


def environments_that_held(session: Session, lead: AlertMember, moved: Collection[str]) -> tuple[str, ...]:
    """Returns the other environments that are shown not to have moved, either way, when the lead series did."""
    own = session.get_one(Series, lead.series_id)
    metric = metric_of(point_of(own))
    lenient = metric.replace(min_change_pct=min(abs(lead.change_pct or 0) / 2, _HELD_WITHIN_PCT))
    held, others = set[str](), set(moved)
    for environment, nights in _neighbours(session, own):
        before = [one for one in nights if one.night and one.night < lead.first_bad_date]
        after = [
            one
            for one in nights[len(before) :][:1]
            if one.night and one.night <= lead.first_bad_date + _HELD_SOON
        ]
        if before and after:
            noise = night_noise(nights, metric)
            stayed, barely = (
                latest_change(before, after, m, (noise, noise), ALPHA).outcome for m in (metric, lenient)
            )
            (held if stayed == "same" or (stayed == "undecided" and barely == "same") else others).add(
                environment
            )
    return tuple(sorted(held - others))

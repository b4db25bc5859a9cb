"""What the other environments on a host, and the other presets, did when one series changed."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.change import ALPHA
from gpubench_ops.analysis.noise import night_noise
from gpubench_ops.analysis.scale import percent_change
from gpubench_ops.analysis.verdict.evidence import Finding
from gpubench_ops.llama.settings import default_of
from gpubench_ops.records import Metric, Purpose
from gpubench_ops.records.change import Observation
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.history import BuildPair
from gpubench_ops.records.measurement import params_label
from gpubench_ops.runner.registry import metric_of
from gpubench_ops.warehouse.comparison import latest_change
from gpubench_ops.warehouse.evidence import read_measured
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import AlertMember
from gpubench_ops.warehouse.tables.results import Series

# An environment held if its next night, within a week, rules out half of the alert's change, and 5% at most.
_HELD_SOON, _HELD_WITHIN_PCT = timedelta(days=7), 5
_SAME_BUT_FOR_SETTINGS = (
    "host",
    "gpu",
    "environment",
    "variant",
    "suite",
    "suite_version",
    "model",
    "test",
    "metric",
)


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


def _held(nights: Sequence[Observation], lead: AlertMember, metric: Metric) -> bool | None:
    """Tells whether a neighbour is shown not to have moved, either way, when the lead did. None if it did not run."""
    before = [one for one in nights if one.night and one.night < lead.first_bad_date]
    after = [
        one
        for one in nights[len(before) :][:1]
        if one.night and one.night <= lead.first_bad_date + _HELD_SOON
    ]
    if not (before and after):
        return None
    noise = night_noise(nights, metric)
    lenient = metric.replace(min_change_pct=min(abs(lead.change_pct or 0) / 2, _HELD_WITHIN_PCT))
    stayed, barely = (
        latest_change(before, after, m, (noise, noise), ALPHA).outcome for m in (metric, lenient)
    )
    return stayed == "same" or (stayed == "undecided" and barely == "same")


def environments_that_held(session: Session, lead: AlertMember, moved: Collection[str]) -> tuple[str, ...]:
    """Returns the other environments that held when the lead series moved."""
    own = session.get_one(Series, lead.series_id)
    found = [
        (name, _held(nights, lead, metric_of(point_of(own)))) for name, nights in _neighbours(session, own)
    ]
    others = {*moved, *(name for name, held in found if held is False)}
    return tuple(sorted({name for name, held in found if held} - others))


def settings_that_held(session: Session, lead: AlertMember, moved: Collection[int | None]) -> tuple[str, ...]:
    """Returns the other settings under which the lead's test held, in its own environment."""
    own = session.get_one(Series, lead.series_id)
    names = {name: getattr(own, name) for name in _SAME_BUT_FOR_SETTINGS}
    query = select(Series).filter_by(**names).where(Series.joins_id.is_(None), Series.nightly)
    others = {series.id: series for series in session.scalars(query) if series.id not in moved}
    if not others:
        return ()
    histories, measured = observe_histories(session, others), read_measured(session, list(others))[0]
    held = []
    for id_, series in others.items():
        # Of a commit, the pairs with the control say more than the nights' own values.
        paired = _against_the_control(measured[id_].pairs) if lead.alert.cause == "code" else []
        answers = (_held(nights, lead, metric_of(point_of(own))) for nights in (paired, histories[id_]))
        if next((answer for answer in answers if answer is not None), False):
            differing = (
                name
                for name in {*own.params, *series.params}
                if own.params.get(name) != series.params.get(name)
            )
            held.append(params_label({name: series.params.get(name, default_of(name)) for name in differing}))
    return tuple(sorted(held))


def _against_the_control(pairs: Sequence[BuildPair]) -> list[Observation]:
    """Returns each night's ratio of its build to the latest control."""
    nightly = [pair for pair in pairs if pair.purpose is Purpose.NIGHTLY]
    ratios: dict[date, list[float]] = defaultdict(list)
    for pair in nightly:
        if pair.old_build == nightly[-1].old_build and pair.old.value and pair.new.value:
            ratios[pair.night].append(pair.new.value / pair.old.value)
    return [Observation(statistics.median(own), night) for night, own in sorted(ratios.items())]

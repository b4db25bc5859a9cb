"""Reads the pairs that took turns. They are stored in a series of their own, beside the one that they speak for."""

from collections.abc import Sequence

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from gpubench_ops.records.change import IN_TURNS
from gpubench_ops.records.history import BuildPair
from gpubench_ops.records.measurement import params_label
from gpubench_ops.warehouse.evidence import read_measured
from gpubench_ops.warehouse.tables.results import Series

_NAMED = select(Series).where(Series.metric.in_(bindparam("metrics")))


def _case(series: Series) -> tuple[object, ...]:
    place = series.host, series.gpu, series.environment, series.variant
    return place, series.suite, series.suite_version, series.model, series.test, params_label(series.params)


def read_turns(
    session: Session, histories: Sequence[Series]
) -> tuple[dict[int, list[BuildPair]], dict[str, dict[str, str]]]:
    """Returns the pairs of those histories that have any, and the fingerprints that they name."""
    found = session.scalars(_NAMED, {"metrics": list({one.metric + IN_TURNS for one in histories})})
    stored = {(_case(one), one.metric): one.joins_id or one.id for one in found}
    own = {
        one.id: id_
        for one in histories
        if stored and (id_ := stored.get((_case(one), one.metric + IN_TURNS)))
    }
    measured, fingerprints = read_measured(session, list(own.values())) if own else ({}, {})
    pairs = {one: [pair._replace(method="turns") for pair in measured[id_].pairs] for one, id_ in own.items()}
    return pairs, fingerprints

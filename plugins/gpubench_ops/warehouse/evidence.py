"""Reads all that was measured of some series: their nights, their processes, and their pairs of builds."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from gpubench_ops.records import WATCHED_PURPOSES, Purpose, Status
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import BuildPair, Night
from gpubench_ops.runner.spread import UNSTABLE
from gpubench_ops.warehouse.history import ATTEMPTS, members_of, nights_of, read_attempts
from gpubench_ops.warehouse.lookup import by_key
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series

EVIDENCE_PURPOSES = (*WATCHED_PURPOSES, Purpose.CONTROL, Purpose.CONFIRMATION, Purpose.BISECTION)
_EVIDENCE = (
    ATTEMPTS.add_columns(MeasurementRow.id, MeasurementRow.excluded)
    .add_columns(ResultRow.experiment, ResultRow.pair, ResultRow.side, ResultRow.side_build)
    .where(MeasurementRow.series_id.in_(bindparam("members")))
    .where(ResultRow.purpose.in_([purpose.value for purpose in EVIDENCE_PURPOSES]))
)
_WATCHED = frozenset(purpose.value for purpose in WATCHED_PURPOSES)
_NIGHT_FIELDS = len(Night._fields)


@dataclass
class Measured:
    """One history's part of an Evidence."""

    nights: list[Night]
    excluded: list[Night]
    processes: list[Night] = field(default_factory=list)
    pairs: list[BuildPair] = field(default_factory=list)


def read_measured(
    session: Session, history_ids: Sequence[int]
) -> tuple[dict[int, Measured], dict[str, dict[str, str]]]:
    """Returns each history's measurements, and the fingerprints that they name."""
    attempts = read_attempts(session, _EVIDENCE, members_of(session, history_ids))
    every = [one for rows in attempts.values() for one in rows]
    fingerprints = by_key(session, FingerprintRow.id, FingerprintRow.fields, list({one[7] for one in every}))
    # Only where a result's processes disagree does it matter what each gave.
    unstable = [one[9] for one in every if UNSTABLE in one[5] and one[8] == Purpose.NIGHTLY and not one[11]]
    samples = by_key(session, MeasurementRow.id, MeasurementRow.samples, unstable)
    return {id_: _measured(attempts[id_], fingerprints, samples) for id_ in history_ids}, fingerprints


def _measured(
    rows: Sequence[Sequence[Any]],
    fingerprints: dict[str, dict[str, str]],
    samples: Mapping[int, list[list[float]]],
) -> Measured:
    attempts = [(Night._make(row[:_NIGHT_FIELDS]), row[_NIGHT_FIELDS:]) for row in rows]
    watched = [(one, more[1]) for one, more in attempts if one.purpose in _WATCHED]
    measured = Measured(
        nights_of([one for one, excluded in watched if not excluded]),
        [one._replace(value=None) for one in nights_of(one for one, excluded in watched if excluded)],
    )
    builds = {night.night: fingerprints[night.fingerprint_id].get("build") for night in measured.nights}
    sides: dict[tuple[str, int], dict[str, tuple[Night, str, Observation]]] = defaultdict(dict)
    for one, (id_, excluded, experiment, pair, side, side_build) in attempts:
        if excluded or (experiment and pair is None):
            continue  # the latter only pools a night's processes, which have rows of their own
        if not experiment and one.value is not None and one.purpose in _WATCHED and id_ not in samples:
            measured.processes.append(one)
            continue
        failure = Status(one.status) if one.failed else None
        build = side_build or fingerprints[one.fingerprint_id].get("build")
        is_rerun = (
            one.purpose == Purpose.CONFIRMATION and side != "old" and build == builds.get(one.night, "")
        )
        # A source that could not be fetched was not tried.
        is_tried = (failure or one.value is not None) and (build or failure is not Status.BUILD_FAILED)
        if is_tried and (is_rerun or one.purpose in _WATCHED):
            each = samples.get(id_) if one.valid else None
            measured.processes += (
                [one._replace(value=statistics.median(own)) for own in each] if each else [one]
            )
        if experiment:
            seen = Observation(
                one.value if one.valid else None, one.night, build, (), failure, one.quarantine or one.reason
            )
            sides[experiment, pair][side] = (one, build or "", seen)
    for both in (both for both in sides.values() if len(both) == 2):
        (old, old_build, before), (new, new_build, after) = both["old"], both["new"]
        ids = (old.result_id, new.result_id), (old.fingerprint_id, new.fingerprint_id)
        measured.pairs.append(
            BuildPair(new.night, Purpose(new.purpose), old_build, new_build, before, after, *ids)
        )
    measured.processes.sort(key=lambda one: one.night)
    return measured


def fails_beside_a_watched_point(session: Session, night: Night) -> bool:
    """Tells whether a night's result also failed at a point that is watched."""
    query = (
        select(MeasurementRow.id)
        .join(Series)
        .where(MeasurementRow.result_id == night.result_id, Series.watched)
    )
    return session.scalar(query.where(MeasurementRow.status != Status.OK.value).limit(1)) is not None

"""Reads all that was measured of some series: their nights, their attempts, and their pairs of builds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.records import WATCHED_PURPOSES, Purpose, Status
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import BuildPair, Night
from gpubench_ops.warehouse.history import nights_of, read_attempts
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series

EVIDENCE_PURPOSES = (*WATCHED_PURPOSES, Purpose.CONTROL, Purpose.CONFIRMATION, Purpose.BISECTION)
_IDS_AT_ONCE = 500


@dataclass
class Measured:
    """One history's part of an Evidence."""

    nights: list[Night]
    attempts: dict[date, list[Status | None]] = field(default_factory=lambda: defaultdict(list))
    reruns: dict[date, list[Observation]] = field(default_factory=lambda: defaultdict(list))
    pairs: list[BuildPair] = field(default_factory=list)


def read_measured(
    session: Session, history_ids: Sequence[int]
) -> tuple[dict[int, Measured], dict[str, dict[str, str]]]:
    """Returns each history's measurements, and the fingerprints that they name."""
    more = (ResultRow.experiment, ResultRow.pair, ResultRow.side, ResultRow.side_build)
    attempts = read_attempts(session, history_ids, EVIDENCE_PURPOSES, more)
    wanted = list({row[7] for rows in attempts.values() for row in rows})
    fingerprints = {
        id_: fields
        for start in range(0, len(wanted), _IDS_AT_ONCE)
        for id_, fields in session.connection().execute(
            select(FingerprintRow.id, FingerprintRow.fields).where(
                FingerprintRow.id.in_(wanted[start : start + _IDS_AT_ONCE])
            )
        )
    }
    return {id_: _measured(attempts[id_], fingerprints) for id_ in history_ids}, fingerprints


def _measured(rows: Sequence[Sequence[Any]], fingerprints: dict[str, dict[str, str]]) -> Measured:
    attempts = [Night(*row[:9]) for row in rows]
    measured = Measured(nights_of(one for one in attempts if one.purpose in WATCHED_PURPOSES))
    builds = {night.night: fingerprints[night.fingerprint_id].get("build") for night in measured.nights}
    sides: dict[tuple[str, int], dict[str, tuple[Night, str, Observation]]] = defaultdict(dict)
    for one, (experiment, pair, side, side_build) in zip(attempts, (row[9:] for row in rows), strict=True):
        if experiment and pair is None:
            continue  # it only pools a night's processes, which have rows of their own
        failure = Status(one.status) if one.failed else None
        build = side_build or fingerprints[one.fingerprint_id].get("build")
        is_rerun = (
            one.purpose == Purpose.CONFIRMATION and side != "old" and build == builds.get(one.night, "")
        )
        # A source that could not be fetched was not tried.
        is_tried = (failure or one.value is not None) and (build or failure is not Status.BUILD_FAILED)
        if is_tried and (is_rerun or one.purpose in WATCHED_PURPOSES):
            measured.attempts[one.night].append(failure)
        if experiment or is_rerun:
            reason = one.quarantine or one.reason
            seen = Observation(one.value if one.valid else None, one.night, build, (), failure, reason)
            if experiment:
                sides[experiment, pair][side] = (one, build or "", seen)
            else:
                measured.reruns[one.night].append(seen)
    for both in (both for both in sides.values() if len(both) == 2):
        (old, old_build, before), (new, new_build, after) = both["old"], both["new"]
        ids = old.result_id, new.result_id
        measured.pairs.append(
            BuildPair(new.night, Purpose(new.purpose), old_build, new_build, before, after, ids)
        )
    return measured


def fails_beside_a_watched_point(session: Session, night: Night) -> bool:
    """Tells whether a night's result also failed at a point that is watched."""
    query = (
        select(MeasurementRow.id)
        .join(Series)
        .where(MeasurementRow.result_id == night.result_id, Series.watched)
    )
    return session.scalar(query.where(MeasurementRow.status != Status.OK.value).limit(1)) is not None

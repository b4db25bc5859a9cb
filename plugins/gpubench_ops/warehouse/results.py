"""Reads whole results back."""

import gzip
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session, undefer

from gpubench_ops.errors import InputError
from gpubench_ops.records import Fingerprint, Measurement, Point, Result
from gpubench_ops.warehouse.tables.results import FingerprintRow, LogRow, MeasurementRow, ResultRow, Series


@dataclass(frozen=True)
class StoredResult:
    result: Result
    quarantined: dict[int, str]  # why a measurement, by position, is quarantined or excluded

    @property
    def valid(self) -> list[Measurement]:
        """The measurements whose values may be used."""
        numbered = enumerate(self.result.measurements)
        return [m for position, m in numbered if m.value is not None and position not in self.quarantined]


def read_results(session: Session, *conditions: ColumnElement[bool]) -> list[StoredResult]:
    """The results that meet conditions on ResultRow's columns, oldest first."""
    rows: dict[str, list[tuple[MeasurementRow, Series]]] = defaultdict(list)
    query = (
        select(MeasurementRow, Series)
        .join(Series)
        .join(ResultRow)
        .where(*conditions)
        .order_by(MeasurementRow.id)
    )
    results = (
        select(ResultRow, FingerprintRow.fields).join(FingerprintRow).options(undefer(ResultRow.document))
    )
    found = session.execute(results.where(*conditions).order_by(ResultRow.started_at, ResultRow.id)).all()
    for row, series in session.execute(query):
        rows[row.result_id].append((row, series))
    return [_assemble(row, fields, rows[row.id]) for row, fields in found]


def read_result(session: Session, result_id: str) -> StoredResult | None:
    return next(iter(read_results(session, ResultRow.id == result_id)), None)


def read_log(session: Session, result_id: str, name: str) -> str | None:
    row = session.get(LogRow, (result_id, name))
    return gzip.decompress(row.gzipped).decode(errors="replace") if row else None


def point_of(series: Series) -> Point:
    return Point.model_validate({name: getattr(series, name) for name in Point.model_fields})


def _assemble(
    row: ResultRow, fields: dict[str, Any], rows: Sequence[tuple[MeasurementRow, Series]]
) -> StoredResult:
    outcome = ("value", "status", "reason", "samples", "marks", "runs")
    measurements = [
        dict(point_of(series)) | {name: getattr(m, name) for name in outcome} for m, series in rows
    ]
    own = {name: getattr(row, name) for name in ("id", "status", "detail", "started_at", "finished_at")}
    result = Result.model_validate(
        {**row.document, **own, "fingerprint": Fingerprint.from_flat(fields), "measurements": measurements}
    )
    reasons = {position: m.quarantine or m.excluded for position, (m, _) in enumerate(rows)}
    return StoredResult(result, {position: reason for position, reason in reasons.items() if reason})


def whole_id(session: Session, start: str) -> str:
    """Returns the id of the one result whose id starts so. Six characters are the fewest."""
    matching = select(ResultRow.id).where(ResultRow.id.startswith(start, autoescape=True)).limit(2)
    found = session.scalars(matching).all() if len(start) >= 6 else []
    if len(found) != 1:
        raise InputError(f"{'several results have' if found else 'no result has'} an id like {start!r}")
    return found[0]

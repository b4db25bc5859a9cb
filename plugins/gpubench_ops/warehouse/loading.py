"""Puts results and plans into the warehouse. Loading the same one twice changes nothing."""

import gzip
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import insert, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from gpubench_ops.records import Job, Measurement, Point, Result, content_id, utc_now
from gpubench_ops.warehouse.tables.base import Base
from gpubench_ops.warehouse.tables.results import (
    FingerprintRow,
    LogRow,
    MeasurementRow,
    PlannedJob,
    ResultRow,
    Series,
)

# The gate's reason for each row that it holds back, by result id and position in the result.
Quarantine = Mapping[tuple[str, int], str]
LogReader = Callable[[Result], Mapping[str, bytes]]

_KEYS_PER_QUERY = 500


def series_identity(job: Job, point: Point | Measurement) -> dict[str, Any]:
    return {
        "host": job.host,
        "gpu": job.gpu.name,
        "environment": job.environment.name,
        "variant": job.environment.variant,
        "suite": job.suite,
        "suite_version": job.suite_version,
        "model": job.model.name,
        "test": point.test,
        "params": point.params,
        "metric": point.metric,
    }


def series_key(job: Job, point: Point | Measurement) -> str:
    return content_id(series_identity(job, point))


def logs_in(folder: Path, result: Result) -> dict[str, bytes]:
    # Only the name is used: a result file from elsewhere must not point at other files.
    paths = {run.log: folder / Path(run.log).name for run in result.runs if run.log}
    return {
        name: path.read_bytes() for name, path in paths.items() if path.is_file() and not path.is_symlink()
    }


def load_results(
    session: Session, results: Sequence[Result], quarantine: Quarantine, logs: LogReader = lambda result: {}
) -> list[Result]:
    """Returns the results that were new."""
    by_id = {result.id: result for result in results}
    known = _lookup(session, ResultRow.id, ResultRow.id, list(by_id))
    new = [result for result in by_id.values() if result.id not in known]
    series_ids = _series_ids(session, new)
    fingerprints = {content_id(flat): flat for result in new for flat in [result.fingerprint.flat()]}
    stored = _lookup(session, FingerprintRow.id, FingerprintRow.id, list(fingerprints))
    _insert(
        session,
        FingerprintRow,
        [_fingerprint_row(key, f) for key, f in fingerprints.items() if key not in stored],
    )
    _insert(session, ResultRow, [_result_row(result) for result in new])
    rows = [
        _measurement_row(result, measurement, series_ids, quarantine.get((result.id, position)))
        for result in new
        for position, measurement in enumerate(result.measurements)
    ]
    _insert(session, MeasurementRow, rows)
    for result in new:
        texts = logs(result).items()
        _insert(
            session,
            LogRow,
            [{"result_id": result.id, "name": n, "gzipped": gzip.compress(t, 6)} for n, t in texts],
        )
    return new


def load_plan(session: Session, jobs: Sequence[Job], deferred: Mapping[str, str]) -> None:
    """`deferred` gives the reason, by job id, for those that are left for another night."""
    known = _lookup(session, PlannedJob.id, PlannedJob.id, [job.id for job in jobs])
    rows = [
        {
            "id": job.id,
            "case": job.case,
            "purpose": job.purpose.value,
            "night": job.night,
            "host": job.host,
            "planned_at": utc_now(),
            "deferred": deferred.get(job.id),
            "job": job.model_dump(mode="json", exclude_defaults=True),
        }
        for job in jobs
        if job.id not in known
    ]
    _insert(session, PlannedJob, rows)


def _insert(session: Session, table: type[Base], rows: list[dict[str, Any]]) -> None:
    if rows:
        session.execute(insert(table).execution_options(render_nulls=True), rows)


def _lookup(
    session: Session, key: InstrumentedAttribute[str], value: InstrumentedAttribute[Any], keys: list[str]
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        rows = session.execute(select(key, value).where(key.in_(keys[start : start + _KEYS_PER_QUERY])))
        found |= {row[0]: row[1] for row in rows}
    return found


def _series_ids(session: Session, results: Sequence[Result]) -> dict[str, int]:
    wanted = {series_key(result.job, m): (result.job, m) for result in results for m in result.measurements}
    ids = _lookup(session, Series.key, Series.id, list(wanted))
    rows = [
        {**series_identity(job, m), "key": key, "unit": m.unit, "better": m.better, "watched": m.watched}
        for key, (job, m) in wanted.items()
        if key not in ids
    ]
    _insert(session, Series, rows)
    return ids | _lookup(session, Series.key, Series.id, [row["key"] for row in rows])


def _fingerprint_row(key: str, fields: dict[str, str]) -> dict[str, Any]:
    return {
        "id": key,
        "fields": fields,
        **{name: fields.get(name) for name in ("build", "driver", "image", "kernel")},
    }


def _result_row(result: Result) -> dict[str, Any]:
    job = result.job
    return {
        "id": result.id,
        "job_id": job.id,
        "case": job.case,
        "purpose": job.purpose.value,
        "night": job.night,
        "host": job.host,
        "gpu": job.gpu.name,
        "environment": job.environment.name,
        "variant": job.environment.variant,
        "suite": job.suite,
        "model": job.model.name,
        "status": result.status.value,
        "detail": result.detail,
        "started_at": result.started_at,
        "finished_at": result.finished_at,
        "fingerprint_id": content_id(result.fingerprint.flat()),
        "document": result.model_dump(mode="json", include={"job", "runs", "facts"}, exclude_defaults=True),
    }


def _measurement_row(
    result: Result, measurement: Measurement, series_ids: dict[str, int], quarantine: str | None
) -> dict[str, Any]:
    value, reason = measurement.value, measurement.reason
    if value is not None and not math.isfinite(value):  # the two databases disagree on NaN
        value, reason = None, f"measured as {value}"
    return {
        "result_id": result.id,
        "series_id": series_ids[series_key(result.job, measurement)],
        "night": result.job.night,
        "value": value,
        "status": measurement.status.value,
        "reason": reason,
        "samples": [[x if math.isfinite(x) else str(x) for x in process] for process in measurement.samples],
        "marks": list(measurement.marks),
        "runs": list(measurement.runs),
        "quarantine": quarantine,
    }

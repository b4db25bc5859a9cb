"""Puts results and plans into the warehouse. Loading the same one twice changes nothing."""

import gzip
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import insert, select, update
from sqlalchemy.orm import InstrumentedAttribute, Session

from gpubench_ops.records import (
    WATCHED_PURPOSES,
    Job,
    Measurement,
    Point,
    Result,
    content_id,
    utc_now,
)
from gpubench_ops.warehouse.joining import update_joins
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


def series_handle(job: Job, point: Point | Measurement) -> Hashable:
    """Tells series apart in memory, at a fraction of the key's cost."""
    place = job.host, job.gpu.name, job.environment.name, job.environment.variant
    return place, job.suite, job.suite_version, job.model.name, point.test, point.metric, repr(point.params)


def known_ids(session: Session, result_ids: Sequence[str]) -> set[str]:
    return set(_lookup(session, ResultRow.id, [ResultRow.id], result_ids))


def logs_in(folder: Path, result: Result) -> dict[str, bytes]:
    # Only the name is used: a result file from elsewhere must not point at other files.
    paths = {run.log: folder / Path(run.log).name for run in result.runs if run.log}
    return {
        name: path.read_bytes() for name, path in paths.items() if path.is_file() and not path.is_symlink()
    }


def load_results(
    session: Session,
    results: Sequence[Result],
    quarantine: Quarantine,
    logs: LogReader = lambda result: {},
    series_ids: dict[Hashable, int] | None = None,
) -> list[Result]:
    """Returns the results that were new.

    A bulk load passes the same `series_ids` with each batch, so that a series is looked up only once. After a
    rollback it must start with an empty one.
    """
    series_ids = {} if series_ids is None else series_ids
    by_id = {result.id: result for result in results}
    known = known_ids(session, list(by_id))
    new = [result for result in by_id.values() if result.id not in known]
    handles = [[(r.job.purpose, series_handle(r.job, m)) for m in r.measurements] for r in new]
    series_changed = _find_series(session, new, handles, series_ids)
    fingerprint_ids = _fingerprint_ids(session, new)
    _insert(session, ResultRow, list(map(_result_row, new, fingerprint_ids)))
    rows = [
        _measurement_row(result, m, series_ids[own[position]], quarantine.get((result.id, position)))
        for result, own in zip(new, handles, strict=True)
        for position, m in enumerate(result.measurements)
    ]
    _insert(session, MeasurementRow, rows)
    for result in new:
        texts = logs(result).items()
        zipped = [{"result_id": result.id, "name": n, "gzipped": gzip.compress(t, 6)} for n, t in texts]
        _insert(session, LogRow, zipped)
    if series_changed:
        update_joins(session, {result.job.model.name for result in new})
    return new


def load_plan(session: Session, jobs: Sequence[Job], deferred: Mapping[str, str]) -> None:
    """`deferred` gives the reason, by job id, for those that are left for another night."""
    known = _lookup(session, PlannedJob.id, [PlannedJob.id], [job.id for job in jobs])
    rows = [
        {
            "id": job.id,
            "case_key": job.case,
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
    """Past the ORM, which would double an import's time. So rows are keyed by column, not by attribute."""
    if rows:
        session.connection().execute(insert(table), rows)


def _lookup(
    session: Session,
    key: InstrumentedAttribute[str],
    columns: Sequence[InstrumentedAttribute[Any]],
    keys: Sequence[str],
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        query = select(key, *columns).where(key.in_(keys[start : start + _KEYS_PER_QUERY]))
        found |= {row[0]: row for row in session.execute(query)}
    return found


def _find_series(
    session: Session,
    results: Sequence[Result],
    handles: Sequence[Sequence[Hashable]],
    ids: dict[Hashable, int],
) -> bool:
    """Fills in `ids`, adding new series. Says whether any is new, or newly nightly or imported."""
    examples: dict[Hashable, tuple[Job, Measurement]] = {}
    for result, own in zip(results, handles, strict=True):
        for handle, measurement in zip(own, result.measurements, strict=True):
            if handle not in ids:
                examples.setdefault(handle, (result.job, measurement))
    keys = {handle: series_key(*example) for handle, example in examples.items()}
    columns = [Series.id, Series.nightly, Series.imported]
    stored = _lookup(session, Series.key, columns, list(keys.values()))
    missing = {keys[handle]: example for handle, example in examples.items() if keys[handle] not in stored}
    rows = [
        {**series_identity(job, m), "key": key, "unit": m.unit, "better": m.better, "watched": m.watched}
        for key, (job, m) in missing.items()
    ]
    _insert(session, Series, rows)
    stored |= _lookup(session, Series.key, columns, list(missing))
    flags = [
        {"id": stored[keys[handle]].id, job.purpose.value: True}
        for handle, (job, _) in examples.items()
        if job.purpose in WATCHED_PURPOSES and not getattr(stored[keys[handle]], job.purpose.value)
    ]
    if flags:
        session.execute(update(Series), flags)
    ids |= {handle: stored[key].id for handle, key in keys.items()}
    return bool(missing or flags)


def _fingerprint_ids(session: Session, results: Sequence[Result]) -> list[str]:
    """Each result's, after adding those that are new."""
    ids: dict[str, str] = {}
    fields: dict[str, dict[str, str]] = {}
    spellings = [result.fingerprint.model_dump_json(exclude_none=True) for result in results]
    for spelling, result in dict(zip(spellings, results, strict=True)).items():
        flat = result.fingerprint.flat()
        ids[spelling] = content_id(flat)
        fields[ids[spelling]] = flat
    stored = _lookup(session, FingerprintRow.id, [FingerprintRow.id], list(fields))
    _insert(session, FingerprintRow, [_fingerprint_row(k, f) for k, f in fields.items() if k not in stored])
    return [ids[spelling] for spelling in spellings]


def _fingerprint_row(key: str, fields: dict[str, str]) -> dict[str, Any]:
    return {
        "id": key,
        "fields": fields,
        **{name: fields.get(name) for name in ("build", "driver", "image", "kernel")},
    }


def _result_row(result: Result, fingerprint_id: str) -> dict[str, Any]:
    job = result.job
    return {
        "id": result.id,
        "job_id": job.id,
        "case_key": job.case,
        "purpose": job.purpose.value,
        "night": job.night,
        "host": job.host,
        "gpu": job.gpu.name,
        "environment": job.environment.name,
        "variant": job.environment.variant,
        "suite": job.name,  # the released views show a build or a command in this column
        "model": job.model.name,
        "status": result.status.value,
        "detail": result.detail,
        "cut_short": result.cut_short,
        "started_at": result.started_at,
        "finished_at": result.finished_at,
        "fingerprint_id": fingerprint_id,
        "document": result.model_dump(mode="json", include={"job", "runs", "facts"}, exclude_defaults=True),
    }


def _measurement_row(
    result: Result, measurement: Measurement, series_id: int, quarantine: str | None
) -> dict[str, Any]:
    value, reason = measurement.value, measurement.reason
    if value is not None and not math.isfinite(value):  # the two databases disagree on NaN
        value, reason = None, f"measured as {value}"
    return {
        "result_id": result.id,
        "series_id": series_id,
        "night": result.job.night,
        "value": value,
        "status": measurement.status.value,
        "reason": reason,
        "samples": [[x if math.isfinite(x) else str(x) for x in process] for process in measurement.samples],
        "marks": list(measurement.marks),
        "runs": list(measurement.runs),
        "quarantine": quarantine,
    }

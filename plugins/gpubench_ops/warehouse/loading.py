"""Puts results and plans into the warehouse. Loading the same one twice changes nothing."""

import gzip
import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from datetime import date, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import func, insert, select
from sqlalchemy.orm import Session

from gpubench_ops.records import (
    Job,
    Measurement,
    Point,
    Purpose,
    Result,
    content_id,
    utc_now,
)
from gpubench_ops.records.units import UNKNOWN_UNIT, conversion_factor
from gpubench_ops.runner.normalising import normalised
from gpubench_ops.runner.registry import all_metrics
from gpubench_ops.warehouse.joining import update_joins
from gpubench_ops.warehouse.lookup import by_key
from gpubench_ops.warehouse.tables.base import Base
from gpubench_ops.warehouse.tables.results import (
    FingerprintRow,
    LogRow,
    MeasurementRow,
    PlannedJob,
    ResultRow,
    Series,
)

log = logging.getLogger(__name__)

# The gate's reason for each row that it holds back, by result id and position in the result.
Quarantine = Mapping[tuple[str, int], str]
LogReader = Callable[[Result], Mapping[str, bytes]]

_insert_into = cache(insert)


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
    return set(by_key(session, ResultRow.id, ResultRow.id, result_ids))


def logs_in(folder: Path, result: Result) -> dict[str, bytes]:
    # Only the name is used: a result file from elsewhere must not point at other files.
    paths = {run.log: folder / Path(run.log).name for run in result.runs if run.log}
    return {
        name: path.read_bytes() for name, path in paths.items() if path.is_file() and not path.is_symlink()
    }


def load_results(
    session: Session, results: Sequence[Result], quarantine: Quarantine, logs: LogReader = lambda result: {}
) -> list[Result]:
    """Stores the results that the warehouse lacks, and returns those."""
    by_id = {result.id: result for result in results}
    known = known_ids(session, list(by_id))
    new = [result for result in by_id.values() if result.id not in known]
    placed, changed_models = _place_in_series(session, new)
    fingerprint_ids = _fingerprint_ids(session, new)
    _insert(session, ResultRow, list(map(_result_row, new, fingerprint_ids)))
    rows = [
        _measurement_row(p.result, p.measurement, series, quarantine.get((p.result.id, p.position)))
        for p, series in placed
    ]
    _insert(session, MeasurementRow, rows)
    if changed_models:
        update_joins(session, changed_models)
    for result in new:
        texts = logs(result).items()
        zipped = [{"result_id": result.id, "name": n, "gzipped": gzip.compress(t, 6)} for n, t in texts]
        _insert(session, LogRow, zipped)
    return new


def load_plan(session: Session, jobs: Sequence[Job], deferred: Mapping[str, str]) -> None:
    """`deferred` gives the reason, by job id, for those that are left for another night."""
    known = by_key(session, PlannedJob.id, PlannedJob.id, [job.id for job in jobs])
    rows = [
        {
            "id": job.id,
            "case_key": job.case,
            "purpose": job.purpose.value,
            "night": job.night,
            "host": job.host,
            "planned_at": utc_now(),
            "deferred": deferred.get(job.id),
            "job": job.model_dump(mode="json"),
        }
        for job in jobs
        if job.id not in known
    ]
    _insert(session, PlannedJob, rows)


def _insert(session: Session, table: type[Base], rows: list[dict[str, Any]]) -> None:
    """Past the ORM, which would double an import's time. So rows are keyed by column, not by attribute."""
    if rows:
        session.connection().execute(_insert_into(table), rows)


class _Entry(NamedTuple):
    result: Result
    position: int
    measurement: Measurement

    @property
    def recency(self) -> tuple[bool, date, datetime]:
        """Orders the entries by their right to describe a series: a night's first, then the latest."""
        return self.result.job.purpose is Purpose.NIGHTLY, self.result.job.night, self.result.started_at


def _place_in_series(
    session: Session, results: Sequence[Result]
) -> tuple[list[tuple[_Entry, Series]], set[str]]:
    """Returns each measurement with its series, and the models whose series it added or updated."""
    entries = [_Entry(r, n, normalised(m)) for r in results for n, m in enumerate(r.measurements)]
    kinds: list[Hashable] = [(r.job.purpose, series_handle(r.job, m), m.unit) for r, _, m in entries]
    newest: dict[Hashable, _Entry] = {}
    for kind, entry in zip(kinds, entries, strict=True):
        if kind not in newest or entry.recency >= newest[kind].recency:
            newest[kind] = entry
    keys = [series_key(entry.result.job, entry.measurement) for entry in newest.values()]
    stored = by_key(session, Series.key, Series, keys)
    with session.no_autoflush:
        units = cache(partial(_stored_units, session))
        series = {kind: _series_of(session, entry, stored, units) for kind, entry in newest.items()}
        for kind, entry in sorted(newest.items(), key=lambda item: item[1].recency):
            _describe(session, series[kind], entry)
    if changed := {one.model for one in series.values() if one.id is None or session.is_modified(one)}:
        session.flush()
    return [(entry, series[kind]) for kind, entry in zip(kinds, entries, strict=True)], changed


def _stored_units(session: Session, metric: str) -> list[str]:
    """Returns the units that a metric's series are in, the oldest first."""
    query = select(Series.unit).filter_by(metric=metric).group_by(Series.unit).order_by(func.min(Series.id))
    return list(session.scalars(query))


def _series_of(
    session: Session, entry: _Entry, stored: dict[str, Series], units: Callable[[str], list[str]]
) -> Series:
    """Finds or adds a measurement's series, which is always in a unit that the measurement converts to."""
    job, measurement = entry.result.job, entry.measurement
    key, metric = series_key(job, measurement), all_metrics().get(measurement.metric)
    series = stored.get(key)
    if series and metric and series.unit == UNKNOWN_UNIT:  # imported before a suite declared the metric
        series.unit = metric.unit
    if series and conversion_factor(measurement.unit, series.unit) is None:
        # A parameter keeps it apart, where every label and export shows it.
        measurement = measurement.replace(params={**measurement.params, "measured_in": measurement.unit})
        key = series_key(job, measurement)
        apart = stored.get(key) or session.scalar(select(Series).filter_by(key=key))
        if apart is None:
            cause = f"{measurement.unit!r} does not convert to {series.unit!r}, so it starts another series"
            log.warning("%r: %s", f"{job.label} / {measurement.test} / {measurement.metric}", cause)
        series = apart
    if series is None:
        # A metric's series share a unit where they can, so that they can be joined and compared.
        used = units(measurement.metric)
        used.append(measurement.unit)
        unit = measurement.unit if metric else next(u for u in used if conversion_factor(measurement.unit, u))
        series = stored[key] = Series(**series_identity(job, measurement), key=key, unit=unit)
        session.add(series)
    return series


def _describe(session: Session, series: Series, entry: _Entry) -> None:
    """Notes the entry's purpose on its series, and takes its direction and `watched` unless they are out of date."""
    job, measurement = entry.result.job, entry.measurement
    series.nightly = bool(series.nightly) or job.purpose is Purpose.NIGHTLY
    series.imported = bool(series.imported) or job.purpose is Purpose.IMPORTED
    if (series.better, series.watched) == (measurement.better, measurement.watched):
        return
    if series.id is not None:
        last_night = session.scalar(select(func.max(MeasurementRow.night)).filter_by(series_id=series.id))
        if (series.nightly and job.purpose is not Purpose.NIGHTLY) or job.night < (last_night or job.night):
            return
    series.better, series.watched = measurement.better, measurement.watched


def _fingerprint_ids(session: Session, results: Sequence[Result]) -> list[str]:
    """Each result's, after adding those that are new."""
    ids: dict[str, str] = {}
    fields: dict[str, dict[str, str]] = {}
    spellings = [result.fingerprint.model_dump_json(exclude_none=True) for result in results]
    for spelling, result in dict(zip(spellings, results, strict=True)).items():
        flat = result.fingerprint.flat()
        ids[spelling] = content_id(flat)
        fields[ids[spelling]] = flat
    stored = by_key(session, FingerprintRow.id, FingerprintRow.id, list(fields))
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
        "experiment": job.position and job.position.experiment,
        "pair": job.position and job.position.pair,
        "side": job.position and job.position.side,
        "side_build": job.position and job.position.build,
        "document": {
            # Whole, so that it means the same after a default has changed.
            "job": job.model_dump(mode="json"),
            # Here every default is "unknown" or "none", so leaving it out loses nothing.
            **result.model_dump(mode="json", include={"runs", "facts"}, exclude_defaults=True),
        },
    }


def _measurement_row(
    result: Result, given: Measurement, series: Series, quarantine: str | None
) -> dict[str, Any]:
    measurement = given.in_unit(series.unit)
    assert measurement, "its series was chosen by its unit"
    value, reason = measurement.value, measurement.reason
    if value is not None and (number := measurement.non_finite):  # the two databases disagree on NaN
        value, reason = None, f"measured as {number}"
    return {
        "result_id": result.id,
        "series_id": series.id,
        "night": result.job.night,
        "value": value,
        "status": measurement.status.value,
        "reason": reason,
        "samples": [[x if math.isfinite(x) else str(x) for x in process] for process in measurement.samples],
        "marks": list(measurement.marks),
        "runs": list(measurement.runs),
        "quarantine": quarantine,
    }

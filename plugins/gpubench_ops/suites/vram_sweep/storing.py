"""Stores memory formulas, and reads them back. A version lasts until a night's fit drifts from its first one."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.records import Purpose, Result
from gpubench_ops.suites.vram_sweep.assessment import Assessment, BatchSweepFacts
from gpubench_ops.suites.vram_sweep.tables import VramFormulaRow
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult, read_result
from gpubench_ops.warehouse.tables.results import ResultRow

_ATTEMPTS_CONSIDERED = 7  # bounds the query; a sweep that failed this often in a row is not shown


def store(warehouse: Warehouse, stored: StoredResult, folder: Path) -> None:
    """Gives a nightly sweep's formula a version, if the quality gate held nothing of the sweep back."""
    assessment = BatchSweepFacts.of(stored.result).assessment
    job = stored.result.job
    is_first = job.position is None or job.position.pair == 0  # of a night's pairs with its control
    if assessment and job.purpose is Purpose.NIGHTLY and is_first and not stored.quarantined:
        with warehouse.writing() as session:
            _store_formula(session, stored.result, assessment)


class Versioned(NamedTuple):
    assessment: Assessment
    version: int | None  # None for a fit that is not part of the history


def versioned(session: Session, result: Result, assessment: Assessment) -> Versioned:
    """Returns a fit as it was stored. One that was not, such as a manual run's, is compared with the current
    version.
    """
    same_job = select(VramFormulaRow).join(ResultRow).where(ResultRow.job_id == result.job.id)
    if row := session.get(VramFormulaRow, result.id) or (result.job.position and session.scalar(same_job)):
        return Versioned(Assessment.model_validate(row.assessment), row.version)
    return Versioned(_compared(assessment, _current(session, result)), None)


def _store_formula(session: Session, result: Result, assessment: Assessment) -> None:
    """Stores a fit once, under a new version if it drifted from the current one."""
    formula = assessment.formula
    if formula is None or session.get(VramFormulaRow, result.id) is not None:
        return
    current = _current(session, result)
    assessment = _compared(assessment, current)
    drift = assessment.drift
    session.add(
        VramFormulaRow(
            result_id=result.id,
            case=result.job.case,
            night=result.job.night,
            version=current.version + drift.significant if current and drift else 1,
            shape=formula.shape,
            formula=formula.text,
            intercept_mib=formula.intercept.value,
            slope_mib=formula.slope.value,
            held_out_pct=formula.held_out_pct,
            drift_pct=drift.change_pct if drift else None,
            assessment=assessment.model_dump(mode="json"),
        )
    )


def _current(session: Session, result: Result) -> VramFormulaRow | None:
    """Returns the first fit of the latest version. Comparing with last night's would let a slow creep through."""
    own = select(VramFormulaRow).join(ResultRow).where(VramFormulaRow.case == result.job.case)
    return session.scalar(own.order_by(VramFormulaRow.version.desc(), ResultRow.started_at).limit(1))


def _compared(assessment: Assessment, current: VramFormulaRow | None) -> Assessment:
    return assessment.compared_with(
        Assessment.model_validate(current.assessment).formula if current else None
    )


@dataclass(frozen=True)
class BatchSweep:
    stored: StoredResult
    assessment: Assessment
    version: int | None
    versions: list[VramFormulaRow]  # the first fit of each, newest first


def latest_batch_sweep_ids(session: Session) -> list[str]:
    """Returns the result id of each workload's latest finished sweep."""
    row = ResultRow
    age = func.row_number().over(partition_by=row.case, order_by=row.started_at.desc()).label("age")
    swept = (row.suite == "vram_sweep", row.purpose.in_([Purpose.NIGHTLY.value, Purpose.MANUAL.value]))
    ranked = select(row.id, age).where(*swept).subquery()
    recent = select(ranked.c.id).where(ranked.c.age <= _ATTEMPTS_CONSIDERED)
    latest: dict[str, str] = {}
    query = select(row.case, row.id, row.document).where(row.id.in_(recent)).order_by(row.started_at.desc())
    for case, result_id, document in session.execute(query):
        if case not in latest and BatchSweepFacts.model_validate(document.get("facts", {})).assessment:
            latest[case] = result_id
    return list(latest.values())


def read_batch_sweep(session: Session, result_id: str) -> BatchSweep:
    stored = read_result(session, result_id)
    assert stored
    result = stored.result
    measured = BatchSweepFacts.of(result).assessment
    assert measured
    assessment, version = versioned(session, result, measured)
    fits = select(VramFormulaRow).filter_by(case=result.job.case).order_by(VramFormulaRow.night.desc())
    firsts = {fit.version: fit for fit in session.scalars(fits)}
    return BatchSweep(stored, assessment, version, list(firsts.values()))

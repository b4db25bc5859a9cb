"""The latest batch sweep of each workload, with its formula's versions."""

from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.records import Purpose
from gpubench_ops.suites.vram_sweep.assessment import Assessment, SweepFacts
from gpubench_ops.suites.vram_sweep.formula_versions import versioned
from gpubench_ops.suites.vram_sweep.tables import VramFormulaRow
from gpubench_ops.warehouse.results import StoredResult, read_result
from gpubench_ops.warehouse.tables.results import ResultRow

_ATTEMPTS_CONSIDERED = 7  # bounds the query; a sweep that failed this often in a row is not shown


@dataclass(frozen=True)
class BatchSweep:
    stored: StoredResult
    assessment: Assessment
    version: int | None
    versions: list[VramFormulaRow]  # the first fit of each, newest first


def latest_batch_sweep_ids(session: Session) -> list[str]:
    row = ResultRow
    age = func.row_number().over(partition_by=row.case, order_by=row.started_at.desc()).label("age")
    swept = (row.suite == "vram_sweep", row.purpose.in_([Purpose.NIGHTLY.value, Purpose.MANUAL.value]))
    ranked = select(row.id, age).where(*swept).subquery()
    recent = select(ranked.c.id).where(ranked.c.age <= _ATTEMPTS_CONSIDERED)
    latest: dict[str, str] = {}
    query = select(row.case, row.id, row.document).where(row.id.in_(recent)).order_by(row.started_at.desc())
    for case, result_id, document in session.execute(query):
        if case not in latest and SweepFacts.model_validate(document.get("facts", {})).assessment:
            latest[case] = result_id
    return list(latest.values())


def read_batch_sweep(session: Session, result_id: str) -> BatchSweep:
    stored = read_result(session, result_id)
    assert stored
    result = stored.result
    measured = SweepFacts.of(result).assessment
    assert measured
    assessment, version = versioned(session, result, measured)
    fits = select(VramFormulaRow).filter_by(case=result.job.case).order_by(VramFormulaRow.night.desc())
    firsts = {fit.version: fit for fit in session.scalars(fits)}
    return BatchSweep(stored, assessment, version, list(firsts.values()))

"""Stores memory formulas. A version lasts until a night's fit drifts from its first one."""

from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.records import Result
from gpubench_ops.suites.vram_sweep.assessment import Assessment
from gpubench_ops.suites.vram_sweep.tables import VramFormulaRow
from gpubench_ops.warehouse.tables.results import ResultRow


class Versioned(NamedTuple):
    assessment: Assessment
    version: int | None  # None for a fit that is not part of the history


def versioned(session: Session, result: Result, assessment: Assessment) -> Versioned:
    """Returns a fit as it was stored. One that was not, such as a manual run's, is compared with the current
    version.
    """
    if row := session.get(VramFormulaRow, result.id):
        return Versioned(Assessment.model_validate(row.assessment), row.version)
    return Versioned(_compared(assessment, _current(session, result)), None)


def store_formula(session: Session, result: Result, assessment: Assessment) -> None:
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

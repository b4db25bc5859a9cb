"""The llama.cpp memory sweeps that calibrate predictions."""

from collections import defaultdict

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.llama.memory.sweep import SUITE_NAME, Sweep, read_sweep
from gpubench_ops.records import Purpose, Status
from gpubench_ops.warehouse.results import read_result
from gpubench_ops.warehouse.tables.results import ResultRow

# The other purposes measure a few points, or an older build.
_PURPOSES = (Purpose.NIGHTLY.value, Purpose.MANUAL.value)
_ATTEMPTS_CONSIDERED = 7  # bounds the query; a sweep that failed this often in a row calibrates nothing


def latest_sweeps(session: Session) -> list[Sweep]:
    """Returns the newest whole sweep of each model, environment and GPU, or else the newest partial one."""
    newest_first = (ResultRow.night.desc(), ResultRow.started_at.desc())
    age = func.row_number().over(partition_by=ResultRow.case, order_by=newest_first).label("age")
    attempts = (
        select(ResultRow.id, ResultRow.case.label("case_key"), ResultRow.status, age)
        .where(ResultRow.suite == SUITE_NAME, ResultRow.purpose.in_(_PURPOSES))
        .subquery()
    )
    query = select(attempts.c.case_key, attempts.c.id).where(attempts.c.age <= _ATTEMPTS_CONSIDERED)
    candidates: dict[str, list[str]] = defaultdict(list)
    for case, result_id in session.execute(
        query.order_by(attempts.c.status != Status.OK.value, attempts.c.age)
    ):
        candidates[case].append(result_id)
    found = (next(filter(None, (_sweep(session, i) for i in ids)), None) for ids in candidates.values())
    return sorted(filter(None, found), key=lambda sweep: (sweep.model, sweep.label))


def _sweep(session: Session, result_id: str) -> Sweep | None:
    stored = read_result(session, result_id)
    # The nightly point between sweeps is a part of its own, and too little to calibrate on.
    return read_sweep(stored.result, stored.held_back) if stored and not stored.result.job.part else None

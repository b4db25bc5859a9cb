"""The llama.cpp memory sweeps that calibrate predictions."""

from collections import defaultdict
from dataclasses import replace

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.llama.memory.sweep import SERVER_SUITE_NAME, SUITE_NAME, Sweep, failed_runs, read_sweep
from gpubench_ops.llama.memory_sizes import RunShape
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
        .where(ResultRow.suite.in_((SUITE_NAME, SERVER_SUITE_NAME)), ResultRow.purpose.in_(_PURPOSES))
        .subquery()
    )
    query = select(attempts.c.case_key, attempts.c.id, attempts.c.age).where(
        attempts.c.age <= _ATTEMPTS_CONSIDERED
    )
    found: dict[str, Sweep] = {}
    rows = session.execute(query.order_by(attempts.c.status != Status.OK.value, attempts.c.age))
    # A case's latest attempt may have run out of memory before it had any peak to calibrate with.
    failed: dict[tuple[str, ...], tuple[RunShape, ...]] = defaultdict(tuple)
    for case, result_id, attempt_age in rows.all():
        stored = read_result(session, result_id) if case not in found or attempt_age == 1 else None
        # The nightly point between sweeps is a part of its own, and too little to calibrate on.
        if stored is None or (job := stored.result.job).part:
            continue
        if case not in found and (sweep := read_sweep(stored.result, stored.quarantined)):
            found[case] = sweep
        elif attempt_age == 1:
            place = job.host, job.gpu.name, job.environment.label
            failed[*place, job.model.name] += failed_runs(stored.result, stored.quarantined)
    sweeps = (replace(s, out_of_memory=s.out_of_memory + failed[*s.place, s.model]) for s in found.values())
    return sorted(sweeps, key=lambda sweep: (sweep.model, sweep.calibration.first.server, sweep.label))

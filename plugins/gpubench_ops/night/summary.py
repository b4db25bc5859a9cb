"""What came of a plan, and its Markdown report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import and_, or_

from gpubench_ops.alerts.budgets import BudgetCheck, check_budgets
from gpubench_ops.discovery import suite_module
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.night.planning import Plan
from gpubench_ops.night.report_head import DETAILS, NOT_ANALYSED, overview_section, problems_section
from gpubench_ops.night.running import fails_the_run, final_results
from gpubench_ops.night.spool import load_spool
from gpubench_ops.quality import gate
from gpubench_ops.records import Job, Purpose, Result, Status, Task, utc_now
from gpubench_ops.records.job import HOST_COMMANDS
from gpubench_ops.records.metric import GPU_VRAM_MIB
from gpubench_ops.reports.markdown import cell, points_of, points_table, table, text
from gpubench_ops.runner.llama_runs import PresetFacts
from gpubench_ops.runner.suite import NIGHTLY_POINT
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult, read_results
from gpubench_ops.warehouse.tables.results import ResultRow


@dataclass(frozen=True)
class Summary:
    plan: Plan
    results: list[StoredResult]
    missing: list[Job]
    report: Path
    budgets: BudgetCheck

    @property
    def failures(self) -> list[Result]:
        return [
            result
            for result in final_results([stored.result for stored in self.results])
            if fails_the_run(result)
        ]

    @property
    def red(self) -> bool:
        return bool(self.failures or self.missing)

    @property
    def incomplete(self) -> bool:
        """Whether something that was asked for by name did not run. A night's jobs may wait for another night."""
        results = final_results([stored.result for stored in self.results])
        deferred = self.plan.purpose is not Purpose.NIGHTLY and any(
            r.status is Status.DEFERRED for r in results
        )
        return deferred or bool(self.plan.empty_suites)


def store_and_summarise(plan: Plan, warehouse: Warehouse, commands_run: Sequence[Result] = ()) -> Summary:
    """Loads the spool, and writes the report of a plan's results."""
    load_spool(warehouse)
    row = ResultRow
    planned = row.job_id.in_([job.id for job in (*plan.builds, *plan.jobs)])
    # Another process may have loaded them, so the run's own commands are told by their time.
    commands = and_(row.suite.in_(HOST_COMMANDS), row.night == plan.night, row.purpose == plan.purpose.value)
    meanwhile = and_(
        row.host == plan.host, row.started_at >= plan.started, or_(commands, row.suite == Task.GPU_CHECK)
    )
    with warehouse.reading() as session:
        results = read_results(
            session, or_(planned, meanwhile, row.id.in_([result.id for result in commands_run]))
        )
        controls = read_results(
            session,
            row.job_id.in_([job.control_id for job in plan.jobs if job.control]),
            row.status != Status.OK.value,
        )
    # A night's processes have a result each, and one that pools them.
    pooled = {
        s.result.job.id for s in results if s.result.job.position and s.result.job.position.pair is None
    }
    results = [
        s
        for s in results
        if not (
            s.result.job.id in pooled and s.result.job.position and s.result.job.position.pair is not None
        )
    ]
    plan = plan.replace(notes=(*plan.notes, *_without_control(controls)))
    folder = state_folder("reports", f"{plan.night}-{plan.host}-{utc_now():%H%M%S}")
    return _summarise(plan, results, warehouse, folder)


def _without_control(failed: Sequence[StoredResult]) -> list[str]:
    latest = {stored.result.job.label: stored.result for stored in failed if stored.result.status.is_failure}
    return [
        f"A run of the control of {label} failed ({result.detail}). "
        "Where none gave a value, history alone judges tonight."
        for label, result in latest.items()
    ]


def as_if_stored(results: Sequence[Result]) -> list[StoredResult]:
    """Returns the results with what the quality gate would hold back of them."""
    quarantined = gate.quarantine(results)
    return [
        StoredResult(
            result, {position: why for (id_, position), why in quarantined.items() if id_ == result.id}
        )
        for result in results
    ]


def summarise_files(plan: Plan, results: Sequence[Result], folder: Path) -> Summary:
    """Writes the report of a run that has no warehouse."""
    return _summarise(plan, as_if_stored(results), None, folder)


def _summarise(plan: Plan, results: list[StoredResult], warehouse: Warehouse | None, folder: Path) -> Summary:
    missing = gate.missing(plan.jobs, [stored.result for stored in results])
    parts = [f"# {text(plan.host)}, {plan.night}"]
    if plan.jobs and all(job.environment.backend == "cpu" for job in plan.jobs):
        parts.append("No GPU was used: these are CPU numbers.")
    parts += map(text, [*plan.notes, *_flags_not_passed(results)])
    parts += [NOT_ANALYSED] * bool(warehouse and plan.purpose is Purpose.NIGHTLY)
    budgets = check_budgets([stored for stored in results if stored.result.job.suite], plan.budgets)
    parts += [_budgets_section(budgets), problems_section(plan, results, missing), overview_section(results)]
    if details := list(_sections(results, warehouse, folder)):
        parts += [DETAILS, *details]
    write_atomically(folder / "report.md", "\n\n".join(filter(None, parts)) + "\n")
    return Summary(plan, results, missing, folder / "report.md", budgets)


def _budgets_section(budgets: BudgetCheck) -> str:
    lists = {"Budgets missed": budgets.missed, "Budgets that could not be checked": budgets.unchecked}
    return "\n\n".join(
        "\n".join([f"## {title}", "", *(f"- {text(line)}" for line in lines)])
        for title, lines in lists.items()
        if lines
    )


def _flags_not_passed(results: Sequence[StoredResult]) -> list[str]:
    names = {(s.result.job.suite, name) for s in results for name in PresetFacts.of(s.result).not_passed}
    return [
        f"The program that {suite} runs has no flag for {name}, so it ran without."
        for suite, name in sorted(names)
    ]


def _sections(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> Iterator[str]:
    """Yields each suite's part of the report, and then the nightly points."""
    # A job that gave no number at all is listed once, among the problems.
    measured = [s for s in results if s.result.job.suite and (s.result.status is Status.OK or _has_values(s))]
    by_gpu = [row for stored in measured for row in _memory_by_gpu(stored)]
    measured = list(map(_without_memory_by_gpu, measured))
    whole = [stored for stored in measured if stored.result.job.part != NIGHTLY_POINT]
    for suite in sorted({stored.result.job.suite for stored in whole}):
        own = [stored for stored in whole if stored.result.job.suite == suite]
        module = suite_module(suite, "report")
        yield module.report(own, warehouse, folder) if module else f"## {text(suite)}\n\n{points_table(own)}"
    if nightly := [stored for stored in measured if stored.result.job.part == NIGHTLY_POINT]:
        yield f"## Nightly points between full runs\n\n{points_table(nightly)}"
    if by_gpu:
        yield f"## Peak VRAM on each GPU\n\n{table(['job', 'test', 'MiB'], by_gpu)}"


def _memory_by_gpu(stored: StoredResult) -> list[tuple[str, str, str]]:
    points = (point for point in points_of(stored) if point.metric == GPU_VRAM_MIB.name)
    return [(stored.result.job.label, point.label, cell(stored, point)) for point in points]


def _without_memory_by_gpu(stored: StoredResult) -> StoredResult:
    """They come last in a result, so the other measurements keep their positions."""
    own = [one for one in stored.result.measurements if one.metric != GPU_VRAM_MIB.name]
    return StoredResult(stored.result.replace(measurements=own), stored.quarantined)


def _has_values(stored: StoredResult) -> bool:
    return any(measurement.value is not None for measurement in stored.result.measurements)

"""Peak memory at a range of batch sizes, the formula through them, and a run of the batch that it advises."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Self

import psutil
from pydantic import Field, model_validator

from gpubench_ops.host.gpus.device import MIB, if_readable
from gpubench_ops.records import (
    NO_GPU,
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    Environment,
    Job,
    Model,
    Point,
    Status,
)
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.forked import ALLOCATED_MIB, runs_torch
from gpubench_ops.runner.measured_process import MeasuredProcess, marked, measurement_of, repeated
from gpubench_ops.runner.suite import Case, Needs, Suite, SuiteSettings
from gpubench_ops.runner.user_commands import UserProject
from gpubench_ops.suites.vram_sweep.points import (
    BUDGET,
    DECLARED,
    DERIVED_METRICS,
    HEADLINES,
    VERIFICATION,
    derived_measurement,
    derived_points,
)
from gpubench_ops.suites.vram_sweep.runs import Mib, SweepWorkload, batch_runner

DEFAULT_BUDGET_MIB = 14_400.0  # a 16 GB card, less 10%
SWEEP = "sweep"

RESERVED_MIB = ALLOCATED_MIB.replace(name="reserved_mib")


class VramSweepSettings(SuiteSettings):
    repeats: int = Field(1, ge=1, le=100)  # allocators give the same answer every time
    timeout_s: float = Field(600, gt=0)
    workloads: dict[str, SweepWorkload] = {"mamba2": SweepWorkload()}
    budgets_mib: tuple[Mib, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, workload in self.workloads.items():
            if workload.observe_s and workload.observe_s >= self.timeout_s:
                raise ValueError(f"{name}: observe_s must be shorter than timeout_s ({self.timeout_s:g})")
        return self

    @property
    def budgets(self) -> list[float]:
        return sorted(set(self.budgets_mib)) or [DEFAULT_BUDGET_MIB]


class VramSweep(Suite[VramSweepSettings]):
    settings_type = VramSweepSettings
    needs = Needs(torch=True)
    runs_projects = True
    metrics = (PEAK_VRAM_MIB, PEAK_RAM_MIB, ALLOCATED_MIB, RESERVED_MIB, *DERIVED_METRICS)
    headlines = HEADLINES
    every_days = 7  # a sweep takes long, and its result seldom changes

    def projects(self, settings: VramSweepSettings) -> Mapping[str, UserProject]:
        return settings.workloads

    def needs_for(self, settings: VramSweepSettings, model: Model) -> Needs:
        return Needs(torch=settings.workloads[model.name].command is None)

    def nightly_point(self, points: Sequence[Point]) -> Point:
        """Returns the middle batch: the largest may not fit, and the smallest says little per sample."""
        peaks = [point for point in points if point.test == SWEEP and point.watched]
        return peaks[(len(peaks) - 1) // 2]

    def plan(
        self, settings: VramSweepSettings, environment: Environment, models: Sequence[Model]
    ) -> list[Case]:
        cases = []
        for name, workload in settings.workloads.items():
            metrics = [memory_metric(environment)]
            if workload.command is None:
                if not runs_torch(environment, settings):
                    continue
                metrics += [] if environment.backend == NO_GPU else [ALLOCATED_MIB, RESERVED_MIB]
            batches = sorted(set(workload.batch_sizes))
            points = [metric.at(SWEEP, batch_size=batch) for batch in batches for metric in metrics]
            points += derived_points(environment, settings.budgets, workload.declared_mib)
            if environment.backend == NO_GPU and not settings.budgets_mib:
                points = [point for point in points if point.test != VERIFICATION]
            cases.append(Case(Model(name=name), points))
        return cases

    def measure(self, job: Job, settings: VramSweepSettings, bench: Bench) -> None:
        workload = settings.workloads[job.model.name]
        swept = [point for point in job.points if point.test == SWEEP]
        derived = [point for point in job.points if point.test != SWEEP]
        batches = workload.batch_sizes if derived else [int(point.params["batch_size"]) for point in swept]
        outcomes: dict[int, list[MeasuredProcess]] = {}
        with batch_runner(workload, bench) as run:
            for batch in sorted(set(batches)):
                outcomes[batch] = repeated(partial(run, batch), job.repeats)
                # Finding the limit is the sweep's job, unless not even its smallest batch runs.
                limit_expected = batch > min(workload.batch_sizes)
                for point in swept:
                    if point.params["batch_size"] == batch:
                        _record(point, outcomes[batch], limit_expected, bench)
            if derived:
                _fit_and_verify(derived, outcomes, run, settings, bench)


def _record(point: Point, outcomes: Sequence[MeasuredProcess], limit_expected: bool, bench: Bench) -> None:
    is_peak = point.metric == memory_metric(bench.job.environment).name
    values = [outcome.mib if is_peak else outcome.report.get(point.metric) for outcome in outcomes]
    measurement = measurement_of(point, outcomes, values, outcomes[-1].reason)
    expected = limit_expected and measurement.status is Status.OUT_OF_MEMORY
    bench.record(marked(measurement, "expected") if expected else measurement)


def _card_mib(bench: Bench) -> float | None:
    if bench.job.environment.backend == NO_GPU:
        return psutil.virtual_memory().available / MIB
    return if_readable(bench.supervisor.gpu.total_mib) if bench.supervisor.gpu else None


def _fit_and_verify(
    points: Sequence[Point],
    outcomes: dict[int, list[MeasuredProcess]],
    run: Callable[[int], MeasuredProcess],
    settings: VramSweepSettings,
    bench: Bench,
) -> None:
    """Fits the formula and runs the batches that it advises, while the job still holds the GPU."""
    # Every command loads the suites, and SciPy is slow to import.
    from gpubench_ops.suites.vram_sweep.assessment import BatchSweepFacts, assess
    from gpubench_ops.suites.vram_sweep.budget import Recommendation, verify
    from gpubench_ops.suites.vram_sweep.formula import BatchRun

    readings = [
        BatchRun(batch_size=b, mib=one.mib, status=one.status) for b in outcomes for one in outcomes[b]
    ]
    workload = settings.workloads[bench.job.model.name]
    assessment = assess(readings, settings.budgets, workload.declared_mib, _card_mib(bench))
    configured = bool(settings.budgets_mib)
    checks: dict[object, list[MeasuredProcess]] = {point.params.get("budget_mib"): [] for point in points}

    def check(budget_mib: float, batch: int) -> BatchRun:
        checks[budget_mib].append(outcome := run(batch))
        return BatchRun(batch_size=batch, mib=outcome.mib, status=outcome.status)

    def verified(advice: Recommendation) -> Recommendation:
        # The default budget is a card's. Nobody asked us to fill that much of the host's own memory.
        unasked = bench.job.environment.backend == NO_GPU and not configured and advice.extrapolated
        if unasked or advice.budget_mib not in checks or assessment.formula is None:
            return advice
        return verify(
            assessment.formula, advice.budget_mib, assessment.card_mib, partial(check, advice.budget_mib)
        )

    assessment = assessment.replace(recommendations=tuple(map(verified, assessment.recommendations)))
    bench.note(BatchSweepFacts(assessment=assessment))
    runs = [one.index for batch in outcomes.values() for one in batch]
    for point in points:
        own_checks = checks[point.params.get("budget_mib")]
        found = derived_measurement(point, assessment, runs, own_checks, workload.min_batch)
        is_asserted = point.test == DECLARED or (point.test == BUDGET and (configured or workload.min_batch))
        bench.record(marked(found, "budget_configured") if is_asserted else found)


SUITE = VramSweep()

"""What INT8 saves against F32, what it costs, and whether its memory holds steady."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from pydantic import Field

from gpubench_ops.records import (
    NO_GPU,
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    Environment,
    Job,
    Measurement,
    Metric,
    Model,
    Point,
    Record,
    Status,
)
from gpubench_ops.records.facts import Facts
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.forked import ALLOCATED_MIB, runs_torch
from gpubench_ops.runner.measured_process import MeasuredProcess, marked, measurement_of, repeated
from gpubench_ops.runner.spread import spread_marks
from gpubench_ops.runner.suite import Case, Needs, Suite, SuiteSettings
from gpubench_ops.runner.user_commands import UserProject
from gpubench_ops.suites.quantization.runs import Inference, Positive, QuantizedWorkload, inference_runner

F32, INT8, BOTH = "f32", "int8", "int8 against f32"

WEIGHTS_MIB = Metric(name="weights_mib", unit="MiB", better="lower", quantity="memory", repeats_exactly=True)
LATENCY_MS = Metric(name="latency_ms", unit="ms", better="lower", quantity="speed")
WEIGHTS_RATIO = Metric(name="weights_reduction", unit="x", better="higher", repeats_exactly=True)
PROCESS_RATIO = Metric(name="process_reduction", unit="x", better="higher", watched=False)
# The floor is a judgement: below a hundredth of a percentage point, a change in the error is rounding.
OUTPUT_ERROR = Metric(name="output_error_pct", unit="%", better="lower", min_change=0.01)
# For each kind of peak: the same less an idle process's, and its growth over the inferences. They are small
# differences of large figures, so a percentage change in them means little.
_NET_AND_GROWTH = {
    peak: [peak.replace(name=name, watched=False) for name in (f"net_{kind}_mib", f"{kind}_growth_mib")]
    for kind, peak in (("vram", PEAK_VRAM_MIB), ("ram", PEAK_RAM_MIB))
}


class Budgets(Record):
    """Limits on INT8's figures. One that is set fails the run; a default one alerts only after it was met."""

    int8_mib: Positive | None = None
    reduction: Positive | None = None
    steady_mib: Positive | None = None


# The scales and biases stay in F32, so correct INT8 saves about 73% of the weights, and never the whole 75%.
_DEFAULT_REDUCTION, _DEFAULT_STEADY_MIB = 3.7, 50.0
# A target and a published figure for the built-in model, which say nothing of another.
_BUILT_IN_INT8_MIB, _BUILT_IN_F32_MIB = 800.0, 2952.0


class QuantizationSettings(SuiteSettings):
    timeout_s: float = Field(600, gt=0)
    workloads: dict[str, QuantizedWorkload] = {"tft": QuantizedWorkload()}
    budgets: Budgets = Budgets()
    inferences: int = Field(10, ge=2, le=100_000)
    reference_f32_mib: Positive | None = None


class AppliedBudget(Record):
    test: str
    metric: str
    limit: float


class QuantizationFacts(Facts):
    context_mib: float | None = None  # the peak of an idle process
    reference_f32_mib: float | None = None
    budgets: tuple[AppliedBudget, ...] = ()


def _memory_metrics(environment: Environment) -> list[Metric]:
    """Returns the metrics of the whole process's peak, of the same less an idle one's, and of its growth."""
    peak = memory_metric(environment)
    return [peak, *_NET_AND_GROWTH[peak]]


class Quantization(Suite[QuantizationSettings]):
    settings_type = QuantizationSettings
    needs = Needs(torch=True)
    runs_projects = True
    headlines = {"INT8 weights, times smaller": WEIGHTS_RATIO.at(BOTH)}
    metrics = (
        *(metric for peak, derived in _NET_AND_GROWTH.items() for metric in (peak, *derived)),
        ALLOCATED_MIB,
        WEIGHTS_MIB,
        LATENCY_MS,
        WEIGHTS_RATIO,
        PROCESS_RATIO,
        OUTPUT_ERROR,
    )

    def projects(self, settings: QuantizationSettings) -> Mapping[str, UserProject]:
        return settings.workloads

    def needs_for(self, settings: QuantizationSettings, model: Model) -> Needs:
        return Needs(torch=settings.workloads[model.name].is_torch)

    def plan(
        self, settings: QuantizationSettings, environment: Environment, models: Sequence[Model]
    ) -> list[Case]:
        return [
            Case(Model(name=name), _points(settings, environment, workload))
            for name, workload in settings.workloads.items()
            if not workload.is_torch or runs_torch(environment, settings)
        ]

    def measure(self, job: Job, settings: QuantizationSettings, bench: Bench) -> None:
        workload = settings.workloads[job.model.name]
        with inference_runner(workload, bench) as runner:
            f32, int8 = (
                repeated(partial(runner.run, precision, settings.inferences), job.repeats)
                for precision in (F32, INT8)
            )
            warmed_up = runner.run(INT8, 0) if int8[-1].ok and workload.counts_inferences else None
        figures = _Figures(job.environment, runner, f32, int8, warmed_up)
        configured = settings.budgets.model_dump(exclude_none=True)
        limits = _default_limits(workload, figures) | configured
        budgeted = {key: name for key, name in figures.budgeted().items() if name in limits}
        budgets = tuple(
            AppliedBudget(test=test, metric=metric, limit=limits[name])
            for (test, metric), name in budgeted.items()
        )
        reference_mib = settings.reference_f32_mib or (_BUILT_IN_F32_MIB if workload.is_built_in else None)
        bench.note(
            QuantizationFacts(
                context_mib=runner.context_mib, reference_f32_mib=reference_mib, budgets=budgets
            )
        )
        # A comparison asks only for the watched points, and must still see a budget missed.
        planned = _points(settings, job.environment, workload)
        asserted = [point for point in planned if budgeted.get((point.test, point.metric)) in configured]
        for point in dict.fromkeys([*job.points, *asserted]):
            measurement = figures.measurement(point)
            if name := budgeted.get((point.test, point.metric)):
                measurement = _with_budget_marks(measurement, limits[name], name in configured)
            bench.record(measurement)


def _points(
    settings: QuantizationSettings, environment: Environment, workload: QuantizedWorkload
) -> list[Point]:
    peak, net, growth = _memory_metrics(environment)
    each = [WEIGHTS_MIB, peak, LATENCY_MS]
    each += [net] if workload.is_torch else []
    each += [] if environment.backend == NO_GPU else [ALLOCATED_MIB]
    points = [metric.at(precision) for precision in (F32, INT8) for metric in each]
    points.append(growth.at(INT8, inferences=settings.inferences))
    return points + [metric.at(BOTH) for metric in (WEIGHTS_RATIO, PROCESS_RATIO, OUTPUT_ERROR)]


def _default_limits(workload: QuantizedWorkload, figures: "_Figures") -> dict[str, float]:
    limits = {"steady_mib": _DEFAULT_STEADY_MIB}
    if figures.are_weighed:  # a whole process also holds its context and activations, which do not shrink
        limits["reduction"] = _DEFAULT_REDUCTION
    if workload.is_built_in:
        limits["int8_mib"] = _BUILT_IN_INT8_MIB
    return limits


def _with_budget_marks(measurement: Measurement, limit: float, configured: bool) -> Measurement:
    if measurement.value is None:
        return marked(measurement, *["budget_configured"] * configured)
    missed = measurement.value > limit if measurement.better == "lower" else measurement.value < limit
    if missed:
        bound = "at most" if measurement.better == "lower" else "at least"
        measurement = measurement.replace(reason=f"{bound} {limit:g} {measurement.unit}")
    return marked(measurement, *["over_budget"] * missed, *["budget_configured"] * configured)


class _Figures:
    """Works out each point's measurement from the F32 and INT8 processes."""

    def __init__(
        self,
        environment: Environment,
        runner: Inference,
        f32: list[MeasuredProcess],
        int8: list[MeasuredProcess],
        warmed_up: MeasuredProcess | None,
    ) -> None:
        self._peak, self._net, self._growth = (metric.name for metric in _memory_metrics(environment))
        self._context_mib = runner.context_mib
        self._runs = {F32: f32, INT8: int8}
        self._warmed_up = warmed_up
        self.are_weighed = all("weights_mib" in runs[0].report for runs in (f32, int8))

    def budgeted(self) -> dict[tuple[str, str], str]:
        """Returns each budget's name, by the test and metric that it applies to.

        A command need not report its context or its weights, so the whole process stands in for them.
        """
        return {
            (INT8, self._peak if self._context_mib is None else self._net): "int8_mib",
            (BOTH, WEIGHTS_RATIO.name if self.are_weighed else PROCESS_RATIO.name): "reduction",
            (INT8, self._growth): "steady_mib",
        }

    def measurement(self, point: Point) -> Measurement:
        if point.test == BOTH:
            return self._comparison(point)
        runs = self._runs[point.test]
        if point.metric == self._growth:
            extra = [self._warmed_up] if self._warmed_up else []
            unknown = runs[-1].reason if extra else "the command has no {inferences} placeholder"
            return measurement_of(point, runs + extra, [self._grown_mib(run) for run in runs], unknown)
        values = [self._value(point.metric, run) for run in runs]
        measurement = measurement_of(point, runs, values, self._why_unknown(point.metric, runs[-1]))
        return marked(measurement, *spread_marks(measurement.samples)) if measurement.samples else measurement

    def _why_unknown(self, metric: str, run: MeasuredProcess) -> str:
        if metric in (self._peak, self._net, PROCESS_RATIO.name):
            return run.reason or "the memory of one of the processes could not be read"
        return "the workload does not report it"

    def _value(self, metric: str, run: MeasuredProcess) -> float | list[float] | None:
        if metric == self._peak:
            return run.mib
        if metric == self._net:
            return (
                None if run.mib is None or self._context_mib is None else max(0, run.mib - self._context_mib)
            )
        return run.report.get("latencies_ms" if metric == LATENCY_MS.name else metric)

    def _grown_mib(self, run: MeasuredProcess) -> float | None:
        """Returns how far memory rose over the inferences: in torch's tensors or in the process's peak, if more."""
        rises = []
        if levels := run.report.get("levels_mib"):
            rises.append(max(levels) - levels[0])
        if self._warmed_up and self._warmed_up.mib is not None and run.mib is not None:
            rises.append(max(0, run.mib - self._warmed_up.mib))
        return max(rises, default=None)

    def _comparison(self, point: Point) -> Measurement:
        runs = self._runs[F32] + self._runs[INT8]
        pairs = list(zip(self._runs[F32], self._runs[INT8], strict=False))
        values: list[float | None]
        if point.metric == OUTPUT_ERROR.name:
            try:
                values = [
                    _error_pct(f32.report.get("output"), int8.report.get("output")) for f32, int8 in pairs
                ]
            except ValueError as error:
                return point.failed(Status.NO_RESULT, str(error), runs=[run.index for run in runs])
        elif point.metric == WEIGHTS_RATIO.name:
            values = [_ratio(*(run.report.get("weights_mib") for run in pair)) for pair in pairs]
        else:
            metric = self._peak if self._context_mib is None else self._net
            values = [_ratio(*(self._value(metric, run) for run in pair)) for pair in pairs]
        return measurement_of(point, runs, values, self._why_unknown(point.metric, runs[-1]))


def _ratio(f32: object, int8: object) -> float | None:
    return f32 / int8 if isinstance(f32, int | float) and isinstance(int8, int | float) and int8 else None


def _error_pct(expected: list[float] | None, got: list[float] | None) -> float | None:
    """Returns the relative L2 error of the INT8 output, in percent."""
    if not expected or not got:
        return None
    if len(expected) != len(got):
        raise ValueError(f"F32 gave {len(expected)} output values, and INT8 gave {len(got)}")
    if not all(map(math.isfinite, expected + got)) or not any(expected):
        raise ValueError("an output is not finite, or the F32 output is all zeros")
    return 100 * math.dist(expected, got) / math.hypot(*expected)


SUITE = Quantization()

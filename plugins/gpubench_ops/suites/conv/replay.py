"""Times and checks the forward and both backward passes of some convolutions. Each pass is a series."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from gpubench_ops.errors import InputError
from gpubench_ops.records import NO_GPU, Metric, Model, Point, Purpose, Status
from gpubench_ops.records.facts import Facts
from gpubench_ops.records.kernels import KernelFacts
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.forked import Workload, forked
from gpubench_ops.runner.measured_process import MeasuredProcess
from gpubench_ops.runner.spread import spread_marks
from gpubench_ops.suites.conv.miopen import command_for
from gpubench_ops.suites.conv.names import use_named
from gpubench_ops.suites.conv.records import CHANNELS_LAST, SHAPES, ConvDirection, ConvUse, layouts_in
from gpubench_ops.suites.conv.selection import ReplaySettings, choose, offer_of, remember

MODEL = Model(name="replay")
CONV_US = Metric(
    name="conv_us", unit="us", better="lower", quantity="speed", min_change_pct=3, min_change=1, checked=True
)
OFFERED = SHAPES.at("to replay")
WORKLOAD = Path(__file__).parent / "workloads" / "conv_replay.py"

_HANGS = (Status.TIMEOUT, Status.DEVICE_LOST)
_MOST_HANGS = 2  # a GPU that is gone would otherwise cost a timeout for each pass
_NO_KERNEL = re.compile(
    r"unable to find an engine|not implemented for|STATUS_NOT_SUPPORTED|StatusNotImplemented"
)


class ReplayFacts(Facts):
    cut: int = 0  # of the chosen convolutions, those whose batch was lowered to fit
    not_replayable: dict[str, int] = {}  # by reason
    error_shares: dict[str, float] = {}  # each right pass's largest error, as a share of its limit


@dataclass
class _Pass:
    point: Point
    samples: list[list[float]] = field(default_factory=list)  # by process
    runs: list[int] = field(default_factory=list)
    error_share: float = 0
    failure: tuple[Status, str] | None = None

    @property
    def use(self) -> ConvUse:
        direction, _, name = self.point.test.partition(" ")
        return use_named(name)._replace(direction=direction)  # type: ignore[arg-type]

    def take(self, report: dict[str, Any], run: int) -> None:
        self.runs.append(run)
        error, limit = report["error"], report["limit"]
        if error <= limit:
            self.samples.append(report["us"])
            self.error_share = max(self.error_share, error / limit)
        else:
            how = f"is {error:.2g} from the float64 reference, where {limit:.2g} is allowed"
            self.samples = []
            self.failure = (
                Status.WRONG_OUTPUT,
                f"the result {how if error < float('inf') else 'is not finite'}",
            )


def request_for(use: ConvUse) -> dict[str, object]:
    """Returns the fields of the workload's `Pass`."""
    last = [layout == CHANNELS_LAST[use.shape.ndim] for layout in layouts_in(use.layout, use.shape.ndim)]
    return use.shape._asdict() | {
        "precision": use.precision,
        "direction": use.direction,
        "channels_last": last,
    }


def plan(settings: ReplaySettings, lists: Sequence[Path]) -> list[Point]:
    names = []
    with suppress(InputError):  # the job reports it, and the dataset is still collected
        names = choose(offer_of(lists, settings.max_mib), settings.shapes) if lists else []
    return [OFFERED, *(CONV_US.at(f"{way} {name}") for name in names for way in get_args(ConvDirection))]


def convolutions_in(points: Sequence[Point]) -> list[str]:
    return list(dict.fromkeys(point.test.partition(" ")[2] for point in points if point != OFFERED))


def measure(bench: Bench, python: str, settings: ReplaySettings, lists: Sequence[Path]) -> None:
    job = bench.job
    passes = [_Pass(point) for point in job.points if point != OFFERED]
    names = convolutions_in(job.points)
    if job.purpose is Purpose.NIGHTLY:
        remember(names)
    if OFFERED in job.points and lists:
        offer = offer_of(lists, settings.max_mib)
        bench.note(ReplayFacts(cut=len(offer.cut.intersection(names)), not_replayable=offer.left_out))
        bench.record(OFFERED.measured([[len(offer.uses)]]))
    elif OFFERED in job.points:
        bench.record(OFFERED.unknown("no dataset has been published yet"))
    if not passes:
        return
    bench.note(KernelFacts(commands={one.point.test: command_for(one.use) for one in passes}))
    with forked(bench, WORKLOAD, python) as workload:
        try:
            _Replay(bench, workload, passes).run()
        finally:
            _record(bench, passes)


@dataclass
class _Replay:
    bench: Bench
    workload: Workload
    passes: Sequence[_Pass]
    hangs: int = 0

    def run(self) -> None:
        job = self.bench.job
        for repeat in range(1, job.repeats + 1):
            waiting = [one for one in self.passes if not one.failure]
            while waiting and self.hangs < _MOST_HANGS:
                waiting = self._time(waiting, f"replay #{repeat}")
        if self.hangs >= _MOST_HANGS:
            for one in (one for one in self.passes if not one.runs):
                self.bench.record(one.point.unknown(f"not run, since {self.hangs} other passes hung"))
        elif job.warm_up and job.environment.backend != NO_GPU:
            self._name_kernels()

    def _time(self, passes: Sequence[_Pass], label: str) -> list[_Pass]:
        """Runs one process, and returns the passes that it did not reach. A fault costs only the pass at hand."""
        process, reports = self._call("replay", label, passes)
        for one, report in zip(passes, reports, strict=False):
            one.take(report, process.index)
        left = list(passes[len(reports) :])
        if not process.ok:
            status = Status.UNSUPPORTED if _NO_KERNEL.search(process.reason) else process.status
            self.hangs += status in _HANGS
            culprit = left.pop(0) if left else passes[-1]  # it crashed on the way out
            culprit.failure = culprit.failure or (status, process.reason)
            culprit.runs.append(process.index)
        return left

    def _name_kernels(self) -> None:
        """A profiler slows every later call, so it has a process of its own. Its failure costs only the names."""
        ran = [one for one in self.passes if not one.failure or one.failure[0] is Status.WRONG_OUTPUT]
        reports = self._call("profile", "kernel names", ran)[1] if ran else []
        names = {one.point.test: report["kernels"] for one, report in zip(ran, reports, strict=False)}
        self.bench.note(KernelFacts(kernel_names=names))

    def _call(self, function: str, label: str, passes: Sequence[_Pass]) -> tuple[MeasuredProcess, list[Any]]:
        path = self.bench.scratch / f"{len(self.bench.runs)}.reports"
        path.touch()
        process = self.workload.call(
            function,
            label,
            passes=[request_for(one.use) for one in passes],
            reports=self.bench.inside(path),
            seconds=self.bench.job.timeout_s
            / 2,  # so that only a hang meets the timeout, however long the list
        )
        *lines, _unfinished = path.read_text().split("\n")
        return process, list(map(json.loads, lines))


def _record(bench: Bench, passes: Sequence[_Pass]) -> None:
    for one in passes:
        if one.samples:
            runs = one.runs[: len(one.samples)]
            bench.record(one.point.measured(one.samples, marks=spread_marks(one.samples), runs=runs))
        if one.failure:
            bench.record(one.point.failed(*one.failure, runs=one.runs[-1:]))
    shares = {one.point.test: round(one.error_share, 3) for one in passes if one.samples}
    bench.note(ReplayFacts(error_shares=shares))

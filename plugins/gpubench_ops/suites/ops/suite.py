"""Times single operations and shapes with test-backend-ops, and checks them against the CPU."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta

from gpubench_ops.errors import JobFailed
from gpubench_ops.llama.install import BACKEND_OPS, EXPORT_GRAPH_OPS
from gpubench_ops.llama.settings import Settings
from gpubench_ops.records import Environment, Job, Model, Point, Purpose, Status
from gpubench_ops.records.facts import ListedFacts, ProfileFacts
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.spread import spread_marks
from gpubench_ops.runner.suite import Case, Needs, Suite
from gpubench_ops.suites.ops.cases import BuiltInCases, ModelCases
from gpubench_ops.suites.ops.checking import check_operation, check_shapes
from gpubench_ops.suites.ops.known import KnownOperations, Operation
from gpubench_ops.suites.ops.program import BackendOps, Missing
from gpubench_ops.suites.ops.rows import op_of
from gpubench_ops.suites.ops.settings import (
    BUILT_IN,
    LIST,
    MOST_CASES,
    OP_CHECKS,
    OP_US,
    OPERATIONS,
    OpsSettings,
)

_LIST_AGE = timedelta(days=28)  # of the built-in cases, which are listed only by running them all
_GONE = "this build has no such case"


def _points(model: Model, names: Iterable[str]) -> list[Point]:
    """test-backend-ops checks other shapes of its own than it times, so those have a check for each operation."""
    checked = dict.fromkeys(map(op_of, names) if model == BUILT_IN else names)
    return [*map(OP_US.at, names), *map(OP_CHECKS.at, checked)]


def _name_in_profile(name: str, runs: float) -> str:
    return f"{runs:.3g} x {name}"


def case_of(name_in_profile: str) -> str:
    return name_in_profile.partition(" x ")[2]


class Ops(Suite[OpsSettings]):
    settings_type = OpsSettings
    needs = Needs(programs=(BACKEND_OPS, EXPORT_GRAPH_OPS), model=True)
    metrics = (OP_US, OP_CHECKS, OPERATIONS)
    headlines = {"operations listed": LIST}
    independent_points = True

    def needs_for(self, settings: OpsSettings, model: Model) -> Needs:
        return Needs(programs=(BACKEND_OPS,)) if model == BUILT_IN else self.needs

    def in_family(self, test: str, metric: str) -> bool:
        return metric == OP_US.name

    def lists_points(self, job: Job) -> bool:
        return True

    def asked_for(self, settings: OpsSettings, tests: Sequence[str], models: Sequence[str]) -> OpsSettings:
        settings = settings.replace(cases=MOST_CASES) if tests else settings
        if models:
            return settings.replace(operations=())
        return settings.replace(operations=tests, models=()) if tests else settings

    def under(self, case: Case, flags: Settings) -> Case:
        """An operation's name holds all that shapes it, and the suite's own settings choose the graph."""
        return case

    def plan(self, settings: OpsSettings, environment: Environment, models: Sequence[Model]) -> list[Case]:
        return [
            Case(
                model,
                [
                    LIST,
                    *_points(
                        model, KnownOperations.read(environment, model, settings).chosen(settings.cases)
                    ),
                ],
            )
            for model in models or [BUILT_IN] * bool(settings.operations)
        ]

    def measure(self, job: Job, settings: OpsSettings, bench: Bench) -> None:
        runs = _OpRuns(bench, settings)
        if job.lists_only:
            known = KnownOperations.read(job.environment, job.model, settings).relisted(
                runs.cases.listed, job.night
            )
            bench.note(ListedFacts(listed=_points(job.model, known.chosen(settings.cases))))
        elif LIST in job.points:
            runs.measure_and_list()
        else:
            runs.measure(job.points)


class _OpRuns:
    def __init__(self, bench: Bench, settings: OpsSettings) -> None:
        self._bench, self._job, self._settings = bench, bench.job, settings
        self._program = BackendOps(bench)
        self.cases = (
            BuiltInCases(self._program, settings)
            if bench.job.model == BUILT_IN
            else ModelCases(self._program, settings, bench)
        )
        self._times: dict[str, float | None] = {}

    def measure_and_list(self) -> None:
        """Cases that are new wait for their turn, unless no planned one is left, as on a first night."""
        job, place = self._job, (self._job.environment, self._job.model, self._settings)
        known, planned = KnownOperations.read(*place), [point for point in job.points if point != LIST]
        self.measure(planned)
        is_whole = self._times and all(p.test in self._times for p in planned if p.metric == OP_US.name)
        if job.model != BUILT_IN or not (is_whole and known.listed and job.night - known.listed < _LIST_AGE):
            listed = self.cases.listed
            # One that the device no longer supports stays, so that its failure is seen to end.
            failing = {
                name: one for name, one in known.operations.items() if self._times.get(name, 0) is None
            }
            known = known.relisted(failing | listed, job.night)
        if not self._times:
            self.measure(
                [p for p in _points(job.model, known.chosen(self._settings.cases)) if p not in planned]
            )
        self._bench.record(LIST.measured([[len(known.operations)]]))
        if job.purpose is Purpose.NIGHTLY:
            known.timed(self._times, job.night).write(*place)

    def measure(self, points: Sequence[Point]) -> None:
        bench, cases = self._bench, self.cases
        known = cases.known(list(dict.fromkeys(point.test for point in points))) if points else {}
        for point in (point for point in points if point.test not in known):
            bench.record(point.unknown(_GONE))
        timed, checked = (
            [p for p in points if p.metric == m.name and p.test in known] for m in (OP_US, OP_CHECKS)
        )
        self._time(timed)
        self._note_profiles(known)
        if isinstance(cases, ModelCases):
            for measurement in check_shapes(self._program, cases, checked):
                bench.record(measurement)
        else:
            for point in checked:
                bench.record(check_operation(self._program, point.test)(point))

    def _time(self, points: Sequence[Point]) -> None:
        """A case warms itself up, so there is no process for that."""
        bench, device, left = self._bench, self._program.device, {point.test: point for point in points}
        times: dict[str, dict[int, float]] = defaultdict(dict)  # by run
        for repeat in range(1, self._job.repeats + 1):
            outcomes = self._program.each("perf", list(left), self.cases.select, f"time {repeat}")
            for name, (row, run) in outcomes.items():
                if (
                    isinstance(row, Missing)
                    and not row.status.is_failure
                    and isinstance(self.cases, ModelCases)
                ):
                    raise JobFailed(
                        Status.NO_RESULT, f"test-backend-ops printed no time of {name} on {device}"
                    )
                if isinstance(row, Missing):
                    fault = row
                elif not row.supported:
                    fault = Missing(Status.UNSUPPORTED, f"{device} does not support it")
                elif not row.time_us > 0:
                    fault = Missing(Status.NO_RESULT, f"its time is {row.time_us}")
                else:
                    times[name][run] = row.time_us
                    continue
                bench.record(left.pop(name).failed(*fault, runs=[run]))
                self._times |= {name: None} if fault.status.is_failure else {}
        for name, point in left.items():
            samples = [[time] for time in times[name].values()]
            bench.record(point.measured(samples, marks=spread_marks(samples), runs=times[name]))
            self._times[name] = statistics.median(times[name].values())

    def _note_profiles(self, known: Mapping[str, Operation]) -> None:
        """Notes what each operation costs one run of each graph."""
        profiles: dict[str, dict[str, float]] = defaultdict(dict)
        for name, operation in known.items():
            for graph, runs in operation.runs.items():
                if (time_us := self._times.get(name)) and runs and graph in self._settings.graphs:
                    profiles[graph][_name_in_profile(name, runs)] = runs * time_us
        self._bench.note(ProfileFacts(profiles=profiles))


SUITE = Ops()

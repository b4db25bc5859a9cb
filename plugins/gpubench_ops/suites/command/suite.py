"""A user's own benchmarks: the numbers that a command prints, with its wall time and peak memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.host.files import read_text
from gpubench_ops.host.supervisor import Finished
from gpubench_ops.records import (
    WALL_S,
    Environment,
    Job,
    Metric,
    Model,
    Point,
    Purpose,
    Status,
    content_id,
    new_id,
)
from gpubench_ops.records.facts import ListedFacts
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.spread import spread_marks
from gpubench_ops.runner.suite import Case, Suite
from gpubench_ops.runner.user_commands import UserProject, argv_of, classify_command, mentions, set_up
from gpubench_ops.suites.command.frameworks import ITERATION_US, timings
from gpubench_ops.suites.command.known_tests import known_tests, remember
from gpubench_ops.suites.command.output import Cases, NoNumber, cases_of, quoted, samples_of
from gpubench_ops.suites.command.settings import FREE_METRICS, Benchmark, CommandSettings
from gpubench_ops.suites.command.wrong import Wrong, find_wrong

RUN = "run"  # the test of all that is said of the whole process
_REPORT_LIMIT_MIB = 64
_SIGNALLED = 128  # from this exit code on, a shell reports a signal
_MOST_TESTS = 1000  # each is a series, and is judged every night


class CommandSuite(Suite[CommandSettings]):
    settings_type = CommandSettings
    metrics = (*FREE_METRICS, ITERATION_US)
    headlines = {"wall time, s": WALL_S.at(RUN)}
    independent_points = True
    runs_projects = True

    def projects(self, settings: CommandSettings) -> Mapping[str, UserProject]:
        return settings.benchmarks

    def metrics_for(self, settings: CommandSettings) -> Sequence[Metric]:
        own = (
            metric.named(name) for one in settings.benchmarks.values() for name, metric in one.metrics.items()
        )
        return [*self.metrics, *own]

    def in_family(self, test: str, metric: str) -> bool:
        return test != RUN

    def lists_points(self, job: Job) -> bool:
        return bool(_case_metrics(CommandSettings.model_validate(job.settings).benchmarks[job.model.name]))

    def plan(
        self, settings: CommandSettings, environment: Environment, models: Sequence[Model]
    ) -> list[Case]:
        cases = []
        for name, benchmark in settings.benchmarks.items():
            own = [one.named(key) for key, one in benchmark.metrics.items() if not one.has_group("test")]
            # A framework runs each benchmark for a set time, so the whole takes no longer when one slows.
            wall = WALL_S.replace(watched=not benchmark.format)
            points = [metric.at(RUN) for metric in (*own, wall, memory_metric(environment))]
            for metric in _case_metrics(benchmark):
                tests = known_tests(environment, name, metric.name)
                points += [metric.at(test) for test in tests if matches(benchmark.tests, test)]
            cases.append(Case(Model(name=name), points))
        return cases

    def measure(self, job: Job, settings: CommandSettings, bench: Bench) -> None:
        benchmark = settings.benchmarks[job.model.name]
        bench.add_to_fingerprint(model_hash=content_id(benchmark.command))
        set_up(bench, benchmark)
        runs = _BenchmarkRuns(bench, benchmark)
        if job.lists_only:
            bench.note(ListedFacts(listed=runs.listed()))
            return
        if benchmark.warm_up and job.warm_up and not (first := runs.run("warm-up").done).ok:
            raise JobFailed(first.run.status, first.reason)
        try:
            for repeat in range(1, job.repeats + 1):
                runs.measure(f"run {repeat}")
        finally:
            runs.record()


def _case_metrics(benchmark: Benchmark) -> list[Metric]:
    """Returns the metrics that have a series for each named case."""
    own = [one.named(key) for key, one in benchmark.metrics.items() if one.has_group("test")]
    return [ITERATION_US] * bool(benchmark.format) + own


class _ProcessOutput(NamedTuple):
    done: Finished
    report: str | None = None  # the text of its `{report}` file

    @property
    def whole(self) -> str:
        return f"{self.done.text}\n{self.report}" if self.report else self.done.text

    @property
    def json(self) -> str:
        return self.done.stdout if self.report is None else self.report


Found = dict[Metric, Cases | NoNumber]


def _first_fault(found: Found) -> NoNumber | None:
    return next((cases for cases in found.values() if isinstance(cases, NoNumber)), None)


class _BenchmarkRuns:
    """Runs a benchmark's processes, and collects what each says of each point."""

    def __init__(self, bench: Bench, benchmark: Benchmark) -> None:
        self._bench, self._job, self._benchmark = bench, bench.job, benchmark
        self._points = list(bench.job.points)
        self._memory = memory_metric(bench.job.environment).name
        self._samples: dict[Point, dict[int, list[float]]] = defaultdict(dict)  # by run
        self._failures: dict[Point, tuple[Status, str, int]] = {}

    def run(self, label: str) -> _ProcessOutput:
        bench, command = self._bench, self._benchmark.command
        report = bench.scratch / f"{new_id()}.json"
        argv = argv_of(command, {"report": bench.inside(report)})
        done = bench.run(argv, label=label, cwd=self._benchmark.folder_in(bench), classifier=classify_command)
        try:
            text = read_text(report, limit_mib=_REPORT_LIMIT_MIB) if mentions(command, "report") else None
        except InputError as error:
            reason = f"its {{report}} file: {error}; the output ends with {quoted(done.text)}"
            return _ProcessOutput(bench.set_status(done, Status.NO_RESULT, reason) if done.ok else done)
        output = _ProcessOutput(done, text)
        # A program that reports a wrong case usually exits with an error, and its other cases still count.
        has_exited = done.run.status is Status.CRASHED and 0 < (done.run.exit_code or 0) < _SIGNALLED
        if has_exited and find_wrong(self._benchmark.wrong, output.whole, ()) != Wrong({}):
            return output._replace(done=bench.set_status(done, Status.OK, done.reason))
        return output

    def listed(self) -> list[Point]:
        output = self.run("list")
        if not output.done.ok:
            raise JobFailed(output.done.run.status, output.done.reason)
        found = self._found(output)
        if fault := _first_fault(found):
            raise JobFailed(Status.NO_RESULT, str(fault))
        return self._named(found, self._wrong(output, found))

    def measure(self, label: str) -> None:
        """Runs one more process, unless every point has failed."""
        if self._failures.keys() >= set(self._points):
            return
        output = self.run(label)
        done, found = output.done, self._found(output) if output.done.ok else {}
        wrong = self._wrong(output, found)
        self._add_new(self._named(found, wrong))
        for point in (point for point in self._points if point not in self._failures):
            try:
                if not done.ok:
                    self._failures[point] = (done.run.status, done.reason, done.index)
                elif reason := wrong.reason(point.test):
                    self._failures[point] = (Status.WRONG_OUTPUT, reason, done.index)
                    self._samples[point].clear()  # a value would make the night count as good
                else:
                    self._samples[point][done.index] = self._read(point, output, found)
            except NoNumber as fault:
                self._failures[point] = (Status.NO_RESULT, str(fault), done.index)

    def _found(self, output: _ProcessOutput) -> Found:
        benchmark, found = self._benchmark, Found()
        for metric in _case_metrics(benchmark):
            try:
                if benchmark.format and metric == ITERATION_US:
                    cases = timings(benchmark.format, output.json)
                else:
                    cases = cases_of(metric.name, benchmark.metrics[metric.name], output.whole)
                if (count := sum(matches(benchmark.tests, test) for test in cases)) > _MOST_TESTS:
                    raise NoNumber(f"it has {count:,} cases; choose {_MOST_TESTS:,} at most with `tests`")
                found[metric] = cases
            except NoNumber as fault:
                found[metric] = fault
        return found

    def _wrong(self, output: _ProcessOutput, found: Found) -> Wrong:
        """A wrong case may print no number, so it is also looked for among those of earlier nights."""
        job, names = self._job, {point.test for point in self._points} - {RUN}
        for metric, cases in found.items():
            names.update(known_tests(job.environment, job.model.name, metric.name))
            names.update(() if isinstance(cases, NoNumber) else cases)
        wrong = find_wrong(self._benchmark.wrong, output.whole, names)
        return wrong if found else Wrong({}, next(iter(wrong.cases.values()), wrong.everything))

    def _named(self, found: Found, wrong: Wrong) -> list[Point]:
        """Returns the points of the cases that are chosen. A wrong one with no number gets the first metric's."""
        points = [
            m.at(test) for m, cases in found.items() if not isinstance(cases, NoNumber) for test in cases
        ]
        numbered = {point.test for point in points}
        points += [next(iter(found)).at(test) for test in wrong.cases if test not in numbered]
        return [point for point in points if matches(self._benchmark.tests, point.test)]

    def _add_new(self, named: Sequence[Point]) -> None:
        """An experiment's later pairs and an old build measure only what they are asked for."""
        job = self._job
        if job.purpose not in (Purpose.NIGHTLY, Purpose.MANUAL) or (job.position and job.position.pair):
            return
        for metric in _case_metrics(self._benchmark):
            known = set(known_tests(job.environment, job.model.name, metric.name))
            new = [point for point in named if point.metric == metric.name and point.test not in known]
            self._points = list(dict.fromkeys([*self._points, *new]))
            if job.purpose is Purpose.NIGHTLY:
                remember(job.environment, job.model.name, metric.name, (point.test for point in new))

    def _read(self, point: Point, output: _ProcessOutput, found: Found) -> list[float]:
        own = self._benchmark.metrics.get(point.metric)
        if own and not own.has_group("test") and point.test == RUN:
            return samples_of(point.metric, own, output.whole if own.pattern else output.json)
        cases = next((cases for metric, cases in found.items() if metric.name == point.metric), None)
        if cases is None:
            if point.test != RUN or point.metric not in (metric.name for metric in FREE_METRICS):
                raise NoNumber(f"the benchmark no longer has the metric {point.metric}")
            if fault := _first_fault(found):  # on a first night, no other point could tell of it
                raise fault
            return [output.done.run.wall_s or 0]  # memory is read from the telemetry
        lack = f"it reports no case {point.test}; if that is gone for good, leave it out with `tests`"
        samples = cases if isinstance(cases, NoNumber) else cases.get(point.test, NoNumber(lack))
        if isinstance(samples, NoNumber):
            raise samples
        return samples

    def record(self) -> None:
        bench = self._bench
        for point in self._points:
            if by_run := self._samples[point]:
                samples, runs = list(by_run.values()), list(by_run)
                is_memory = point.metric == self._memory
                bench.record(
                    bench.memory(point, runs)
                    if is_memory
                    else point.measured(samples, marks=spread_marks(samples), runs=runs)
                )
            if point in self._failures:
                status, reason, index = self._failures[point]
                bench.record(point.failed(status, reason, runs=[index]))


SUITE = CommandSuite()

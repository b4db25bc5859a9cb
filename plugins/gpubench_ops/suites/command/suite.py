"""A user's own benchmarks: the numbers that a command prints, with its wall time and peak memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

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
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.spread import spread_marks
from gpubench_ops.runner.suite import Case, Suite
from gpubench_ops.runner.user_commands import UserProject, argv_of, classify_command, mentions, set_up
from gpubench_ops.suites.command.frameworks import ITERATION_US, Timing, timings
from gpubench_ops.suites.command.known_tests import known_tests, remember
from gpubench_ops.suites.command.output import NoNumber, quoted, samples_of
from gpubench_ops.suites.command.settings import FREE_METRICS, Benchmark, CommandSettings

RUN = "run"  # the test of all that is said of the whole process
_REPORT_LIMIT_MIB = 64
_MOST_TESTS = 1000  # each is a series, and is judged every night


class CommandSuite(Suite[CommandSettings]):
    settings_type = CommandSettings
    metrics = (*FREE_METRICS, ITERATION_US)
    independent_points = True
    runs_projects = True

    def projects(self, settings: CommandSettings) -> Mapping[str, UserProject]:
        return settings.benchmarks

    def metrics_for(self, settings: CommandSettings) -> Sequence[Metric]:
        own = (
            metric.named(name) for one in settings.benchmarks.values() for name, metric in one.metrics.items()
        )
        return [*self.metrics, *own]

    def plan(
        self, settings: CommandSettings, environment: Environment, models: Sequence[Model]
    ) -> list[Case]:
        cases = []
        for name, benchmark in settings.benchmarks.items():
            own = [metric.named(key) for key, metric in benchmark.metrics.items()]
            # A framework runs each benchmark for a set time, so the whole takes no longer when one slows.
            wall = WALL_S.replace(watched=not benchmark.format)
            points = [metric.at(RUN) for metric in (*own, wall, memory_metric(environment))]
            tests = known_tests(environment, name) if benchmark.format else []
            points += [ITERATION_US.at(test) for test in tests if matches(benchmark.tests, test)]
            cases.append(Case(Model(name=name), points))
        return cases

    def measure(self, job: Job, settings: CommandSettings, bench: Bench) -> None:
        benchmark = settings.benchmarks[job.model.name]
        bench.add_to_fingerprint(model_hash=content_id(benchmark.command))
        set_up(bench, benchmark)
        runs = _Runs(bench, benchmark)
        if benchmark.warm_up and job.warm_up and not (first := runs.run("warm-up")[0]).ok:
            raise JobFailed(first.run.status, first.reason)
        try:
            for repeat in range(1, job.repeats + 1):
                runs.measure(f"run {repeat}")
        finally:
            runs.record()


class _Runs:
    """Runs a benchmark's processes, and collects what each says of each point."""

    def __init__(self, bench: Bench, benchmark: Benchmark) -> None:
        self._bench, self._job, self._benchmark = bench, bench.job, benchmark
        self._points = list(bench.job.points)
        self._memory = memory_metric(bench.job.environment).name
        self._samples: dict[Point, dict[int, list[float]]] = defaultdict(dict)  # by run
        self._failures: dict[Point, tuple[Status, str, int]] = {}

    def run(self, label: str) -> tuple[Finished, str | None]:
        """Returns the process, and the text of its `{report}` file if it has one."""
        bench, command = self._bench, self._benchmark.command
        report = bench.scratch / f"{new_id()}.json"
        argv = argv_of(command, {"report": bench.inside(report)})
        done = bench.run(argv, label=label, cwd=self._benchmark.folder_in(bench), classifier=classify_command)
        if not (done.ok and mentions(command, "report")):
            return done, None
        try:
            return done, read_text(report, limit_mib=_REPORT_LIMIT_MIB)
        except InputError as error:
            reason = f"its {{report}} file: {error}; the output ends with {quoted(done.text)}"
            return bench.set_status(done, Status.NO_RESULT, reason), None

    def measure(self, label: str) -> None:
        """Runs one more process, unless every point has failed."""
        if self._failures.keys() >= set(self._points):
            return
        done, report = self.run(label)
        found = self._timings(done, done.stdout if report is None else report)
        for point in (point for point in self._points if point not in self._failures):
            try:
                if done.ok:
                    self._samples[point][done.index] = self._read(point, done, report, found)
                else:
                    self._failures[point] = (done.run.status, done.reason, done.index)
            except NoNumber as fault:
                self._failures[point] = (Status.NO_RESULT, str(fault), done.index)

    def _timings(self, done: Finished, text: str) -> dict[str, Timing] | NoNumber:
        """Reads the framework's benchmarks, and adds those that are new to the points."""
        job, benchmark = self._job, self._benchmark
        if not (done.ok and benchmark.format):
            return {}
        try:
            found = {
                t: one for t, one in timings(benchmark.format, text).items() if matches(benchmark.tests, t)
            }
            if len(found) > _MOST_TESTS:
                raise NoNumber(
                    f"it has {len(found):,} benchmarks; choose {_MOST_TESTS:,} at most with `tests`"
                )
        except NoNumber as fault:
            return fault
        # An experiment's later pairs and an old build measure only what they are asked for.
        if job.purpose in (Purpose.NIGHTLY, Purpose.MANUAL) and not (job.position and job.position.pair):
            known = set(known_tests(job.environment, job.model.name))
            new = (ITERATION_US.at(test) for test in found if test not in known)
            self._points = list(dict.fromkeys([*self._points, *new]))
            if job.purpose is Purpose.NIGHTLY:
                remember(job.environment, job.model.name, found)
        return found

    def _read(
        self, point: Point, done: Finished, report: str | None, found: dict[str, Timing] | NoNumber
    ) -> list[float]:
        if own := self._benchmark.metrics.get(point.metric) if point.test == RUN else None:
            text = done.text if own.pattern else done.stdout
            return samples_of(
                point.metric, own, f"{text}\n{report}" if own.pattern and report else report or text
            )
        if isinstance(found, NoNumber):
            raise found
        if point.metric != ITERATION_US.name:
            return [done.run.wall_s or 0]  # memory is read from the telemetry
        lack = f"it reports no benchmark {point.test}; if that is gone for good, leave it out with `tests`"
        timing = found.get(point.test, NoNumber(lack))
        if isinstance(timing, NoNumber):
            raise timing
        return timing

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

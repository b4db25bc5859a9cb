"""What a suite states about itself: its settings, needs, metrics and cadence, and how it measures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, TypeVar

from pydantic import Field

from gpubench_ops.llama.settings import Settings
from gpubench_ops.records import Environment, Gpu, Job, Metric, Model, Point, Record, Result
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.user_commands import UserProject

ANY_TEST = "*"
NIGHTLY_POINT = "nightly point"  # the `part` of the small case that runs between a rare suite's full ones


class SuiteSettings(Record):
    """The keys that every suite has in gpubench.yaml. Names are chosen by shell-style patterns."""

    hosts: tuple[str, ...] = ("*",)
    environments: tuple[str, ...] = ("*",)
    models: tuple[str, ...] = ("*",)
    pinned: tuple[str, ...] = ()
    every_days: int | None = Field(None, ge=1)
    repeats: int = Field(3, ge=1, le=100)
    timeout_s: float = Field(1800, gt=0)

    def runs_in(self, host: str, environment: Environment) -> bool:
        return matches(self.hosts, host) and matches(self.environments, environment.name, environment.label)


@dataclass(frozen=True)
class Case:
    """One job's worth of points."""

    model: Model
    points: Sequence[Point]
    part: str = ""
    every_days: int = 1  # set by `Suite.scheduled`
    flags: Settings = field(default_factory=dict)  # set by `Suite.under`


@dataclass(frozen=True)
class Room:
    """Where a case is to run, and how long a night is there."""

    host: str
    gpu: Gpu
    environment: Environment
    window_hours: float


@dataclass(frozen=True)
class Needs:
    """What a suite's jobs cannot run without."""

    programs: tuple[str, ...] = ()  # llama.cpp's; with any, a job runs a build
    model: bool = False  # a GGUF file
    torch: bool = False  # in the environment's Python
    gpu: bool = True  # if false, it runs with no GPU lock or telemetry, and has the whole host
    whole_host: bool = False  # no other job may run on the host meanwhile


# One short turn at a point. It gives a sample of that point, and of any other that the same requests show.
Turn = Callable[[Point], Mapping[Point, float]]
Resident = Callable[[], Turn]  # waits until the process has loaded


def python_of(environment: Environment) -> str:
    return environment.python or "python3"


Sides = Literal["builds", "environments"]
S = TypeVar("S", bound=SuiteSettings)


class Suite(ABC, Generic[S]):
    version: int = 1  # raise it when numbers stop being comparable: it starts new series
    settings_type: type[S]
    needs: Needs = Needs()  # the most that any of its cases needs
    metrics: tuple[Metric, ...]  # all that its points use
    # Of its own metrics, those that the gate holds above zero, and from 0 to 100. A difference may be neither.
    above_zero: tuple[Metric, ...] = ()
    shares: tuple[Metric, ...] = ()
    # Its figure in the night's table: a job's first point with this metric and test, which may be ANY_TEST.
    # The label can name that point's `{test}` and parameters.
    headlines: Mapping[str, Point] = {}
    independent_points: bool = False  # whether some of a case's points can be measured without the rest
    runs_projects: bool = False  # whether a case can have a `source` of the user's; see `projects`
    holds_to_reference: bool = False  # whether it compares its output with that of `Job.references`
    every_days: int = 1  # how often a case runs, unless the settings say
    runs_once: bool = False  # a second process would give the same, so `repeats` is not used
    takes_sizes: bool = False  # see `with_sizes`
    # A comparison of these sides adds it, to check each model's output. Two environments are two builds as well.
    checks: Sides | None = None
    when_fine: str = ""  # a comparison's own line on those checks, if they are not to count under "Output"
    shows: str = ""  # what a container's comparison must have from it, whatever the nights run

    @property
    def name(self) -> str:
        """The name of the suite's folder."""
        return type(self).__module__.split(".")[-2]

    @property
    def has_control(self) -> bool:
        """Whether a night runs its cases in pairs with an earlier build, where they run a build at all."""
        return self.runs_projects or (bool(self.needs.programs) and self.independent_points)

    @abstractmethod
    def plan(self, settings: S, environment: Environment, models: Sequence[Model]) -> list[Case]:
        """Returns the cases to run in an environment. `models` are GGUF files, for a suite that needs one."""

    @abstractmethod
    def measure(self, job: Job, settings: S, bench: Bench) -> None:
        """Records `job.points`, which may be fewer than were planned, in `job.repeats` processes each."""

    def settings_after(self, settings: S, points: Sequence[Point], earlier: Sequence[Result]) -> S:
        """Returns the settings with which a comparison's next processes learn most of these points for their time."""
        return settings

    def in_family(self, test: str, metric: str) -> bool:
        """Whether a series is one of a model's many alike, which together raise no more false alerts than one."""
        return False

    def lists_points(self, job: Job) -> bool:
        """Whether only running it shows all of a case's points. If so, it notes them when `job.lists_only`."""
        return False

    def asked_for(self, settings: S, tests: Sequence[str], models: Sequence[str]) -> S:
        """Returns the settings for a comparison that names this suite, and perhaps these patterns."""
        return settings

    def with_sizes(self, settings: S, sizes: Mapping[str, Sequence[int]]) -> S:
        """Returns the settings under a command line's `prompts`, `generations` and `depths`, where it gives them."""
        return settings

    def reproduction_hint(self, test: str) -> str | None:
        """Returns what somebody without gpubench must do besides running a test's commands."""
        return None

    def moving_together(self, points: Sequence[Point]) -> tuple[str, list[Point]]:
        """Returns a name for noisy points of one metric that a change tends to move alike, and those points."""
        return "", []

    def turn_groups(self, job: Job) -> list[list[Point]]:
        """Returns the points that two sides can measure in turns, grouped by the process that stays loaded."""
        return []

    def resident(self, job: Job, settings: S, bench: Bench) -> AbstractContextManager[Resident]:
        """Starts the process for one of `turn_groups`, without waiting for it, and keeps it for the block."""
        raise NotImplementedError

    def under(self, case: Case, flags: Settings) -> Case:
        """Returns a llama.cpp case under a preset's flags. They become parameters of its points, and so name them."""
        points = (point.replace(params={**point.params, **flags}) for point in case.points)
        return replace(case, points=list(dict.fromkeys(points)), flags=flags)

    def sized(self, settings: S, case: Case, room: Room) -> Case:
        """Returns a llama.cpp case, under its flags, with the points whose size depends on the machine."""
        return case

    def projects(self, settings: S) -> Mapping[str, UserProject]:
        """Returns the part of each workload's settings that says where its code is, by the case's model name."""
        return {}

    def metrics_for(self, settings: S) -> Sequence[Metric]:
        """Returns its metrics, with any that the settings declare."""
        return self.metrics

    def needs_for(self, settings: S, model: Model) -> Needs:
        """Returns what the case of one model or workload needs."""
        return self.needs

    def all_needs(self, settings: S) -> Sequence[Needs]:
        """Returns the needs of each kind of case that the settings can give, for a DAG that has planned none."""
        return [self.needs]

    def python(self, environment: Environment) -> str:
        """Returns the Python that runs the suite's torch code."""
        return python_of(environment)

    def more_gpus(self, settings: S) -> Sequence[str]:
        """Returns the addresses of GPUs to lock besides the job's own."""
        return ()

    def nightly_point(self, points: Sequence[Point]) -> Point | None:
        """Returns the one point of a case to measure every night, if the whole case runs less often."""
        return None

    def scheduled(self, settings: S, cases: Sequence[Case]) -> list[Case]:
        """Returns the cases with their cadence, after a nightly case for each that has a nightly point."""
        every_days = settings.every_days or self.every_days
        nightly = [
            Case(case.model, [point], NIGHTLY_POINT, flags=case.flags)
            for case in cases
            if every_days > 1 and (point := self.nightly_point(case.points))
        ]
        return [*nightly, *(replace(case, every_days=every_days) for case in cases)]

"""What a suite is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from pydantic import Field

from gpubench_ops.records import Environment, Job, Metric, Model, Point, Record
from gpubench_ops.runner.bench import Bench


class SuiteSettings(Record):
    """The keys that every suite has in gpubench.yaml. Names are chosen by shell-style patterns."""

    hosts: tuple[str, ...] = ("*",)
    environments: tuple[str, ...] = ("*",)
    models: tuple[str, ...] = ("*",)
    pinned: tuple[str, ...] = ()
    every_days: int | None = Field(None, ge=1)
    repeats: int = Field(3, ge=1, le=100)
    timeout_s: float = Field(1800, gt=0)


@dataclass(frozen=True)
class Case:
    """One job's worth of points."""

    model: Model
    points: Sequence[Point]
    part: str = ""
    every_days: int = 1


@dataclass(frozen=True)
class Needs:
    """What a suite's jobs cannot run without."""

    programs: tuple[str, ...] = ()  # llama.cpp's; with any, a job runs a build
    model: bool = False  # a GGUF file
    gpu: bool = True  # if false, it runs with no GPU lock or telemetry, and has the whole host
    whole_host: bool = False


S = TypeVar("S", bound=SuiteSettings)


class Suite(ABC, Generic[S]):
    name: str
    version: int = 1  # raise it when numbers stop being comparable: it starts new series
    settings_type: type[S]
    needs: Needs = Needs()
    metrics: tuple[Metric, ...]  # all that its points use
    independent_points: bool = False  # whether some of a case's points can be measured without the rest

    @abstractmethod
    def plan(self, settings: S, environment: Environment, models: Sequence[Model]) -> list[Case]:
        """`models` are the host's GGUF files that the settings select."""

    @abstractmethod
    def measure(self, job: Job, settings: S, bench: Bench) -> None:
        """Records `job.points`, which may be fewer than were planned, in `job.repeats` processes each."""

    def more_gpus(self, settings: S) -> Sequence[str]:
        """The addresses of GPUs to lock besides the job's own."""
        return ()

"""A unit of work: one suite on one model in one environment, or a build or command around that."""

from collections.abc import Sequence
from datetime import date
from enum import StrEnum
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, Field, JsonValue

from gpubench_ops.records.base import Record, Scalar, content_id, new_id
from gpubench_ops.records.commits import SHORTEST_COMMIT, is_commit
from gpubench_ops.records.control import Control
from gpubench_ops.records.environment import Environment, Revision
from gpubench_ops.records.good_output import GoodOutput
from gpubench_ops.records.measurement import Point, params_label
from gpubench_ops.records.status import Purpose

NO_GPU = "cpu"
GROUP_MARK = "+"  # between the names of GPUs that work together; no name holds one
IDLE_MIB = 512  # a CUDA context holds more
_DESKTOP_MIB = 5120  # the four desktops that are known hold up to 4,255


class Gpu(Record):
    """A GPU by its configured name. `device` is its PCI address or NVIDIA UUID; the only GPU needs none."""

    name: str = NO_GPU
    device: str | None = None
    idle_mib: float = IDLE_MIB  # what other processes may hold while it counts as idle
    allows_a_desktop: bool = False  # nobody has set `idle_mib`
    members: "tuple[Gpu, ...]" = ()  # if it stands for several

    @classmethod
    def group(cls, members: "Sequence[Gpu]") -> "Gpu":
        """Returns the GPU that stands for these, which one job uses together."""
        if len(members) == 1:
            return members[0]
        name = GROUP_MARK.join(member.name for member in members)
        idle_mib, unset = sum(one.idle_mib for one in members), any(one.allows_a_desktop for one in members)
        return cls(name=name, idle_mib=idle_mib, allows_a_desktop=unset, members=tuple(members))

    def tolerated_mib(self, total_mib: float | None) -> float:
        """Returns what other processes may hold of a GPU of this size, as long as they do no work on it."""
        return max(self.idle_mib, min((total_mib or 0) / 3, _DESKTOP_MIB) if self.allows_a_desktop else 0)


class Model(Record):
    """A GGUF file (the first shard, if it has several), or just a name for a workload without one."""

    name: str
    path: Path | None = None


class Task(StrEnum):
    """What a job does. All but the first are work around the measuring, stored for its failures and logs."""

    MEASURE = "measure"
    BUILD = "build"
    BEFORE = "before"
    REFRESH = "refresh"
    AFTER = "after"
    GPU_CHECK = "host"  # whether a GPU that hung answers again


HOST_COMMANDS = (Task.BEFORE, Task.REFRESH, Task.AFTER)
SideName = Literal["old", "new"]


class PairPosition(Record):
    """Where a job stands in an experiment."""

    experiment: str
    pair: int | None  # None for the result that pools a night's processes
    side: SideName
    build: str | None = None  # the name under which it was asked for


class Job(Record):
    """Holds all that measuring needs, so it runs on a machine with no config file or warehouse."""

    id: str = Field(default_factory=new_id)
    task: Task = Task.MEASURE
    suite: str = ""  # only a job that measures has one
    suite_version: int = 1
    purpose: Purpose
    night: date
    host: str
    gpu: Gpu = Gpu()
    environment: Environment
    model: Model = Model(name="")
    part: str = ""  # tells apart one suite's jobs on the same model
    flags: dict[str, Scalar] = {}  # a preset's llama.cpp settings; its points have them as parameters
    revision: Revision | None = None
    kept: str | None = None  # an earlier build of the environment's own llama.cpp, to run from its kept copy
    source_error: str | None = None  # why there is no revision, though the environment builds
    points: tuple[Point, ...] = ()
    settings: dict[str, JsonValue] = {}
    repeats: int = 1
    warm_up: bool = True
    lists_only: bool = False  # it only notes its `ListedFacts`, and is not stored
    timeout_s: float = 1800  # for each process
    pinned: bool = False
    known_failures: tuple[Point, ...] = ()  # tried again, but expected to fail
    expected_s: float | None = None
    expected_mib: float | None = None
    deadline: AwareDatetime | None = None  # the end of the host's window
    position: PairPosition | None = None
    control: Control | None = None
    # Whose output its own is held to: the first that is on disk, or else its case's.
    references: tuple[str, ...] = ()
    good_output: GoodOutput | None = None

    @property
    def name(self) -> str:
        """The suite, or else the task."""
        return self.suite or self.task.value

    @property
    def label(self) -> str:
        names = (self.name, self.environment.label, self.model.name, self.part, params_label(self.flags))
        return " / ".join(name for name in names if name)

    @property
    def work(self) -> tuple[str, ...]:
        """What it measures, in whichever environment."""
        return self.suite, self.model.name, self.part, params_label(self.flags)

    @property
    def subject(self) -> str:
        """Its model, with the settings of any preset."""
        return f"{self.model.name} ({params_label(self.flags)})" if self.flags else self.model.name

    @property
    def build_key(self) -> str:
        """The same for all jobs that one build serves."""
        recipe = self.environment.recipe
        built = (recipe.source.project, recipe.command) if recipe else None
        return content_id(self.environment.label, built, self.revision and self.revision.commit)

    @property
    def control_id(self) -> str:
        """The id of the job that runs its control."""
        return content_id(self.id, Purpose.CONTROL)

    @property
    def case(self) -> str:
        """What stays the same about this job from night to night."""
        return content_id(self.host, self.gpu.name, self.label)

    def reference_at(self, build: str | None) -> str:
        """Returns the name under which the case's output at one build is kept, however long its commit is spelt."""
        return content_id(self.case, build[:SHORTEST_COMMIT] if build and is_commit(build) else build)

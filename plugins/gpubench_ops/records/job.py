"""A unit of measuring: one suite on one model in one environment."""

from datetime import date
from pathlib import Path

from pydantic import AwareDatetime, Field, JsonValue

from gpubench_ops.records.base import Record, content_id, new_id
from gpubench_ops.records.environment import Environment, Revision
from gpubench_ops.records.measurement import Point
from gpubench_ops.records.status import Purpose

NO_GPU = "cpu"
IDLE_MIB = 512  # a desktop holds less; a CUDA context holds more


class Gpu(Record):
    """A GPU by its configured name. `device` is its PCI address or NVIDIA UUID; the only GPU needs none."""

    name: str = NO_GPU
    device: str | None = None
    idle_mib: float = IDLE_MIB  # what other processes may hold while it counts as idle


class Model(Record):
    """A GGUF file (the first shard, if it has several), or just a name for a workload without one."""

    name: str
    path: Path | None = None


class Job(Record):
    """Holds all that measuring needs, so it runs on a machine with no config file or warehouse."""

    id: str = Field(default_factory=new_id)
    suite: str
    suite_version: int = 1
    purpose: Purpose
    night: date
    host: str
    gpu: Gpu = Gpu()
    environment: Environment
    model: Model
    part: str = ""  # tells apart one suite's jobs on the same model
    revision: Revision | None = None
    source_error: str | None = None  # why there is no revision, though the environment builds
    points: tuple[Point, ...] = ()
    settings: dict[str, JsonValue] = {}
    repeats: int = 1
    warm_up: bool = True
    timeout_s: float = 1800  # for each process
    pinned: bool = False
    known_failures: tuple[Point, ...] = ()  # tried again, but expected to fail
    expected_s: float | None = None
    expected_mib: float | None = None
    deadline: AwareDatetime | None = None  # the end of the host's window

    @property
    def label(self) -> str:
        names = (self.suite, self.environment.label, self.model.name, self.part)
        return " / ".join(name for name in names if name)

    @property
    def case(self) -> str:
        """What stays the same about this job from night to night."""
        return content_id(self.host, self.gpu.name, self.label)

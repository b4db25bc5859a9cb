"""A unit of measuring: one suite on one model in one environment."""

from datetime import date
from pathlib import Path

from pydantic import Field, JsonValue

from gpubench_ops.records.base import Record, new_id
from gpubench_ops.records.environment import Environment, Revision
from gpubench_ops.records.measurement import Point
from gpubench_ops.records.status import Purpose

NO_GPU = "cpu"


class Gpu(Record):
    """A GPU by its configured name. `device` finds it: a PCI address or an NVIDIA UUID, or the host's only GPU."""

    name: str = NO_GPU
    device: str | None = None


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
    revision: Revision | None = None
    points: tuple[Point, ...] = ()
    settings: dict[str, JsonValue] = {}
    repeats: int = 1
    warm_up: bool = True
    timeout_s: float = 1800  # for each process

    @property
    def label(self) -> str:
        return f"{self.suite} / {self.environment.label} / {self.model.name}"

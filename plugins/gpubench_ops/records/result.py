"""What came of one attempt at a job."""

from typing import Literal

from pydantic import AwareDatetime, JsonValue

from gpubench_ops.records.base import Record
from gpubench_ops.records.job import Job
from gpubench_ops.records.measurement import Measurement
from gpubench_ops.records.status import Status


def show_command(result_id: str) -> str:
    return f"gpubench show {result_id[:12]}"


class Fingerprint(Record):
    """What a number depends on besides its series. None is unknown."""

    build: str | None = None  # the llama.cpp commit
    build_options: str | None = None
    toolchain: str | None = None
    image: str | None = None
    variables: str | None = None
    model_hash: str | None = None
    capabilities: str | None = None
    driver: str | None = None
    gpu_name: str | None = None
    power_limit_w: str | None = None
    max_clock_mhz: str | None = None
    performance_level: str | None = None
    kernel: str | None = None
    kernel_options: str | None = None
    cpu: str | None = None
    cpu_governor: str | None = None
    ram_gib: str | None = None
    os: str | None = None
    extra: dict[str, str] = {}

    def flat(self) -> dict[str, str]:
        """The known fields, with the extra ones beside them."""
        return {**self.extra, **self.model_dump(exclude={"extra"}, exclude_none=True)}

    @classmethod
    def from_flat(cls, fields: dict[str, str]) -> "Fingerprint":
        own = {name: value for name, value in fields.items() if name in cls.model_fields and name != "extra"}
        return cls.model_validate({**own, "extra": {k: v for k, v in fields.items() if k not in own}})


class TracePoint(Record):
    """The highest memory since the previous point, and the sensors at this one."""

    at_s: float
    vram_mib: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None


class Telemetry(Record):
    """The GPU while one process ran. Every None has its reason in `unknown`."""

    peak_vram_mib: float | None = None
    vram_source: str | None = None
    vram_by_gpu_mib: tuple[float | None, ...] = ()  # each one's peak, where a job has several
    total_vram_mib: float | None = None
    peak_ram_mib: float | None = None
    mean_power_w: float | None = None
    energy_j: float | None = None
    power_includes_cpu: bool | None = None  # and the energy: an APU has one sensor for the whole chip
    max_temperature_c: float | None = None
    median_clock_mhz: float | None = None
    throttled: tuple[str, ...] = ()
    other_processes: tuple[str, ...] = ()
    others_vram_mib: float | None = None
    sample_interval_ms: float | None = None
    trace: tuple[TracePoint, ...] = ()
    unknown: dict[str, str] = {}


class Run(Record):
    """One supervised process."""

    label: str
    command: tuple[str, ...] = ()
    status: Status
    detail: str | None = None
    exit_code: int | None = None
    wall_s: float | None = None
    backend: str | None = None  # the one that llama.cpp says it used
    log: str | None = None  # a file beside the result file
    telemetry: Telemetry = Telemetry()


class Result(Record):
    format: Literal[1] = 1
    id: str
    job: Job
    status: Status
    detail: str | None = None
    started_at: AwareDatetime
    finished_at: AwareDatetime
    fingerprint: Fingerprint = Fingerprint()
    measurements: tuple[Measurement, ...] = ()
    runs: tuple[Run, ...] = ()
    facts: dict[str, JsonValue] = {}  # what a suite learnt besides numbers, such as the GDN mode

    @property
    def in_words(self) -> str:
        """How it ended, and for a failure where its log is."""
        said = ": ".join(filter(None, [self.status.value, self.detail]))
        return f"{said} ({show_command(self.id)})" if self.status.is_failure else said

    @property
    def cut_short(self) -> bool:
        """Whether the job had begun to run its processes when the host's window closed."""
        deadline = self.job.deadline
        return self.status is Status.DEFERRED and bool(
            self.runs and deadline and self.finished_at >= deadline
        )

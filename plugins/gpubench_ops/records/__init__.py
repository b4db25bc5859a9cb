"""The frozen, typed records that pass between the layers as JSON."""

from gpubench_ops.records.base import Record, Scalar, content_id, new_id, utc_now
from gpubench_ops.records.environment import Backend, Environment, Place, Recipe, Revision, Source
from gpubench_ops.records.job import NO_GPU, Gpu, Job, Model, Task
from gpubench_ops.records.measurement import Direction, Measurement, Point
from gpubench_ops.records.metric import (
    GPU_US,
    KERNEL_US,
    LOAD_S,
    PEAK_RAM_MIB,
    PEAK_VRAM_MIB,
    TOKENS_PER_S,
    WALL_S,
    Metric,
)
from gpubench_ops.records.result import Fingerprint, Result, Run, Telemetry, TracePoint
from gpubench_ops.records.status import WATCHED_PURPOSES, Purpose, Status

__all__ = [
    "GPU_US",
    "KERNEL_US",
    "LOAD_S",
    "NO_GPU",
    "PEAK_RAM_MIB",
    "PEAK_VRAM_MIB",
    "TOKENS_PER_S",
    "WALL_S",
    "WATCHED_PURPOSES",
    "Backend",
    "Direction",
    "Environment",
    "Fingerprint",
    "Gpu",
    "Job",
    "Measurement",
    "Metric",
    "Model",
    "Place",
    "Point",
    "Purpose",
    "Recipe",
    "Record",
    "Result",
    "Revision",
    "Run",
    "Scalar",
    "Source",
    "Status",
    "Task",
    "Telemetry",
    "TracePoint",
    "content_id",
    "new_id",
    "utc_now",
]

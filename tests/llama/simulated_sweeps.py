"""Sweep results with made-up peaks: the exact buffers and a fixed overhead."""

from datetime import date

from gpubench_ops.llama.memory.sweep import SUITE_NAME, sweep_point
from gpubench_ops.llama.memory_sizes import RunShape, exact_mib
from gpubench_ops.records import Environment, Job, Model, Purpose, Result, Status, new_id, utc_now
from gpubench_ops.runner.bench import memory_metric


def simulated_sweep(
    layout, overhead_mib, *, name="radv", day=1, purpose=Purpose.NIGHTLY, status=Status.OK, fails_at=None
):
    environment = Environment(name=name, backend="cpu" if name == "cpu" else "vulkan")
    measurements = []
    for run in map(RunShape, (2048, 4096, 8192, 16384)):
        point = sweep_point(memory_metric(environment), run)
        if fails_at and run.context >= fails_at:
            measurements.append(point.failed(Status.OUT_OF_MEMORY, "simulated", marks=["expected"]))
        else:
            measurements.append(
                point.measured([[exact_mib(layout, run, on_gpu=name != "cpu") + overhead_mib]])
            )
    job = Job(
        suite=SUITE_NAME,
        purpose=purpose,
        night=date(2026, 1, day),
        host="box",
        environment=environment,
        model=Model(name="m"),
    )
    return Result(
        id=new_id(),
        job=job,
        status=status,
        started_at=utc_now(),
        finished_at=utc_now(),
        measurements=measurements,
        facts={"memory_layout": layout.model_dump(mode="json")},
    )

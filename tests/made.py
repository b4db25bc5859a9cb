"""Made-up records for tests."""

from datetime import UTC, date, datetime, time, timedelta

from gpubench_ops.quality import gate
from gpubench_ops.records import (
    TOKENS_PER_S,
    Environment,
    Fingerprint,
    Gpu,
    Job,
    Model,
    Purpose,
    Result,
    Status,
    new_id,
)
from gpubench_ops.warehouse.loading import load_results

FIRST_NIGHT = date(2026, 3, 1)
PP512 = TOKENS_PER_S.at("pp512", n_ubatch=512, flash_attn=1)
TG128 = TOKENS_PER_S.at("tg128", n_ubatch=512, flash_attn=1)


def night(number):
    return FIRST_NIGHT + timedelta(days=number)


def job(number=0, *, environment="radv", model="qwen", points=(PP512,), **fields):
    if isinstance(environment, str):
        environment = Environment(name=environment, backend="vulkan")
    usual = {"suite": "gdn", "purpose": Purpose.NIGHTLY, "host": "box", "gpu": Gpu(name="gpu0")}
    model = Model(name=model) if isinstance(model, str) else model
    return Job(**usual | fields, night=night(number), environment=environment, model=model, points=points)


def result(of_job, values, *, fingerprint=None, minute=0, seconds=60, **fields):
    """`values` holds, for each of the job's points, a number or the Status of a failure."""
    measurements = [
        point.failed(value, "made up") if isinstance(value, Status) else point.measured([[value]])
        for point, value in zip(of_job.points, values, strict=True)
    ]
    started = datetime.combine(of_job.night, time(1), UTC) + timedelta(minutes=minute)
    usual = {
        "id": new_id(),
        "status": next((value for value in values if isinstance(value, Status)), Status.OK),
        "measurements": measurements,
        "fingerprint": Fingerprint.from_flat(fingerprint or {}),
    }
    return Result(
        **usual | fields, job=of_job, started_at=started, finished_at=started + timedelta(seconds=seconds)
    )


def store(warehouse, results, *, gated=False):
    with warehouse.writing() as session:
        return load_results(session, results, gate.quarantine(results) if gated else {})

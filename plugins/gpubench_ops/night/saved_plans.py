"""Plans stay on their host, since jobs may hold secret variables. Airflow passes only tickets around."""

import time
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from gpubench_ops.errors import InputError
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.night.planning import Plan
from gpubench_ops.records import Job, new_id

_KEPT_S = 30 * 86400


class Ticket(TypedDict):
    plan: str
    job: str
    label: str


def _path(plan_id: str) -> Path:
    return state_folder("plans") / f"{Path(plan_id).name}.json"


def save_plan(plan: Plan) -> str:
    for old in state_folder("plans").iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _KEPT_S:
                old.unlink()
    plan_id = new_id()
    write_atomically(_path(plan_id), plan.model_dump_json(), mode=0o600)
    return plan_id


def read_plan(plan_id: str) -> Plan:
    if not _path(plan_id).exists():
        raise InputError.at(
            _path(plan_id), None, "this machine has no such plan; clear the run's plan task too"
        )
    return Plan.model_validate_json(_path(plan_id).read_bytes())


def ticket(plan_id: str, job: Job) -> Ticket:
    return Ticket(plan=plan_id, job=job.id, label=job.label.partition(" / ")[2])


def redeem(given: Ticket) -> Job:
    """Whoever runs a job a second time wants it run, even after the window that it was planned for."""
    plan = read_plan(given["plan"])
    job = next(job for job in (*plan.builds, *plan.jobs) if job.id == given["job"])
    redeemed = state_folder("plans") / f"{job.id}.redeemed"
    again = redeemed.exists()
    redeemed.touch()
    return job.replace(deadline=None) if again else job

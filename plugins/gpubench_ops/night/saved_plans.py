"""Plans stay on their host, since jobs may hold secret variables. Airflow passes only tickets around."""

import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NotRequired, TypedDict

from gpubench_ops.config import Config
from gpubench_ops.errors import InputError
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.night.cases import CaseSelection, Catalogue, with_revisions
from gpubench_ops.night.planning import Plan
from gpubench_ops.night.progress import Progress
from gpubench_ops.records import Job, Purpose, Task, new_id
from gpubench_ops.records.earlier_releases import from_file

_KEPT_S = 30 * 86400


class Ticket(TypedDict):
    plan: str
    job: str
    label: str
    more: NotRequired[list[str]]  # further jobs, where a stage has more than Airflow can map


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
    return from_file(Plan, _path(plan_id).read_bytes())


def ticket(plan_id: str, job: Job) -> Ticket:
    return Ticket(plan=plan_id, job=job.id, label=job.label.partition(" / ")[2])


def redeem(given: Ticket, try_number: int) -> tuple[list[Job], bool]:
    """Returns a ticket's jobs, and whether an earlier try had them, as when somebody clears a task."""
    plan = read_plan(given["plan"])
    jobs = {job.id: job for job in (*plan.builds, *plan.jobs)}
    redeemed = state_folder("plans") / f"{Path(given['job']).name}.redeemed"
    if not redeemed.exists():
        redeemed.write_text(str(try_number))
    return [jobs[id_] for id_ in (given["job"], *given.get("more", ()))], redeemed.read_text() != str(
        try_number
    )


def as_configured_now(config: Config, job: Job, as_of: datetime) -> Job:
    """Returns a planned job for a second try: with today's config, and with no deadline.

    Whoever runs a job again has usually fixed something, and wants it run even after its window.
    """
    now = _from_catalogue(config, job)
    environment = now.environment
    if job.purpose is Purpose.BACKFILL and job.revision and environment.recipe:
        environment = environment.replace(build=True)  # a backfill builds wherever it can
    changes: dict[str, object] = {
        "environment": environment,
        "gpu": now.gpu,
        "model": now.model,
        "deadline": None,
    }
    if now.settings != job.settings:
        changes |= {name: getattr(now, name) for name in ("settings", "points", "repeats", "timeout_s")}
    is_same_build = (environment.recipe, environment.build) == (job.environment.recipe, job.environment.build)
    if now.settings != job.settings or not is_same_build:
        changes["control"] = None
    job = job.replace(**changes)
    if is_same_build and not job.source_error:
        return job
    return with_revisions([job.replace(revision=None, source_error=None)], as_of)[0]


def _from_catalogue(config: Config, job: Job) -> Job:
    jobs: list[Job] = []
    if job.host in config.hosts:
        selection = CaseSelection([job.suite] if job.suite else (), [job.environment.label])
        catalogue = Catalogue(config, job.host, job.night, Purpose.NIGHTLY, selection)
        jobs = [c.job for c in catalogue.candidates() if c.job.environment.label == job.environment.label]
    if job.task is Task.BUILD:
        same = (one for one in jobs if one.environment.project == job.environment.project)
        found = next((job.replace(environment=one.environment) for one in same), None)
    else:
        found = next((one for one in jobs if one.work == job.work), None)
    if found is None:
        raise InputError(f"the config no longer has {job.label}; clear the run's plan task too")
    return found


def progress_at(given: Ticket) -> Progress:
    """Returns a plan's progress, for the process that runs this ticket."""
    plan = read_plan(given["plan"])
    begun = {path.stem for path in state_folder("plans").glob("*.redeemed")} - {given["job"]}
    jobs = sorted((*plan.builds, *plan.jobs), key=lambda job: job.id not in begun)
    return Progress(jobs, sum(job.id in begun for job in jobs))

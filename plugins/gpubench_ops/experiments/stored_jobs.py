"""Turns a stored result back into a job that today's machine can run."""

from sqlalchemy.orm import Session

from gpubench_ops.config import Config
from gpubench_ops.errors import JobFailed
from gpubench_ops.night.cases import with_project
from gpubench_ops.night.model_names import as_it_is_now
from gpubench_ops.records import Job, Status
from gpubench_ops.warehouse.results import read_result


def job_of(session: Session, config: Config, result_id: str) -> Job:
    """Returns the result's job. Its environment is the config's, since a stored one lacks its secrets."""
    stored = read_result(session, result_id)
    assert stored
    job = stored.result.job
    configured = config.environments(job.host) if job.host in config.hosts else []
    environment = next((e for e in configured if e.label == job.environment.label), None)
    if environment is None:
        raise JobFailed(Status.ENVIRONMENT_ERROR, f"the config no longer has {job.environment.label}")
    # Its suite may have left the config.
    programs = sorted({*environment.programs, *job.environment.programs})
    job = with_project(config, job.replace(environment=environment.replace(programs=programs)))
    job = job.replace(model=as_it_is_now(job.host, config.hosts[job.host].models, job.model))
    revision, recipe = job.revision, job.environment.recipe
    if revision and recipe:
        revision = revision.replace(source=recipe.source)
    return job.replace(revision=revision, position=None, control=None)

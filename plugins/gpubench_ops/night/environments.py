"""Gets environments ready: refreshes them, builds their llama.cpp, and looks at what they are now."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from gpubench_ops.config import Config
from gpubench_ops.errors import BadEnvironment, BuildFailed, JobFailed
from gpubench_ops.host.supervisor import Command, Supervisor, supervise
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.llama.build.built_programs import forget_build, note_build
from gpubench_ops.llama.build.projects import builder_for
from gpubench_ops.llama.identity import build_name
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.night.cases import with_revisions
from gpubench_ops.records import (
    Environment,
    Fingerprint,
    Job,
    Model,
    Place,
    Purpose,
    Result,
    Task,
    utc_now,
)
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.attempt import attempt
from gpubench_ops.runner.job_gpu import device_of
from gpubench_ops.runner.registry import runs_a_build
from gpubench_ops.runner.survey import survey

log = logging.getLogger(__name__)

_COMMAND_TIMEOUT_S = 3600


def beside(job: Job, task: Task, subject: str) -> Job:
    """Returns a job for some work around this one, on the same night and in the same environment."""
    return Job(
        task=task,
        purpose=job.purpose,
        night=job.night,
        host=job.host,
        gpu=job.gpu,
        environment=job.environment,
        model=Model(name=subject),
        revision=job.revision,
        source_error=job.source_error,
    )


def build_of(job: Job) -> Job:
    return beside(job, Task.BUILD, job.environment.project or "llama.cpp")


def build_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Returns a build job for each environment and commit that these jobs need, and then those of their controls."""
    controls = [
        job.replace(purpose=Purpose.CONTROL, revision=job.control.revision)
        for job in jobs
        if job.control and job.control.revision
    ]
    building = {
        job.build_key: job for job in (*jobs, *controls) if job.environment.build and runs_a_build(job)
    }
    return list(map(build_of, building.values()))


def build(job: Job, results: Path, check_in: Callable[[], None]) -> Result:
    with attempt(job, results) as this:
        if job.revision is None:
            raise BuildFailed(job.source_error or "the environment has no source")
        builder = builder_for(job.environment, job.revision, this.folder, check_in=check_in)
        this.other_runs = builder.runs
        forget_build(job.environment, job.revision.commit)
        built = builder.ensure(retry=True)
        note_build(job.environment, built)
        this.fingerprint = Fingerprint(
            build=built.commit, build_options=built.options, toolchain=built.toolchain
        )
        if job.purpose is Purpose.NIGHTLY and not job.environment.project:
            build_cache.note_latest(job.environment.label, built)
        if not builder.runs:
            log.info("Reusing the build of %s for %s", built.commit[:17], job.environment.label)
    return this.result


def run_on_host(job: Job, command: Sequence[str], results: Path) -> Result:
    """Runs a user's `refresh`, `before` or `after` command. What it leaves running, such as a server, stays."""
    # The job holds the command, so that the attempt knows which words to take out of its log.
    job = job.replace(environment=job.environment.replace(refresh=command))
    with attempt(job, results) as this, supervise(Place(), None, whole_host=True) as supervisor:
        log_path = this.folder / f"{job.name}.log"
        finished = supervisor.run_leaving_daemons(
            Command(command, job.name, _COMMAND_TIMEOUT_S, log_path=log_path)
        )
        this.other_runs = [finished.run]
        if not finished.ok:
            raise BadEnvironment(f"the `{job.name}` command failed: {finished.reason}")
    return this.result


def _own_build(supervisor: Supervisor, environment: Environment) -> str | None:
    with suppress(JobFailed):  # measuring will report it
        return build_name(LlamaInstall(supervisor, environment, None, circumstances=None))
    return None


class Surveys:
    """Finds each environment's driver, image, kernel and own llama.cpp, once. One that does not start has none."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str, bool], dict[str, str]] = {}
        self.failures: dict[str, str] = {}  # by environment label

    def of(self, job: Job) -> dict[str, str]:
        key = (job.environment.label, job.gpu.name, job.environment.build)
        if key not in self._known:
            try:
                gpu = device_of(job.gpu, job.environment.backend) if job.gpu.name != "cpu" else None
                with supervise(job.environment.place, gpu, whole_host=False) as supervisor:
                    fields = survey(supervisor, job.environment)
                    if not job.environment.build:
                        fields["build"] = _own_build(supervisor, job.environment)
            except JobFailed as failure:
                self.failures[job.environment.label] = failure.reason
                log.warning("%s: %s", job.environment.label, failure.reason)
                fields = {}
            self._known[key] = {name: value for name, value in fields.items() if value}
        return self._known[key]


def builds_now(config: Config, host: str, patterns: Sequence[str]) -> list[Job]:
    """Returns build jobs for the environments' sources as they stand now."""
    jobs = [
        Job(
            task=Task.BUILD,
            purpose=Purpose.MANUAL,
            night=config.night_of(utc_now()),
            host=host,
            gpu=config.hosts[host].gpu_of(environment.name),
            environment=environment,
            model=Model(name="llama.cpp"),
        )
        for environment in config.environments(host)
        if matches(patterns, environment.name, environment.label) and environment.build
    ]
    return with_revisions(jobs, None)

"""Which cases a backfill, a baseline or a comparison measures."""

from dataclasses import dataclass, replace
from datetime import date

from gpubench_ops.config import Config
from gpubench_ops.llama.gguf.model_files import names_of
from gpubench_ops.night.cases import Candidate, CaseSelection, Catalogue, is_pinned, with_project
from gpubench_ops.records import Job, Purpose, Record
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.registry import all_suites, needs_of, runs_a_build
from gpubench_ops.warehouse.narrowing import refuse_unmatched


class Choice(Record):
    """With nothing given, the pinned cases. All but `suites` and `driver` are patterns."""

    hosts: tuple[str, ...] = ()
    environments: tuple[str, ...] = ()
    suites: tuple[str, ...] = ()
    models: tuple[str, ...] = ()  # instead of the pinned ones
    driver: str | None = None

    def __str__(self) -> str:
        given = self.model_dump(exclude_defaults=True)
        return "; ".join(f"{k}: {v if isinstance(v, str) else ', '.join(v)}" for k, v in given.items())


@dataclass(frozen=True)
class Chosen:
    jobs: list[Job]
    notes: list[str]
    problems: list[str]


def in_baseline(config: Config, job: Job) -> Job | None:
    """The same case in the environment that the job's own names as its `baseline`."""
    host = config.hosts[job.host]
    name = host.environments[job.environment.name].baseline
    variants = {e.variant: e for e in config.environments(job.host) if e.name == name}
    if not name:
        return None
    gpu = host.gpu_of(name) if needs_of(job).gpu else job.gpu
    return with_project(
        config, job.replace(environment=variants.get(job.environment.variant, variants[""]), gpu=gpu)
    )


def _counts_as_pinned(config: Config, candidate: Candidate) -> bool:
    """A new toolbox takes over the pins of its baseline."""
    job, settings = candidate.job, config.suites.get(candidate.job.suite)
    if job.pinned or not settings or candidate.every_days > 1:
        return job.pinned
    baseline = in_baseline(config, job)
    return baseline is not None and is_pinned(settings, baseline.environment.label, job.model)


def runs_llama(config: Config) -> bool:
    return any(all_suites()[name].needs.programs for name in config.suites)


def _building(job: Job) -> Job:
    builds = job.environment.recipe is not None and runs_a_build(job)
    return job.replace(environment=job.environment.replace(build=builds))


def choose(
    config: Config,
    host: str,
    night: date,
    purpose: Purpose,
    choice: Choice,
    *,
    build_if_possible: bool = False,
) -> Chosen:
    """With `build_if_possible`, an environment that has a source builds from it even with `build: false`."""
    refuse_unmatched(choice.hosts, set(config.hosts), "host")
    everywhere = [environment for name in config.hosts for environment in config.environments(name)]
    refuse_unmatched(choice.environments, {n for e in everywhere for n in (e.name, e.label)}, "environment")
    if choice.hosts and not matches(choice.hosts, host):
        return Chosen([], [], [])
    selection = CaseSelection(choice.suites, choice.environments or ("*",))
    catalogue = Catalogue(config, host, night, Purpose.NIGHTLY, selection)
    candidates = [replace(c, job=c.job.replace(purpose=purpose)) for c in catalogue.candidates()]
    notes = [f"Chosen by {choice}."] if str(choice) else []
    # A config that runs no build at all, such as one of commands alone, has only its other cases to go by.
    has_builds = runs_llama(config) or any(runs_a_build(c.job) for c in candidates)

    def is_usual(candidate: Candidate) -> bool:
        return bool(choice.suites) or (
            candidate.every_days == 1 and runs_a_build(candidate.job) == has_builds
        )

    if choice.models:
        if candidates and len(config.hosts) == 1:  # else the model may be on another host
            refuse_unmatched(choice.models, {n for c in candidates for n in names_of(c.job.model)}, "model")
        wanted = [c for c in candidates if is_usual(c) or c.job.pinned]
        jobs = [c.job for c in wanted if matches(choice.models, *names_of(c.job.model))]
    elif not (jobs := [c.job for c in candidates if _counts_as_pinned(config, c)]):
        jobs = [c.job for c in candidates if is_usual(c)]
        which = (
            "case of these suites" if choice.suites else "nightly case" + " that runs a build" * has_builds
        )
        notes += [f"None of these cases is pinned on {host}, so every {which} is used."] if jobs else []
    if not choice.suites:  # a driver that gives other logits is worse, however fast
        cases = {(job.environment.label, job.subject) for job in jobs}
        checks = (c.job for c in candidates if all_suites()[c.job.suite].holds_to_reference)
        jobs += [job for job in checks if job not in jobs and (job.environment.label, job.subject) in cases]
    used = {job.environment.name for job in jobs}
    notes += [
        f"{name} names a baseline, but no suite has a pinned case for it: see the suites' `environments`."
        for name, settings in config.hosts[host].environments.items()
        if settings.baseline and name not in used and not str(choice)
    ]
    return Chosen([_building(job) for job in jobs] if build_if_possible else jobs, notes, catalogue.problems)

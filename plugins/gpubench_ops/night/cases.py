"""Every job that a config asks of a host, before the night's time is shared out."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import cache, cached_property, partial

from gpubench_ops.config import Config
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.llama.build.source import resolve
from gpubench_ops.llama.gguf.model_files import names_of
from gpubench_ops.night.model_names import HostModels, host_models
from gpubench_ops.records import (
    Environment,
    Gpu,
    Job,
    Model,
    Point,
    Purpose,
    Recipe,
    Revision,
    Source,
    Status,
    Task,
)
from gpubench_ops.records.hidden import HIDDEN
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.concealing import Keys, is_own_command, with_commands
from gpubench_ops.runner.registry import all_suites, runs_a_build
from gpubench_ops.runner.suite import Case, Room, SuiteSettings
from gpubench_ops.runner.user_commands import argv_of


@dataclass(frozen=True)
class CaseSelection:
    """Narrows what the config asks for. Environments and models are patterns."""

    suites: Sequence[str] = ()
    environments: Sequence[str] = ("*",)
    models: Sequence[str] = ("*",)
    model_files: Sequence[Model] = ()  # instead of the host's, whatever patterns a suite has


@dataclass(frozen=True)
class Candidate:
    job: Job
    every_days: int = 1
    family: str = ""  # its model's architecture
    size_mib: float = 0  # of its model's files


def is_pinned(settings: SuiteSettings, environment: str, model: Model) -> bool:
    names = names_of(model)
    return matches(settings.pinned, *names, *(f"{environment}/{name}" for name in names))


def is_pinned_on(config: Config, host: str, model: Model) -> bool:
    """Tells whether any suite pins the model in any of the host's environments."""
    labels = [environment.label for environment in config.environments(host)]
    return any(is_pinned(settings, label, model) for settings in config.suites.values() for label in labels)


@dataclass
class Catalogue:
    """Lists the jobs that a config asks of one host, and the problems met in planning them."""

    config: Config
    host: str
    night: date
    purpose: Purpose
    selection: CaseSelection = field(default_factory=CaseSelection)
    problems: list[str] = field(default_factory=list)
    # The problems that stopped a case, with its suite.
    unplanned: list[tuple[str, str]] = field(default_factory=list)

    @cached_property
    def _found(self) -> HostModels:
        if self.selection.model_files:
            return HostModels(list(self.selection.model_files), [], [])
        found = host_models(self.host, self.config.hosts[self.host].models)
        self.problems += found.problems
        if not (found.readable or found.problems):
            self.problems.append(f"{self.host} has no GGUF model: list its folders under `models`")
        return found

    @property
    def models(self) -> Sequence[Model]:
        return self._found.readable

    @property
    def lost(self) -> Sequence[Model]:
        return self._found.lost

    def candidates(self) -> list[Candidate]:
        found = []
        config = self.config.with_suites(self.selection.suites)
        environments = [
            e for e in config.environments(self.host) if matches(self.selection.environments, e.name, e.label)
        ]
        for name in self.selection.suites or config.suites:
            for environment in environments:
                if config.suites[name].runs_in(self.host, environment):
                    found += self._candidates(name, config.suites[name], environment)
        # A model's jobs follow one another, so that it is read from disk less often.
        return sorted(found, key=lambda candidate: candidate.job.model.name)

    def _candidates(self, name: str, settings: SuiteSettings, environment: Environment) -> list[Candidate]:
        suite = all_suites()[name]
        # A pinned model that is lost still gets its jobs, so that their failure is stored and told.
        has_models = suite.needs.model and bool(settings.models or self.selection.model_files)
        lost = self.lost if has_models and self.purpose is not Purpose.MANUAL else []
        lost = [model for model in lost if is_pinned(settings, environment.label, model)]
        models = [*self.models, *lost] if has_models else []
        if not self.selection.model_files:
            models = [model for model in models if matches(settings.models, *names_of(model))]
        cases = []
        # Model by model, so that one that cannot be planned takes no other with it. Then what needs none.
        for group in [*([model] for model in models), []]:
            try:
                cases += suite.plan(settings, environment, group)
            except InputError as error:
                self.problems.append(f"{name} in {environment.label}: {error}")
                self.unplanned.append((name, self.problems[-1]))
        if suite.needs.programs:
            cases = [one for case in cases for one in self._under_presets(name, settings, environment, case)]
        projects = suite.projects(settings)
        cases = [
            case
            for case in cases
            if (project := projects.get(case.model.name)) is None
            or matches(project.environments, environment.name, environment.label)
        ]
        if self.purpose is not Purpose.MANUAL:
            cases = suite.scheduled(settings, cases)
        candidates = []
        for case in (case for case in cases if matches(self.selection.models, *names_of(case.model))):
            uses_a_gpu = suite.needs_for(settings, case.model).gpu
            job = Job(
                suite=name,
                suite_version=suite.version,
                purpose=self.purpose,
                night=self.night,
                host=self.host,
                gpu=self.config.hosts[self.host].gpu_of(environment.name) if uses_a_gpu else Gpu(),
                environment=environment,
                model=case.model,
                part=case.part,
                flags=dict(case.flags),
                points=tuple(case.points),
                settings=settings.model_dump(mode="json"),
                repeats=settings.repeats,
                timeout_s=settings.timeout_s,
                pinned=is_pinned(settings, environment.label, case.model) and case.every_days == 1,
            )
            job = with_project(self.config, job)
            if case.model not in lost:
                candidates.append(Candidate(job, case.every_days))
            elif job.pinned:
                candidates.append(Candidate(job))
                if (problem := self._loss_of(case.model)) not in self.problems:
                    self.problems.append(problem)
        return candidates

    def _loss_of(self, model: Model) -> str:
        problem = f"{model.path}: is pinned, but missing or unreadable"
        if copy := self._found.copies.get(model.name):
            command = shlex.join(["gpubench", "alias", "--of", "model", model.name, copy])
            return f"{problem}. {copy} has the same contents: to go on with it, run `{command}`"
        return problem

    def _under_presets(
        self, suite: str, settings: SuiteSettings, environment: Environment, case: Case
    ) -> list[Case]:
        """Returns a case under each combination of flags that applies to it. No series is in two of them."""
        presets = (
            p for p in self.config.presets.values() if p.applies_to(suite, environment, names_of(case.model))
        )
        combinations = [flags for preset in presets for flags in preset.combinations()] or [{}]
        cases, planned, host = [], set[Point](), self.config.hosts[self.host]
        room = Room(self.host, host.gpu_of(environment.name), environment, host.window_hours)
        for flags in sorted(combinations, key=bool):  # the default case keeps all its points
            one = all_suites()[suite].under(case, flags) if flags else case
            one = all_suites()[suite].sized(settings, one, room)
            points = [point for point in one.points if point not in planned]
            if not planned or any(point.watched for point in points):
                cases.append(replace(one, points=points))
                planned.update(points)
        return cases


def _configured_command(config: Config, job: Job, keys: Keys, command: object) -> object:
    """A stored job has only the names of its commands, so it runs today's."""
    if HIDDEN not in str(command) or not is_own_command(keys, job.model.name):
        return command
    found = config.suites[job.suite].model_dump(mode="json") if job.suite in config.suites else None
    for key in keys:
        found = found.get(key) if isinstance(found, dict) else None
    if not found:
        raise JobFailed(
            Status.ENVIRONMENT_ERROR, f"the config no longer has suites.{job.suite}.{'.'.join(keys)}"
        )
    return found


def with_project(config: Config, job: Job) -> Job:
    """Returns a job with what it needs of its workload: its commands, and any `source` to build. Raises JobFailed."""
    suite = all_suites()[job.suite]
    job = job.replace(settings=with_commands(job.settings, partial(_configured_command, config, job)))
    if not suite.runs_projects:
        return job
    project = suite.projects(suite.settings_type.model_validate(job.settings)).get(job.model.name)
    if not (project and project.source):
        return job
    if project.source not in config.sources:
        raise JobFailed(Status.ENVIRONMENT_ERROR, f"the config no longer has the source {project.source}")
    source = Source(**dict(config.sources[project.source]), project=project.source)
    recipe = Recipe(source=source, command=tuple(argv_of(project.build, {}) if project.build else ()))
    return job.replace(environment=job.environment.replace(recipe=recipe, build=True))


def with_revisions(jobs: Sequence[Job], as_of: datetime | None) -> list[Job]:
    """Returns the jobs with the revision that each must build.

    Each source is resolved once, so that all of a night's environments measure the same commit.
    """

    @cache
    def resolved(source: Source) -> tuple[Revision | None, str | None]:
        try:
            return resolve(source, as_of), None
        except JobFailed as failure:
            return None, failure.reason

    def with_revision(job: Job) -> Job:
        recipe = job.environment.recipe
        if not (recipe and job.environment.build and (job.task is Task.BUILD or runs_a_build(job))):
            return job
        revision, error = resolved(recipe.source)
        return job.replace(revision=revision, source_error=error)

    return list(map(with_revision, jobs))

"""Every job that a config asks of a host, before the night's time is shared out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import cache, cached_property

from gpubench_ops.config import Config
from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.llama.build.source import resolve
from gpubench_ops.night.model_names import HostModels, host_models
from gpubench_ops.records import Environment, Gpu, Job, Model, Purpose, Revision, Source, Task
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.runner.suite import SuiteSettings


@dataclass(frozen=True)
class Selection:
    """Narrows what the config asks for. Environments and models are patterns."""

    suites: Sequence[str] = ()
    environments: Sequence[str] = ("*",)
    models: Sequence[str] = ("*",)
    model_files: Sequence[Model] = ()  # instead of the host's, whatever patterns a suite has


@dataclass(frozen=True)
class Candidate:
    job: Job
    every_days: int = 1


def is_pinned(settings: SuiteSettings, environment: str, model: Model) -> bool:
    return matches(settings.pinned, model.name, f"{environment}/{model.name}")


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
    selection: Selection = field(default_factory=Selection)
    problems: list[str] = field(default_factory=list)
    unplanned: list[tuple[str, str]] = field(
        default_factory=list
    )  # those that stopped a case, with its suite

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

    def candidates(self) -> list[Candidate]:
        found = []
        for name in self.selection.suites or self.config.suites:
            if name not in all_suites():
                raise InputError(f"there is no suite {name!r}; {suggestion(name, all_suites())}")
            settings = self.config.suites.get(name) or all_suites()[name].settings_type()
            if not matches(settings.hosts, self.host):
                continue
            for environment in self.config.environments(self.host):
                names = (environment.name, environment.label)
                if matches(settings.environments, *names) and matches(self.selection.environments, *names):
                    found += self._candidates(name, settings, environment)
        # A model's jobs follow one another, so that it is read from disk less often.
        return sorted(found, key=lambda candidate: candidate.job.model.name)

    def _candidates(self, name: str, settings: SuiteSettings, environment: Environment) -> list[Candidate]:
        suite = all_suites()[name]
        # A pinned model that is lost still gets its jobs, so that their failure is stored and told.
        lost = self._found.lost if suite.needs.model and self.purpose is not Purpose.MANUAL else []
        lost = [model for model in lost if is_pinned(settings, environment.label, model)]
        models = [*self.models, *lost] if suite.needs.model else []
        if not self.selection.model_files:
            models = [model for model in models if matches(settings.models, model.name)]
        cases = []
        # Model by model, so that one that cannot be planned takes no other with it.
        for group in ([model] for model in models) if suite.needs.model else [[]]:
            try:
                cases += suite.plan(settings, environment, group)
            except InputError as error:
                self.problems.append(f"{name} in {environment.label}: {error}")
                self.unplanned.append((name, self.problems[-1]))
        if self.purpose is not Purpose.MANUAL:
            cases = suite.scheduled(settings, cases)
        candidates = []
        for case in (case for case in cases if matches(self.selection.models, case.model.name)):
            job = Job(
                suite=name,
                suite_version=suite.version,
                purpose=self.purpose,
                night=self.night,
                host=self.host,
                gpu=self.config.hosts[self.host].gpu_of(environment.name) if suite.needs.gpu else Gpu(),
                environment=environment,
                model=case.model,
                part=case.part,
                points=tuple(case.points),
                settings=settings.model_dump(mode="json"),
                repeats=settings.repeats,
                timeout_s=settings.timeout_s,
                pinned=is_pinned(settings, environment.label, case.model) and case.every_days == 1,
            )
            if case.model not in lost:
                candidates.append(Candidate(job, case.every_days))
            elif job.pinned:
                candidates.append(Candidate(job))
                if (
                    problem := f"{case.model.path}: is pinned, but missing or unreadable"
                ) not in self.problems:
                    self.problems.append(problem)
        return candidates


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
        runs_a_build = job.task is Task.BUILD or all_suites()[job.suite].needs.programs
        if not (recipe and job.environment.build and runs_a_build):
            return job
        revision, error = resolved(recipe.source)
        return job.replace(revision=revision, source_error=error)

    return list(map(with_revision, jobs))

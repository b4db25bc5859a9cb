"""Turns a question about two sides into the experiments that answer it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from gpubench_ops.config import Config
from gpubench_ops.config.schema import LOCAL, UPSTREAM, EnvironmentConfig, SourceConfig
from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.choice import Choice, choose
from gpubench_ops.experiments.loop import Experiment
from gpubench_ops.experiments.sides import Builds, Side, resolve_builds
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.host.launchers import KINDS
from gpubench_ops.night.cases import CaseSelection, Catalogue, with_revisions
from gpubench_ops.night.inventory import (
    backend_in_name,
    backend_of_programs,
    buildable_backend,
    has_container,
)
from gpubench_ops.night.manual import ManualRequest, on_the_host, refuse_unused, selection_for
from gpubench_ops.night.overrides import Overrides
from gpubench_ops.records import Backend, Job, Point, Purpose, Source, utc_now
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.registry import (
    all_suites,
    checking_suites,
    container_suites,
    metric_of,
    runs_a_build,
)
from gpubench_ops.warehouse.narrowing import refuse_unmatched


@dataclass(frozen=True)
class Question:
    """`environments` and `tests` are patterns, and `models` are patterns or files. Empty means all."""

    old: Side
    new: Side
    environments: Sequence[str] = ()
    models: Sequence[str] = ()
    suites: Sequence[str] = ()
    tests: Sequence[str] = ()
    backend: Backend | None = None
    exact: bool = False
    checks: Sequence[str] = field(default_factory=checking_suites)  # of each model, unless `suites` are named
    overrides: Overrides = field(default_factory=Overrides)

    @property
    def has_container(self) -> bool:
        return bool(self.old.container or self.new.container)

    @property
    def implied_suites(self) -> Sequence[str]:
        return tuple(container_suites()) if self.has_container and not self.suites else ()


@dataclass
class Design:
    config: Config
    experiments: list[Experiment]
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # what was to be compared, and has no experiment


def _checking(config: Config, question: Question, checks: Sequence[str]) -> Config:
    is_llama = any(all_suites()[name].needs.programs for name in config.suites)
    config = config.with_suites(
        question.suites or [name for name in checks if is_llama and name in question.checks]
    )
    asked = {
        name: all_suites()[name].asked_for(config.suites[name], question.tests, question.models)
        for name in question.suites
    }
    return config.replace(suites={**config.suites, **asked})


def _everywhere(config: Config) -> Config:
    """Also in an environment that the suites' patterns leave out of the night."""
    return config.replace(suites={name: s.replace(environments=("*",)) for name, s in config.suites.items()})


def _jobs(config: Config, host: str, selection: CaseSelection) -> tuple[list[Job], Catalogue]:
    catalogue = Catalogue(config, host, config.night_of(utc_now()), Purpose.MANUAL, selection)
    return [candidate.job for candidate in catalogue.candidates()], catalogue


def _unplanned(catalogue: Catalogue) -> list[str]:
    return [problem for _, problem in catalogue.unplanned]


def _is_compared(point: Point) -> bool:
    return point.watched or metric_of(point).compared


def _narrowed(job: Job, question: Question) -> Job:
    tests = question.tests or ["*"]
    return job.replace(points=[p for p in job.points if _is_compared(p) and matches(tests, p.test)])


def _may_have_points(job: Job) -> bool:
    return bool(job.points) or all_suites()[job.suite].lists_points(job)


def _with_checks(
    chosen: list[Job], everything: Sequence[Job], question: Question, suites: Sequence[str]
) -> list[Job]:
    """Fast and wrong is no gain, so these suites check each measured model's output, whatever the tests."""
    others = [
        job
        for job in chosen
        if job.suite not in checking_suites("builds") and all_suites()[job.suite].needs.programs
    ]
    if question.suites or not others:
        return chosen
    wanted = {(job.environment.label, job.subject) for job in others}
    jobs = {job.case: job for job in chosen}
    for job in everything:
        if (
            job.suite in suites
            and job.suite in question.checks
            and (job.environment.label, job.subject) in wanted
        ):
            own = jobs[job.case].points if job.case in jobs else ()
            checks = (p for p in job.points if p.watched and metric_of(p).quantity == "output")
            jobs[job.case] = job.replace(points=list(dict.fromkeys([*own, *checks])))
    return list(jobs.values())


def _refuse_unused(design: Design, question: Question) -> None:
    jobs = [experiment.new for experiment in design.experiments]
    if not any(all_suites()[job.suite].lists_points(job) for job in jobs):  # else once they are listed
        tests = {point.test for job in jobs for point in job.points}
        refuse_unmatched(question.tests, tests, "test of these jobs")
    request = ManualRequest(
        question.suites, question.models, question.environments, overrides=question.overrides
    )
    refuse_unused(request, jobs)


def _on_this_machine(config: Config, host: str, question: Question) -> Config:
    """Returns the config with one environment on the host, for sides that no environment of its own can run."""
    sides = (question.old, question.new)
    backends = {backend_of_programs(side.programs) for side in sides if side.programs}
    if len(backends) > 1 and not question.backend:
        raise InputError(
            f"the folders use {' and '.join(sorted(backends))}: make each an environment, and compare those"
        )
    buildable = next(filter(None, map(buildable_backend, find_gpus())), "cpu")
    local = EnvironmentConfig(backend=question.backend or next(iter(backends), buildable))
    if not all(side.programs for side in sides):
        config = config.replace(sources=config.sources or {"upstream": SourceConfig(git=UPSTREAM)})
        local = local.replace(source=next(iter(config.sources)))
    return _everywhere(config.replace(hosts={**config.hosts, host: on_the_host(config.hosts[host], local)}))


def between_builds(config: Config, host: str, question: Question, *, configured: bool = True) -> Design:
    sides = (question.old, question.new)
    builds_something = not all(side.programs for side in sides)
    if not configured or (not question.environments and any(side.programs for side in sides)):
        config = _on_this_machine(config, host, question)
    elif question.backend:
        raise InputError(
            "--backend is not used: each environment of the config has its own; choose with --env"
        )
    config = _checking(config, question, checking_suites("builds"))
    request = ManualRequest(question.suites, question.models, question.environments)
    everything, catalogue = _jobs(config, host, selection_for(config, host, request))
    everything = [j for j in everything if runs_a_build(j) and (j.environment.recipe or not builds_something)]
    if any(side.programs for side in sides):
        everything = [job for job in everything if not job.environment.project]
    chosen = [own for job in everything if _may_have_points(own := _narrowed(job, question))]

    @cache
    def builds_of(source: Source | None) -> Builds | InputError:
        try:
            return resolve_builds(*sides, source, exact=question.exact)
        except InputError as error:  # they may be another project's commits
            return error

    design, unknown = Design(config, [], list(catalogue.problems), _unplanned(catalogue)), []
    for job in _with_checks(chosen, everything, question, checking_suites("builds")):
        builds = builds_of(job.environment.recipe.source if job.environment.recipe else None)
        if isinstance(builds, InputError):
            unknown.append((job.environment.project, builds))
        else:
            design.experiments.append(Experiment.apart(*builds.jobs(job)))
            design.notes += [note for note in builds.notes if note not in design.notes]
    found = {experiment.new.environment.project for experiment in design.experiments}
    if errors := [error for project, error in unknown if project in found or not found]:
        raise errors[0]
    if not design.experiments:
        lack = " in an environment with a `source` to build from" * (builds_something and configured)
        hint = "" if configured or question.models else "; give --model FILE.gguf"
        raise InputError(
            "\n".join(
                [*(catalogue.problems if configured else []), f"no chosen model and test runs{lack}{hint}"]
            )
        )
    _refuse_unused(design, question)
    return design


def _with_containers(config: Config, host: str, question: Question) -> tuple[Config, list[str]]:
    """Returns the config with an environment for each side that has none, and the two sides' labels.

    A container takes the settings of the environment that it is compared with, but runs its own llama.cpp.
    """
    settings, sides = config.hosts[host], (question.old, question.new)
    known = {e.label: e for e in config.environments(host)}
    for name in (side.name for side in sides if side.is_revision and side.name not in known):
        raise InputError(f"{host} has no environment {name!r}; {suggestion(name, known)}")
    model = next((known[side.name] for side in sides if side.name in known), None)
    added, labels = {}, []
    for side, role in zip(sides, ("old", "new"), strict=True):
        if side.name in known:
            labels.append(side.name)
            continue
        if side.tree:
            raise InputError(f"{side.name} is a source tree: a container is compared with built programs")
        like = settings.environments[model.name] if model else EnvironmentConfig()
        kind, name = side.container or ("host", "")
        backend = question.backend or (
            backend_of_programs(side.programs) if side.programs else backend_in_name(name)
        )
        if not (backend or model):
            raise InputError(f"the name {side.name} shows no backend: give --backend, such as vulkan or cpu")
        backend = backend or like.backend
        is_image = "image" in KINDS[kind].needs and not has_container(kind, name)
        is_alike = (like.kind, bool(like.image), like.backend) == (kind, is_image, backend)
        own = EnvironmentConfig.model_validate(
            {"kind": kind, "backend": backend, "gpu": like.gpu}
            | ({"image" if is_image else "container": name} if name else {"bin_dir": str(side.programs)})
            | (
                {"variables": model.place.variables, "device": like.device}
                if model and backend == like.backend
                else {}
            )
            | ({"options": like.options, "bin_dir": like.bin_dir} if is_alike and name else {})
            | ({"options": gpu_options(kind, backend)} if is_image and not is_alike else {})
        )
        labels.append(f"{role}-{kind}")
        added[labels[-1]] = own
        if backend != "cpu" and not settings.gpus:
            settings = settings.replace(gpus=on_the_host(settings, own).gpus)
    kept = {name: e for name, e in settings.environments.items() if model or name != LOCAL}
    return config.replace(hosts={**config.hosts, host: settings.replace(environments=kept | added)}), labels


def gpu_options(engine: str, backend: Backend) -> list[str]:
    """Returns what gives an image the GPUs of a backend."""
    if backend == "cuda":
        return ["--gpus", "all"] if engine == "docker" else ["--device", "nvidia.com/gpu=all"]
    devices = {"cpu": [], "hip": ["/dev/kfd", "/dev/dri"]}.get(backend, ["/dev/dri"])
    groups = ["--group-add", "keep-groups"] * (engine == "podman" and bool(devices))
    return [*(word for device in devices for word in ("--device", device)), *groups]


def between_environments(config: Config, host: str, question: Question) -> Design:
    if question.old.name == question.new.name:
        raise InputError(f"choose two different environments, not {question.old.name!r} twice")
    config, (old, new) = _with_containers(config, host, question)
    if question.backend and (old, new) == (question.old.name, question.new.name):
        raise InputError("--backend is not used: both sides are environments of the config, with their own")
    configured = _everywhere(
        _checking(config.with_suites(question.implied_suites), question, checking_suites("builds"))
    )
    config = _checking(configured, question, checking_suites("environments"))
    selection = selection_for(config, host, ManualRequest(question.suites, question.models, (old, new)))
    everything, catalogue = _jobs(config, host, selection)
    notes: list[str] = []
    unchecked = _unplanned(catalogue)
    if selection.model_files:
        chosen = [
            job
            for job in everything
            if job.suite in configured.suites and (question.suites or runs_a_build(job))
        ]
    else:
        choice = Choice(environments=(old, new), suites=tuple(question.suites), models=tuple(question.models))
        pinned = choose(configured, host, config.night_of(utc_now()), Purpose.MANUAL, choice)
        # A case that is pinned on one side only is run on both.
        works, notes = {job.work for job in pinned.jobs}, pinned.notes
        models = {job.model.name for job in everything}
        unchecked += [
            f"{job.model.name} is pinned, but its file cannot be read"
            for job in pinned.jobs
            if job.model.path and job.model.name not in models
        ]
        subjects = {job.subject for job in pinned.jobs if question.has_container}
        chosen = [
            j
            for j in everything
            if j.work in works or (j.suite in container_suites() and j.subject in subjects)
        ]
    chosen = [own for job in chosen if _may_have_points(own := _narrowed(job, question))]
    chosen = _with_checks(chosen, everything, question, checking_suites())
    jobs = {(job.environment.label, job.work): job for job in with_revisions(chosen, None)}
    experiments = []
    for work in sorted({work for _, work in jobs}):
        before, after = jobs.get((old, work)), jobs.get((new, work))
        if before and after:
            after = after.replace(points=[point for point in after.points if point in before.points])
            experiments += [Experiment.apart(before, after)] * _may_have_points(after)
    if not experiments:
        names = f"{question.old.name} and {question.new.name}"
        raise InputError("\n".join([*catalogue.problems, f"{names} have no case in common for this choice"]))
    if not question.suites and any(all_suites()[one.new.suite].needs.programs for one in experiments):
        left_out = (name for name in checking_suites() if name not in question.checks)
        notes += [f"The {name} was not checked: add `{name}` to the config's suites." for name in left_out]
    design = Design(config, experiments, notes, unchecked)
    _refuse_unused(design, question)
    return design

"""A run that somebody asks for: chosen models, environments, a ref or a folder of programs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpubench_ops.config import Config, HostConfig
from gpubench_ops.config.loading import DEFAULT_SUITES, host_name
from gpubench_ops.config.schema import LOCAL, EnvironmentConfig, GpuConfig, SourceConfig
from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.llama.gguf.model_files import FoundModels, find_models, names_of
from gpubench_ops.night.cases import CaseSelection, Catalogue
from gpubench_ops.night.inventory import backend_of_programs, gpu_for
from gpubench_ops.night.model_names import host_models
from gpubench_ops.night.overrides import Overrides
from gpubench_ops.night.planning import Plan, plan_all
from gpubench_ops.records import Job, Purpose, utc_now
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.registry import all_suites, runs_a_build
from gpubench_ops.warehouse.narrowing import refuse_unmatched

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ManualRequest:
    suites: Sequence[str] = ()
    models: Sequence[str] = ()  # files, folders or name patterns
    environments: Sequence[str] = ()
    ref: str | None = None
    bin_dir: Path | None = None
    overrides: Overrides = field(default_factory=Overrides)

    @property
    def is_manual(self) -> bool:
        return bool(self.models or self.environments or self.ref or self.bin_dir)


def bare_config() -> Config:
    """Returns the config of a machine that has no config file, where --bin-dir and --model say it all."""
    suites = {name: all_suites()[name].settings_type() for name in DEFAULT_SUITES}
    return Config(hosts={host_name(): HostConfig(environments={LOCAL: EnvironmentConfig()})}, suites=suites)


def on_the_host(settings: HostConfig, local: EnvironmentConfig) -> HostConfig:
    """Returns the host with this environment alone, on the GPU that suits its backend."""
    present = find_gpus()
    if local.backend == "cpu":
        if present:
            log.warning("This llama.cpp has no backend for the GPU, so these will be CPU numbers")
        return settings.replace(environments={LOCAL: local})
    fitting = gpu_for(local.backend, present)
    gpus = settings.gpus or {"gpu0": GpuConfig(device=fitting.identity.address if fitting else None)}
    names = (fitting.identity.address, fitting.identity.uuid) if fitting else ()
    gpu = next((name for name, configured in gpus.items() if configured.device in names), None)
    return settings.replace(environments={LOCAL: local.replace(gpu=gpu)}, gpus=gpus)


def _with_programs(config: Config, host: str, request: ManualRequest) -> Config:
    """Returns the config with --bin-dir's programs: in the environments of --env, or else on the host itself."""
    settings, folder = config.hosts[host], Path(str(request.bin_dir)).absolute()
    if request.environments:
        own = {name: e.replace(bin_dir=str(folder), build=False) for name, e in settings.environments.items()}
        settings = settings.replace(environments=own)
    else:
        if not any((folder / name).exists() for name in ("llama-bench", "llama-completion", "llama-cli")):
            raise InputError.at(folder, None, "holds no llama-bench, llama-completion or llama-cli")
        settings = on_the_host(
            settings, EnvironmentConfig(bin_dir=str(folder), backend=backend_of_programs(folder))
        )
        suites = {name: s.replace(environments=("*",)) for name, s in config.suites.items()}
        config = config.replace(suites=suites)
    return config.replace(hosts={**config.hosts, host: settings})


def at_ref(config: Config, host: str, ref: str, *, of_projects: bool = False) -> Config:
    """Returns the config with only the environments that have a git source, each set to build this ref.

    The user's own projects run in any environment, so `of_projects` keeps them all.
    """
    try:
        sources = {
            name: SourceConfig(**dict(source) | {"ref": ref})
            for name, source in config.sources.items()
            if not source.archive
        }
    except ValueError:
        raise InputError(f"{ref!r} is not a branch, tag, commit or pr/NUMBER") from None
    if of_projects:
        return config.replace(sources={**config.sources, **sources})
    settings = config.hosts[host]
    building = {n: e.replace(build=True) for n, e in settings.environments.items() if e.source in sources}
    if not building:
        raise InputError(f"a ref needs an environment with a git `source`, and {host} has none")
    hosts = {**config.hosts, host: settings.replace(environments=building)}
    return config.replace(sources={**config.sources, **sources}, hosts=hosts)


def _check_environments(config: Config, host: str, request: ManualRequest, lacking: str = "") -> None:
    labels = [environment.label for environment in config.environments(host)]
    for pattern in request.environments:
        if not any(matches([pattern], label) for label in labels):
            raise InputError(f"{host} has no environment {pattern!r}{lacking}; {suggestion(pattern, labels)}")


def _model_paths(request: ManualRequest) -> list[str]:
    """Returns the requested models that are paths. The rest are name patterns."""
    return [
        name
        for name in request.models
        if name.startswith(("/", "./", "../", "~")) or name.lower().endswith(".gguf") or Path(name).exists()
    ]


def _models_at(paths: Sequence[str]) -> FoundModels:
    """Returns the models at these paths, each of which must give one. A bad file in a folder is only reported."""
    for path in paths:
        if not (found := find_models([path])).models:
            raise InputError("\n".join(found.problems) or f"{path}: holds no GGUF language model")
    return find_models(paths)


def selection_for(config: Config, host: str, request: ManualRequest) -> CaseSelection:
    _check_environments(config, host, request)
    paths = _model_paths(request)
    # A file that the nights know goes by their name for it, so that it meets its own history and reference.
    known = host_models(host, config.hosts[host].models).readable if paths else []
    by_file = {Path(str(model.path)).resolve(): model for model in known}
    models = [by_file.get(Path(str(model.path)).resolve(), model) for model in _models_at(paths).models]
    patterns = [*(name for name in request.models if name not in paths), *(model.name for model in models)]
    if models and len(paths) < len(request.models):
        taken = {model.name for model in models}
        models += [model for model in known if model.name not in taken]
    suites = request.suites
    if not suites and (request.ref or request.bin_dir):
        suites = [name for name in config.suites if all_suites()[name].needs.programs]
    return CaseSelection(
        suites, request.environments or ("*",), patterns if request.models else ("*",), models
    )


def refuse_unused(request: ManualRequest, jobs: Sequence[Job]) -> None:
    """Raises InputError for any part of a request that reaches none of its jobs."""
    for suite in (name for name in request.suites if all(job.suite != name for job in jobs)):
        raise InputError(f"the suite {suite} has no job for this choice")
    paths = _model_paths(request)
    patterns = [name for name in request.models if name not in paths]
    refuse_unmatched(patterns, {name for job in jobs for name in names_of(job.model)}, "model of these jobs")
    labels = {name for job in jobs for name in (job.environment.name, job.environment.label)}
    refuse_unmatched(request.environments, labels, "environment of these jobs")
    if paths and not any(all_suites()[job.suite].needs.model for job in jobs):
        raise InputError(f"--model {paths[0]} is for llama.cpp, which none of these jobs runs")
    if request.bin_dir and not any(all_suites()[job.suite].needs.programs for job in jobs):
        raise InputError("--bin-dir is for llama.cpp, which none of these jobs runs")
    request.overrides.refuse_unused(jobs)


def plan_request(config: Config, host: str, request: ManualRequest) -> Plan:
    if request.bin_dir:
        config = _with_programs(config, host, request)
    if request.ref:
        _check_environments(config, host, request)
        named = [all_suites()[name] for name in request.suites if name in all_suites()]
        config = at_ref(
            config, host, request.ref, of_projects=bool(named) and all(s.runs_projects for s in named)
        )
        _check_environments(config, host, request, " with a git `source`")
    catalogue = Catalogue(
        config, host, config.night_of(utc_now()), Purpose.MANUAL, selection_for(config, host, request)
    )
    jobs = [candidate.job for candidate in catalogue.candidates()]
    if request.ref and request.suites and not any(map(runs_a_build, jobs)) and jobs:
        raise InputError("a ref needs a benchmark with a git `source`, and none of these has one")
    catalogue.problems += _models_at(_model_paths(request)).problems
    if not jobs:
        names = [model.name for model in catalogue.models]
        hint = suggestion(request.models[0], names) if request.models and names else "see `gpubench doctor`"
        hint = hint if names else "no model was found: give --model, or list the host's `models`"
        raise InputError("\n".join([*catalogue.problems, f"no suite has a job for this choice; {hint}"]))
    refuse_unused(request, jobs)
    return plan_all(catalogue, jobs)

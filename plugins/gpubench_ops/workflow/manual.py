"""A run that somebody asks for: chosen models, environments, a ref or a folder of programs."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.config import Config, HostConfig
from gpubench_ops.config.loading import DEFAULT_SUITES
from gpubench_ops.config.schema import EnvironmentConfig, GpuConfig, SourceConfig
from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError
from gpubench_ops.llama.model_files import find_models
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.suites import all_suites
from gpubench_ops.suites.suite import matches
from gpubench_ops.workflow.cases import Catalogue, Selection
from gpubench_ops.workflow.inventory import backend_of_programs
from gpubench_ops.workflow.planning import Plan, plan_all

LOCAL = "local"


@dataclass(frozen=True)
class Request:
    suites: Sequence[str] = ()
    models: Sequence[str] = ()  # files, folders or name patterns
    environments: Sequence[str] = ()
    ref: str | None = None
    bin_dir: Path | None = None

    @property
    def is_manual(self) -> bool:
        return bool(self.models or self.environments or self.ref or self.bin_dir)


def host_name() -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "-", socket.gethostname().partition(".")[0]).strip(".-")[:63] or "host"


def bare_config() -> Config:
    """For a run on a machine with no config file, where --bin-dir and --model say it all."""
    suites = {name: all_suites()[name].settings_type() for name in DEFAULT_SUITES}
    return Config(hosts={host_name(): HostConfig(environments={LOCAL: EnvironmentConfig()})}, suites=suites)


def _with_programs(config: Config, host: str, request: Request) -> Config:
    """With --env, the folder replaces those environments' llama.cpp; without, it runs on the host itself."""
    settings, folder = config.hosts[host], Path(str(request.bin_dir)).absolute()
    own = {"bin_dir": str(folder), "build": False}
    changes: dict[str, object]
    if request.environments:
        changes = {
            "environments": {name: e.model_copy(update=own) for name, e in settings.environments.items()}
        }
    else:
        if not any((folder / name).exists() for name in ("llama-bench", "llama-completion", "llama-cli")):
            raise InputError.at(folder, None, "holds no llama-bench, llama-completion or llama-cli")
        local = EnvironmentConfig(bin_dir=str(folder), backend=backend_of_programs(folder))
        changes = {"environments": {LOCAL: local}, "gpus": settings.gpus or {"gpu0": GpuConfig()}}
        suites = {name: s.model_copy(update={"environments": ("*",)}) for name, s in config.suites.items()}
        config = config.model_copy(update={"suites": suites})
    return config.model_copy(update={"hosts": {**config.hosts, host: settings.model_copy(update=changes)}})


def at_ref(config: Config, host: str, ref: str) -> Config:
    """Every environment with a git source builds this ref; the others are left out."""
    try:
        sources = {
            name: SourceConfig(**dict(source) | {"ref": ref})
            for name, source in config.sources.items()
            if not source.archive
        }
    except ValueError:
        raise InputError(f"{ref!r} is not a branch, tag, commit or pr/NUMBER") from None
    settings = config.hosts[host]
    building = {
        n: e.model_copy(update={"build": True})
        for n, e in settings.environments.items()
        if e.source in sources
    }
    if not building:
        raise InputError(f"a ref needs an environment with a git `source`, and {host} has none")
    hosts = {**config.hosts, host: settings.model_copy(update={"environments": building})}
    return config.model_copy(update={"sources": {**config.sources, **sources}, "hosts": hosts})


def selection_for(config: Config, host: str, request: Request) -> Selection:
    labels = [environment.label for environment in config.environments(host)]
    for pattern in request.environments:
        if not any(matches([pattern], label) for label in labels):
            raise InputError(f"{host} has no environment {pattern!r}; {suggestion(pattern, labels)}")
    paths = [name for name in request.models if Path(name).exists() or name.lower().endswith(".gguf")]
    found = find_models(paths)
    if found.problems:
        raise InputError("\n".join(found.problems))
    patterns = [
        *(name for name in request.models if name not in paths),
        *(model.name for model in found.models),
    ]
    if found.models and len(paths) < len(request.models):
        named = [
            m
            for m in find_models(config.hosts[host].models).models
            if m.name not in {f.name for f in found.models}
        ]
        found.models.extend(named)
    suites = request.suites
    if not suites and (request.ref or request.bin_dir):
        suites = [name for name in config.suites if all_suites()[name].needs_llama]
    return Selection(
        suites, request.environments or ("*",), patterns if request.models else ("*",), found.models
    )


def plan_request(config: Config, host: str, request: Request) -> Plan:
    if request.bin_dir:
        config = _with_programs(config, host, request)
    if request.ref:
        config = at_ref(config, host, request.ref)
    catalogue = Catalogue(
        config, host, config.night_of(utc_now()), Purpose.MANUAL, selection_for(config, host, request)
    )
    jobs = [candidate.job for candidate in catalogue.candidates()]
    if not jobs:
        names = [model.name for model in catalogue.models]
        hint = suggestion(request.models[0], names) if request.models and names else "see `gpubench doctor`"
        raise InputError("\n".join([*catalogue.problems, f"no suite has a job for this choice; {hint}"]))
    return plan_all(catalogue, jobs)

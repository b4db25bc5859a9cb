"""Finds gpubench.yaml, reads it, and checks that its names refer to something."""

import logging
import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from gpubench_ops.config.document import Document, Location
from gpubench_ops.config.schema import LOCAL, Config, HostConfig
from gpubench_ops.config.validation import anchored_path, suggestion, validated
from gpubench_ops.errors import InputError
from gpubench_ops.home import home, state_folder, write_atomically
from gpubench_ops.records import content_id
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.registry import all_metrics, all_suites

log = logging.getLogger(__name__)

CONFIG_NAME = "gpubench.yaml"
DEFAULT_SUITES = ("load_time", "gdn")


def host_name() -> str:
    """Returns the name of this machine, where no config gives it one."""
    name = os.environ.get("GPUBENCH_HOST") or socket.gethostname().partition(".")[0]
    return re.sub(r"[^A-Za-z0-9_.-]", "-", name).strip(".-")[:63] or "host"


def find_config(path: Path | str | None = None) -> Path | None:
    if named := path or os.environ.get("GPUBENCH_CONFIG"):
        return Path(named).expanduser().absolute()
    return next(
        (found.absolute() for found in (Path(CONFIG_NAME), home() / CONFIG_NAME) if found.exists()), None
    )


def _found(path: Path | str | None) -> Path:
    if (found := find_config(path)) is None:
        raise InputError(f"no {CONFIG_NAME} here or in {home()}; `gpubench init` writes one")
    return found


def load_config(path: Path | str | None = None) -> Config:
    return _config_of(Document(_found(path)))


def last_good_config(path: Path | str | None = None) -> tuple[Config, str | None]:
    """Returns the config, or else the last version of it that this function could load and what is wrong now.

    Every task of a night reads the file again, and a typo in mid-night must not leave the host taken.
    """
    found = _found(path)
    copy = home() / "configs" / f"{content_id(str(found))}.yaml"
    try:
        document = Document(found)
        config = _config_of(document)
    except InputError as error:
        with suppress(OSError, InputError):
            return _config_of(Document(found, copy.read_text())), f"{error} (its last good version is used)"
        raise error from None
    with suppress(OSError):  # a process that only parses DAGs may have no state folder to write to
        if not copy.exists() or copy.read_text() != document.text:
            state_folder()  # makes it private
            write_atomically(copy, document.text, mode=0o600)
    return config, None


def _config_of(document: Document) -> Config:
    values: Any = document.values
    if isinstance(values, dict):
        # A top-level `x-name` key only holds a YAML anchor.
        values = {name: value for name, value in values.items() if not name.startswith("x-")}
        values.setdefault("suites", {name: {} for name in DEFAULT_SUITES})
        _anchor_locations(values, document.path.parent)
    has_hosts = not isinstance(values, dict) or "hosts" in values
    config = validated(Config, values, document) if has_hosts else _with_this_machine(values, document)
    for name, host in config.hosts.items():
        _check_host(document, ("hosts", name) if has_hosts else (), host, config)
    suites = {
        name: _suite_settings(document, name, settings, config) for name, settings in config.suites.items()
    }
    for name, preset in config.presets.items():
        llama_suites = {suite for suite, own in all_suites().items() if own.needs.programs}
        _check_patterns(document, ("presets", name, "suites"), preset.suites, llama_suites)
        _check_patterns(
            document, ("presets", name, "environments"), preset.environments, _environments(config)
        )
    config = config.replace(suites=suites)
    _warn_of_unknown_metrics(document, config)
    return config


def _with_this_machine(values: dict[str, Any], document: Document) -> Config:
    """Reads a file that has no `hosts`, whose top level holds the keys of its only host."""
    if not document.values:  # as a file is while it is being saved
        raise document.error((), "it holds no settings; `gpubench init` writes some")
    keys = [*Config.model_fields, *HostConfig.model_fields]
    # A misspelt key goes where its error can suggest the right one.
    own = {k for k in values if HostConfig.model_fields.keys() & get_close_matches(k.lower(), keys, n=1)}
    host = validated(HostConfig, {"environments": {LOCAL: {}}} | {k: values[k] for k in own}, document)
    rest = {key: value for key, value in values.items() if key not in own}
    return validated(Config, rest | {"hosts": {host_name(): host}}, document)


def local_host(config: Config, name: str | None = None) -> str:
    """The configured host that this machine is."""
    name = name or os.environ.get("GPUBENCH_HOST")
    if name is None and len(config.hosts) == 1:
        return next(iter(config.hosts))
    name = name or socket.gethostname().partition(".")[0]
    if name not in config.hosts:
        raise InputError(f"the config has no host {name!r}; {suggestion(name, config.hosts)} (see --host)")
    return name


def _children(values: object, key: str) -> list[dict[str, Any]]:
    mapping = values.get(key) if isinstance(values, dict) else None
    return (
        [child for child in mapping.values() if isinstance(child, dict)] if isinstance(mapping, dict) else []
    )


def _anchor_locations(values: dict[str, Any], folder: Path) -> None:
    """These keys are text, since they may be URLs or paths in a container; a host path is made absolute."""
    keys = [(source, key) for source in _children(values, "sources") for key in ("git", "archive")]
    for host in [values, *_children(values, "hosts")]:
        keys += [(env, key) for env in _children(host, "environments") for key in ("bin_dir", "python")]
    for owner, key in keys:
        text = owner.get(key)
        if isinstance(text, str) and ":" not in text and (key != "python" or "/" in text):
            owner[key] = os.path.normpath(anchored_path(text, folder))


def _check_name(document: Document, at: Location, name: str | None, known: Iterable[str], kind: str) -> None:
    if name is not None and name not in known:
        raise document.error(at, f"there is no {kind} {name!r}; {suggestion(name, known)}")


def _check_host(document: Document, at: Location, host: HostConfig, config: Config) -> None:
    for name, gpu in host.gpus.items():
        if len(host.gpus) > 1 and not gpu.device:
            raise document.error((*at, "gpus", name), "with several GPUs, each needs its `device`")
    for name, environment in host.environments.items():
        here = (*at, "environments", name)
        _check_name(document, (*here, "source"), environment.source, config.sources, "source")
        for gpu_name in environment.gpu:
            _check_name(document, (*here, "gpu"), gpu_name, host.gpus, "GPU")
        _check_name(
            document,
            (*here, "baseline"),
            environment.baseline,
            set(host.environments) - {name},
            "environment",
        )
        if environment.backend == "cpu" and environment.gpu:
            raise document.error(here, "it names a GPU, so set `backend` to vulkan, cuda, hip or sycl")
        if environment.backend != "cpu" and not environment.gpu and len(host.gpus) != 1:
            fix = "name its `gpu`" if host.gpus else "list the host's `gpus`"
            raise document.error(here, f"backend {environment.backend} runs on a GPU, so {fix}")


def _warn_of_unknown_metrics(document: Document, config: Config) -> None:
    """Warns of each metric under `alerts` that no suite declares. It is no error: an import may hold it."""
    alerts = config.alerts
    named: dict[Location, str] = {("budgets", n, "metric"): b.metric for n, b in enumerate(alerts.budgets)}
    named |= {("min_change_pct", name): name for name in alerts.min_change_pct if name != "default"}
    own = (all_suites()[suite].metrics_for(settings) for suite, settings in config.suites.items())
    metrics = {*all_metrics(), *(metric.name for of_suite in own for metric in of_suite)}
    for at, name in named.items():
        if name not in metrics:
            known = [*metrics, "default"] if "min_change_pct" in at else metrics
            cause = f"no suite measures {name!r}, so this applies only if you import it; {suggestion(name, known)}"
            log.warning("Warning: %s", document.error(("alerts", *at), cause))


def _suite_settings(document: Document, name: str, values: object, config: Config) -> Any:
    _check_name(document, ("suites", name), name, all_suites(), "suite")
    settings = validated(all_suites()[name].settings_type, values or {}, document, ("suites", name))
    _check_patterns(document, ("suites", name, "hosts"), settings.hosts, set(config.hosts))
    _check_patterns(document, ("suites", name, "environments"), settings.environments, _environments(config))
    for workload, project in all_suites()[name].projects(settings).items():
        key = next(key for key, value in settings if isinstance(value, dict) and workload in value)
        at = ("suites", name, key, workload)
        _check_name(document, (*at, "source"), project.source, config.sources, "source")
        _check_patterns(document, (*at, "environments"), project.environments, _environments(config))
    return settings


def _environments(config: Config) -> set[str]:
    return {
        label
        for host in config.hosts.values()
        for name, environment in host.environments.items()
        for label in (name, *(f"{name}+{variant}" for variant in environment.variants))
    }


def _check_patterns(document: Document, at: Location, patterns: Iterable[str], known: set[str]) -> None:
    for pattern in patterns:
        if not pattern.startswith("!") and not any(matches([pattern], candidate) for candidate in known):
            raise document.error(at, f"{pattern!r} matches none; {suggestion(pattern, known)}")

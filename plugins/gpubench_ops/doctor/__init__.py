"""Checks all that a night needs on one host, without measuring or building."""

import logging
from collections.abc import Iterator

from gpubench_ops.config import Config
from gpubench_ops.doctor import inputs, state
from gpubench_ops.doctor.check import Check, problem
from gpubench_ops.doctor.coverage import check_coverage
from gpubench_ops.doctor.environment import check_environment
from gpubench_ops.night.cases import Catalogue
from gpubench_ops.records import Purpose, utc_now

__all__ = ["Check", "examine"]

log = logging.getLogger(__name__)


def examine(config: Config, host: str) -> Iterator[Check]:
    settings = config.hosts[host]
    catalogue = Catalogue(config, host, config.night_of(utc_now()), Purpose.NIGHTLY)
    jobs = [candidate.job for candidate in catalogue.candidates()]
    for name in settings.gpus:
        yield from state.check_gpu(config, host, name)
    for folder in settings.models:
        yield from inputs.check_models(folder)
    projects = [job.environment.project for job in jobs]
    for name in dict.fromkeys(filter(None, [*(e.source for e in settings.environments.values()), *projects])):
        log.info("Checking the source %s", name)
        yield inputs.check_source(name, config.sources[name], llama=name not in projects)
    for environment in config.environments(host):
        log.info("Checking %s", environment.label)
        own = [job for job in jobs if job.environment.label == environment.label]
        yield from check_environment(environment, settings.gpu_of(environment.name), own)
    yield from inputs.check_suites(config, catalogue, jobs)
    yield from inputs.check_presets(config, catalogue, jobs)
    yield state.check_warehouse(config)
    yield from state.check_routes(config)
    yield from state.check_spool()
    yield from state.check_expectations()
    yield from state.check_pause(host)
    if jobs:
        yield check_coverage(config, host, len(jobs))
    else:
        yield problem("night", "this host has no job", "give it `models`, and name a suite under `suites`")

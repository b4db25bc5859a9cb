"""Jobs for the torch suites on this machine: on its GPU if it has one, else small on the CPU."""

import sys

from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.records import Environment, Gpu, Job, Purpose, utc_now
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.runner.suite import SuiteSettings


def jobs_here(suite_name: str, settings: SuiteSettings) -> list[Job]:
    suite, gpus = all_suites()[suite_name], find_gpus()
    gpu = Gpu(name=gpus[0].identity.name, device=gpus[0].identity.address) if gpus else Gpu()
    environment = Environment(name="here", python=sys.executable, backend="cuda" if gpus else "cpu")
    return [
        Job(
            suite=suite.name,
            suite_version=suite.version,
            purpose=Purpose.MANUAL,
            night=utc_now().date(),
            host="here",
            gpu=gpu,
            environment=environment,
            model=case.model,
            points=tuple(case.points),
            settings=settings.model_dump(mode="json"),
            repeats=settings.repeats,
            timeout_s=settings.timeout_s,
        )
        for case in suite.plan(settings, environment, [])
    ]

"""The nightly DAG: for each host, plan, build, measure, check and store."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, chain_linear

from gpubench_ops.airflow.base import RESULTS, dag_settings, on_host
from gpubench_ops.airflow.host_operators import (
    PlanOperator,
    QualityCheckOperator,
    ReleaseHostOperator,
    stage_name,
)
from gpubench_ops.airflow.job_operators import operator_for
from gpubench_ops.airflow.names import NIGHTLY_DAG, pool_name
from gpubench_ops.airflow.wiring import PickOperator, ShowFailuresOperator
from gpubench_ops.config import Config, load_config
from gpubench_ops.records import NO_GPU
from gpubench_ops.suites import all_suites
from gpubench_ops.suites.suite import matches

_DESCRIPTION = "Builds llama.cpp and runs every suite on every host."


def nightly_dag(config_path: str | Path | None = None, **dag_arguments: Any) -> DAG:
    """The DAG of gpubench.yaml's night. Further arguments, such as `dag_id`, go to Airflow's DAG."""
    config = load_config(config_path)
    usual = {
        "dag_id": NIGHTLY_DAG,
        "schedule": config.schedule,
        "description": _DESCRIPTION,
        "max_active_runs": 1,
    }
    with DAG(**dag_settings(config) | usual | dag_arguments) as dag:
        for host in config.hosts:
            _host_tasks(
                config, host, {"config_path": config_path and str(config_path), **on_host(config, host)}
            )
    return dag


def _gpus_of(config: Config, host: str, suite: str) -> list[str]:
    settings = config.suites[suite]
    chosen = [e for e in config.environments(host) if matches(settings.environments, e.name, e.label)]
    if not (chosen and matches(settings.hosts, host)):
        return []
    gpus = [config.hosts[host].gpu_of(environment.name).name for environment in chosen]
    return list(dict.fromkeys(gpus)) if all_suites()[suite].needs_gpu else [NO_GPU]


def _host_tasks(config: Config, host: str, shared: dict[str, Any]) -> None:
    plan = PlanOperator(task_id=f"{host}.plan", host=host, **shared)

    def stage(name: str, suite: str, **arguments: Any) -> Any:
        # Neither pool nor queue can vary by map index, so each GPU has tasks of its own.
        tickets = PickOperator(task_id=f"{host}.{name}_jobs", plan_task=plan.task_id, stage=name)
        plan >> tickets
        operator = operator_for(suite).partial(
            task_id=f"{host}.{name}",
            suite=suite,
            map_index_template="{{ job_label }}",
            trigger_rule="all_done",  # one broken environment stops no other
            **shared | arguments,
        )
        return operator.expand(job=tickets.output)

    builds = [stage("build", "build", max_active_tis_per_dagrun=1)]
    pinned, rotating = (
        [
            stage(stage_name(gpu, suite, pinned=is_pinned), suite, pool=pool_name(host, gpu))
            for suite, settings in config.suites.items()
            if settings.pinned or not is_pinned
            for gpu in _gpus_of(config, host, suite)
        ]
        for is_pinned in (True, False)
    )
    release = ReleaseHostOperator(task_id=f"{host}.release", host=host, **shared)
    check = QualityCheckOperator(
        task_id=f"{host}.quality_check",
        plan_id=f"{{{{ ti.xcom_pull(task_ids={plan.task_id!r}, key='plan_id') or '' }}}}",
        trigger_rule="all_done",
        outlets=[RESULTS],
        retries=3,  # the warehouse may be back soon
        retry_delay=timedelta(minutes=5),
        **shared,
    )
    chain_linear(*filter(None, [builds, pinned, rotating]), check)
    for last in rotating or builds:
        last >> release
    release.as_teardown(on_failure_fail_dagrun=True)
    # The check succeeds whatever was measured, so by itself it would leave the run green.
    check >> ShowFailuresOperator(task_id=f"{host}.outcome", check_task=check.task_id, plan_task=plan.task_id)

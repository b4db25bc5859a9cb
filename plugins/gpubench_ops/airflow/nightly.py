"""The nightly DAG: for each host, plan, build, measure, check and store."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, chain_linear

from gpubench_ops.airflow.backfill import BackfillOperator, DriverVerdictOperator, backfill_params
from gpubench_ops.airflow.base import RESULTS, RETRIED, dag_settings, on_host
from gpubench_ops.airflow.grouping import grouped
from gpubench_ops.airflow.host_operators import PlanOperator, QualityCheckOperator, ReleaseHostOperator
from gpubench_ops.airflow.job_operators import operator_for
from gpubench_ops.airflow.names import (
    BUILD_STAGE,
    NIGHTLY_DAG,
    backfill_stage,
    in_turns,
    pool_name,
    suite_stage,
)
from gpubench_ops.airflow.wiring import PickTicketsOperator, ShowFailuresOperator
from gpubench_ops.config import Config
from gpubench_ops.config.loading import last_good_config
from gpubench_ops.records import NO_GPU
from gpubench_ops.records.patterns import matches
from gpubench_ops.runner.registry import all_suites

_DESCRIPTION = (
    "Builds llama.cpp and runs every suite on every host. To judge a new driver, trigger a Backfill and"
    ' choose "All Runs": the default skips the dates that ran.'
)
_DOCUMENTATION = """\
### Backfill for a new driver
1. Choose **Trigger**, then **Backfill**, and a date range.
2. Choose **All Runs**. The default skips every date that ran, so nothing would be measured.
3. No parameter is needed. To use some, also tick **Override parameters on existing runs**, or Airflow drops them.

Each date measures its own llama.cpp commit on today's driver, and earlier results stay as they are.
The last date's `driver_verdict` task compares new with old, and sends one message.
It is green only if the new driver was shown to be fine.
"""


def nightly_dag(config_path: str | Path | None = None, **dag_arguments: Any) -> DAG:
    """Returns the DAG of gpubench.yaml's night. Further arguments, such as `dag_id`, go to Airflow's DAG."""
    config, _ = last_good_config(config_path)
    usual: dict[str, Any] = {
        "dag_id": NIGHTLY_DAG,
        "schedule": config.schedule,
        "description": _DESCRIPTION,
        "doc_md": _DOCUMENTATION,
        "params": backfill_params(),
        "max_active_runs": 1,
    }
    everywhere = {"config_path": config_path and str(config_path)}
    with DAG(**dag_settings(config) | usual | dag_arguments) as dag:
        checks = [_host_tasks(dag, config, host, everywhere | on_host(config, host)) for host in config.hosts]
        checks >> DriverVerdictOperator(
            task_id="driver_verdict",
            plan_tasks={host: f"{host}.plan" for host in config.hosts},
            trigger_rule="all_done",
            **RETRIED,
            **everywhere,
        )
    return dag


def _gpus_of(config: Config, host: str, suite: str) -> list[str]:
    settings = config.suites[suite]
    chosen = [e for e in config.environments(host) if matches(settings.environments, e.name, e.label)]
    if not (chosen and matches(settings.hosts, host)):
        return []
    gpus = [config.hosts[host].gpu_of(environment.name).name for environment in chosen]
    kinds = all_suites()[suite].all_needs(settings)
    return list(dict.fromkeys(gpu for needs in kinds for gpu in (gpus if needs.gpu else [NO_GPU])))


def _host_tasks(dag: DAG, config: Config, host: str, shared: dict[str, Any]) -> QualityCheckOperator:
    plan = PlanOperator(**grouped(dag, f"{host}.plan"), host=host, **RETRIED, **shared)

    def stage(name: str, suite: str, **arguments: Any) -> Any:
        # Neither pool nor queue can vary by map index, so each GPU has tasks of its own.
        tickets = PickTicketsOperator(
            **grouped(dag, f"{host}.{name}_jobs"),
            mapped_task=f"{host}.{name}",
            plan_task=plan.task_id,
            stage=name,
            trigger_rule="all_done",  # if planning fails, a reused run must not keep its earlier tickets
            **RETRIED,
        )
        plan >> tickets
        operator = operator_for(suite).partial(
            **grouped(dag, f"{host}.{name}"),
            suite=suite,
            map_index_template="{{ job_label | default('') }}",
            trigger_rule="all_done",  # one broken environment stops no other
            **shared | arguments,
        )
        return operator.expand(job=tickets.output)

    builds = [stage(BUILD_STAGE, BUILD_STAGE, max_active_tis_per_dagrun=1)]
    gpus = {suite: _gpus_of(config, host, suite) for suite in config.suites}
    pinned, rotating = (
        in_turns(
            [
                (gpu, stage(suite_stage(gpu, suite, pinned=is_pinned), suite, pool=pool_name(host, gpu)))
                for suite, settings in config.suites.items()
                if settings.pinned or not is_pinned
                for gpu in gpus[suite]
            ]
        )
        for is_pinned in (True, False)
    )
    # Airflow's usual weights are 1 or more, so any other task gets the GPU's pool first.
    last_in_line = {"priority_weight": 0, "weight_rule": "absolute"}
    backfills = in_turns(
        [
            (
                gpu,
                stage(backfill_stage(gpu), BackfillOperator.suite, pool=pool_name(host, gpu), **last_in_line),
            )
            for gpu in dict.fromkeys(gpu for of_suite in gpus.values() for gpu in of_suite)
        ]
    )
    release = ReleaseHostOperator(**grouped(dag, f"{host}.release"), host=host, **RETRIED, **shared)
    check = QualityCheckOperator(
        **grouped(dag, f"{host}.quality_check"),
        plan_id=f"{{{{ ti.xcom_pull(task_ids={plan.task_id!r}, key='plan_id') or '' }}}}",
        trigger_rule="all_done",
        outlets=[RESULTS],
        retries=3,  # the warehouse may be back soon
        retry_delay=timedelta(minutes=5),
        **shared,
    )
    chain_linear(builds, *pinned, *rotating, [release])
    if backfills:
        chain_linear(*backfills, [release])
    release >> check
    # The check succeeds whatever was measured, so by itself it would leave the run green.
    outcome = ShowFailuresOperator(
        **grouped(dag, f"{host}.outcome"), check_task=check.task_id, plan_task=plan.task_id, **RETRIED
    )
    check >> outcome
    # In a run that is marked failed only teardowns go on, and the run then takes their state.
    for task in (release, outcome):
        task.as_teardown(on_failure_fail_dagrun=True)
    return check

"""The analysis DAG: detect, measure again and bisect on each GPU with runs pending, then deliver."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, AssetOrTimeSchedule, Context, CronTriggerTimetable, chain_linear

from gpubench_ops.airflow.base import RESULTS, RETRIED, GpubenchOperator, dag_settings, on_host
from gpubench_ops.airflow.grouping import grouped
from gpubench_ops.airflow.names import ANALYSIS_DAG, gpu_names, in_turns, pool_name, task_name
from gpubench_ops.airflow.wiring import PickOperator
from gpubench_ops.config import Config
from gpubench_ops.config.loading import last_good_config
from gpubench_ops.errors import TemporaryError
from gpubench_ops.records.job import GROUP_MARK

_DESCRIPTION = (
    "Finds regressions in new results, measures them again, names their cause, and delivers alerts."
)


class DetectOperator(GpubenchOperator):
    """Asks the warehouse what is new: Airflow can strand asset events. Returns the GPUs with pending re-runs."""

    def work(self, config: Config, context: Context) -> dict[str, list[str]]:
        from gpubench_ops.alerts.detection import analyse
        from gpubench_ops.alerts.listing import list_alerts
        from gpubench_ops.experiments.investigation import places_with_work
        from gpubench_ops.warehouse import open_warehouse

        warehouse = open_warehouse(config)
        analyse(warehouse, config.alerts)
        with warehouse.reading() as session:
            places = sorted(places_with_work(session))
            self.log.info("%s", list_alerts(session).text())
        self.log.info("To be measured again on: %s", ", ".join(map(" / ".join, places)) or "no GPU")
        return {pool_name(host, gpu): [gpu] for host, gpu in places}


class InvestigateOperator(GpubenchOperator):
    """Confirms suspected series and bisects, on one GPU, within its host's window."""

    def __init__(self, *, host: str, gpu: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.host = host
        self.gpu = gpu

    def work(self, config: Config, context: Context) -> None:
        from gpubench_ops.experiments.investigation import investigate
        from gpubench_ops.warehouse import open_warehouse

        investigate(config, open_warehouse(config), (self.host, self.gpu))


class DeliverOperator(GpubenchOperator):
    """Queues what is new and sends what waits. It fails, and so is retried, while a route refuses."""

    def work(self, config: Config, context: Context) -> None:
        from gpubench_ops.experiments.investigation import tell
        from gpubench_ops.warehouse import open_warehouse

        if undelivered := tell(open_warehouse(config), config.alerts):
            raise TemporaryError("\n".join(map(str, undelivered)))
        self.log.info("No message waits. Routes: %s", ", ".join(config.alerts.routes) or "none in the config")


def analysis_dag(config_path: str | Path | None = None, **dag_arguments: Any) -> DAG:
    """Runs on new results, and daily in case it missed some. Further arguments go to Airflow's DAG."""
    config, _ = last_good_config(config_path)
    daily = CronTriggerTimetable("0 12 * * *", timezone=config.timezone)
    # No max_active_runs: under a limit of 1, Airflow strands events. The tasks take turns instead.
    usual: dict[str, Any] = {
        "dag_id": ANALYSIS_DAG,
        "description": _DESCRIPTION,
        "schedule": AssetOrTimeSchedule(timetable=daily, assets=RESULTS),
    }
    shared: dict[str, Any] = {"config_path": config_path and str(config_path), "max_active_tis_per_dag": 1}
    patient: dict[str, Any] = {"retries": 3, "retry_delay": timedelta(minutes=5)}
    with DAG(**dag_settings(config) | usual | dag_arguments) as dag:
        detect = DetectOperator(task_id="detect", **shared, **patient)
        deliver = DeliverOperator(task_id="deliver", trigger_rule="all_done", **shared, **patient)
        # A second leaf, so that a failed investigation shows although the alerts went out.
        outcome = EmptyOperator(task_id="outcome", trigger_rule="none_failed")
        for host in config.hosts:
            tasks = []
            for gpu in gpu_names(config, host):
                pending = PickOperator(
                    **grouped(dag, f"{host}.{task_name(gpu)}.pending"),
                    plan_task=detect.task_id,
                    stage=pool_name(host, gpu),
                    **RETRIED,
                )
                investigate = InvestigateOperator.partial(
                    **grouped(dag, f"{host}.{task_name(gpu)}.investigate"),
                    # A group's turn comes after its members', which are skipped if nothing is pending.
                    trigger_rule="all_done" if GROUP_MARK in gpu else "all_success",
                    host=host,
                    pool=pool_name(host, gpu),
                    **shared,
                    **on_host(config, host),
                )
                tasks.append((gpu, investigate.expand(gpu=pending.output)))
                detect >> pending >> tasks[-1][1] >> [deliver, outcome]
            if len(turns := in_turns(tasks)) > 1:
                chain_linear(*turns)
    return dag

"""What all of gpubench's operators and DAGs share."""

import logging
from datetime import datetime
from pathlib import Path
from typing import Any

import pendulum
from airflow.sdk import Asset, BaseOperator, Context, conf
from airflow.sdk.exceptions import AirflowFailException

from gpubench_ops.airflow.names import RESULTS_ASSET
from gpubench_ops.config import Config, load_config
from gpubench_ops.errors import InputError
from gpubench_ops.host.supervisor import cancelled

RESULTS = Asset(RESULTS_ASSET)


def dag_settings(config: Config) -> dict[str, Any]:
    return {
        "start_date": pendulum.datetime(2023, 1, 1, tz=config.timezone),
        "catchup": False,
        "tags": ["gpubench"],
    }


def on_host(config: Config, host: str) -> dict[str, Any]:
    """Task arguments that send a task to the host's worker."""
    queue = config.hosts[host].queue
    if queue is None:
        return {}
    edge = [
        name for name in str(conf.get("core", "executor")).split(",")[1:] if name.endswith("EdgeExecutor")
    ]
    return {"queue": queue, **({"executor": edge[0].strip().rpartition(":")[2]} if edge else {})}


def moment_of(context: Context) -> datetime:
    """A manual or asset-triggered run has no logical date."""
    run = context["dag_run"]
    return run.logical_date or run.run_after


class GpubenchOperator(BaseOperator):
    """`config_path` is read where the task runs. By default it is $GPUBENCH_CONFIG there."""

    def __init__(self, *, config_path: str | Path | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config_path = config_path and str(config_path)

    def execute(self, context: Context) -> Any:
        cancelled.clear()
        logging.getLogger("gpubench_ops").setLevel(logging.INFO)
        try:
            return self.work(load_config(self.config_path), context)
        except InputError as error:
            raise AirflowFailException(str(error)) from None

    def work(self, config: Config, context: Context) -> Any:
        raise NotImplementedError

    def on_kill(self) -> None:
        cancelled.set()

"""What all of gpubench's operators and DAGs share."""

import logging
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import pendulum
from airflow.sdk import Asset, BaseOperator, Context, Param, conf
from airflow.sdk.exceptions import AirflowFailException, AirflowRescheduleException, AirflowSkipException

from gpubench_ops.airflow.hook import use_connections
from gpubench_ops.airflow.names import RESULTS_ASSET
from gpubench_ops.config import Config
from gpubench_ops.config.loading import last_good_config
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.records import utc_now

RESULTS = Asset(RESULTS_ASSET)

# For the short tasks that a night hangs on: on a busy machine, Airflow may fail one before it has started.
RETRIED: dict[str, Any] = {"retries": 2, "retry_delay": timedelta(seconds=30)}

_SHORTEST_PAUSE = timedelta(seconds=10)
_LONGEST_PAUSE = timedelta(minutes=5)


def airflow_url() -> str:
    return str(conf.get("api", "base_url", fallback="") or f"http://127.0.0.1:{conf.get('api', 'port')}")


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


def is_backfill(context: Context) -> bool:
    """Airflow changes the type of a run that a backfill reuses, though not its id."""
    return bool(context["dag_run"].run_type == "backfill")


def run_name(context: Context) -> str:
    return f"{context['dag_run'].dag_id} {context['dag_run'].run_id}"


def come_back_later(waiting_since: datetime) -> AirflowRescheduleException:
    """Frees the pool and the worker meanwhile. The longer a wait has lasted, the less often it looks."""
    pause = min(max((utc_now() - waiting_since) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
    return AirflowRescheduleException(utc_now() + pause)  # type: ignore[no-untyped-call]


def patterns_param(title: str, description: str) -> Param:
    return Param(None, type=["null", "array"], items={"type": "string"}, title=title, description=description)


def patterns_in(context: Context, name: str) -> tuple[str, ...]:
    """A form's list: one to a line, and blank lines are none."""
    return tuple(word for line in context["params"].get(name) or () if (word := line.strip()))


class GpubenchOperator(BaseOperator):
    """`config_path` is read where the task runs. By default it is $GPUBENCH_CONFIG there."""

    def __init__(self, *, config_path: str | Path | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config_path = config_path and str(config_path)
        self.config_fault: str | None = None

    def execute(self, context: Context) -> Any:
        cancelled.clear()
        use_connections()
        logging.getLogger("gpubench_ops").setLevel(logging.INFO)
        try:
            config, self.config_fault = last_good_config(self.config_path)
            if self.config_fault:
                self.log.error("%s", self.config_fault)
            alerts = config.alerts.replace(base_url=config.alerts.base_url or airflow_url())
            return self.work(config.replace(alerts=alerts), context)
        except (InputError, JobFailed) as error:
            raise AirflowFailException(str(error)) from None
        # Airflow logs these in a group that its UI folds away.
        except AirflowSkipException as skip:
            self.log.info("Skipped: %s", skip)
            raise
        except AirflowRescheduleException as wait:
            self.log.info("The host is paused or busy. Looking again at %s", wait.reschedule_date)
            raise

    def need_todays_config(self) -> None:
        """Somebody who asks for work by hand means the file as it is now, and not its last good version."""
        if self.config_fault:
            raise AirflowFailException(self.config_fault.rpartition(" (")[0])

    def work(self, config: Config, context: Context) -> Any:
        raise NotImplementedError

    def on_kill(self) -> None:
        cancelled.set()

"""The DAG with a form that compares two environments today, in interleaved pairs."""

from pathlib import Path
from typing import Any

from airflow.sdk import DAG, Context, Param
from airflow.sdk.exceptions import AirflowSkipException

from gpubench_ops.airflow.base import dag_settings, on_host, patterns_in, patterns_param
from gpubench_ops.airflow.host_operators import HostOperator
from gpubench_ops.airflow.links import VerdictLink
from gpubench_ops.airflow.names import COMPARE_DAG
from gpubench_ops.airflow.verdicts import finish_with
from gpubench_ops.config import Config, local_host
from gpubench_ops.config.loading import last_good_config
from gpubench_ops.errors import InputError

MAX_PAIRS = 20  # by default, a test that so many adjacent pairs have not decided is undecided


class CompareOperator(HostOperator):
    """Compares the run's parameters `old` and `new`, and returns the verdict's id if `new` is shown to be fine."""

    operator_extra_links = (VerdictLink(),)

    def work(self, config: Config, context: Context) -> str:
        from gpubench_ops.experiments.comparing import compare_environments
        from gpubench_ops.warehouse import open_warehouse

        self.need_todays_config()
        host, params = local_host(config, self.host), context["params"]
        if params.get("host", host) != host:
            raise AirflowSkipException(f"the comparison is on {params['host']}")
        suites = patterns_in(context, "suites")
        for name in (name for name in suites if name not in config.suites):
            raise InputError(f"the config has no suite {name!r}; it has {', '.join(config.suites)}")
        verdict = compare_environments(
            config,
            host,
            open_warehouse(config),
            params["old"],
            params["new"],
            suites=suites,
            models=patterns_in(context, "models"),
            max_pairs=params.get("max_pairs", MAX_PAIRS),
        )
        return finish_with(verdict, context)


def _form(config: Config) -> dict[str, Param]:
    hosts = list(config.hosts)
    labels = list(dict.fromkeys(e.label for host in hosts for e in config.environments(host)))
    first = config.hosts[hosts[0]].environments
    old, new = next(
        ((settings.baseline, name) for name, settings in first.items() if settings.baseline),
        (next(iter(first)), list(first)[-1]),
    )
    return {
        "host": Param(hosts[0], type="string", enum=hosts, title="Host"),
        "old": Param(old, type="string", enum=labels, title="Old environment"),
        "new": Param(new, type="string", enum=labels, title="New environment"),
        "models": patterns_param("Models", "Patterns, one to a line. Default: the pinned ones."),
        "suites": patterns_param("Suites", f"One to a line, of {', '.join(config.suites)}. Default: all."),
        "max_pairs": Param(
            MAX_PAIRS,
            type="integer",
            minimum=1,
            maximum=200,
            title="Most pairs",
            description="A test stops as soon as it is decided.",
        ),
    }


def compare_dag(config_path: str | Path | None = None, **dag_arguments: Any) -> DAG:
    """Further arguments, such as `dag_id`, go to Airflow's DAG."""
    config, _ = last_good_config(config_path)
    usual: dict[str, Any] = {
        "dag_id": COMPARE_DAG,
        "schedule": None,
        "description": "Trigger it to judge one environment against another, today, in interleaved pairs.",
        "params": _form(config),
        "max_active_runs": 1,
    }
    with DAG(**dag_settings(config) | usual | dag_arguments) as dag:
        for host in config.hosts:  # a task's queue cannot depend on the form
            CompareOperator(
                task_id=f"{host}.compare", host=host, config_path=config_path, **on_host(config, host)
            )
    return dag

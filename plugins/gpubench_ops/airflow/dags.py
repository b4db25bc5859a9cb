"""Every DAG at once, for a DAG file in an existing Airflow."""

from pathlib import Path

from airflow.sdk import DAG

from gpubench_ops.airflow.analysis import analysis_dag
from gpubench_ops.airflow.compare import compare_dag
from gpubench_ops.airflow.nightly import nightly_dag


def all_dags(config_path: str | Path | None = None) -> dict[str, DAG]:
    """By DAG id, to put into the DAG file's `globals()`."""
    return {
        dag.dag_id: dag
        for dag in (factory(config_path) for factory in (nightly_dag, analysis_dag, compare_dag))
    }

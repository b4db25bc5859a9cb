"""The Airflow DAG of the night: plan, build, measure, check and store. gpubench.yaml has its schedule."""

from gpubench_ops.airflow import nightly_dag

dag = nightly_dag()

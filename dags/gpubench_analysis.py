"""The Airflow DAG that follows new results: detect, confirm, explain, alert."""

from gpubench_ops.airflow import analysis_dag

dag = analysis_dag()

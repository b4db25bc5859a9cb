"""The Airflow DAG with a form that compares two environments today."""

from gpubench_ops.airflow import compare_dag

dag = compare_dag()

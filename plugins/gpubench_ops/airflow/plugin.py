"""The Airflow plugin. Every task process loads it too, so its imports stay light."""

from airflow.plugins_manager import AirflowPlugin

from gpubench_ops.airflow import pool_listener


class GpubenchPlugin(AirflowPlugin):
    name = "gpubench"
    listeners = [pool_listener]

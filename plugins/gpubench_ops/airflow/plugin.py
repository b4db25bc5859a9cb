"""The Airflow plugin. Every task process loads it too, so its imports stay light."""

from urllib.parse import urlsplit

from airflow.plugins_manager import AirflowPlugin
from airflow.sdk import conf

from gpubench_ops.airflow import pool_listener
from gpubench_ops.airflow.dashboard import Dashboard

_ROOT = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")


class GpubenchPlugin(AirflowPlugin):
    name = "gpubench"
    listeners = [pool_listener]
    fastapi_apps = [{"app": Dashboard(), "url_prefix": "/gpubench", "name": "gpubench"}]
    # The navigation bar cuts a label at about seven letters.
    external_views = [
        {"name": "GPUs", "href": f"{_ROOT}/gpubench/", "destination": "nav", "url_route": "gpubench"}
    ]

"""Links into the dashboard. Airflow's UI drops a query string, so each view is a path."""

import os

_DASHBOARD = "/plugin/gpubench/gpubench"


def dashboard_link(path: str, base_url: str | None = None) -> str:
    base = base_url or os.environ.get("AIRFLOW__API__BASE_URL") or "http://127.0.0.1:8080"
    return f"{base.rstrip('/')}{_DASHBOARD}/{path}"

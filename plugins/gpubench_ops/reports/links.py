"""Links into the dashboard. Airflow's UI drops a query string, so each view is a path."""

import os

_DASHBOARD = "/plugin/gpubench/gpubench"


def dashboard_link(path: str, base_url: str | None = None) -> str | None:
    """Returns None where nothing says that Airflow runs: a link to nowhere is worse than none."""
    base = base_url or os.environ.get("AIRFLOW__API__BASE_URL")
    return f"{base.rstrip('/')}{_DASHBOARD}/{path}" if base else None

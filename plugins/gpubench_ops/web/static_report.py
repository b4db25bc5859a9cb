"""Last night and Matrix as two files that need no server and no script."""

from datetime import date
from pathlib import Path

from sqlalchemy.orm import Session

from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.home import write_atomically
from gpubench_ops.records import utc_now
from gpubench_ops.reports.links import dashboard_link
from gpubench_ops.reports.matrix import read_contests, read_matrix
from gpubench_ops.web.last_night import last_night
from gpubench_ops.web.rendering import STATIC, render


def write_report(
    session: Session, settings: AlertSettings, folder: Path, night: date | None = None
) -> list[Path]:
    """Names link to the dashboard only if the config says where it is."""
    common = {
        "root": dashboard_link("", settings.base_url) if settings.base_url else None,
        "stylesheet": (STATIC / "dashboard.css").read_text(),
        "written_at": utc_now(),
    }
    matrices = [
        read_matrix(session, contest, contest.models, settings.metric) for contest in read_contests(session)
    ]
    pages = {
        # How messages are routed is nothing to publish.
        folder / "index.html": render(
            "last_night.html", **common, **last_night(session, settings.metric, night) | {"undelivered": []}
        ),
        folder / "matrix.html": render("all_matrices.html", **common, matrices=matrices),
    }
    for path, html in pages.items():
        write_atomically(path, html)
    return list(pages)

"""A git history, a config, a webhook and a calendar for drills whose nights run one straight after another."""

import json
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from sqlalchemy import func, select
from torch_jobs import say

from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.alerts.view import AlertView
from gpubench_ops.config import load_config
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.night.standalone import carry_out
from gpubench_ops.records import Purpose, base, new_id, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.results import ResultRow


def culprits(alerts: Sequence[AlertView]) -> list[str | None]:
    """Returns the commit that each open regression or failure names."""
    found = (
        a.bisection and a.bisection.culprit for a in alerts if a.kind != "improvement" and a.state == "open"
    )
    return [culprit.commit if culprit else None for culprit in found]


def _webhook(messages: list[dict[str, str]]) -> str:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            say(
                f"\n  > {messages[-1]['title']}\n  > "
                + messages[-1]["message"].replace("\n", "\n  > ")
                + "\n"
            )
            self.send_response(200)
            self.end_headers()

        def log_message(self, format: str, *arguments: Any) -> None:
            return

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"json://127.0.0.1:{server.server_port}"


class Lab:
    """Its warehouse is its own. Builds go to $GPUBENCH_HOME if that is set, so that a second drill reuses them."""

    def __init__(self, folder: Path, host: dict[str, Any], suites: dict[str, Any]) -> None:
        os.environ.setdefault("GPUBENCH_HOME", str(folder / "home"))
        self.database = folder / "drill.db"
        os.environ["GPUBENCH_WAREHOUSE"] = f"sqlite:///{self.database}"
        self.repository = folder / "llama.cpp"
        self.repository.mkdir(exist_ok=True)
        self.messages: list[dict[str, str]] = []
        self.warehouse = open_warehouse()
        self._host = f"drill-{new_id()[:4]}"
        self._config_path = folder / "gpubench.yaml"
        self._nights, self.host = 0, host
        self.config: dict[str, Any] = {
            "sources": {"drill": {"git": str(self.repository)}},
            "hosts": {self._host: host},
            "suites": suites,
            "alerts": {"routes": {"drill": {"url": _webhook(self.messages)}}},
        }
        self.git("init", "--quiet")

    def git(self, *arguments: str) -> str:
        who = [
            "-c",
            "user.name=drill",
            "-c",
            "user.email=drill@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        return subprocess.check_output(["git", *who, *arguments], cwd=self.repository, text=True).strip()

    def commit(self, subject: str) -> str:
        self.git("add", "--all", "--force")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def runs(self, *purposes: Purpose) -> int:
        with self.warehouse.reading() as session:
            return session.scalar(select(func.count()).where(ResultRow.purpose.in_(purposes))) or 0

    def night(self) -> Sequence[AlertView]:
        """Does the steps of `gpubench run`, with gpubench's clock a day further on than last time."""
        started, self._nights = time.monotonic(), self._nights + 1
        clock = SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(days=self._nights))
        self._config_path.write_text(json.dumps(self.config))
        config = load_config(self._config_path)
        with patch.object(base, "datetime", clock):
            plan = plan_night(config, self._host, self.warehouse, as_of=utc_now())
            plan.announce()
            results = carry_out(config, plan, spool_folder())
            load_spool(self.warehouse)
            before = self.runs(*Purpose)
            follow_up_night(config, self.warehouse, self._host)
            with self.warehouse.reading() as session:
                alerts = list_alerts(session).alerts
        measured = (m for result in results for m in result.measurements if m.watched and m.value)
        values = [*{m.point: f"{m.test} {m.value:,.1f} {m.unit}" for m in measured}.values()]
        values += [f"{result.status}: {result.detail}" for result in results if result.detail]
        counts = f"{self.runs(*Purpose) - before} re-runs, {len(alerts)} alerts, {time.monotonic() - started:.0f} s"
        say(f"night {self._nights:2}: {', '.join(values)}; {counts}")
        return alerts

"""A git history, a config and a webhook for drills whose nights run one straight after another."""

import json
import os
import subprocess
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from sqlalchemy import func, select
from torch_jobs import say

from gpubench_ops.alerts.listing import Listing, list_alerts
from gpubench_ops.config import load_config
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.night.standalone import carry_out
from gpubench_ops.records import Purpose, new_id, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.results import ResultRow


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
        os.environ["GPUBENCH_WAREHOUSE"] = f"sqlite:///{folder}/drill.db"
        self.repository = folder / "llama.cpp"
        self.repository.mkdir(exist_ok=True)
        self.messages: list[dict[str, str]] = []
        self.warehouse = open_warehouse()
        self._host = f"drill-{new_id()[:4]}"
        self._config_path = folder / "gpubench.yaml"
        self._nights = 0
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

    def runs(self, purpose: Purpose) -> int:
        with self.warehouse.reading() as session:
            return session.scalar(select(func.count()).where(ResultRow.purpose == purpose.value)) or 0

    def night(self) -> Listing:
        """The steps of `gpubench run`, dated a day after the last."""
        started = time.monotonic()
        self._config_path.write_text(json.dumps(self.config))
        config = load_config(self._config_path)
        plan = plan_night(
            config, self._host, self.warehouse, as_of=utc_now() + timedelta(days=self._nights, seconds=5)
        )
        self._nights += 1
        plan.announce()
        results = carry_out(config, plan, spool_folder())
        load_spool(self.warehouse)
        before = self.runs(Purpose.CONFIRMATION) + self.runs(Purpose.BISECTION)
        follow_up_night(config, self.warehouse, self._host)
        again = self.runs(Purpose.CONFIRMATION) + self.runs(Purpose.BISECTION) - before
        with self.warehouse.reading() as session:
            listing = list_alerts(session)
        values = [
            f"{m.test} {m.value:,.1f} {m.unit}"
            for r in results
            for m in r.measurements
            if m.watched and m.value
        ]
        values += [f"{result.status}: {result.detail}" for result in results if result.detail]
        counts = f"{again} re-runs, {len(listing.alerts)} alerts, {time.monotonic() - started:.0f} s"
        say(f"night {self._nights:2}: {', '.join(values)}; {counts}")
        return listing

"""A git history, a config, a webhook and a calendar for drills whose nights run one straight after another."""

import json
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from sqlalchemy import func, select

from benchmarks.common.targets import say, target
from gpubench_ops.alerts import triage
from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.alerts.view import AlertView
from gpubench_ops.config import load_config
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.experiments.standalone import carry_out
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Purpose, base, new_id, utc_now
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.results import ResultRow


def culprits(alerts: Sequence[AlertView]) -> list[str | None]:
    """Returns the commit that each open regression or failure names."""
    found = (
        a.bisection and a.bisection.culprit for a in alerts if a.kind != "improvement" and a.state == "open"
    )
    return [culprit.commit if culprit else None for culprit in found]


def about(alerts: Sequence[AlertView], commit: str) -> AlertView | None:
    """Returns the regression that names this commit."""
    for alert in alerts:
        culprit = alert.bisection.culprit if alert.bisection else None
        if alert.kind == "regression" and culprit and culprit.commit == commit:
            return alert
    return None


def says_what_is_left(alert: AlertView | None, messages: Sequence[dict[str, str]], left_pct: float) -> bool:
    """Checks what was told after a commit took a culprit's cost down to `left_pct` of the speed."""
    planted, measured = 100 * left_pct / (100 - left_pct), alert.series[0].revert_pct if alert else None
    said = f"gives back {measured or 0:.1f}%"
    is_told = [(message["type"], said in message["message"]) for message in messages] == [("info", True)]
    # Wide enough for a noisy machine, and far from both nothing and the culprit's first cost.
    is_near = abs((measured or 0) - planted) < planted / 2
    is_open = alert is not None and alert.state == "open"
    return target(
        f"it stays open, and one info message says that a revert {said} (planted: {planted:.1f}%)",
        is_open and is_told and is_near,
    )


def says_fixed(alert: AlertView | None, messages: Sequence[dict[str, str]], by: str) -> bool:
    """Checks that one message resolves the alert, and that its first line credits `by`."""
    own = [message for message in messages if alert and f"alerts show {alert.id}`" in message["message"]]
    endings = [message["message"].splitlines()[0] for message in own if "Resolved: " in message["title"]]
    is_told = len(own) == 1 and [line.startswith("Ended: fixed") and by in line for line in endings] == [True]
    is_fixed = alert is not None and alert.resolution == "fixed"
    return target(f"one message resolves it as fixed by {by}", is_fixed and is_told)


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
        self.folder, self.database = folder, folder / "drill.db"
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

    def alerts(self) -> Sequence[AlertView]:
        """Returns those that are over, too."""
        with self.warehouse.reading() as session:
            return list_alerts(session, None).alerts

    def accept(self, alert: AlertView) -> None:
        with self._clock(), self.warehouse.writing() as session:
            triage.accept(session, alert.id)

    def keep(self, path: Path) -> None:
        self.warehouse.close()
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.database, path)

    def _clock(self) -> AbstractContextManager[object]:
        clock = SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(days=self._nights))
        return patch.object(base, "datetime", clock)

    def nights_until(
        self, done: Callable[[Sequence[AlertView]], object], most: int, between: Callable[[], object]
    ) -> int | None:
        """On a noisy machine one point proves little, so later nights may have to agree."""
        for night in range(1, most + 1):
            if done(self.night()):
                return night
            between()
        return None

    def night(self) -> Sequence[AlertView]:
        """Does the steps of `gpubench run`, with gpubench's clock a day further on than last time."""
        started, self._nights = time.monotonic(), self._nights + 1
        self._config_path.write_text(json.dumps(self.config))
        config = load_config(self._config_path)
        with self._clock():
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

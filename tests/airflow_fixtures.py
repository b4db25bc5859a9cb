"""A real Airflow (API server, scheduler, DAG processor) as `gpubench up` starts it, and a browser for it.

Starting takes half a minute, so share one among a module's tests:

    @pytest.fixture(scope="module")
    def airflow(tmp_path_factory):
        with real_airflow(config_path, tmp_path_factory.mktemp("airflow")) as running:
            yield running

A test calls `airflow.share_state(monkeypatch)` to open the same warehouse.
"""

import json
import shutil
import time
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

import httpx
import psutil
import pytest

from gpubench_ops.airflow.local import LocalAirflow
from tests.needs import missing
from tests.warehouse_fixtures import free_port

_QUIET_BROWSER = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync"
)


def wait_for(condition, what, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.5)
    return found


class RunningAirflow:
    def __init__(self, local, components, variables, stop):
        self.stop = stop
        self.url, self.components, self._variables = local.url, components, variables
        self.password = json.loads(local.password_file.read_text())["admin"]
        self.client = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        login = self.client.post("/auth/token", json={"username": "admin", "password": self.password})
        self.client.headers["Authorization"] = f"Bearer {login.json()['access_token']}"

    def share_state(self, monkeypatch):
        for name, value in self._variables.items():
            monkeypatch.setenv(name, value)

    def api(self, method, path, **body):
        answer = self.client.request(method, f"/api/v2/{path}", json=body or None)
        assert answer.is_success, answer.text
        return answer.json()

    def unpause(self, dag):
        self.api("PATCH", f"dags/{dag}", is_paused=False)

    def trigger(self, dag, logical_date=None, **conf):
        when = logical_date and logical_date.isoformat()
        return self.api("POST", f"dags/{dag}/dagRuns", logical_date=when, conf=conf)["dag_run_id"]

    def runs(self, dag):
        return self.api("GET", f"dags/{dag}/dagRuns?limit=100")["dag_runs"]

    def finished_runs(self, dag, count=1):
        """Waits until the DAG has at least so many runs, and all have ended."""

        def ended():
            self.components.check()
            runs = self.runs(dag)
            return len(runs) >= count and all(run["state"] in ("success", "failed") for run in runs) and runs

        return {run["dag_run_id"]: run for run in wait_for(ended, f"the runs of {dag}")}

    def tasks_path(self, dag, run):
        return f"dags/{dag}/dagRuns/{quote(run, safe='')}/taskInstances"

    def tasks(self, dag, run):
        return self.api("GET", f"{self.tasks_path(dag, run)}?limit=100")["task_instances"]

    def log(self, dag, run, task):
        path = f"{self.tasks_path(dag, run)}/{task['task_id']}/logs/{task['try_number']}"
        return json.dumps(self.api("GET", f"{path}?map_index={task['map_index']}")["content"])

    def unfolded_log(self, dag, run, task):
        """What Airflow's UI shows of a log before any of its groups is opened."""
        shown, depth = [], 0
        for event in (str(line["event"]) for line in json.loads(self.log(dag, run, task))):
            depth += event.startswith("::group::")
            shown += [event] * (depth == 0)
            depth -= event.startswith("::endgroup::")
        return "\n".join(shown)

    def processes(self):
        roots = [psutil.Process(process.pid) for process in self.components.processes.values()]
        return [member for root in roots for member in (root, *root.children(recursive=True))]


@contextmanager
def real_airflow(config_path, folder):
    """Every DAG starts paused, so that a test chooses what runs: see `unpause`."""
    variables = {
        "GPUBENCH_HOME": str(folder / "home"),
        "GPUBENCH_LOCK_DIR": str(folder / "locks"),
        "GPUBENCH_CONFIG": str(config_path),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GPUBENCH_WAREHOUSE", raising=False)
        for name, value in (variables | {"AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "True"}).items():
            patch.setenv(name, value)
        local = LocalAirflow(config_path, free_port())
        with ExitStack() as stack:
            running = RunningAirflow(local, stack.enter_context(local.running()), variables, stack.close)
            stack.callback(running.client.close)
            yield running


@contextmanager
def browser_page(**options):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        missing("Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET_BROWSER.split())
        yield browser.new_page(**options)
        browser.close()


@contextmanager
def logged_in_page(airflow):
    with browser_page(
        base_url=airflow.url, viewport={"width": 1500, "height": 1100}, timezone_id="UTC"
    ) as page:
        page.set_default_timeout(90_000)
        page.goto("/")
        page.locator("input[name=username]").fill("admin")
        page.locator("input[name=password]").fill(airflow.password)
        page.locator("button[type=submit]").click()
        page.get_by_role("link", name="Dags").first.wait_for()
        yield page

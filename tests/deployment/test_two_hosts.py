"""The compose file's services and two Edge workers, on real PostgreSQL. The GPU hosts are made up.

`north` runs the compose file's worker, and `south` the systemd unit's.
"""

import ipaddress
from collections import Counter
from contextlib import closing, suppress
from datetime import timedelta
from types import SimpleNamespace

import psutil
import psycopg
import pytest
import yaml
from sqlalchemy import true

from gpubench_ops.airflow.names import ANALYSIS_DAG, NIGHTLY_DAG
from gpubench_ops.records import Purpose, Status, utc_now
from gpubench_ops.warehouse.results import read_log, read_results
from tests.airflow_fixtures import RunningAirflow, wait_for
from tests.deployment.plain_compose import PlainCompose
from tests.fake_machine import HOST, FakeMachine
from tests.warehouse_fixtures import open_at

pytestmark = [pytest.mark.airflow, pytest.mark.timeout(1200)]

_WITNESS = 'case "$*" in *--repetitions*) exec 9>> {0}; flock --nonblock 9 || echo shared >> {0};; esac\n'


def set_driver(machine, **behaviour):
    """Every measuring process notes in `device` if it finds another one there."""
    machine.set_driver("radv", "Mesa 25.1", **behaviour)
    with (machine.folder / "radv.driver").open("a") as driver:
        driver.write(_WITNESS.format(machine.folder / "device"))


@pytest.fixture(scope="module")
def machines(tmp_path_factory, gdn_model):
    made = {host: FakeMachine(tmp_path_factory.mktemp(host), gdn_model) for host in ("north", "south")}
    for host, machine in made.items():
        machine.add_environment("radv", builds=host == "north")
        set_driver(machine, sleep_s=1)
    made["north"].commits = [made["north"].commit(utc_now() - timedelta(days=days)) for days in (9, 2)]
    return made


def write_config(machines, path):
    hosts = {}
    for host, queue in (("south", "south"), ("north", "gpu")):
        machines[host].write_config(host={"queue": queue})
        document = yaml.safe_load(machines[host].path.read_text())
        hosts[host] = document["hosts"][HOST]
    path.write_text(yaml.safe_dump(document | {"hosts": hosts}))


@pytest.fixture(scope="module")
def stack(machines, tmp_path_factory):
    stack = PlainCompose(tmp_path_factory.mktemp("compose"))
    try:
        write_config(machines, stack.folder / "config/gpubench.yaml")
        assert stack.is_healthy("postgres")
        assert stack.start("init").wait() == 0, stack.log("init")
        stack.start("api-server")
        stack.start("dag-processor")
        wait_for(lambda: stack.check() or stack.is_healthy("api-server"), "the API server")
        yield stack
    finally:
        stack.down()


@pytest.fixture(scope="module")
def airflow(stack):
    server = SimpleNamespace(url=stack.url, password_file=stack.folder / "volumes/server/passwords.json")
    running = RunningAirflow(server, stack, {}, stack.down)
    with closing(running.client):
        yield running


@pytest.fixture(scope="module")
def night(stack, airflow):
    """The first scheduled night, with a backfill of an earlier date beside it."""
    wanted = {NIGHTLY_DAG, ANALYSIS_DAG}
    wait_for(lambda: wanted <= {dag["dag_id"] for dag in airflow.api("GET", "dags")["dags"]}, "the DAGs")
    airflow.api("PATCH", f"dags/{ANALYSIS_DAG}", is_paused=True)
    start = utc_now() - timedelta(days=6)
    dates = {"from_date": start.isoformat(), "to_date": (start + timedelta(days=1)).isoformat()}
    airflow.api("POST", "backfills", dag_id=NIGHTLY_DAG, dag_run_conf={"hosts": ["north"]}, **dates)
    stack.start("scheduler")
    stack.start("worker-nvidia")
    stack.start_unit("south", "south")
    runs = {run["run_type"]: run for run in airflow.finished_runs(NIGHTLY_DAG, 2).values()}
    return SimpleNamespace(id=runs["scheduled"]["dag_run_id"], runs=runs, results=stored(stack))


def warehouse_of(stack):
    return closing(open_at(stack.variables("init")["GPUBENCH_WAREHOUSE"]))


def stored(stack):
    with warehouse_of(stack) as warehouse, warehouse.reading() as session:
        return [found.result for found in read_results(session, true()) if found.result.job.suite == "gdn"]


def tally(results):
    return Counter((r.job.host, r.job.purpose, r.status) for r in results if r.status is not Status.DEFERRED)


def test_both_hosts_results_and_logs_reach_the_server(stack, airflow, night):
    assert night.runs["scheduled"]["state"] == "success"
    nightly = {r.job.host: r for r in night.results if r.job.purpose is Purpose.NIGHTLY}
    homes = {"north": stack.folder / "volumes/worker", "south": stack.folder / "south/.local/share/gpubench"}
    tasks = {task["task_id"]: task for task in airflow.tasks(NIGHTLY_DAG, night.id)}
    for host, home in homes.items():
        result = nightly[host]
        assert [h for h in homes if (homes[h] / "results" / result.id).exists()] == [host]
        with warehouse_of(stack) as warehouse, warehouse.reading() as session:
            assert "avg_ts" in read_log(session, result.id, result.runs[-1].log)
        assert "gdn / radv / qwen" in airflow.log(NIGHTLY_DAG, night.id, tasks[f"{host}.gpu0.gdn"])
        assert tasks[f"{host}.gpu0.gdn"]["pool"] == f"gpubench.{host}.gpu0"
        assert not list((home / "spool").iterdir())
    assert not (stack.folder / "volumes/server/results").exists()


def test_a_backfill_beside_the_night_loses_and_doubles_nothing(airflow, machines, night):
    scheduled, backfill = night.runs["scheduled"], night.runs["backfill"]
    tasks = airflow.tasks(NIGHTLY_DAG, backfill["dag_run_id"])
    red = [task["task_id"] for task in tasks if task["state"] == "failed"]
    assert red == ["driver_verdict"]  # there is no old driver to judge against
    assert backfill["start_date"] < scheduled["end_date"] and scheduled["start_date"] < backfill["end_date"]
    north = [result for result in night.results if result.job.host == "north"]
    values = Counter(
        (r.job.purpose, r.fingerprint.build, m.test)
        for r in north
        for m in r.measurements
        if m.metric == "tokens_per_s" and m.value is not None
    )
    builds = zip((Purpose.BACKFILL, Purpose.NIGHTLY), machines["north"].commits, strict=True)
    assert values == {(purpose, commit, test): 1 for purpose, commit in builds for test in ("pp8", "tg4")}


def test_every_health_check_passes_and_nothing_listens_beyond_loopback(stack, night):
    checked = [name for name in stack.processes if "healthcheck" in stack.services.get(name, {})]
    assert {name: stack.is_healthy(name) for name in checked} == dict.fromkeys(
        ("api-server", "dag-processor", "scheduler", "worker-nvidia"), True
    )
    addresses = set()
    for process in (process for name in stack.processes for process in stack.family(name)):
        with suppress(psutil.NoSuchProcess):
            addresses |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_no_secret_is_logged_and_workers_cannot_open_airflows_database(stack, airflow, night):
    assert airflow.password == stack.secrets["ADMIN_PASSWORD"]
    logs = "".join(path.read_text(errors="replace") for path in stack.folder.rglob("*.log"))
    assert not [name for name, value in stack.secrets.items() if not name.endswith("_GID") and value in logs]
    url = stack.variables("worker-nvidia")["GPUBENCH_WAREHOUSE"]
    with pytest.raises(psycopg.OperationalError, match="permission denied"):
        psycopg.connect(url, dbname="airflow")


def test_a_cleared_task_adds_a_result_and_a_lost_worker_leaves_nothing_behind(
    stack, airflow, machines, night
):
    def running(*words):
        found = []
        for process in stack.family("south"):
            with suppress(psutil.NoSuchProcess):
                found += [process] if any(word in " ".join(process.cmdline()) for word in words) else []
        return found

    def back_at_work():
        if stack.processes["south"].poll() is not None:  # Restart=always
            stack.start_unit("south", "south")
        release = next(t for t in airflow.tasks(NIGHTLY_DAG, night.id) if t["task_id"] == "south.release")
        return release["state"] == "success"

    set_driver(machines["south"], fault="hang")
    cleared = {"task_ids": ["north.gpu0.gdn", "south.gpu0.gdn"], "include_downstream": True}
    airflow.api(
        "POST",
        f"dags/{NIGHTLY_DAG}/clearTaskInstances",
        dag_run_id=night.id,
        dry_run=False,
        only_failed=False,
        **cleared,
    )
    benchmark = wait_for(lambda: running("--repetitions"), "llama-bench to start")
    spared = running("--repetitions", "gpubench-watchdog")
    for process in [process for process in stack.family("south") if process not in spared]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not any(map(is_alive, benchmark)), "llama-bench to end, with no worker there", 60)
    wait_for(back_at_work, "the worker to come back")

    assert airflow.finished_runs(NIGHTLY_DAG, 2)[night.id]["state"] == "failed"
    after = stored(stack)
    assert [result for result in after if result in night.results] == night.results
    assert tally(after) - tally(night.results) == {
        ("north", Purpose.NIGHTLY, Status.OK): 1,
        ("south", Purpose.NIGHTLY, Status.CANCELLED): 1,
    }
    assert not list(stack.folder.glob("*/locks/GPUBENCH_RUN_*"))
    assert [(machine.folder / "device").read_text() for machine in machines.values()] == ["", ""]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False

"""Three Edge workers on one PostgreSQL warehouse. The GPU hosts are made up, and one has an old, slow driver."""

from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest
import yaml

from gpubench_ops.airflow.names import NIGHTLY_DAG
from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.records import Purpose, utc_now
from tests import fake_machine
from tests.airflow_fixtures import RunningAirflow, wait_for
from tests.deployment.plain_compose import PlainCompose
from tests.deployment.test_two_hosts import stored, warehouse_of
from tests.llama_jobs import set_gpus

pytestmark = [pytest.mark.airflow, pytest.mark.timeout(1200)]

DRIVERS = {"n1": ("Mesa 25.1", 1000), "n2": ("Mesa 25.1", 1010), "n3": ("Mesa 24.0", 850)}


@pytest.fixture
def stack(tmp_path_factory):
    stack = PlainCompose(tmp_path_factory.mktemp("compose"))
    yield stack
    stack.down()


def test_the_third_night_finds_the_slow_host(stack, tmp_path, gdn_model, webhook, monkeypatch):
    config, machines, hosts = stack.folder / "config/gpubench.yaml", {}, {}
    for host, (driver, speed) in DRIVERS.items():
        machine = machines[host] = fake_machine.FakeMachine(tmp_path / host, gdn_model)
        machine.add_environment("radv")
        machine.set_driver("radv", driver, pp=speed, noise=0.003)
        machine.write_config(host={"queue": host})
        document = yaml.safe_load(machine.path.read_text())
        hosts[host], machine.path = document["hosts"][fake_machine.HOST], config
    alerts = {"control": False, "routes": {"hook": {"url": f"json://{webhook.address}/hook"}}}
    config.write_text(yaml.safe_dump(document | {"hosts": hosts, "alerts": alerts, "schedule": "0 0 * * *"}))
    assert stack.is_healthy("postgres")
    assert stack.start("init").wait() == 0, stack.log("init")

    # The first two nights run without Airflow, at a fraction of the cost.
    set_gpus(monkeypatch)
    monkeypatch.setenv("GPUBENCH_WAREHOUSE", stack.variables("init")["GPUBENCH_WAREHOUSE"])
    for host, machine in machines.items():
        monkeypatch.setattr(fake_machine, "HOST", host)
        for days in (2, 1):
            assert not machine.run_night(utc_now().date() - timedelta(days=days)).red

    for service in ("api-server", "dag-processor", "scheduler"):
        stack.start(service)
    wait_for(lambda: stack.check() or stack.is_healthy("api-server"), "the API server")
    for host in hosts:
        stack.start_unit(host, host)
    server = SimpleNamespace(url=stack.url, password_file=stack.folder / "volumes/server/passwords.json")
    airflow = RunningAirflow(server, stack, {}, stack.down)
    with closing(airflow.client):
        assert [run["state"] for run in airflow.finished_runs(NIGHTLY_DAG).values()] == ["success"]
    (message,) = wait_for(lambda: stack.check() or webhook.received, "the alert")

    assert "Lagging: n3" in message["title"] and "driver Mesa 24.0 against Mesa 25.1" in message["message"]
    for result in stored(stack):
        if result.job.night == utc_now().date() and result.job.purpose is Purpose.NIGHTLY:
            assert (stack.folder / result.job.host / ".local/share/gpubench/results" / result.id).exists()
    with warehouse_of(stack) as warehouse, warehouse.reading() as session:
        (alert,) = list_alerts(session).alerts
    (series,) = alert.series
    assert (alert.kind, series.host, series.test) == ("lagging", "n3", "pp8")
    assert series.change_pct == pytest.approx(-15.5, abs=1.5)

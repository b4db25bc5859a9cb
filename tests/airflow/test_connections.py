"""On the real scheduler, with the warehouse and a route in Airflow's own database."""

from contextlib import closing

import pytest
from sqlalchemy import make_url, text

from gpubench_ops.airflow.names import ANALYSIS_DAG, NIGHTLY_DAG
from gpubench_ops.home import home
from gpubench_ops.records import utc_now
from tests import made
from tests.airflow_fixtures import real_airflow
from tests.alerts.histories import add, noisy, switching
from tests.fake_machine import FakeMachine
from tests.warehouse_fixtures import open_at

pytestmark = pytest.mark.airflow

EXAMPLE_DAG, PASSWORD = "gpubench_example", "p@ss/hunter2"


@pytest.fixture(scope="module")
def machine(tmp_path_factory, gdn_model):
    machine = FakeMachine(tmp_path_factory.mktemp("machine"), gdn_model)
    machine.add_environment("radv")
    machine.add_environment("broken", kind="prefix", prefix="false")
    alerts = {"confirm_minutes": 0, "routes": {"team": {"url": "connection://team"}}}
    machine.write_config(gdn={"environments": ["radv"]}, warehouse="connection://results", alerts=alerts)
    return machine


@pytest.fixture(scope="module")
def airflow(machine, tmp_path_factory):
    with real_airflow(machine.path, tmp_path_factory.mktemp("airflow")) as running:
        yield running


@pytest.fixture(scope="module")
def database(airflow, postgres):
    assert airflow.client.get("/gpubench/").status_code == 503
    url = make_url(postgres.new_database())
    login = {"host": url.host, "port": url.port, "login": url.username, "password": PASSWORD}
    airflow.api(
        "POST", "connections", connection_id="results", conn_type="postgres", schema=url.database, **login
    )
    return str(url)


def test_airflow_lists_the_provider_and_its_connection_type(airflow):
    providers = airflow.api("GET", "providers")["providers"]
    assert "gpubench-ops" in [provider["package_name"] for provider in providers]
    forms = {form["connection_type"]: form for form in airflow.client.get("/ui/connections/hook_meta").json()}
    assert forms["gpubench"]["standard_fields"]["password"]["title"] == "URL"


def test_a_night_is_stored_told_and_shown_through_connections(airflow, database, webhook, monkeypatch):
    route = f"json://{webhook.address}/hunter2"
    airflow.api("POST", "connections", connection_id="team", conn_type="gpubench", password=route)
    with closing(open_at(database)) as warehouse:
        start = (utc_now().date() - made.FIRST_NIGHT).days - 24
        drivers = switching(start + 20, driver=("570", "580"))
        add(warehouse, noisy(100, 20) + noisy(88, 4), start=start, model="earlier", fingerprint=drivers)
        airflow.unpause(NIGHTLY_DAG)
        assert [run["state"] for run in airflow.finished_runs(NIGHTLY_DAG).values()] == ["success"]
        with warehouse.reading() as session:
            assert session.scalar(text("SELECT count(*) FROM nightly_history WHERE model = 'qwen'"))
    airflow.unpause(ANALYSIS_DAG)
    airflow.finished_runs(ANALYSIS_DAG)
    airflow.api("PATCH", f"dags/{ANALYSIS_DAG}", is_paused=True)
    assert "earlier" in airflow.client.get("/gpubench/series").text
    assert webhook.received[0]["alert"]["series"][0]["model"] == "earlier"
    airflow.share_state(monkeypatch)
    logs = list(home().rglob("*.log"))
    assert logs and not [path for path in logs if b"hunter2" in path.read_bytes()]
    assert not (home() / "warehouse.db").exists()


def test_the_example_stores_its_results_and_a_failure_turns_it_red(airflow, database):
    airflow.unpause(EXAMPLE_DAG)
    runs = [airflow.trigger(EXAMPLE_DAG, environment=name) for name in ("radv", "broken")]
    ended = airflow.finished_runs(EXAMPLE_DAG, 2)
    assert [ended[run]["state"] for run in runs] == ["success", "failed"]
    query = text("SELECT environment, suite, status FROM all_results WHERE purpose = 'manual'")
    with closing(open_at(database)) as warehouse, warehouse.reading() as session:
        assert set(map(tuple, session.execute(query))) >= {
            ("radv", "load_time", "ok"),
            ("radv", "gdn", "ok"),
            ("broken", "load_time", "environment_error"),
        }

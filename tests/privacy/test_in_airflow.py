import pytest

from gpubench_ops.airflow.names import NIGHTLY_DAG
from tests.airflow_fixtures import real_airflow
from tests.fake_machine import FakeMachine
from tests.privacy.searching import in_files

pytestmark = pytest.mark.airflow


def test_a_night_leaves_secrets_only_in_the_private_files_that_run_it(tmp_path, gdn_model):
    machine = FakeMachine(tmp_path / "machine", gdn_model)
    machine.add_environment("radv", refresh="echo refused -p canary1; exit 1")
    machine.add_environment("broken", kind="prefix", prefix="ls --pin=canary2")
    machine.environments["radv"]["variables"] |= {"DB_PASS": "canary3"}
    machine.write_config(host={"before": "echo -p canary4"})
    home = tmp_path / "airflow/home"
    with real_airflow(machine.path, home.parent) as airflow:
        airflow.unpause(NIGHTLY_DAG)
        airflow.finished_runs(NIGHTLY_DAG)
    logs = "".join(path.read_text() for path in home.glob("airflow/logs/dag_id=*/**/*.log"))
    assert "refused -p ***" in logs and "broken" in logs
    # Airflow's database, with its XComs and serialised DAGs, is among the files that are read.
    holding = [home / path for path in in_files(home)]
    assert {(path.parent.name, path.stat().st_mode & 0o777) for path in holding} == {
        ("configs", 0o600),
        ("plans", 0o600),
    }
    assert home.stat().st_mode & 0o777 == 0o700

"""Connections, the provider, TaskGroups and the interfaces that are used, without starting Airflow."""

import ast
import json
from importlib.resources import files

import jsonschema
import pytest
from airflow.api_fastapi.core_api.services.ui.task_group import task_group_to_dict
from airflow.sdk.module_loading import import_string
from airflow.serialization.serialized_objects import DagSerialization
from sqlalchemy import make_url

from gpubench_ops.airflow import GpubenchHook, all_dags
from gpubench_ops.airflow.hook import use_connections
from gpubench_ops.airflow.provider import get_provider_info
from gpubench_ops.cli.main import main
from gpubench_ops.config import connections
from gpubench_ops.experiments.investigation import tell
from gpubench_ops.experiments.standalone import warehouse_if_up
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.connection import warehouse_url
from tests.alerts.test_delivery import regress, to
from tests.conftest import REPOSITORY

pytestmark = pytest.mark.airflow


@pytest.fixture(autouse=True)
def outside_airflow(monkeypatch):
    monkeypatch.setattr(connections, "_reader", None)


@pytest.fixture
def define(monkeypatch):
    return lambda name, **fields: monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", json.dumps(fields))


def test_a_postgres_connection_keeps_its_password_and_tls_options(define):
    extra = {"sslmode": "require", "cursor": "dictcursor"}
    define(
        "db", conn_type="postgres", host="::1", login="a@b", password="p@ss/%41 #+", schema="x", extra=extra
    )
    use_connections()
    url = warehouse_url("connection://db")
    assert (url.host, url.username, url.password, url.database) == ("::1", "a@b", "p@ss/%41 #+", "x")
    assert (url.drivername, dict(url.query)) == ("postgresql+psycopg", {"sslmode": "require"})


def test_a_warehouse_that_cannot_be_looked_up_is_down_and_no_other_takes_its_place(machine, home, capsys):
    config = machine.write_config(warehouse="connection://db")
    assert main(["export"]) == 1 and "set $GPUBENCH_WAREHOUSE" in capsys.readouterr().err
    use_connections()
    assert warehouse_if_up(config) is None and not (home / "warehouse.db").exists()


def test_a_message_waits_for_its_connection_and_holds_up_no_other_route(define, webhook):
    warehouse = open_warehouse()
    regress(warehouse)
    settings = to(team="connection://team", plain=f"json://{webhook.address}")

    def errors():
        return [left.error for left in tell(warehouse, settings)]

    assert errors() == ["only Airflow can read its Connection 'team'"] and len(webhook.received) == 1
    use_connections()
    assert "no Connection 'team'" in errors()[0]
    define("team", conn_type="slack", password="xoxb-hunter2")
    assert "whole URL" in (said := errors()[0]) and "hunter2" not in said
    define("team", conn_type="gpubench", password=f"json://{webhook.address}/?:note=$HOME\n")
    assert errors() == [] and [post.get("note") for post in webhook.received] == [None, "$HOME"]


def test_a_connection_can_be_tested(define, webhook, postgres):
    def tried(url):
        define("one", conn_type="gpubench", password=url)
        return GpubenchHook("one").test_connection()

    assert tried(f"json://{webhook.address}")[0] and "Trial" in webhook.received[0]["title"]
    webhook.status = 500
    assert not tried(f"json://{webhook.address}")[0]
    assert tried(postgres.new_database())[0]
    works, said = tried(make_url(postgres.url("absent")).set(password="hunter2").render_as_string(False))
    assert not works and "absent" in said and "hunter2" not in said


def test_the_provider_names_what_exists():
    info = get_provider_info()
    jsonschema.validate(info, json.loads((files("airflow") / "provider_info.schema.json").read_text()))
    (kind,) = info["connection-types"]
    assert import_string(kind["hook-class-name"]).conn_type == kind["connection-type"]
    assert [import_string(name).name for name in info["extra-links"]] == ["Result", "Verdict"]


def graph_of(dag):
    """Each task's groups and label, as the Graph view gets them. It fails if groups wait for each other."""

    def walk(node, path):
        if "children" not in node:
            yield node["id"], [*path, node["label"]][1:]
        for child in node.get("children", ()):
            yield from walk(child, [*path, node["label"]])

    return dict(
        walk(task_group_to_dict(DagSerialization.from_dict(DagSerialization.to_dict(dag)).task_group), [])
    )


def test_hosts_and_gpus_are_groups_and_tasks_keep_their_ids(machine):
    for name, gpu in (("radv", ["left", "right"]), ("one", "left"), ("other", "right")):
        machine.add_environment(name, gpu=gpu)
    gpus = {"left": {"device": "01:00.0"}, "right": {"device": "02:00.0"}}
    machine.write_config(gdn={"pinned": ["qwen"]}, host={"gpus": gpus})
    graph = {name: path for dag in all_dags().values() for name, path in graph_of(dag).items()}
    assert graph.pop("box.compare") == ["box.compare"]
    assert all(name.split(".") == path for name, path in graph.items())
    assert {"box.plan", "box.left.gdn_pinned", "box.left_and_right.investigate", "deliver"} <= graph.keys()


def test_any_name_of_a_host_or_gpu_keeps_its_task_ids(machine):
    usual = {name for dag in all_dags().values() for name in dag.task_ids}
    tasks = {name.removeprefix("box.") for name in usual if name.count(".") < 2}
    names = [*sorted(tasks), "n1", "n1.lab", "n2..lab."]
    one = {name: {"gpus": {name: {}}, "environments": machine.environments} for name in names}
    many = {
        "gpus": {name: {"device": f"{number:02}:00.0"} for number, name in enumerate(names)},
        "environments": {name: machine.environments["radv"] | {"gpu": name} for name in names},
    }
    machine.write_config(hosts=one | {"box": many})
    found = {name for dag in all_dags().values() for name in graph_of(dag)}
    for name in names:
        assert {f"{name}.plan", f"{name}.{name}.gdn", f"box.{name}.gdn", f"box.{name}.investigate"} <= found


def test_airflows_inner_modules_are_used_only_where_the_manual_says():
    public = ("airflow.sdk", "airflow.sdk.exceptions", "airflow.plugins_manager", "airflow.listeners")
    sources = [
        *(REPOSITORY / "plugins/gpubench_ops/airflow").glob("*.py"),
        *(REPOSITORY / "dags").glob("*.py"),
    ]
    users = {
        path.name
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and node.module.startswith("airflow.")
        and node.module not in public
        and not node.module.startswith("airflow.providers.")
    }
    assert users == {"dashboard.py", "links.py", "pool_listener.py"}

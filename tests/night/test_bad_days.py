"""A night must be measured, and told, whatever has happened to the warehouse or to one route."""

import base64
import errno
import json
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import create_engine

from gpubench_ops.alerts import outbox
from gpubench_ops.cli.main import main
from gpubench_ops.config.alert_settings import AlertSettings, Route
from gpubench_ops.doctor.state import check_routes, check_warehouse
from gpubench_ops.home import draft_of
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.warehouse import open_warehouse
from tests.fake_machine import stored_results


def zero_pages(path):
    with closing(sqlite3.connect(path)) as database:
        pages = database.execute("SELECT rootpage FROM sqlite_master WHERE tbl_name = 'results'").fetchall()
    with path.open("r+b") as file:
        for (page,) in pages:
            file.seek(4096 * (page - 1))
            file.write(bytes(4096))


def from_the_future(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE gpubench_version SET version_num = '9999'")


HARMS = {
    "zeroed pages": (zero_pages, "damaged|malformed"),
    "emptied": (lambda path: path.write_bytes(b""), "0 bytes"),
    "overwritten": (lambda path: path.write_bytes(b"x" * 9000), "not a database"),
    "newer": (from_the_future, "newer gpubench"),
}


def measured_into_the_spool(machine, cause):
    check = check_warehouse(machine.config)
    assert check.state == "problem" and any(word in check.finding for word in cause.split("|"))
    assert main(["run"]) == 2
    results = [json.loads(path.read_text()) for path in spool_folder().glob("*/result.json")]
    assert [result["status"] for result in results if result["job"]["suite"] == "gdn"] == ["ok"]


@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_warehouse_costs_no_night(machine, home, harm):
    open_warehouse().close()
    HARMS[harm][0](home / "warehouse.db")
    measured_into_the_spool(machine, HARMS[harm][1])


def test_nor_does_a_role_that_may_not_create(machine, postgres, monkeypatch):
    url = postgres.new_database()
    with create_engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        connection.exec_driver_sql("CREATE ROLE guest LOGIN")
        connection.exec_driver_sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    monkeypatch.setenv("GPUBENCH_WAREHOUSE", url.replace("gpubench@", "guest@"))
    measured_into_the_spool(machine, "permission denied")


def test_a_heartbeat_may_hold_a_login_and_a_bad_one_stops_no_route(webhook, monkeypatch):
    logins = []
    monkeypatch.setattr(
        webhook.RequestHandlerClass,
        "log_message",
        lambda self, *_: logins.append(self.headers["Authorization"]),
    )
    settings = AlertSettings(heartbeat=f"http://me:hunter2@{webhook.address}/ping")
    assert outbox.send(settings, outbox.HEARTBEAT, outbox.HEARTBEAT, "", "") is None
    assert base64.b64decode(logins[0].split()[1]) == b"me:hunter2"

    warehouse, routes = open_warehouse(), {"hook": Route(url=f"json://{webhook.address}")}
    with warehouse.writing() as session:
        for key, severity in (("a", outbox.HEARTBEAT), ("b", "critical")):
            outbox.enqueue(session, key=key, severity=severity, title=key, body="text")
    broken = AlertSettings(heartbeat=f"http://{webhook.address}/hunter2 \x01", routes=routes)
    (left,) = outbox.deliver(warehouse, broken)
    assert (
        left.route == outbox.HEARTBEAT and "hunter2" not in str(left) and webhook.received[-1]["title"] == "b"
    )


def test_doctor_checks_routes_without_sending_or_showing_them(machine, webhook):
    routes = {"good": f"json://{webhook.address}", "odd": "nosuch://hunter2", "unset": "json://${NO_SUCH}"}
    config = machine.write_config(alerts={"routes": {name: {"url": url} for name, url in routes.items()}})
    checks = list(check_routes(config))
    assert [check.state for check in checks] == ["ok", "problem", "problem"]
    assert "hunter2" not in str(checks) and not webhook.received


def test_no_secret_of_a_place_reaches_a_result(machine, home):
    refresh = "HF_TOKEN=hunter3 true --api-key hunter4"
    machine.add_environment("radv", kind="prefix", prefix="env ANY_NAME=hunter2", refresh=refresh)
    machine.write_config()
    assert main(["run"]) == 0 and stored_results()[0].job.environment.place.prefix == ("env", "***")
    kept = [*home.glob("results/*/*"), *home.glob("warehouse.db*"), *home.glob("reports/*/*.md")]
    assert [path for path in kept if b"hunter" in path.read_bytes()] == []


def test_a_full_disks_error_names_the_file(tmp_path):
    with pytest.raises(OSError, match=r"report\.md"), draft_of(tmp_path / "report.md"):
        raise OSError(errno.ENOSPC, "No space left on device")

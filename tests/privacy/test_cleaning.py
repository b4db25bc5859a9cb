"""What earlier releases stored is cleaned, and neither that nor a new key is a change of machine."""

import gzip
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from alembic import command
from sqlalchemy import make_url, text, true

from gpubench_ops.alerts.announcing import announce
from gpubench_ops.alerts.detection import analyse
from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.cli.main import main
from gpubench_ops.config import load_config
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.host.privacy.variables import fingerprint_value
from gpubench_ops.night.good_outputs import for_a_manual_run
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Environment, Place, content_id
from gpubench_ops.runner.attempt import concealed
from gpubench_ops.warehouse import open_warehouse, opening
from gpubench_ops.warehouse.connection import connect, sqlite_url
from gpubench_ops.warehouse.results import read_log, read_results
from tests import made
from tests.privacy.searching import in_files, in_rows
from tests.releases import EARLY_RELEASES, as_sqlite, every_row, in_postgres
from tests.warehouse_fixtures import open_at

each_release = pytest.mark.parametrize("release", EARLY_RELEASES, ids=lambda folder: folder.name)
DRIVER = "/simulated/machine/radv.driver"


def planted(document):
    """Gives the fixtures' one unlisted variable a secret value, and their environment a `refresh` command."""
    refresh = '"refresh": ["sh", "-c", "login -p canary2"]'
    return document.replace(DRIVER, "canary1").replace('"refresh": []', refresh)


def planted_warehouse(release, path):
    with closing(sqlite3.connect(as_sqlite(release, path))) as old, old:
        old.create_function("planted", 1, planted)
        old.executescript(
            """PRAGMA secure_delete = OFF;
            UPDATE results SET document = planted(document), detail = 'it printed canary1'
                WHERE document LIKE '%radv.driver%';
            UPDATE fingerprints SET fields = planted(fields);
            UPDATE planned_jobs SET job = planted(job);
            UPDATE backfill_dates SET document = planted(document);
            UPDATE messages SET body = body || ' FAKE_DRIVER=canary1';
            CREATE TABLE gone AS SELECT document FROM results; DROP TABLE gone;"""
        )
        theirs = "result_id IN (SELECT id FROM results WHERE detail LIKE '%canary1')"
        old.execute(f"UPDATE logs SET gzipped = ? WHERE {theirs}", [gzip.compress(b"\xff got canary1\n")])
    return path


@each_release
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_an_upgrade_leaves_no_secret_behind(release, database, home, tmp_path, request):
    shutil.copytree(release / "results", home / "results")
    for path in home.glob("results/*/result.json"):
        path.write_text(planted(path.read_text()))
    (home / "reports/a").mkdir(parents=True)
    (report := home / "reports/a/report.md").write_text("it printed canary1")
    written_at = report.stat().st_mtime_ns
    path = planted_warehouse(release, tmp_path / "old.db")
    with closing(connect(sqlite_url(path))) as old:
        server = database == "postgresql" and request.getfixturevalue("postgres")
        url = in_postgres(old, server.new_database()) if server else old.name
    if server:
        with closing(connect(make_url(url))) as old, old.writing() as session:
            session.execute(text("ANALYZE"))  # as autovacuum has done to any warehouse in use
    assert len(in_files(home)) > 5 and str(path) in in_files(tmp_path)
    with closing(open_at(url)) as warehouse, warehouse.reading() as session:
        assert in_rows(warehouse) == in_files(home if server else tmp_path) == {}
        if server:
            session.execute(text("CHECKPOINT"))
            number = session.scalar(text("SELECT oid FROM pg_database WHERE datname = current_database()"))
            assert in_files(Path(server.folder, "data/base", str(number))) == {}
        results = [stored.result for stored in read_results(session, true())]
        logs = {read_log(session, r.id, run.log) for r in results for run in r.runs if run.log}
    assert "\ufffd got ***\n" in logs and len(list(home.glob("backups/*"))) == 1
    assert (report.read_text(), report.stat().st_mtime_ns) == ("it printed ***", written_at)
    tonight = f"FAKE_DRIVER={fingerprint_value('FAKE_DRIVER', 'canary1', ())} PATH=/simulated/machine/tools:/usr/bin"
    assert {result.fingerprint.variables for result in results} - {"none", None} == {tonight}


@each_release
def test_an_old_backup_and_an_old_spool_are_cleaned_as_they_are_read(release, home, tmp_path):
    assert main(["restore", str(planted_warehouse(release, tmp_path / "backup.db"))]) == 0
    shutil.copytree(release / "results", spool_folder(), dirs_exist_ok=True)
    for path in spool_folder().glob("*/result.json"):
        path.write_text(planted(path.read_text()))
    assert len(load_spool(open_warehouse())) > 5
    assert in_files(home) == {}


def test_an_upgrade_that_is_killed_before_its_backup_is_cleaned_is_finished_by_the_next(
    home, tmp_path, monkeypatch
):
    def killed(secrets):
        raise KeyboardInterrupt

    open_warehouse().close()  # so this state folder counts as clean
    url = f"sqlite:///{planted_warehouse(EARLY_RELEASES[-1], tmp_path / 'old.db')}"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(opening, "clean_state_folder_once", killed)
        open_at(url)
    assert len(in_files(home)) == 1
    (home / "backups/gpubench-0-format-0010-damaged.db").write_bytes(b"x" * 4096)
    open_at(url).close()
    assert in_files(home) == {}


def test_a_variable_that_the_config_lists_keeps_its_history(tmp_path, monkeypatch):
    document = {"hosts": {"box": {"environments": {"radv": {}}}}, "show_variables": ["FAKE_*"]}
    (config := tmp_path / "gpubench.yaml").write_text(yaml.safe_dump(document))
    monkeypatch.setenv("GPUBENCH_CONFIG", str(config))
    upgraded = open_at(f"sqlite:///{as_sqlite(EARLY_RELEASES[-1], tmp_path / 'old.db')}")
    assert f"FAKE_DRIVER={DRIVER}" in str(every_row(upgraded)["fingerprints"])


def test_an_upgrade_that_a_manual_run_begins_goes_by_the_config_that_it_was_given(tmp_path):
    url = f"sqlite:///{as_sqlite(EARLY_RELEASES[-1], tmp_path / 'old.db')}"
    hosts = {"box": {"environments": {"radv": {}}}}
    document = {"hosts": hosts, "show_variables": ["FAKE_*"], "warehouse": url}
    (path := tmp_path / "elsewhere.yaml").write_text(yaml.safe_dump(document))
    for_a_manual_run(config := load_config(path), [made.job(suite="output")])
    assert f"FAKE_DRIVER={DRIVER}" in str(every_row(open_warehouse(config))["fingerprints"])


def as_earlier_releases_stored(number, value, password, model="qwen"):
    environment = Environment(name="radv", backend="vulkan", place=Place(variables={"DB_PASS": password}))
    settings = {"benchmarks": {model: {"command": "bench -p canary3"}}}
    job = made.job(number, environment=environment, model=model, settings=settings)
    fields = {"variables": f"DB_PASS={password}", "model_hash": content_id("bench -p canary3")}
    return made.result(job, [value + number % 2], fingerprint=fields)


def judged(warehouse):
    analyse(warehouse, AlertSettings(), now=made.result(made.job(20), [1]).started_at)
    with warehouse.writing() as session:
        announce(session, AlertSettings())
    with warehouse.reading() as session:
        alerts = [
            (a.id, a.state, a.cause, list(a.changed), len(a.series))
            for a in list_alerts(session, None).alerts
        ]
        return alerts, session.scalars(text("SELECT key FROM messages ORDER BY key")).all()


@pytest.mark.parametrize("state", ["open", "accepted"])
@pytest.mark.parametrize("is_another_host", [False, True])
def test_an_alert_about_a_secret_goes_on_unchanged(
    warehouse, state, is_another_host, home, monkeypatch, tmp_path
):
    nights = [(number, *((1000, "canary1") if number < 12 else (800, "canary2"))) for number in range(20)]
    made.store(warehouse, [as_earlier_releases_stored(*one, model) for one in nights[:18] for model in "ab"])
    judged(warehouse)
    assert state == "open" or main(["alerts", "accept", "1"]) == 0
    before = judged(warehouse)
    assert before[0] == [(1, state, "environment", ["variables"], 2)] and "messages" in in_rows(warehouse)
    with warehouse.writing() as session:
        session.execute(text("UPDATE gpubench_version SET version_num = '0011'"))
    upgrade = command.upgrade  # the tables are today's already; only the backup's have to be made
    monkeypatch.setattr(command, "upgrade", lambda c, to: (command.stamp if to == "head" else upgrade)(c, to))
    open_warehouse().close()
    assert in_rows(warehouse) == {} and content_id("bench -p canary3") not in str(every_row(warehouse))
    if is_another_host:
        (home / "secret.key").unlink()
    made.store(
        warehouse, [concealed(as_earlier_releases_stored(*one, m)) for one in nights[18:] for m in "ab"]
    )
    assert judged(warehouse) == before


def test_a_restore_into_an_empty_home_is_no_change_and_later_changes_show(tmp_path, monkeypatch):
    def fingerprint(password):
        return concealed(as_earlier_releases_stored(0, 1000, password)).fingerprint.flat()

    made.store(open_warehouse(), [concealed(as_earlier_releases_stored(0, 1000, "canary1"))])
    assert main(["backup", str(tmp_path / "backup.db")]) == 0
    monkeypatch.setenv("GPUBENCH_HOME", str(tmp_path / "empty"))
    assert main(["restore", str(tmp_path / "backup.db")]) == 0
    with open_warehouse().reading() as session:
        before = read_results(session, true())[0].result.fingerprint.flat()
    assert before != fingerprint("canary1") and changed_fields(before, fingerprint("canary1")) == {}
    assert list(changed_fields(fingerprint("canary1"), fingerprint("canary2"))) == ["variables"]

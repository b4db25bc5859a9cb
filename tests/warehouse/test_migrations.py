import ast
import json
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text, true

from gpubench_ops.alerts.announcing import announce
from gpubench_ops.alerts.detection import analyse
from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.alerts.triage import reopen
from gpubench_ops.cli.main import main
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.errors import InputError
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Result
from gpubench_ops.records.earlier_releases import from_file
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.connection import (
    MIGRATIONS,
    connect,
    known_revisions,
    migrate,
    revision_of,
    sqlite_url,
)
from gpubench_ops.warehouse.migrations.draft import VERSION_TABLE, all_tables
from gpubench_ops.warehouse.results import read_log, read_results
from gpubench_ops.warehouse.stored_comparisons import read_comparisons
from tests import made
from tests.releases import EARLY_RELEASES, RELEASES, as_sqlite, every_row, in_postgres, show_their_variable
from tests.warehouse_fixtures import open_at

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
each_early_release = pytest.mark.parametrize("release", EARLY_RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(params=["sqlite", "postgresql"])
def old_warehouse(request, release, tmp_path, monkeypatch):
    with closing(connect(sqlite_url(as_sqlite(release, tmp_path / "old.db")))) as old:
        url = old.name
        if request.param == "postgresql":
            url = in_postgres(old, request.getfixturevalue("postgres").new_database())
    monkeypatch.setenv("GPUBENCH_WAREHOUSE", url)
    show_their_variable(tmp_path, monkeypatch)
    with closing(open_warehouse()) as migrated:
        yield migrated


def result_files(release):
    return [from_file(Result, path.read_bytes()) for path in release.glob("results/*/result.json")]


@each_release
def test_a_releases_warehouse_opens_with_all_that_it_held(old_warehouse, release, capsys):
    assert revision_of(old_warehouse) == known_revisions()[-1]
    held = json.loads((release / "rows.json").read_text())
    assert all(held.values())
    now = {name: len(rows) for name, rows in every_row(old_warehouse).items()}
    held.pop("reruns", None)  # it summed up runs that are in `results` too
    is_early = release in EARLY_RELEASES
    held["commit_ranges"] = held.get("commit_ranges", 0) + is_early  # the culprit and its parent
    assert {name: now[name] for name in held} == held
    with old_warehouse.reading() as session:
        stored = {found.result.id: found.result for found in read_results(session, true())}
        (alert,) = [alert for alert in list_alerts(session).alerts if alert.kind == "regression"]
        assert (alert.cause, round(alert.bisection.culprit.change_pct)) == ("code", -10 if is_early else -20)
        (verdict,) = read_comparisons(session)
        assert verdict.title == "Driver simulated 2.0 against simulated 1.0 on box: 1 worse, 1 undecided"
        assert (verdict.gate.result, len(verdict.result_ids), len(verdict.dates)) == ("fail", 2, 1)
        for result in result_files(release):
            assert stored[result.id] == result
            for name in (run.log for run in result.runs if run.log):
                assert (
                    read_log(session, result.id, name) == (release / "results" / result.id / name).read_text()
                )
    assert main(["export", "--format", "json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == held["measurements"]


@each_release
def test_a_releases_alerts_stand_as_they_were_and_are_not_told_again(old_warehouse, release):
    def alerts():
        with old_warehouse.reading() as session:
            found = list_alerts(session, None).alerts
        proofs = [a.bisection and a.bisection.culprit.replace(low_pct=None, high_pct=None) for a in found]
        return [(a.id, a.kind, a.state, a.cause, a.triage) for a in found], proofs

    before, messages = alerts(), every_row(old_warehouse)["messages"]
    with old_warehouse.reading() as session:
        then = max(stored.result.finished_at for stored in read_results(session, true()))
    analyse(old_warehouse, AlertSettings(), now=then)
    with old_warehouse.writing() as session:
        announce(session, AlertSettings())
    assert alerts() == before
    assert every_row(old_warehouse)["messages"] == messages


def triaged_in(release, tmp_path, script):
    """Returns a release's warehouse, upgraded and judged, after its tables were changed as its triage did."""
    path = as_sqlite(release, tmp_path / "old.db")
    with closing(sqlite3.connect(path)) as old:
        old.executescript(script)
    warehouse = open_at(f"sqlite:///{path}")
    return warehouse, partial(regression, warehouse)


def regression(warehouse):
    analyse(warehouse, AlertSettings())
    with warehouse.writing() as session:
        announce(session, AlertSettings())
        (alert,) = (alert for alert in list_alerts(session, None).alerts if alert.kind == "regression")
    return alert


@each_early_release
def test_a_releases_acceptance_holds_at_its_size_and_can_be_taken_back(release, tmp_path):
    script = "UPDATE alerts SET state = 'accepted';"
    if release.name == "0.1.0":
        script += """UPDATE alert_members SET resolved_date = '2026-12-25';
            UPDATE watches SET baseline_from = '2026-12-24' WHERE series_id = 2;"""
    warehouse, alert = triaged_in(release, tmp_path, script)
    assert (alert().state, [(s.accepted, s.resolved_date) for s in alert().series]) == (
        "accepted",
        [(True, None)],
    )
    with warehouse.writing() as session:
        assert session.execute(text("SELECT round(change_pct) FROM acceptances")).all() == [(-10,)]
        reopen(session, alert_id=1)
    assert (alert().state, alert().series[0].verified) == ("open", True)
    assert not [row for row in every_row(warehouse)["messages"] if "alert 1 2" in row]


@each_early_release
def test_a_releases_mute_lasts_until_its_date(release, tmp_path):
    _, alert = triaged_in(release, tmp_path, "UPDATE alerts SET state = 'muted', muted_until = '2999-01-01'")
    assert (alert().state, alert().triage[-1].action) == ("muted", "muted until 2999-01-01")


def test_a_step_that_the_first_release_put_down_to_the_machine_stands(tmp_path):
    script = """UPDATE alerts SET cause = 'unknown', bisection_id = NULL; UPDATE alert_members SET rerunnable = 0;
        DELETE FROM measurements WHERE result_id IN (SELECT id FROM results WHERE purpose = 'confirmation');"""
    _, alert = triaged_in(RELEASES[0], tmp_path, script)
    assert (alert().id, alert().state, round(alert().series[0].change_pct)) == (1, "open", -10)


@each_release
def test_a_releases_result_files_load_from_the_spool(warehouse, release):
    shutil.copytree(release / "results", spool_folder(), dirs_exist_ok=True)
    loaded = load_spool(warehouse)
    assert len(loaded) > 5
    hidden = {"fingerprint": {"variables"}, "job": {"environment": {"place": {"variables": {"FAKE_DRIVER"}}}}}
    now, then = (
        {r.id: r.model_dump(exclude=hidden) for r in both} for both in (loaded, result_files(release))
    )
    assert now == then


def test_the_migrations_make_the_very_tables_that_the_code_declares(warehouse):
    with warehouse.reading() as session:
        context = MigrationContext.configure(session.connection(), opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, all_tables()) == []


def test_a_newer_releases_warehouse_is_refused(warehouse):
    with warehouse.writing() as session:
        session.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer gpubench"):
        open_warehouse()


@pytest.mark.parametrize("path", sorted(MIGRATIONS.glob("versions/*.py")), ids=lambda path: path.stem)
def test_a_migration_uses_no_code_or_file_that_can_change(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {module.partition(".")[0] for module in modules} <= {"alembic", "sqlalchemy"}
    assert not {node.id for node in nodes if isinstance(node, ast.Name)} & {"open", "__file__", "__import__"}


@each_release
def test_the_migrations_up_to_a_release_still_make_its_views(release, tmp_path):
    def views(warehouse):
        with warehouse.reading() as session:
            return dict(
                session.execute(text("SELECT name, sql FROM sqlite_master WHERE type = 'view'")).all()
            )

    with (
        closing(connect(sqlite_url(as_sqlite(release, tmp_path / "old.db")))) as old,
        closing(connect(sqlite_url(tmp_path / "new.db"))) as new,
    ):
        migrate(new, revision_of(old))
        assert views(new) == views(old) != {}


@pytest.mark.parametrize("view", ["all_measurements", "all_results", "nightly_history"])
def test_a_fresh_install_has_working_views(warehouse, view):
    made.store(warehouse, [made.result(made.job(), [100])])
    with warehouse.reading() as session:
        assert session.execute(text(f"SELECT host, model FROM {view}")).all() == [("box", "qwen")]


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_the_first_releases_cut_results_bad_samples_and_mixed_units_are_fixed(database, request, tmp_path):
    path = as_sqlite(RELEASES[0], tmp_path / "old.db")
    with closing(sqlite3.connect(path)) as old:
        old.executescript(
            """UPDATE results SET detail = 'the host''s time window closed' WHERE rowid = 1;
            UPDATE measurements SET value = 7, samples = '[["nan"], [7.0], [7.1]]' WHERE id = 2;
            UPDATE series SET joins_id = 2 WHERE id IN (1, 3);"""
        )
    with closing(connect(sqlite_url(path))) as old:
        url = (
            old.name
            if database == "sqlite"
            else in_postgres(old, request.getfixturevalue("postgres").new_database())
        )
    with closing(open_at(url)) as migrated, migrated.reading() as session:
        assert session.scalar(text("SELECT count(*) FROM results WHERE cut_short")) == 1
        assert session.scalars(text("SELECT id FROM measurements WHERE quarantine LIKE '%finite'")).all() == [
            2
        ]
        joined = session.execute(text("SELECT unit, joins_id FROM series WHERE id IN (1, 3) ORDER BY id"))
        assert joined.all() == [("s", None), ("tokens/s", 2)]

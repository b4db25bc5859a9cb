import json
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from sqlalchemy import event, make_url, text

from gpubench_ops.cli.main import main
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.warehouse import backup, connection, open_warehouse, opening, state_files
from gpubench_ops.warehouse.backup import back_up, restore
from gpubench_ops.warehouse.connection import (
    WarehouseUnusable,
    connect,
    known_revisions,
    migrate,
    revision_of,
    sqlite_url,
)
from tests import made
from tests.fake_machine import machine as machine
from tests.releases import (
    EARLY_RELEASES,
    LATER_RELEASES,
    RELEASES,
    as_sqlite,
    every_row,
    in_postgres,
    show_their_variable,
)
from tests.warehouse_fixtures import open_at


@pytest.fixture
def full(tmp_path):
    """A SQLite warehouse with rows in every table."""
    path = as_sqlite(RELEASES[-1], tmp_path / "full #1?.db")
    with closing(connect(sqlite_url(path))) as opened:
        migrate(opened)
        return path, every_row(opened)


def store_one(warehouse, environment="added later"):
    return made.store(warehouse, [made.result(made.job(environment=environment), [100])])


def test_every_row_survives_the_way_in_and_out(warehouse, full, tmp_path, capsys):
    path, rows = full
    assert main(["restore", str(path)]) == 0
    assert every_row(warehouse) == rows
    (tmp_path / "backups").mkdir()
    capsys.readouterr()
    assert main(["backup", str(tmp_path / "backups"), "--json"]) == 0
    (written,) = (tmp_path / "backups").iterdir()
    assert json.loads(capsys.readouterr().out) == {
        "path": str(written),
        "rows": {t: len(r) for t, r in rows.items()},
        "files": 0,
    }
    assert written.stat().st_mode & 0o777 == 0o600
    with closing(connect(sqlite_url(written))) as copy:
        assert every_row(copy) == rows
    assert store_one(warehouse)  # PostgreSQL's numbering goes on after the restored rows


NEEDED = ["references/standing/a.npz", "references/spare/b.npz", "models/box.json", "benchmarks/c.json"]
NEEDED += ["expectations/measurements.yaml", "builds/commits/files-0123"]
NOT_NEEDED = [
    "secret.key",
    "configs/d.yaml",
    "plans/e.json",
    "hosts/box.json",
    "references/spare/.a.npz.draft",
]


def fill(home, names):
    for name in names:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(name)


def test_an_empty_home_gets_what_judging_needs_and_no_secret(warehouse, home, tmp_path, monkeypatch, capsys):
    store_one(warehouse)
    fill(home, NEEDED + [name for name in NOT_NEEDED if not (home / name).exists()])
    assert main(["backup", str(saved := tmp_path / "saved.db")]) == 0
    assert "6 files" in capsys.readouterr().out
    assert sorted(state_files.state_files_in(saved)) == sorted(NEEDED)
    monkeypatch.setenv("GPUBENCH_HOME", str(new := tmp_path / "new"))
    monkeypatch.delenv("GPUBENCH_WAREHOUSE", raising=False)
    assert main(["restore", str(saved)]) == 0
    assert [(new / name).read_text() for name in NEEDED] == NEEDED
    assert {(new / name).stat().st_mode & 0o777 for name in NEEDED} == {0o600}


def test_the_files_alone_are_restored_beside_a_live_warehouse_and_replace_none(
    warehouse, home, tmp_path, capsys
):
    store_one(warehouse)
    fill(home, NEEDED)
    back_up(warehouse, saved := tmp_path / "saved.db")
    (home / NEEDED[0]).unlink()
    (home / NEEDED[2]).write_text("newer")
    assert main(["restore", str(saved)]) == 2 and not (home / NEEDED[0]).exists()
    capsys.readouterr()
    assert main(["restore", str(saved), "--state-only", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"files": 1, "kept": [str(home / NEEDED[2])]}
    assert [(home / NEEDED[at]).read_text() for at in (0, 2)] == [NEEDED[0], "newer"]


def test_only_the_newest_spare_references_are_backed_up(warehouse, home, tmp_path, monkeypatch):
    store_one(warehouse)
    names = [f"references/{kind}/{age}.npz" for kind in ("standing", "spare") for age in (3, 1, 2)]
    fill(home, names)
    for name in names:
        os.utime(home / name, (0, 1000 - int(name[-5])))
    monkeypatch.setattr(state_files, "SPARE_BYTES", 2 * len(names[-1]))
    back_up(warehouse, tmp_path / "saved.db")
    assert set(names) - set(state_files.state_files_in(tmp_path / "saved.db")) == {"references/spare/3.npz"}


@pytest.mark.parametrize(
    "name", ["../outside.json", "models/../gpubench.yaml", "builds/commits/..", "secret.key"]
)
def test_a_backup_that_names_another_file_restores_nothing(warehouse, full, home, name, capsys):
    path, _ = full
    fill(home, NEEDED[:1])
    state_files.add_state_files(path)
    (home / NEEDED[0]).unlink()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("INSERT INTO state_files VALUES (?, x'00')", [name])
    assert main(["restore", str(path)]) == 2 and name in capsys.readouterr().err
    assert not any(every_row(warehouse).values()) and not (home / NEEDED[0]).exists()


@pytest.mark.parametrize("release", LATER_RELEASES, ids=lambda folder: folder.name)
def test_a_releases_backup_restores_with_its_files(release, home, tmp_path, capsys):
    with closing(sqlite3.connect(path := as_sqlite(release, tmp_path / "backup.db"))) as backup:
        backup.executescript((release / "state_files.sql").read_text())
        files = dict(backup.execute("SELECT path, content FROM state_files"))
    assert main(["restore", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["files"] == len(files) > 0
    assert {name: (home / name).read_bytes() for name in files} == files


@pytest.mark.parametrize("released", EARLY_RELEASES, ids=lambda folder: folder.name, indirect=True)
def test_a_backup_of_an_earlier_release_restores_with_no_files(released, capsys):
    assert main(["restore", str(released), "--state-only"]) == 2
    assert "holds no files" in capsys.readouterr().err
    assert main(["restore", str(released), "--json"]) == 0
    restored = json.loads(capsys.readouterr().out)
    assert restored["rows"]["results"] and restored["files"] == 0


def test_a_backup_is_of_one_moment_while_writers_go_on(warehouse, tmp_path):
    store_one(warehouse, "radv")
    with closing(open_warehouse()) as writer:

        @event.listens_for(warehouse.engine, "before_cursor_execute")
        def write_meanwhile(connection, cursor, statement, *rest):
            if statement.startswith("SELECT measurements."):
                store_one(writer)

        rows = back_up(warehouse, tmp_path / "backup.db")
        assert len(every_row(writer)["measurements"]) == 2
    assert rows["results"] == rows["measurements"] == 1


def test_nothing_is_ever_replaced(warehouse, full, capsys):
    path, _ = full
    store_one(warehouse)
    before = every_row(warehouse), path.read_bytes()
    assert main(["restore", str(path)]) == main(["backup", str(path)]) == 2
    assert (every_row(warehouse), path.read_bytes()) == before
    errors = capsys.readouterr().err
    assert "already has rows" in errors and "never replaces a file" in errors


def test_a_restore_that_breaks_off_leaves_the_warehouse_empty(warehouse, full, monkeypatch):
    def copy_until_the_logs(source, target, table, real=backup._copy_table):
        if table.name == "logs":
            raise KeyboardInterrupt
        return real(source, target, table)

    monkeypatch.setattr(backup, "_copy_table", copy_until_the_logs)
    with pytest.raises(KeyboardInterrupt):
        restore(full[0], warehouse)
    assert not any(every_row(warehouse).values())


def test_an_older_backup_is_migrated_and_a_live_ones_newest_rows_count(warehouse, tmp_path):
    with closing(connect(sqlite_url(tmp_path / "old.db"))) as old:
        migrate(old, "0003")
        with old.writing() as session:
            session.execute(text("INSERT INTO aliases VALUES ('host', 'old', 'new')"))
        assert (tmp_path / "old.db-wal").stat().st_size
        restore(tmp_path / "old.db", warehouse)
    assert every_row(warehouse)["aliases"] == [("host", "old", "new")]


def test_results_that_are_newer_than_the_backup_come_back_from_their_host(warehouse, tmp_path):
    with closing(connect(sqlite_url(tmp_path / "early.db"))) as early:
        migrate(early)
        store_one(early)
    restore(tmp_path / "early.db", warehouse)
    on_the_host = RELEASES[-1] / "results"
    assert main(["import", str(on_the_host)]) == 0
    rows = every_row(warehouse)
    assert {row[0] for row in rows["results"]} > {folder.name for folder in on_the_host.iterdir()}
    assert len(rows["results"]) == 1 + len(list(on_the_host.iterdir()))


def test_a_warehouse_that_was_never_used_gives_no_backup(tmp_path, capsys):
    (tmp_path / "backups").mkdir()
    assert main(["backup", str(tmp_path / "backups")]) == main(["backup", str(tmp_path / "typo/a.db")]) == 2
    errors = capsys.readouterr().err
    assert "nothing to back up" in errors and "no such folder" in errors
    assert not list((tmp_path / "backups").iterdir())


def from_the_future(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE gpubench_version SET version_num = '9999'")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(b""), "no gpubench backup"),
        (lambda path: path.write_text("date,value\n" * 100), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]), "malformed"),
        (from_the_future, "newer gpubench"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(full, spoil, cause, capsys):
    path, _ = full
    spoil(path)
    assert main(["restore", str(path)]) == 2
    error = capsys.readouterr().err
    assert str(path) in error and cause in error


@pytest.fixture
def next_migration(tmp_path, monkeypatch):
    """One more than there are, so that the latest release's warehouse is an old one too."""
    last, folder = known_revisions()[-1], shutil.copytree(connection.MIGRATIONS, tmp_path / "migrations")
    path = folder / "versions" / f"{int(last) + 1:04}_next.py"
    head = f"from alembic import op\nrevision, down_revision = '{path.name[:4]}', '{last}'\n"
    path.write_text(f"{head}def upgrade():\n    op.execute('CREATE TABLE added (id INTEGER)')\n")
    monkeypatch.setattr(connection, "MIGRATIONS", folder)
    return path


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request, tmp_path, monkeypatch):
    show_their_variable(tmp_path, monkeypatch)
    return as_sqlite(request.param, tmp_path / "released.db")


@pytest.fixture(params=["sqlite", "postgresql"])
def old(request, released, next_migration, tmp_path, monkeypatch):
    """A release's warehouse, not yet upgraded, on each database in turn. The CLI opens the same one."""
    url = f"sqlite:///{shutil.copy(released, tmp_path / 'old.db')}"
    if request.param == "postgresql":
        with closing(connect(make_url(url))) as source:
            url = in_postgres(source, request.getfixturevalue("postgres").new_database())
        url = url.replace("gpubench@", "gpubench:hunter2@") + "?options=-ctimezone%3DAsia/Tokyo"
    monkeypatch.setenv("GPUBENCH_WAREHOUSE", url)
    with closing(connect(make_url(url))) as unopened:
        yield unopened


def as_stored(path):
    """Each table's and view's columns and rows, as SQLite holds them."""
    with closing(sqlite3.connect(path)) as database:
        database.row_factory = lambda cursor, row: sorted(zip(cursor.description, row, strict=True))
        names = database.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')").fetchall()
        return {name: sorted(database.execute(f"SELECT * FROM {name}"), key=repr) for ((_, name),) in names}


def test_an_old_warehouse_is_backed_up_as_it_was_and_the_user_is_told_where(
    old, released, home, tmp_path, capsys, monkeypatch
):
    assert main(["alias", "--json"]) == main(["alias", "--json"]) == 0
    (written,) = (home / "backups").iterdir()
    shown = capsys.readouterr()
    assert shown.err.count(str(written)) == 1 and "hunter2" not in shown.err
    assert json.loads(shown.out[: len(shown.out) // 2])["aliases"]
    assert [path.stat().st_mode & 0o777 for path in (written.parent, written)] == [0o700, 0o600]
    assert as_stored(written) == as_stored(released)
    assert revision_of(old) == known_revisions()[-1]

    monkeypatch.setenv("GPUBENCH_WAREHOUSE", f"sqlite:///{tmp_path}/restored.db")
    assert main(["restore", str(written)]) == 0
    with closing(open_warehouse()) as restored:
        assert every_row(restored) == every_row(old)
    assert list(written.parent.iterdir()) == [written]  # none of the new warehouse, or of the scratch copy


def test_others_wait_from_the_backup_to_the_migrations_end(old, home, monkeypatch):
    def write():
        with old.writing() as session:
            return connection.revision_in(session.connection())

    def migrate_once_others_have_tried(transaction, real=opening.run_migrations, **more):
        others.extend([pool.submit(write), pool.submit(lambda: open_warehouse().close())])
        assert not wait(others, timeout=0.5).done
        real(transaction, **more)

    others = []
    monkeypatch.setattr(opening, "run_migrations", migrate_once_others_have_tried)
    with ThreadPoolExecutor(2) as pool:
        open_warehouse().close()
    assert [other.result() for other in others] == [known_revisions()[-1], None]
    assert len(list((home / "backups").iterdir())) == 1


@pytest.mark.parametrize("released", RELEASES[:1], indirect=True)
def test_of_several_hosts_that_start_at_once_one_backs_up(old, released, tmp_path, monkeypatch):
    hosts = []
    for number in range(3):
        monkeypatch.setenv("GPUBENCH_HOME", str(tmp_path / f"host-{number}"))
        hosts.append(subprocess.Popen([sys.executable, "-m", "gpubench_ops", "alias"]))
    assert [host.wait() for host in hosts] == [0, 0, 0]
    (written,) = tmp_path.glob("host-*/backups/*")
    assert as_stored(written) == as_stored(released)


def test_a_full_disk_stops_the_upgrade_and_leaves_no_part_of_a_backup(old, home, monkeypatch):
    def copy_to_a_full_disk(source, target, tables, real=backup.copy_rows):
        target.exec_driver_sql("PRAGMA max_page_count = 1")
        return real(source, target, tables)

    revision = revision_of(old)
    monkeypatch.setattr(backup, "copy_rows", copy_to_a_full_disk)
    with pytest.raises(
        WarehouseUnusable, match=f"not upgraded.* in {home}/backups: database or disk is full"
    ):
        open_warehouse()
    assert (revision_of(old), list((home / "backups").iterdir())) == (revision, [])


@pytest.mark.parametrize("released", RELEASES[-1:], indirect=True)
@pytest.mark.usefixtures("machine")
def test_a_night_waits_in_the_spool_until_the_backup_can_be_written(old, home, capsys):
    revision, in_the_way = revision_of(old), home / "backups"
    home.mkdir(exist_ok=True)
    in_the_way.touch()
    assert main(["run"]) == 2
    assert "was not upgraded" in capsys.readouterr().err and revision_of(old) == revision
    results = [json.loads(path.read_text()) for path in spool_folder().glob("*/result.json")]
    assert [result["status"] for result in results if result["job"]["suite"] == "gdn"] == ["ok"]
    in_the_way.unlink()
    open_warehouse().close()
    assert revision_of(old) == known_revisions()[-1]


def test_a_migration_that_fails_changes_nothing_and_piles_up_no_backups(old, next_migration, home):
    revision = revision_of(old)
    next_migration.write_text(f"{next_migration.read_text()}    raise KeyboardInterrupt\n")
    with pytest.raises(KeyboardInterrupt):
        open_warehouse()
    assert (revision_of(old), list((home / "backups").iterdir())) == (revision, [])


def test_damage_to_the_old_warehouse_is_not_blamed_on_the_backups_folder(released, next_migration):
    with closing(sqlite3.connect(released)) as database:
        (page,) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'logs'").fetchone()
    with released.open("r+b") as file:
        file.seek(4096 * (page - 1))
        file.write(bytes(4096))
    with pytest.raises(WarehouseUnusable, match=r"released\.db (is damaged|cannot be read)"):
        open_at(f"sqlite:///{released}")

import json
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import event, text

from gpubench_ops.cli.main import main
from gpubench_ops.warehouse import backup, open_warehouse
from gpubench_ops.warehouse.backup import back_up, restore
from gpubench_ops.warehouse.connection import connect, migrate, sqlite_url
from tests import made
from tests.releases import RELEASES, as_sqlite, every_row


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
    }
    assert written.stat().st_mode & 0o777 == 0o600
    with closing(connect(sqlite_url(written))) as copy:
        assert every_row(copy) == rows
    assert store_one(warehouse)  # PostgreSQL's numbering goes on after the restored rows


def test_a_backup_is_of_one_moment_while_writers_go_on(warehouse, tmp_path):
    store_one(warehouse, "radv")
    with closing(open_warehouse()) as writer:

        @event.listens_for(warehouse.engine, "before_cursor_execute")
        def write_meanwhile(connection, cursor, statement, *rest):
            if "FROM measurements" in statement:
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

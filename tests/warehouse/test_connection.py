import sqlite3
import threading
from contextlib import closing

from gpubench_ops.warehouse.connection import connect, sqlite_url


def test_the_journal_is_switched_once_another_writer_is_done(tmp_path):
    path = tmp_path / "shared.db"
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as other:
        other.execute("CREATE TABLE one (x)")
        other.execute("BEGIN IMMEDIATE")
        threading.Timer(0.2, other.execute, ["COMMIT"]).start()
        with closing(connect(sqlite_url(path))) as warehouse:
            warehouse.set_journal("WAL")
    with closing(sqlite3.connect(path)) as later:
        assert later.execute("PRAGMA journal_mode").fetchone() == ("wal",)

"""Datasets that earlier releases stored, which have no layouts."""

import sqlite3
from contextlib import closing

from gpubench_ops.records import new_id
from gpubench_ops.suites.conv.records import ConvCollection, ConvVersion
from gpubench_ops.suites.conv.versions import current_versions, read_uses, store_version
from tests.releases import as_sqlite
from tests.warehouse.test_migrations import each_release, old_warehouse  # noqa: F401


@each_release
def test_they_open_whole_and_take_a_second_layout(old_warehouse, release, tmp_path):  # noqa: F811
    with closing(sqlite3.connect(as_sqlite(release, tmp_path / "before.db"))) as before:
        rows = before.execute("SELECT uses_id, model, precision, direction FROM conv_uses").fetchall()
    with old_warehouse.writing() as session:
        (version,) = current_versions(session)
        uses = read_uses(session, version)
        assert (
            sorted(use[1:] for use in uses)
            == sorted((*r[1:], "") for r in rows if r[0] == version.uses_id)
            != []
        )
        both = ConvCollection(method="log", uses=[uses[0], uses[0]._replace(layout="NHWC")])
        newer = ConvVersion(folder=tmp_path, sha256="", rows_2d=1, rows_3d=0)
        assert read_uses(session, store_version(session, new_id(), newer, both)) == list(both.uses)


def test_a_collection_that_waits_in_the_spool_is_read():
    use = '[[1, 1, 4, 3, [3, 3], [6, 6], [4, 4], [1, 1], [1, 1], [0, 0]], "net", "fp32", "fwd"]'
    assert ConvCollection.model_validate_json(f'{{"method": "trace", "uses": [{use}]}}').uses[0].layout == ""

"""The verdicts that earlier releases stored, in the forms that their fixtures lack."""

import json
from contextlib import closing

import pytest
from sqlalchemy import text

from gpubench_ops.reports.driver_verdict import driver_verdict_markdown
from gpubench_ops.warehouse.connection import connect, migrate, sqlite_url
from gpubench_ops.warehouse.stored_comparisons import read_comparison

NAMES = {"suite": "gdn", "model": "qwen", "test": "tg4"}
SAME = {**NAMES, "metric": "tokens_per_s", "unit": "tokens/s", "old": 50, "new": 50, "outcome": "same"}
FAILURE = {**NAMES, "status": "crashed", "reason": "signal 11", "builds": ["abcdef0"]}


def undecided(reach):
    return SAME | {"outcome": "undecided", "change_pct": 0, "low_pct": -reach, "high_pct": reach}


def migrated(tmp_path, *comparisons, **more):
    empty = {
        "host": "box",
        "old": {"environment": "radv", "driver": "1"},
        "new": {"environment": "next", "driver": None},
        **{key: {} for key in ("changed", "no_partner")},
        **{key: [] for key in ("changes", "new_failures", "mended_failures", "notes", "result_ids")},
    }
    old = {
        "format": 1,
        "id": "v",
        "kind": "pairs",
        "made_at": "2026-01-01T00:00:00Z",
        "dates": [],
        "notes": [],
    }
    old |= {"comparisons": [empty | one for one in comparisons], **more}
    with closing(connect(sqlite_url(tmp_path / "old.db"))) as warehouse:
        migrate(warehouse, "0012")
        with warehouse.writing() as session:
            insert = "INSERT INTO verdicts VALUES ('v', 'pairs', '2026-01-01 00:00:00', 'title', :old)"
            session.execute(text(insert), {"old": json.dumps(old)})
        migrate(warehouse)
        with warehouse.reading() as session:
            return read_comparison(session, "v")


@pytest.mark.parametrize(
    ("comparisons", "more", "result"),
    [
        ([{"changes": [SAME, undecided(3)], "mended_failures": [FAILURE]}], {}, "pass"),
        ([{"changes": [undecided(8)]}], {}, "undecided"),
        ([{"changes": [SAME]}], {"unjudged": ["it did not run"]}, "undecided"),
        ([], {}, "undecided"),
        ([{"changes": [SAME]}, {"new_failures": [FAILURE]}], {}, "fail"),
    ],
)
def test_an_old_verdict_passes_only_if_it_ruled_out_a_loss(tmp_path, comparisons, more, result):
    verdict = migrated(tmp_path, *comparisons, **more)
    assert verdict.gate.result == result and verdict.title in driver_verdict_markdown(verdict)


def test_each_host_keeps_its_failures_notes_and_dates(tmp_path):
    failing = {"host": "n2", "new_failures": [FAILURE], "notes": ["own"], "no_partner": {"2026-01-01": ["x"]}}
    verdict = migrated(tmp_path, {"changes": [SAME]}, failing, notes=["shared"])
    assert verdict.title == "next against radv (1) on 2 hosts: 1 newly failing, 1 same"
    (row,) = verdict.rows_of(1)
    assert (row.host, row.why_no_value, row.new_basis.builds) == (
        "n2",
        "new: crashed: signal 11",
        ("abcdef0",),
    )
    assert verdict.notes == ("shared", "own") and list(verdict.parts[1].no_partner.values()) == [("x",)]

"""A value is never read in a wrong unit, and a series follows its latest direction and `watched`."""

import json

import pytest
from sqlalchemy import select, text, true

from gpubench_ops.cli.main import main
from gpubench_ops.records import LOAD_S, WALL_S, Metric, Purpose
from gpubench_ops.runner.registry import all_metrics
from gpubench_ops.warehouse.history import HISTORY_ID, read_histories
from gpubench_ops.warehouse.joining import set_alias
from gpubench_ops.warehouse.results import read_results
from gpubench_ops.warehouse.tables.results import Series
from tests import made

DELAY = Metric(name="delay", unit="s", better="lower")  # no suite declares it


def result(night, metric, value=1, **fields):
    return made.result(made.job(night, points=(metric.at("t"),), **fields), [value])


def viewed(warehouse):
    with warehouse.reading() as session:
        return session.execute(text("SELECT value, unit FROM nightly_history ORDER BY date")).all()


def histories(warehouse):
    with warehouse.reading() as session:
        read = read_histories(session, session.scalars(select(HISTORY_ID).distinct()).all())
    return sorted([night.value for night in nights] for nights in read.values())


def described(warehouse):
    with warehouse.reading() as session:
        return session.execute(select(Series.better, Series.watched)).one()


@pytest.fixture
def import_rows(tmp_path):
    def run(*rows):
        lines = [f"2026-01-0{row[0]},e,m,t,{row[2:]}" for row in rows]
        (tmp_path / "h.csv").write_text(
            "\n".join(["date,environment,model,test,metric,value,unit,better", *lines])
        )
        assert main(["import", str(tmp_path / "h.csv")]) == 0

    return run


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("metric", [DELAY, LOAD_S], ids=lambda metric: metric.name)
def test_a_later_1000_ms_reads_back_as_1_s_everywhere(warehouse, capsys, metric, together):
    results = [result(0, metric, 2), result(1, metric.replace(unit="ms"), 1000)]
    for batch in [results] if together else [[one] for one in results]:
        made.store(warehouse, batch, gated=True)
    assert (viewed(warehouse), histories(warehouse)) == ([(2, "s"), (1, "s")], [[2, 1]])
    with warehouse.reading() as session:
        (later,) = read_results(session, true())[1].valid
    assert (later.value, later.unit, later.samples) == (1, "s", ((1,),))
    main(["export", "--json"])
    assert [(row["value"], row["unit"]) for row in json.loads(capsys.readouterr().out)] == [
        (2, "s"),
        (1, "s"),
    ]


def test_the_registry_and_not_the_first_row_describes_a_metric_that_it_knows(warehouse):
    made.store(warehouse, [result(0, LOAD_S.replace(unit="ms", better="higher"), 1500)])
    assert (viewed(warehouse), described(warehouse)) == ([(1.5, "s")], ("lower", True))


def test_a_unit_that_does_not_convert_starts_another_series_and_says_so_once(warehouse, caplog):
    for night, unit in enumerate(["s", "frames", "s", "frames"]):
        made.store(warehouse, [result(night, DELAY.replace(unit=unit), night)])
    assert histories(warehouse) == [[0, 2], [1, 3]]
    assert viewed(warehouse) == [(0, "s"), (1, "frames"), (2, "s"), (3, "frames")]
    assert caplog.text.count("'frames' does not convert to 's'") == 1


@pytest.mark.parametrize(
    ("unit", "expected", "read"), [("ms", [[2, 1]], (1, "s")), ("frames", [[2], [1000]], (1000, "frames"))]
)
def test_an_alias_joins_only_series_in_one_unit(warehouse, unit, expected, read):
    made.store(warehouse, [result(0, DELAY, 2, environment="a")])
    made.store(warehouse, [result(1, DELAY.replace(unit=unit), 1000, environment="b")])
    with warehouse.writing() as session:
        set_alias(session, "environment", "a", "b")
    assert (histories(warehouse), viewed(warehouse)) == (expected, [(2, "s"), read])


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_the_latest_night_gives_the_direction_and_watched_in_any_order(warehouse, order, together):
    results = [result(0, DELAY), result(1, DELAY.replace(better="higher", watched=False))][::order]
    for batch in [results] if together else [[one] for one in results]:
        made.store(warehouse, batch)
    assert described(warehouse) == ("higher", False)


def test_an_unwatched_point_of_a_watched_metric_stays_so_until_a_night_says_otherwise(warehouse):
    unwatched = WALL_S.replace(watched=False)
    made.store(warehouse, [result(0, unwatched), result(1, WALL_S, purpose=Purpose.IMPORTED)])
    assert described(warehouse) == ("lower", False)
    made.store(warehouse, [result(2, WALL_S)])
    made.store(warehouse, [result(2, unwatched, purpose=Purpose.CONFIRMATION)])  # the old job, run again
    assert described(warehouse) == ("lower", True)
    with warehouse.reading() as session:
        oldest = read_results(session, true())[0].result
    assert oldest.measurements[0].point in oldest.job.points


def test_a_table_is_converted_and_its_later_direction_counts(warehouse, import_rows):
    import_rows("1,delay,2,s,lower", "2,load_s,500,ms,", "3,latency_ms,0.25,seconds,")
    import_rows("4,delay,1000,ms,higher")
    assert viewed(warehouse) == [(2, "s"), (0.5, "s"), (250, "ms"), (1, "s")]
    with warehouse.reading() as session:
        assert session.scalars(select(Series.better).filter_by(metric="delay")).all() == ["higher"]


def test_an_imported_series_goes_on_when_a_suite_comes_to_declare_its_metric(
    warehouse, import_rows, monkeypatch
):
    import_rows("1,score,5,,higher")
    monkeypatch.setitem(all_metrics(), "score", Metric(name="score", unit="points", better="higher"))
    import_rows("1,score,5,,", "2,score,6,,")
    assert (histories(warehouse), viewed(warehouse)) == ([[5, 6]], [(5, "points"), (6, "points")])

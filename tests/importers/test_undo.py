import json

import pytest
from sqlalchemy import func, select

from gpubench_ops.cli.main import main
from gpubench_ops.importers import ImportOptions, read_file
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.loading import load_results
from gpubench_ops.warehouse.tables.results import ResultRow, Series
from tests import made
from tests.alerts.histories import checked, noisy
from tests.importers.test_other_tools import table


@pytest.fixture
def gpubench(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        assert main([*map(str, words), "--json"]) == code
        return json.loads(capsys.readouterr().out)

    return run


def watched_values(warehouse):
    with warehouse.reading() as session:
        histories = read_histories(session, session.scalars(select(Series.id)).all())
        return sorted(night.value for nights in histories.values() for night in nights)


def write_table(path, environment, values):
    rows = (f"{made.night(number)},{environment},m,pp512,{value}\n" for number, value in enumerate(values))
    path.write_text("date,environment,model,test,value\n" + "".join(rows))
    return path


def test_an_undo_withdraws_its_alerts_spares_the_rest_and_can_be_undone(warehouse, gpubench, tmp_path):
    wrong = write_table(tmp_path / "wrong.csv", "radv", noisy(100, 20) + noisy(80, 10))
    other = write_table(tmp_path / "wrong.csv.other", "rocm", [7] * 30)
    gpubench("import", wrong, other)
    before = watched_values(warehouse)
    assert len(checked(warehouse).alerts) == 1
    assert (
        gpubench("import", "--undo", "--dry-run", wrong)["undone"] == 30
        and watched_values(warehouse) == before
    )
    moved = wrong.rename(tmp_path / "moved.csv")
    assert gpubench("import", "--undo", wrong)["undone"] == 30
    assert watched_values(warehouse) == [7] * 30 and not checked(warehouse).alerts
    gpubench("import", "--undo", moved, code=2)
    gpubench("import", moved)
    assert watched_values(warehouse) == before and len(checked(warehouse).alerts) == 1


def test_what_a_release_pooled_stays_and_is_not_doubled_until_it_is_undone(warehouse, gpubench, tmp_path):
    log = tmp_path / "2026-01-10/two.log"
    log.parent.mkdir()
    log.write_text(table(400) + table(800).replace("3.56", "9.00"))
    first, _ = read_file(log, ImportOptions()).runs
    pooled = first.result.replace(
        id="as 0.1.0 read it",
        measurements=[first.result.measurements[0].point.measured([[400], [800]])],
        facts={"imported_from": "/gone/two.log"},
    )
    with warehouse.writing() as session:
        load_results(session, [pooled], {}, lambda _: {"imported.log": log.read_bytes()})
    assert "--undo" in gpubench("import", log)["files"][0]["warnings"][0] and watched_values(warehouse) == [
        600
    ]
    gpubench("import", "--undo", log)
    for _ in range(2):
        gpubench("import", log)
    assert watched_values(warehouse) == [400, 800]
    with warehouse.reading() as session:
        assert session.scalar(select(func.count()).select_from(ResultRow)) == 3


def test_an_alias_that_would_join_two_histories_is_named(warehouse, gpubench, tmp_path):
    made.store(warehouse, [made.result(made.job(environment="vulkan-radv", model="m"), [5])])
    old = write_table(tmp_path / "t.csv", "vulkan_radv", [5])
    (hint,) = gpubench("import", old)["hints"]
    assert hint.endswith("gpubench alias vulkan_radv vulkan-radv")
    gpubench("alias", "vulkan_radv", "vulkan-radv")
    assert gpubench("import", old)["hints"] == []

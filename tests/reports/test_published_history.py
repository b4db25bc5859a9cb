"""Comparisons and the matrix on the history that amd-strix-halo-toolboxes has published."""

import csv
from datetime import timedelta

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.reports.comparison import comparison_markdown
from gpubench_ops.reports.matrix import read_contests, read_matrix
from gpubench_ops.runner.registry import metric_of
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.comparison import compare_stored


@pytest.fixture
def session(shared_data):
    main(["import", str(shared_data / "strix-halo/timeseries.csv")])
    with open_warehouse().reading() as opened:
        yield opened


def test_each_row_follows_from_its_own_latest_shared_nights(session, shared_data):
    with (shared_data / "strix-halo/timeseries.csv").open() as file:
        published = [row for row in csv.DictReader(file) if row["variant"] == "fa1" and row["ts_mean"]]
    values = {(r["env"], r["model"], r["test"], r["date"]): float(r["ts_mean"]) for r in published}
    comparison = compare_stored(session, "rocm6_4_4+fa1", "vulkan_radv+fa1", metric_of=metric_of)
    rows = [row for row in comparison.series if row.change_pct is not None]
    assert len(rows) >= 80
    checked = 0
    for row in rows:
        assert row.change_pct == pytest.approx(100 * (row.new / row.old - 1))
        assert row.high_pct < 1000
        nights = row.new_basis.nights
        assert nights[-1] - nights[0] <= timedelta(days=30) and row.old_basis.builds and row.new_basis.builds
        keys = [
            (env, row.model, row.test.split()[0], str(nights[-1])) for env in ("rocm6_4_4", "vulkan_radv")
        ]
        if (
            row.design == "matched pairs"
            and all(key in values for key in keys)
            and "n_ubatch" not in row.test
        ):
            checked += 1
            assert row.change_pct == pytest.approx(100 * (values[keys[1]] / values[keys[0]] - 1), abs=6)
    assert checked >= 30
    (gained,) = (row for row in rows if (row.model, row.test) == ("gpt-oss-120b-mxfp4", "pp512"))
    assert gained.change_pct == pytest.approx(6.5, abs=0.05)
    assert "2026-05-18; build " in comparison_markdown(comparison)


def test_every_model_is_ranked_and_months_of_gains_blur_no_ranking(session):
    usual = [contest for contest in read_contests(session).ranked if contest.test in ("pp512", "tg128")]
    matrices = {one.test: read_matrix(session, one, one.models, metric_of) for one in usual}
    generation = matrices["tg128"].rows
    assert len(generation) == 48
    row = generation["gpt-oss-120b-mxfp4"]
    assert row.ranked("best", "leads", "not separated") == row.ranked("best") == ["vulkan_radv+fa1"]
    name, leader = next(iter(generation["Qwen3-Coder-30B-A3B-Instruct-Q4_K_M"].cells.items()))
    assert (name, leader.value) == ("vulkan_radv+fa1", 82.16)
    ranks = {cell.value: cell.rank for cell in matrices["pp512"].rows["Qwen3.6-35B-A3B-BF16"].cells.values()}
    assert (ranks[573.71], ranks[525.94]) == ("leads", "not separated")
    current = [cell for matrix in matrices.values() for cell in matrix.periods[0].cells]
    assert min(cell.gap_pct for cell in current if cell.rank == "not separated") > -15

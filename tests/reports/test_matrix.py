import pytest

from gpubench_ops.records import LOAD_S, TOKENS_PER_S, Gpu, Purpose, Status
from gpubench_ops.reports.matrix import read_contests, read_matrix
from gpubench_ops.runner.registry import metric_of
from tests import made
from tests.alerts.histories import add, noisy


def row_of(warehouse, **options):
    return whole_row(warehouse, **options).cells


def whole_row(warehouse, **options):
    with warehouse.reading() as session:
        (contest,) = read_contests(session).ranked
        return read_matrix(session, contest, contest.models, metric_of, **options).rows["qwen"]


@pytest.mark.parametrize(
    ("spread", "ranks"), [(0.002, ["best", "behind"]), (0.03, ["leads", "not separated"])]
)
def test_the_same_gap_is_not_separated_where_the_noise_is_larger(warehouse, spread, ranks):
    for environment, level in (("a", 100), ("b", 96), ("c", 70)):
        add(warehouse, [*noisy(level, 20, spread=spread), level], environment=environment)
    row = row_of(warehouse)
    assert [row[name].rank for name in "abc"] == [*ranks, "behind"]
    assert row["c"].gap_pct == pytest.approx(-30)


def test_lower_can_be_better_and_neither_a_failure_nor_a_retired_series_wins(warehouse):
    histories = {"quick": [2], "slow": [3], "broken": [1, Status.CRASHED]}
    for environment, values in histories.items():
        add(warehouse, values, start=40, point=LOAD_S.at("cold"), environment=environment)
    add(warehouse, [0.5], point=LOAD_S.at("cold"), environment="retired")
    ranks = {name: cell.rank for name, cell in row_of(warehouse).items()}
    assert ranks == {"quick": "best", "slow": "behind", "broken": None}


def test_an_environment_stands_at_its_best_ubatch(warehouse):
    speeds = {("a", 512): 100, ("a", 1024): 150, ("a", 2048): Status.OUT_OF_MEMORY, ("b", 512): 120}
    for (environment, size), value in speeds.items():
        add(warehouse, [value], point=TOKENS_PER_S.at("pp2048", n_ubatch=size), environment=environment)
    best = row_of(warehouse)["a"]
    assert (best.rank, best.ubatch, best.value) == ("best", 1024, 150)
    assert {cell.ubatch: cell.rank for cell in best.ubatches} == {512: "behind", 1024: "best", 2048: None}


def test_a_first_night_separates_nothing_within_the_measured_spread(warehouse):
    for environment, processes in (
        ("a", [13.73, 14.92, 16.12]),
        ("b", [13.9, 13.92, 13.95]),
        ("c", [9, 9.1, 9.2]),
    ):
        measurement = made.PP512.measured([[value] for value in processes])
        made.store(
            warehouse, [made.result(made.job(environment=environment), [0], measurements=[measurement])]
        )
    assert {name: cell.rank for name, cell in row_of(warehouse).items()} == {
        "a": "leads",
        "b": "not separated",
        "c": "behind",
    }


def test_a_live_night_that_joins_one_import_keeps_its_rivals(warehouse):
    imported = {"purpose": Purpose.IMPORTED, "host": "unknown", "gpu": Gpu(name="unknown")}
    for environment, value in (("fast", 100), ("middle", 80), ("slow", 60)):
        add(warehouse, [value], environment=environment, point=TOKENS_PER_S.at("pp512"), **imported)
    add(warehouse, [101], environment="fast", start=200)
    ranks = {name: (cell.rank, cell.value) for name, cell in row_of(warehouse).items()}
    assert ranks == {"fast": ("best", 101), "middle": ("behind", 80), "slow": ("behind", 60)}


def test_age_counts_from_the_models_own_last_night_and_an_older_faster_rival_is_named(warehouse):
    for environment, start, value in (
        ("retired", 0, 90),
        ("slow", 0, 10),
        ("vulkan", 40, 82),
        ("rocm", 58, 68),
    ):
        add(warehouse, [value], start=start, environment=environment)
    add(warehouse, [1], start=200, model="newer")
    row = whole_row(warehouse)
    assert [(name, cell.rank) for name, cell in row.cells.items()] == [("vulkan", "best"), ("rocm", "behind")]
    assert (row.night, row.older, row.outrun_by.series.environment) == (made.night(58), 2, "retired")
    row = whole_row(warehouse, older_too=True)
    assert list(row.cells) == ["retired", "vulkan", "rocm", "slow"] and row.outrun_by is None


def test_an_older_value_is_named_where_all_the_newer_runs_fail(warehouse):
    add(warehouse, [50], environment="retired")
    add(warehouse, [Status.CRASHED], start=40)
    assert whole_row(warehouse).outrun_by.value == 50


def test_depths_sort_as_numbers(warehouse):
    tests = ["tg128", "tg32 @ d512", "tg32 @ d4096", "tg32 @ d16384"]
    for count, test in enumerate(tests, 1):
        for model in range(count):
            add(warehouse, [1], point=TOKENS_PER_S.at(test), model=str(model))
    with warehouse.reading() as session:
        assert [contest.test for contest in read_contests(session).ranked] == tests


def test_a_guess_is_never_ranked(warehouse):
    for environment, model, value in (("unknown", "qwen", 900), ("radv", "qwen", 1), ("radv", "unknown", 5)):
        add(warehouse, [value], environment=environment, model=model, purpose=Purpose.IMPORTED)
    with warehouse.reading() as session:
        (contest,) = read_contests(session).ranked
    assert [(series.environment, series.model) for series in contest.series] == [("radv", "qwen")]

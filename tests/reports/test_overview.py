from gpubench_ops.records import TOKENS_PER_S, WALL_S, Status
from gpubench_ops.reports.overview import JobOutcome, overview
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.suites.server.metrics import TTFT_MS


def entry(environment, speeds, status=Status.OK):
    values = {TOKENS_PER_S.at(test): speed for test, speed in speeds.items()}
    return JobOutcome("qwen", environment, "gdn", status, environment, values)


def test_an_environment_that_ran_other_tests_shows_its_own_speed():
    found = overview(
        [
            entry("deep", {"pp2048 @ d32768": 300}),
            entry("loads", {}),
            entry("radv", {"pp512": 900, "pp1024": 880, "tg128": 50}),
            entry("rocm", {"pp512": 800, "pp1024": 790, "tg128": 45}),
        ]
    )
    assert found.environments == ["radv", "rocm", "deep", "loads"]
    assert {row.test: [cell.value or cell.otherwise for cell in row.cells] for row in found.rows} == {
        "pp512": [900, 800, "-", "ok"],
        "pp2048 @ d32768": ["-", "-", 300, "-"],
        "tg128": [50, 45, "-", "-"],
    }


def test_a_suite_without_speeds_shows_its_headline():
    def job(model, suite, values, environment="cpu"):
        return JobOutcome(model, environment, suite, Status.OK, "id", values)

    ratio, shapes = (next(iter(all_suites()[name].headlines.values())) for name in ("quantization", "conv"))
    cold, warm = (WALL_S.at(state, context=4096) for state in ("cold", "warm"))
    found = overview(
        [
            job("tft", "quantization", {ratio: 3.8}),
            job("small", "conv", {shapes: 41}),
            job("qwen", "load_time", {cold: 9, warm: 2}),
            job("qwen", "load_time", {cold: 7, warm: 3}, "radv"),
        ]
    )
    assert [
        (row.model, row.test, [(name, c.value) for name, c in row.best_first(found.environments)])
        for row in found.rows
    ] == [
        ("qwen", "cold start, s", [("radv", 7), ("cpu", 9)]),
        ("small", "shapes collected", [("cpu", 41)]),
        ("tft", "INT8 weights, times smaller", [("cpu", 3.8)]),
    ]


def test_a_headline_is_the_jobs_first_such_point_and_says_which():
    busy, alone = (TTFT_MS.at("pp128+tg16", concurrency=count) for count in (4, 1))
    found = overview(
        [
            JobOutcome("qwen", "radv", "server", Status.OK, "a", {alone: 20, busy: 70}),
            JobOutcome("qwen", "rocm", "server", Status.OK, "b", {busy: 60}),
        ]
    )
    assert {row.test: [cell.value for cell in row.cells] for row in found.rows} == {
        "first token of pp128+tg16, 1 at a time, ms": [20, None],
        "first token of pp128+tg16, 4 at a time, ms": [None, 60],
    }


def test_every_suite_has_a_figure_for_the_table():
    """The table takes gdn's speeds without a headline."""
    assert [name for name, suite in all_suites().items() if not suite.headlines] == ["gdn"]

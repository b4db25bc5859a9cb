from gpubench_ops.records import TOKENS_PER_S, Status
from gpubench_ops.reports.overview import JobOutcome, overview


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
    assert {row.test: [cell.speed or cell.otherwise for cell in row.cells] for row in found.rows} == {
        "pp512": [900, 800, "-", "ok"],
        "pp2048 @ d32768": ["-", "-", 300, "-"],
        "tg128": [50, 45, "-", "-"],
    }

from gpubench_ops.records import LOAD_S, PEAK_VRAM_MIB, WALL_S, Status
from gpubench_ops.reports.markdown import text
from gpubench_ops.suites.load_time.report import report
from tests.suites.gdn.test_report import HOSTILE, rows, stored


def test_a_failure_in_a_later_repeat_shows_beside_the_number(tmp_path):
    measurements = [
        WALL_S.at("cold", context=4096).measured([[12.5]]),
        LOAD_S.at("cold", context=4096).measured([[11]]),
        PEAK_VRAM_MIB.at("cold", context=4096).measured([[2048]]),
        WALL_S.at("cold", context=4096).failed(Status.TIMEOUT, "hung"),
        WALL_S.at("warm", context=4096).unknown("too large"),
    ]
    assert rows(report([stored(measurements, model=HOSTILE)], None, tmp_path))[1:] == [
        [text(HOSTILE), "radv", "cold", "12.50, then timeout", "11.00", "2,048 VRAM"],
        [text(HOSTILE), "radv", "warm", "unknown", "-", "-"],
    ]

import pytest

from gpubench_ops.doctor.self_test import Growth


@pytest.mark.parametrize(
    ("growth", "seen", "state", "said"),
    [
        (Growth(256, 96, 0), 352, "ok", "256 MiB more for its cache and 96 for its compute buffer, and 352"),
        (Growth(256, 0, 0), 352, "warning", "96 MiB are not explained"),
        (Growth(256, 96, 0), 330, "warning", "22 MiB are missing"),
        (Growth(256, 96, 0), 256, "problem", "96 MiB are missing"),
        (Growth(256, 96, 0), 704, "problem", "352 MiB are not explained"),
        (Growth(256, 0, 96), 257, "ok", "up to 96"),
    ],
)
def test_a_gap_is_explained_by_llamas_own_buffers_or_is_not_ok(growth, seen, state, said):
    check = growth.check("self-test", seen, "nvml")
    assert (check.state, said in check.finding) == (state, True)

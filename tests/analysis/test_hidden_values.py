from gpubench_ops.analysis.verdict.timeline import timeline_of
from tests.analysis.one_series import history


def machines(*hashes):
    variables = [f"A=***{key * 6}-{value * 8}" for key, value in hashes]
    return list(timeline_of(history([100.0] * len(hashes), variables=variables)).machines)


def test_a_new_key_is_no_new_machine_and_a_change_under_it_is_no_roll_back():
    assert machines("a1", "a2", "b7", "b7", "b8", "b7") == [0, 1, 1, 1, 2, 1]

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.analysis.bisection import Probe, Range, next_step


def bisect(count, first_bad, broken=()):
    commits, marks = [str(index) for index in range(count)], {}
    while isinstance(step := next_step(commits, marks), Probe):
        assert step.commit not in marks
        index = int(step.commit)
        marks[step.commit] = "skip" if index in broken else "bad" if index >= first_bad else "good"
    return step, len(marks)


@given(st.integers(2, 300), st.data())
def test_the_culprit_takes_the_fewest_probes(count, data):
    first_bad = data.draw(st.integers(1, count - 1))
    step, probes = bisect(count, first_bad)
    assert step == Range(str(first_bad - 1), str(first_bad), (str(first_bad),))
    assert probes <= math.ceil(math.log2(count - 1))


@given(st.integers(1, 29), st.sets(st.integers(1, 28)))
def test_skips_leave_the_tightest_answer(first_bad, broken):
    good = max(set(range(first_bad)) - broken)
    bad = min(set(range(first_bad, 30)) - broken)
    commits = tuple(str(index) for index in range(good + 1, bad + 1))
    expected = Range(str(good), str(bad), commits)
    assert bisect(30, first_bad, broken)[0] == expected


def test_a_run_of_broken_commits_is_stepped_round():
    step, probes = bisect(129, 110, range(40, 90))
    assert step == Range("109", "110", ("110",))
    assert probes <= 10


def test_a_slowdown_that_was_fixed_is_passed_over():
    assert next_step("abcde", {"b": "bad", "c": "good", "d": "bad", "z": "good"}) == Range("c", "d", ("d",))


@pytest.mark.parametrize(("commits", "marks"), [("a", {}), ("aba", {}), ("abc", {"b": "slow"})])
def test_bad_arguments_are_refused(commits, marks):
    with pytest.raises(ValueError, match=r"bisection needs|is marked"):
        next_step(commits, marks)

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.analysis import change_points


def noisy(levels, seed=0, sd=0.01):
    return (np.array(levels) * np.exp(sd * np.random.default_rng(seed).normal(size=len(levels)))).tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], []),
        ([5.0], []),
        ([5.0, 50.0], []),
        ([None, float("nan")], []),
        ([0] * 30, []),
        ([10, 10, 10, 20, 20, 20], [3]),
        ([1123] * 20 + [1124] * 5, [20]),
        ([0] * 9 + [3] * 5, [9]),
        ([3] * 9 + [0] * 5, [9]),
        ([-1, -1, None, -1, float("inf"), -1, float("nan"), -5, -5, -5], [7]),
        ([100] * 20 + [80] * 10 + [100] * 10, [20, 30]),
        ([100] * 20 + [80] * 3 + [100] * 10, []),
        ([100] * 20 + [80, 100, 80, 80, 80], [22]),
    ],
)
def test_exact_series(values, expected):
    assert change_points(values) == expected


def test_steps_in_both_directions_across_a_long_series():
    levels = np.repeat([100, 90, 100, 120, 60], [300, 257, 40, 1000, 10])
    assert change_points(np.array(noisy(levels))) == [300, 557, 597, 1597]


def test_a_step_to_a_noisier_level():
    assert change_points(noisy([100] * 30, sd=0.002) + noisy([30] * 10, sd=0.04)) == [30]


def test_a_second_mode_and_outliers_are_seldom_steps():
    rng = np.random.default_rng(3)
    slow = [0.06 * (rng.random(100) < 0.3) + 0.15 * (rng.random(100) < 0.03) for _ in range(200)]
    alarmed = sum(bool(change_points(noisy(100 * (1 - part), seed))) for seed, part in enumerate(slow))
    assert alarmed <= 20  # one in 1000 nights


@pytest.mark.parametrize(("factor", "nights"), [(0.95, 4), (1.05, 4), (0.98, 20)])
def test_steps_are_found_in_time(factor, nights):
    found = [change_points(noisy([100] * 60 + [100 * factor] * nights, seed)) for seed in range(60)]
    assert sum(len(points) == 1 and abs(points[0] - 60) <= 5 for points in found) >= 54


@given(st.lists(st.none() | st.floats(), max_size=60))
def test_any_input_gives_rising_indexes_of_real_points(values):
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        points = change_points(values)
    assert points == sorted(set(points))
    assert all(type(point) is int and np.isfinite(values[point]) for point in points)


@given(st.integers(2, 50), st.integers(0, 49), st.floats(-1e9, 1e9))
def test_one_point_alone_is_never_a_change(length, place, odd):
    values = [100.0] * length
    values[place % length] = odd
    assert change_points(values) == []


@given(st.integers(0, 1000), st.sampled_from([1e-9, 1e3, 1e12]))
def test_units_do_not_matter(seed, unit):
    values = noisy([100] * 30 + [96] * 15, seed)
    assert change_points([value * unit for value in values]) == change_points(values)


def test_importing_the_package_leaves_scipy_alone():
    code = "import sys, gpubench_ops.analysis; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

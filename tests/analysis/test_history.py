import csv
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.analysis.history import judge_history, noise_band, recovered


def judge(values, better="higher", min_change_pct=1.0):
    return judge_history(values, better=better, min_change_pct=min_change_pct)


def noisy(levels, seed=0, sd=0.01):
    return (np.array(levels) * np.exp(sd * np.random.default_rng(seed).normal(size=len(levels)))).tolist()


def test_a_regression_never_becomes_the_baseline():
    values = noisy([100] * 20 + [90] * 400)
    for nights in (24, 60, 420):
        shift = judge(values[:nights]).shift
        assert (shift.first_index, shift.worse, shift.creep) == (20, True, False)
        assert shift.baseline == pytest.approx(100, abs=1)
        assert -12.5 < shift.low_pct < shift.change_pct < shift.high_pct < -7.5


def test_direction_decides_what_is_worse():
    values = [1000.0] * 5 + [1100.0] * 2
    assert judge(values, "lower").shift.worse
    assert not judge(values, "higher").shift.worse
    assert judge(values, "lower").shift.change_pct == pytest.approx(10)
    assert judge([-value for value in values], "higher").shift.worse


def test_a_change_below_the_minimum_is_nothing():
    values = [1000.0] * 10 + [1020.0] * 5
    assert judge(values, "lower", 1).shift
    assert not judge(values, "lower", 3).shift
    assert not judge(values[:11], "lower", 3).suspect


def test_losing_an_improvement_is_a_regression():
    values = noisy([100] * 20 + [120] * 20 + [100] * 6)
    assert not judge(values[:40]).shift.worse
    shift = judge(values).shift
    assert (shift.first_index, shift.worse) == (40, True)
    assert shift.baseline == pytest.approx(120, abs=1.5)


@pytest.mark.parametrize("second", [70, 92])
def test_a_second_step_keeps_the_first_bad_point(second):
    shift = judge(noisy([100] * 20 + [85] * 10 + [second] * 10)).shift
    assert (shift.first_index, shift.level_index, shift.worse) == (20, 30, True)
    assert shift.change_pct == pytest.approx(second - 100, abs=1.5)


def test_a_revert_ends_the_shift_and_a_relapse_is_new():
    values = noisy([100] * 20 + [80] * 10 + [100] + [80] * 5)
    assert judge(values[:31]).shift is None
    relapse = judge(values[:32])
    assert (relapse.shift, relapse.suspect.first_index) == (None, 31)
    assert judge(values).shift.first_index == 31


@pytest.mark.parametrize("seed", range(5))
def test_slow_creep_is_caught(seed):
    shift = judge(noisy(np.linspace(100, 94, 150), seed)).shift
    assert shift.worse
    assert shift.creep
    assert shift.change_pct == pytest.approx(-6, abs=1.5)


def test_noise_alone_gives_no_shift():
    assert not any(judge(noisy([100] * 120, seed)).shift for seed in range(50))


def test_a_suspect_from_the_second_point():
    assert judge([]).suspect is judge([250.0]).suspect is judge([250.0, 249.0]).suspect is None
    for values in ([250.0, 75.0], [250.0, 75.0, 76.0], [250.0, 75.0, 76.0, 75.0]):
        suspect = judge(values).suspect
        assert (suspect.first_index, round(suspect.baseline), round(suspect.change_pct)) == (1, 250, -70)


def test_a_standing_regression_is_suspect_only_if_it_worsens():
    values = [100.0] * 10 + [80.0] * 10
    assert judge(values).suspect is None
    assert judge([*values, 70.0]).suspect.baseline == pytest.approx(80)


def test_prefill_falls_to_a_third_while_generation_holds():
    prefill = judge([251, 249, 250, 252, 248, 75])
    assert prefill.shift is None
    assert (prefill.suspect.first_index, round(prefill.suspect.change_pct)) == (5, -70)
    assert judge([251, 249, 250, 252, 248, 75, 76]).shift.first_index == 5
    generation = judge([27.0] * 6)
    assert (generation.shift, generation.suspect, generation.noise_pct) == (None, None, 0)


def real_series(shared_data, environment, test):
    with (shared_data / "strix-halo" / "timeseries.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["date"])
    wanted = (environment, "fa1", "llama-2-7b.Q4_0", test)
    return [float(r["ts_mean"]) for r in rows if (r["env"], r["variant"], r["model"], r["test"]) == wanted]


def test_the_amdvlk_drop_stands_while_radv_holds(shared_data):
    amdvlk = real_series(shared_data, "vulkan_amdvlk", "pp512")
    assert judge(amdvlk[:7]).suspect.first_index == 6
    for points in (8, 9, 10):
        shift = judge(amdvlk[:points]).shift
        assert (shift.first_index, shift.worse) == (6, True)
        assert shift.change_pct == pytest.approx(-75, abs=2)
    radv = judge(real_series(shared_data, "vulkan_radv", "pp512"))
    assert not radv.suspect
    assert not (radv.shift and radv.shift.worse)


def test_a_real_one_off_dip_leaves_nothing(shared_data):
    values = real_series(shared_data, "vulkan_amdvlk", "tg128")
    assert judge(values[:6]).suspect
    for points in range(7, 11):
        verdict = judge(values[:points])
        assert (verdict.shift, verdict.suspect) == (None, None)


@given(st.integers(2, 40), st.integers(0, 39), st.floats(-1e9, 1e9), st.sampled_from(["higher", "lower"]))
def test_one_point_alone_never_gives_a_shift(length, place, odd, better):
    values = [100.0] * length
    values[place % length] = odd
    assert judge(values, better).shift is None


RUNS = st.lists(st.tuples(st.integers(-3, 9) | st.floats(1e-6, 1e9), st.integers(1, 9)), max_size=10)


@given(RUNS, st.sampled_from(["higher", "lower"]), st.sampled_from([0, 1, 5]))
def test_any_history_gives_a_coherent_verdict(runs, better, min_change_pct):
    values = [value for value, count in runs for _ in range(count)]
    verdict = judge(values, better, min_change_pct)
    assert math.isfinite(verdict.noise_pct)
    if shift := verdict.shift:
        assert 0 < shift.first_index <= shift.level_index < len(values) - 1
        assert shift.low_pct <= shift.change_pct <= shift.high_pct
        assert shift.worse == ((shift.level < shift.baseline) == (better == "higher"))
    if suspect := verdict.suspect:
        assert 0 < suspect.first_index < len(values)
        assert abs(suspect.change_pct) >= min_change_pct


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="valid points only"):
        judge([1.0, math.nan, 1.0])
    with pytest.raises(ValueError, match="'higher' or 'lower'"):
        judge([1.0, 1.0], "up")


@pytest.mark.parametrize(
    ("values", "noise_pct", "expected"),
    [
        ([], 1, False),
        ([90, 90, 100], 1, True),
        ([90, 90, 100], 0, True),
        ([90, 90, 115], 1, True),
        ([90, 100, 90], 1, False),
        ([90, 90, 96, 96, 96], 0.5, False),
        ([90, 88, 104], 5, False),
        ([90, 88, 140], 5, False),
        ([90, 88, 101, 99, 103, 100, 102], 5, True),
    ],
)
def test_recovery(values, noise_pct, expected):
    rest = {"noise_pct": noise_pct, "min_change_pct": 1}
    assert recovered(values, baseline=100, bad_level=90, better="higher", **rest) is expected
    times = [1 / value for value in values]
    assert recovered(times, baseline=1 / 100, bad_level=1 / 90, better="lower", **rest) is expected


def test_the_band_follows_the_levels_and_covers_gaps():
    values = noisy([100] * 100 + [80] * 100)
    band = noise_band([None, *values, math.nan])
    assert len(band) == 202
    assert (round(band[0][0]), round(band[100][0]), round(band[101][0]), round(band[-1][0])) == (
        100,
        100,
        80,
        80,
    )
    assert 180 < sum(low <= v <= high for v, (_, low, high) in zip(values, band[1:-1], strict=True)) < 200
    assert noise_band([]) == []
    assert noise_band([0.0, 0.0]) == [(0, 0, 0)] * 2

"""The Verdict where history is all that there is. test_verdict_with_control.py has the rest."""

import csv
import math
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.analysis.noise_band import noise_band
from gpubench_ops.analysis.recovery import recovered
from gpubench_ops.analysis.verdict import judge
from gpubench_ops.analysis.verdict.modes import find_modes
from gpubench_ops.records import TOKENS_PER_S, Purpose
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import BuildPair
from tests.analysis.one_series import FIRST, OneSeries, history


def verdict_of(values, better="higher", min_change_pct=1.0, **fields):
    return judge(
        history(values, TOKENS_PER_S.replace(better=better, min_change_pct=min_change_pct), **fields)
    )


def standing(*arguments, **fields):
    return [finding for finding in verdict_of(*arguments, **fields).findings if not finding.over]


def index(found):
    return (found.first_bad.night - FIRST).days


def summary(findings):
    return [(finding.kind, index(finding), round(finding.change.change_pct)) for finding in findings]


def noisy(levels, seed=0, sd=0.01):
    return (np.array(levels) * np.exp(sd * np.random.default_rng(seed).normal(size=len(levels)))).tolist()


def test_a_regression_never_becomes_the_baseline():
    values = noisy([100] * 20 + [90] * 400)
    for nights in (24, 60, 420):
        (found,) = standing(values[:nights])
        assert (found.kind, index(found)) == ("regression", 20)
        assert found.change.old == pytest.approx(100, abs=1)
        assert -13 < found.change.low_pct < found.change.change_pct < found.change.high_pct < -7


def test_direction_decides_what_is_worse():
    values = [1000.0] * 12 + [1200.0] * 6
    assert summary(standing(values, "lower")) == [("regression", 12, 20)]
    assert summary(standing(values, "higher")) == [("improvement", 12, 20)]
    assert [found.kind for found in standing([-value for value in values], "higher")] == ["regression"]


def test_a_change_below_the_minimum_is_nothing():
    values = [1000.0] * 15 + [1020.0] * 5
    assert standing(values, "lower", 1)
    assert not standing(values, "lower", 3)
    assert not verdict_of(values[:16], "lower", 3).suspect


def test_losing_an_improvement_is_a_regression():
    values = noisy([100] * 20 + [120] * 12 + [100] * 6, sd=0.002)
    assert summary(standing(values[:32])) == [("improvement", 20, 20)]
    assert summary(standing(values)) == [("regression", 32, -17)]


def test_a_second_step_down_is_a_second_cause():
    values = noisy([100] * 20 + [80] * 10 + [60] * 10, sd=0.002)
    assert summary(standing(values)) == [("regression", 20, -20), ("regression", 30, -25)]


def test_a_step_part_of_the_way_back_is_neither_a_recovery_nor_news():
    (found,) = standing(noisy([1000] * 20 + [700] * 10 + [900] * 10, sd=0.002))
    assert summary([found]) == [("regression", 20, -10)]
    assert str(FIRST + timedelta(days=30)) in found.gain.said


def test_a_slide_over_successive_nights_is_not_resolved_at_its_foot():
    findings = verdict_of(noisy([1000] * 20 + [900] + [800] * 8, sd=0.002)).findings
    assert {(found.kind, found.over) for found in findings} == {("regression", None)}


def test_a_rise_of_three_nights_leaves_nothing():
    values = noisy([100] * 20 + [120] * 3 + [100] * 10)
    assert not any(verdict_of(values[:nights]).findings for nights in range(20, 34))


def test_a_revert_ends_the_regression_and_a_relapse_is_new():
    values = noisy([100] * 20 + [80] * 10 + [100] * 2 + [80] * 5)
    assert standing(values[:32]) == standing(values[:33]) == []
    assert index(verdict_of(values[:33]).suspect) == 32
    assert list(map(index, standing(values))) == [32]


@pytest.mark.parametrize("seed", range(5))
def test_slow_creep_is_caught(seed):
    findings = standing(noisy(np.linspace(100, 94, 150), seed))
    assert [(found.kind, found.change.change_pct) for found in findings] == [
        ("regression", pytest.approx(-5, abs=1.5))
    ]


def test_noise_alone_gives_nothing():
    assert not any(verdict_of(noisy([100] * 120, seed)).findings for seed in range(50))


def test_a_harmless_upgrade_of_a_young_series_raises_nothing():
    """A few nights can be steady by chance, and the next one is then no step."""
    for nights in range(2, 6):
        values = [*noisy([100] * nights, sd=0.003), 95, 95]
        assert standing(values, driver=["1"] * nights + ["2"] * 2) == []


@pytest.mark.parametrize("values", [[817, 1735, 1743, 1669, 1636, 1813], [799, 991, 881, 727, 809]])
def test_a_young_series_that_jumps_about_has_no_regression(values):
    """Both are from amd-strix-halo-toolboxes' rocm7-nightlies, with a new build at each point."""
    assert "regression" not in [found.kind for found in standing(values, build=list(map(str, values)))]


@pytest.mark.parametrize(("first_two", "is_told"), [([1053, 1076], False), ([1253, 1276], True)])
def test_two_first_nights_are_a_baseline_only_for_a_plain_loss(first_two, is_told):
    later = [976.5, 997.2, 981.1, 996.8, 986.8, 980.7, 1010.3, 1020.5, 971.0, 1054.6, 982.2, 1003.2]
    evidence = history([*first_two, *later], build=[f"b{n}" for n in range(14)])
    night, runs = evidence.nights[-1].night, [1000.0, 1004.0, 997.0, 1002.0, 999.0, 1001.0]
    pairs = [
        BuildPair(
            night,
            Purpose.CONFIRMATION,
            "b0",
            "b4",
            Observation(old),
            Observation(new),
            (f"o{old}", f"n{new}"),
            ("0", "4"),
        )
        for old, new in zip(runs, runs[::-1], strict=True)
    ]
    live = [*evidence.nights[:-1], evidence.nights[-1]._replace(purpose="nightly")]
    assert bool(judge(replace(evidence, nights=live, pairs=pairs, runs_old_builds=True)).findings) == is_told


def test_a_suspect_from_the_second_point():
    assert verdict_of([250.0]).suspect is verdict_of([250.0, 249.0]).suspect is None
    for values in ([250.0, 75.0], [250.0, 75.0, 76.0]):
        suspect = verdict_of(values).suspect
        assert (index(suspect), round(suspect.change_pct)) == (1, -70)


def test_a_standing_regression_is_suspect_only_if_it_worsens():
    values = [100.0] * 10 + [80.0] * 10
    assert verdict_of(values).suspect is None
    assert verdict_of([*values, 70.0]).suspect.change_pct == pytest.approx(-12.5)


def real_series(shared_data, environment, test):
    with (shared_data / "strix-halo" / "timeseries.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["date"])
    wanted = (environment, "fa1", "llama-2-7b.Q4_0", test)
    return [float(r["ts_mean"]) for r in rows if (r["env"], r["variant"], r["model"], r["test"]) == wanted]


def test_the_amdvlk_drop_stands_while_radv_holds(shared_data):
    amdvlk = real_series(shared_data, "vulkan_amdvlk", "pp512")
    assert index(verdict_of(amdvlk[:7]).suspect) == 6
    for points in (9, 10):
        (found,) = standing(amdvlk[:points])
        assert (found.kind, index(found)) == ("regression", 6)
        assert found.change.change_pct == pytest.approx(-75, abs=2)
    radv = verdict_of(real_series(shared_data, "vulkan_radv", "pp512"))
    assert not radv.suspect
    assert "regression" not in [found.kind for found in radv.findings]


def test_a_real_one_off_dip_leaves_nothing(shared_data):
    values = real_series(shared_data, "vulkan_amdvlk", "tg128")
    assert verdict_of(values[:6]).suspect
    assert not any(verdict_of(values[:points]).findings for points in range(6, 11))


@given(st.integers(2, 40), st.integers(0, 39), st.floats(-1e9, 1e9), st.sampled_from(["higher", "lower"]))
def test_one_point_alone_never_gives_a_finding(length, place, odd, better):
    values = [100.0] * length
    values[place % length] = odd
    assert verdict_of(values, better).findings == []


RUNS = st.lists(
    st.tuples(st.integers(-3, 9) | st.floats(1e-6, 1e9), st.integers(1, 9)), min_size=1, max_size=10
)


@given(RUNS, st.sampled_from(["higher", "lower"]), st.sampled_from([0.1, 1, 5]))
def test_any_history_gives_a_coherent_verdict(runs, better, min_change_pct):
    values = [value for value, count in runs for _ in range(count)]
    verdict = verdict_of(values, better, min_change_pct)
    assert verdict.requests == []
    for found in verdict.findings:
        assert 0 < index(found) < len(values)
        assert found.last_good.night < found.first_bad.night <= (found.over or found.first_bad.night)
        assert (found.cause, found.culprit) == ("unknown", None)
    if suspect := verdict.suspect:
        assert 0 < index(suspect) < len(values)
        assert math.isfinite(suspect.change_pct)


@pytest.mark.parametrize(
    ("above_pct", "noise_pct", "is_back"),
    [
        ([], 1, False),
        ([10, 10, 0], 1, True),
        ([10, 10, 0], 0, True),
        ([10, 10, -15], 1, True),
        ([10, 0, 10], 1, False),
        ([10, 10, 4, 4, 4], 0.5, False),
        ([10, 12, -4], 5, False),
        ([10, 12, -40], 5, False),
        ([10, 12, *[-1, 1, -3, 0, -2] * 3], 5, True),
    ],
)
def test_recovery_from_a_step_of_a_tenth(above_pct, noise_pct, is_back):
    above = [pct / 100 for pct in above_pct]
    assert bool(recovered(above, 0.1, noise_pct / 100, 0.01, expected=False)) is is_back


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


def test_a_dip_on_the_night_of_an_upgrade_does_not_lend_its_weight_to_the_next_night():
    assert not standing([1057, 1020, 684, 928], kernel=["6.8", "6.8", "6.9", "6.9"])


def under_drivers(*stints):
    """Each stint is one driver's values."""
    drivers = [str(number) for number, values in enumerate(stints) for _ in values]
    return standing([value for values in stints for value in values], driver=drivers)


def test_the_steps_of_earlier_drivers_are_not_taken_for_noise():
    found = under_drivers([100, 103, 99], [89], [101, 98], [85, 88])
    assert summary(found) == [("regression", 6, -13)]


def test_a_slow_driver_is_held_to_the_one_before_it_though_that_gain_was_too_short_to_tell():
    found = under_drivers([85, 84, 86, 85, 83, 85], [101, 99, 100], [85, 86, 84])
    assert summary(found) == [("regression", 9, -15)]
    assert found[0].changed == {"driver": ("1", "2")}


def test_a_short_gain_raises_nothing_by_itself():
    assert not under_drivers([85, 84, 86, 85, 83, 85], [101, 99, 100], [100])


def test_one_bad_night_of_a_young_series_hides_no_slow_driver():
    found = under_drivers([100], [72, 93.5, 107, 103], [76, 76, 74, 76])
    assert summary(found) == [("regression", 5, -24)]


NOISY_NIGHTS = [100, 104, 97, 101, 95, 103, 99, 105, 96, 100]


def rolled_back(tried, back):
    """Driver 1 is tried, then the far slower driver 2, and then 1 comes back."""
    drivers = ["0"] * len(NOISY_NIGHTS) + ["1"] * len(tried) + ["2"] * 3 + ["1"] * len(back)
    return standing([*NOISY_NIGHTS, *tried, 63, 65, 64, *back], driver=drivers)


def test_a_roll_back_shows_what_the_driver_before_had_cost():
    (found,) = rolled_back([89, 91], [87, 90, 86, 88])
    assert (found.changed, round(found.change.change_pct)) == ({"driver": ("0", "1")}, -10)


def test_a_roll_back_that_gives_back_only_part_does_not_blame_the_driver_before():
    assert {"driver": ("0", "1")} not in [found.changed for found in rolled_back([99, 101], [87, 90, 86, 88])]


@pytest.mark.parametrize(("good_runs", "is_fixed"), [(9, False), (13, True)])
def test_the_last_lucky_runs_of_a_build_that_crashes_do_not_count_for_the_next(good_runs, is_fixed):
    evidence = history([1000.0] * 5, build=["a", "a", "a", "b", "c"])
    *earlier, bad, last = (night._replace(purpose="nightly") for night in evidence.nights)
    crash = bad._replace(value=None, status="crashed")
    processes = [*earlier, *[crash] * 3, *[bad, crash] * 8, *[bad] * 4, *[last] * good_runs]
    (found,) = judge(replace(evidence, nights=[*earlier, bad, last], processes=processes)).findings
    assert (found.kind, bool(found.over)) == ("failure", is_fixed)


def test_a_slow_mode_is_told_from_its_first_night_though_it_then_spared_some_processes():
    evidence = history([1000.0] * 14, kernel=["old"] * 10 + ["new"] * 4)
    nights = [night._replace(purpose="nightly") for night in evidence.nights]
    speeds = [*["ff"] * 10, "ffsf", "sfff", "sfffffff", "fssfssfssfss"]
    processes = [
        night._replace(value=150.0 if speed == "s" else 1000.0, result_id=f"{night.result_id} {number}")
        for night, own in zip(nights, speeds, strict=True)
        for number, speed in enumerate(own)
    ]
    (found,) = judge(replace(evidence, nights=nights, processes=processes)).findings
    assert (found.first_bad.night, found.changed) == (nights[10].night, {"kernel": ("old", "new")})


def test_a_build_with_only_slow_processes_is_not_held_to_a_slower_control():
    series = OneSeries(night=0.005)
    series.quiet(4)
    series.push(3)
    for _ in range(3):
        series.night(investigate=False)
        series.confirm("c0", series.commits[-1].build, times=1)
    evidence = series.evidence()
    *_, mixed, _, unlucky = (night.night for night in evidence.nights)
    slow = [
        one._replace(value=one.value * share, result_id=f"{one.result_id} {at}")
        for night, shares in ((mixed, [1, 0.15, 1, 0.15, 1, 0.15]), (unlucky, [0.15, 0.15]))
        for one in [next(one for one in evidence.processes if one.night == night)]
        for at, share in enumerate(shares)
    ]
    kept = [one for one in evidence.processes if one.night not in (mixed, unlucky)]
    processes = sorted([*kept, *slow], key=lambda one: one.night)
    pairs = [pair for pair in evidence.pairs if pair.night != unlucky]
    found = find_modes(replace(evidence, processes=processes, pairs=pairs)).slow
    assert found == {(one.result_id, one.value) for one in slow if one.value < 1000}


@pytest.mark.parametrize("nights", [1, 2, 12])
@pytest.mark.parametrize("field", ["build", "driver"])
@pytest.mark.parametrize(
    ("least", "is_told"),
    [
        ({"min_change_pct": 60}, True),
        ({"min_change_pct": 400}, False),
        ({"min_change": 0.6}, True),
        ({"min_change": 4}, False),
    ],
)
def test_no_loss_is_told_that_is_below_the_metrics_smallest_change(least, is_told, field, nights):
    values = noisy([1] * 10 + [3] * nights)
    evidence = history(
        values, TOKENS_PER_S.replace(better="lower", **least), **{field: [*"a" * 10, *"b" * nights]}
    )
    assert [index(found) for found in judge(evidence).findings] == [10] * is_told


@pytest.mark.parametrize(
    ("least", "levels"),
    [
        ({"min_change_pct": 100}, [1, 2.3]),
        ({"min_change": 0.01}, [0.001, 5]),
        ({"min_change": 0.01}, [0.001, 5, 7]),
    ],
)
def test_every_loss_is_told_that_is_beyond_a_large_smallest_change(least, levels):
    values = noisy([level for level in levels for _ in range(12)])
    found = judge(history(values, TOKENS_PER_S.replace(better="lower", **least))).findings
    assert list(map(index, found)) == list(range(12, len(values), 12))


def test_a_later_large_value_does_not_make_a_negligible_creep_count():
    values = noisy([*np.linspace(0.001, 0.0013, 60), *[5] * 6])
    found = judge(history(values, TOKENS_PER_S.replace(better="lower", min_change=0.01))).findings
    assert list(map(index, found)) == [60]

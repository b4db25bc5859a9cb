"""One series whose evidence is thin, or in which a gain may belong to another loss."""

import itertools
import math
import random
from dataclasses import replace
from datetime import timedelta

import pytest

from gpubench_ops.analysis.noise import pair_noise
from gpubench_ops.analysis.verdict import judge
from gpubench_ops.analysis.verdict.failure_search import PROOF, Symptom
from gpubench_ops.analysis.verdict.modes import find_modes
from gpubench_ops.analysis.verdict.trials import Trials
from gpubench_ops.records import TOKENS_PER_S, Purpose, Status
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import BuildPair
from tests.analysis.one_series import FIRST, OneSeries


def settled(seed, **noise):
    series = OneSeries(seed, **noise)
    series.quiet(6)
    return series


def standing(verdict):
    return [found for found in verdict.findings if found.kind == "regression" and not found.over]


@pytest.mark.parametrize("seed", range(3))
def test_losses_that_no_night_had_time_to_check_are_each_told(seed):
    series = settled(seed)
    for factor in (0.9, 1, 0.7, 1, 1, 1):
        series.push(factor)
        verdict = series.night(investigate=False, most_pairs=1)
    assert [found.change.change_pct for found in standing(verdict)] == pytest.approx([-10, -30], abs=3.5)


@pytest.mark.parametrize("seed", range(3))
def test_a_gain_that_an_accepted_loss_gave_does_not_count_for_another(seed):
    series = settled(seed, process=0.005)
    first = series.push(0.7)
    series.night()
    series.rewritten.add(second := series.push(0.8))
    series.night()
    series.fix(second, left=0.9)
    series.quiet(2)
    series.accept(second)
    series.rewritten.add(first)
    series.fix(first, left=0.89)
    assert first in [found.culprit for found in standing(series.quiet(2))]


@pytest.mark.parametrize("seed", range(3))
def test_the_revert_of_a_loss_older_than_the_series_ends_no_later_one(seed):
    series = OneSeries(seed)
    older = series.push(0.4)
    series.quiet(5)
    series.rewritten.add(culprit := series.push(0.6))
    series.night()
    series.revert(older)
    assert [found.culprit for found in standing(series.quiet(2))] == [culprit]


def test_a_parent_that_is_far_slower_in_two_pairs_does_not_fix_its_child():
    series = settled(0)
    parent, culprit = series.push(), series.push(0.6)
    series.night()
    series.driver = "2"
    series.night(investigate=False)
    series.speeds[parent] *= 0.15
    series.pair_with_parent(culprit, times=2)
    series.speeds[parent] /= 0.15
    assert [found.culprit for found in standing(series.night(investigate=False))] == [culprit]


def test_a_noisy_series_tries_a_commit_that_slows_another_and_a_quiet_one_need_not():
    def named(seed, factor, process, *, elsewhere):
        series = settled(seed, process=process)
        culprit = [series.push(), series.push(factor), series.push()][1]
        if elsewhere:
            series.blame_elsewhere(culprit)
        before = series.processes
        return [found.culprit for found in series.night().findings] == [culprit], series.processes - before

    alone, helped = (
        sum(named(seed, 0.94, 0.025, elsewhere=elsewhere)[0] for seed in range(24))
        for elsewhere in (False, True)
    )
    assert helped > alone
    assert named(0, 1, 0.003, elsewhere=True) == (False, 2)


def test_a_gain_since_the_control_does_not_hide_a_commit_that_slows_another_series():
    series = OneSeries(1)
    series.quiet(1)
    series.push(1.05)
    series.night()
    series.blame_elsewhere(culprit := series.push(0.95))
    assert [found.culprit for found in standing(series.night())] == [culprit]


def test_a_young_series_tries_a_second_suspect_in_the_rest_of_a_range():
    series = OneSeries(4)
    series.quiet(2, commits=1)
    culprits = [series.push(0.9), series.push(), series.push(0.957), series.push()][::2]
    series.blame_elsewhere(culprits[1])
    assert [found.culprit for found in standing(series.night())] == culprits


def test_a_range_stays_under_its_suspect_whenever_the_time_runs_out(monkeypatch):
    told = set()

    def judged(evidence):
        verdict = judge(evidence)
        if all(request.needs_a_gpu for request in verdict.requests):
            told.update(found.culprit for found in standing(verdict))
        return verdict

    monkeypatch.setattr("tests.analysis.one_series.judge", judged)
    for seed in range(20):
        series = OneSeries(seed, process=0.012)
        series.quiet(3, commits=1)
        names = [series.push(0.955 if index == 5 else 1) for index in range(8)]
        series.blame_elsewhere(names[5], -5)
        series.night()
    assert told == {names[5]}


def test_a_suspect_is_not_blamed_for_what_two_builds_may_differ_by():
    series = settled(0, process=0.005)
    series.push()
    series.speeds[suspect := series.push()] *= 0.97
    series.push()
    series.blame_elsewhere(suspect)
    series.night()
    series.pair_with_parent(suspect, times=12)
    assert not standing(series.night())


def test_two_outliers_do_not_become_a_young_series_noise():
    assert pair_noise([0.004, 0.106, -0.11, 0.177], floor=0.001).deviation < 0.01


@pytest.mark.parametrize(
    ("speeds", "is_measured_again"),
    [([389, 306, 281, 258, 329, 265], False), ([389, 285, 391, 283, 387, 388], True)],
)
def test_only_two_distinct_speeds_are_worth_more_runs(speeds, is_measured_again):
    series = settled(0)
    evidence = series.evidence()
    night = evidence.nights[-1]._replace(night=evidence.nights[-1].night + timedelta(days=1))
    runs = [night._replace(value=speed, result_id=f"run {at}") for at, speed in enumerate(speeds)]
    tonight = replace(evidence, nights=[*evidence.nights, night], processes=[*evidence.processes, *runs])
    assert find_modes(tonight).is_doubtful == is_measured_again


@pytest.mark.parametrize("seed", range(4))
def test_one_outlier_in_the_only_pair_of_an_upgrades_night_raises_nothing(seed):
    series = settled(seed)
    series.driver, control = "2", series.commits[-1].build
    series.push()
    series.speeds[control] *= 0.75
    series.night(investigate=False, most_pairs=1)
    series.speeds[control] /= 0.75
    series.verdict.control_plan = series.verdict.control_plan.replace(control=None)
    for _ in range(8):
        series.push()
        assert not standing(series.night(investigate=False, most_pairs=1))


def test_a_busy_machines_slow_processes_are_not_put_down_to_a_commit():
    def is_blamed(seed):
        rng = random.Random(seed)
        symptom, pairs = Symptom(Status.CRASHED, 0.8, may_be_common=True), []
        while True:
            sides = [
                Observation(None, failure=Status.CRASHED) if rng.random() < 0.3 else Observation(1.0)
                for _ in "ab"
            ]
            pairs.append((BuildPair(FIRST, Purpose.BISECTION, "a", "b", *sides), 0))
            if (answer := symptom.sets_apart(Trials(pairs, TOKENS_PER_S, 0.01).of("a", "b"))) is not None:
                return answer

    assert sum(map(is_blamed, range(200))) <= 1


@pytest.mark.parametrize(("earlier_nights", "is_told"), [(1, False), (6, True)])
def test_slow_processes_are_a_regression_only_if_there_was_a_time_without_them(earlier_nights, is_told):
    series = OneSeries(0, night=0.005)
    series.quiet(earlier_nights, commits=1)
    series.push()
    evidence = series.evidence()
    last, speeds = evidence.nights[-1], itertools.cycle([1000.0, 600.0])
    nights = [last._replace(night=last.night + timedelta(days=day)) for day in (1, 2)]
    runs = [
        night._replace(value=next(speeds), result_id=f"{night.night} {at}")
        for night in nights
        for at in range(6)
    ]
    busy = replace(evidence, nights=[*evidence.nights, *nights], processes=[*evidence.processes, *runs])
    assert ["processes ran at 600" in found.evidence for found in standing(judge(busy))] == [True] * is_told


def test_a_revert_does_not_hide_an_equal_loss_of_the_same_night():
    series = settled(0)
    first = series.push(0.8)
    series.night()
    series.revert(first)
    later = {series.push(0.8), series.push(0.9)}
    assert {found.culprit for found in standing(series.night())} == later


@pytest.mark.parametrize(
    ("losses_pct", "loss", "bound", "most"),
    [
        pytest.param([17.7, -21.2], 0.046, 3, 2, id="an H200's, which say nothing yet"),
        pytest.param([2.0, 2.1, 1.6, -0.4, 0.4, 2.5], 0.02, 0, 2, id="an H100's, nearer cleared than proven"),
    ],
)
def test_few_pairs_run_before_the_next_look_at_builds_that_are_alike(losses_pct, loss, bound, most):
    news = (Observation(1000 * math.exp(-one / 100)) for one in losses_pct)
    pairs = [(BuildPair(FIRST, Purpose.NIGHTLY, "a", "b", Observation(1000.0), new), 0) for new in news]
    assert 1 <= Trials(pairs, TOKENS_PER_S, 0.01).of("a", "b").lacking(loss, bound) <= most


def test_a_commits_small_loss_is_not_added_to_a_drivers_large_one_on_a_night_without_a_control():
    told_apart = 0
    for series in (settled(seed, process=0.02) for seed in range(12)):
        series.machine, series.driver, series.has_control = 0.7, "2", False
        culprit = series.push(0.92)
        told_apart += any(found.culprit == culprit for found in series.night().findings)
    assert told_apart >= 9


def test_pairs_have_a_size_though_most_of_a_sides_processes_crash():
    crashed = Observation(None, failure=Status.CRASHED)
    pairs = [
        (BuildPair(FIRST, Purpose.BISECTION, "a", "b", Observation(1000.0), new), 0)
        for new in (crashed, Observation(800.0), crashed, crashed)
    ]
    trial = Trials(pairs, TOKENS_PER_S, 0.01).of("a", "b")
    assert (round(trial.change.change_pct), trial.change_or_failure.outcome) == (-20, "newly failing")


@pytest.mark.parametrize(("later_builds", "named"), [(1 / 0.965, 0), (1, 1)])
def test_a_small_loss_at_a_nights_last_commit_waits_for_the_builds_after_it(later_builds, named):
    series = OneSeries(0, process=0.004)
    series.quiet(12)
    series.push()
    culprit = series.push(0.965)
    assert not standing(series.night())
    series.push(later_builds)
    assert [found.culprit for found in standing(series.quiet(2))] == [culprit] * named


@pytest.mark.parametrize(("later_builds", "told"), [(1 / 0.96, 0), (1, 1)])
def test_a_small_loss_at_another_series_culprit_must_last_until_the_nights_build(later_builds, told):
    series = OneSeries(0, process=0.003)
    series.quiet(8)
    series.push()
    suspect = series.push(0.96)
    series.push(later_builds)
    series.night(investigate=False, most_pairs=1)
    series.blame_elsewhere(suspect)
    series.pair_with_parent(suspect, times=6)
    assert len(standing(judge(series.evidence()))) == told


@pytest.mark.parametrize("factors", [(0.97, 0.8), (0.8, 0.97)])
def test_a_range_waits_under_the_suspect_that_cost_most_like_it_elsewhere(factors):
    series = OneSeries()
    series.quiet(8)
    culprits = {factor: series.push(factor) for factor in factors}
    series.push()
    for factor, name in culprits.items():
        series.blame_elsewhere(name, 100 * (factor - 1))
    (found,) = series.night(investigate=False).findings
    assert (found.culprit, found.verified) == (culprits[0.8], False)


def after_a_shared_commit(seed, factor, process, nights=6, scatter=0):
    series = OneSeries(seed, process=process, scatter=scatter)
    series.push()
    series.quiet(nights)
    culprit = [series.push(factor if number == 3 else 1) for number in range(8)][3]
    series.blame_elsewhere(culprit, -5)
    series.culprits["regression", culprit] *= 2
    return series, culprit


@pytest.mark.parametrize("seed", range(4))
def test_a_small_loss_that_several_series_share_is_not_searched_for_again(seed):
    series, culprit = after_a_shared_commit(seed, 0.96, 0.003)
    assert [(found.culprit, found.verified) for found in series.night().findings] == [(culprit, True)]
    pairs = (pair for pair in series.evidence().pairs if pair.purpose is Purpose.BISECTION)
    assert {pair.new_build for pair in pairs if "less" not in pair.old_build} == {culprit}


def test_a_few_unlucky_pairs_of_a_revert_do_not_clear_a_commit_that_several_series_share():
    series, culprit = after_a_shared_commit(44, 0.95, 0.017)
    assert [found.culprit for found in series.night().findings] == [culprit]


def test_a_small_loss_that_scattered_builds_cannot_place_stays_with_the_shared_commit():
    found = []
    for seed in range(30):
        series, culprit = after_a_shared_commit(seed, 0.96, 0.005, scatter=0.01)
        found += [(one.culprit == culprit, one.verified) for one in standing(series.night())]
    assert found.count((True, False)) >= 3 > found.count((False, False))


@pytest.mark.parametrize("first_factor", [0.8, 0.94])
def test_a_proof_of_a_ranges_second_half_does_not_take_back_the_first_halfs_culprit(first_factor):
    series = settled(0, process=0.005, night=0.005)
    first, unpaired = series.push(first_factor), series.push()
    series.night(investigate=False, most_pairs=0)
    second, last = series.push(0.9), series.push()
    series.night()
    series.quiet(8)
    series.confirm(unpaired, last)
    found = judge(series.evidence()).findings
    assert [(one.culprit, one.verified, one.over) for one in found] == [
        (first, True, None),
        (second, True, None),
    ]


def test_a_chance_crash_on_the_night_of_a_fix_is_no_new_failure():
    series = settled(0)
    culprit = series.push(fails=Status.CRASHED)
    series.night()
    series.rewritten.add(culprit)
    series.push()
    fixed = series.push()
    speed, series.speeds[fixed] = series.speeds[fixed], Status.CRASHED
    series.night(investigate=False)
    series.speeds[fixed] = speed
    (found,) = series.investigate().findings
    assert (found.culprit, found.ending.how) == (culprit, "as it runs again")


@pytest.mark.parametrize(("shown", "mark"), [(0, "good"), (2, "good"), (5, None), (8, "bad")])
def test_a_build_that_shows_a_fault_less_often_than_another_is_not_cleared_of_it(shown, mark):
    runs = [Observation(None, failure=Status.CRASHED)] * shown + [Observation(1.0)] * (25 - shown)
    assert Symptom(Status.CRASHED, 0.8).mark(runs, PROOF) == mark

"""The Verdict on a series that has a control: 1% noise between processes, and 3% between nights."""

import math
import re
from dataclasses import replace

import pytest

from gpubench_ops.analysis.verdict import judge
from gpubench_ops.analysis.verdict.timeline import timeline_of
from gpubench_ops.records import Status
from tests.analysis.one_series import OneSeries


@pytest.fixture(params=range(3))
def series(request):
    series = OneSeries(request.param)
    series.quiet(10)
    return series


def among_eight(series, *factors):
    """Pushes eight commits, some with these factors on the speed, and returns the names of those."""
    places = dict(zip(sorted(series.rng.sample(range(8), len(factors))), factors, strict=True))
    names = [series.push(places.get(place, 1)) for place in range(8)]
    return [names[place] for place in places]


def blamed(verdict):
    return [found.culprit for found in verdict.findings if found.kind != "improvement" and not found.over]


def test_a_quiet_life_finds_nothing_and_stays_cheap(series):
    assert series.quiet(50).findings == []
    assert series.processes < 4 * 60


def test_a_commit_is_named_with_a_tight_interval_on_its_first_night(series):
    culprits = among_eight(series, 0.8)
    (found,) = series.night().findings
    assert ([found.culprit], found.verified, found.cause) == (culprits, True, "code")
    assert -25 < found.change.low_pct < -20 < found.change.high_pct < -15


def test_every_culprit_of_a_range_is_named(series):
    culprits = among_eight(series, 0.9, 0.7, 0.85)
    assert blamed(series.night()) == culprits


def test_a_gain_in_the_same_range_does_not_hide_the_loss(series):
    _, culprit = among_eight(series, 1.1, 0.7)
    assert blamed(series.night()) == [culprit]


def test_of_two_causes_the_one_that_is_reverted_ends(series):
    first, second = among_eight(series, 0.8, 0.8)
    series.night()
    series.revert(first)
    assert blamed(series.night()) == [second]
    series.revert(second)
    assert blamed(series.night()) == []


@pytest.mark.parametrize("reverts_cleanly", [False, True])
def test_half_a_fix_is_told_as_that(series, reverts_cleanly):
    culprit = series.push(0.7)
    series.night()
    series.rewritten = set() if reverts_cleanly else {culprit}
    fix = series.fix(culprit, 0.9)
    (found,) = series.night().findings
    assert (found.culprit, found.over, fix in found.gain.said) == (culprit, None, True)
    # Without a revert, nothing shows that the gain was this commit's.
    assert found.change.change_pct == pytest.approx(-10 if reverts_cleanly else -30, abs=3)
    stands_pct = float(re.search(r"now stands at (\S+)%", found.gain.said)[1])
    assert stands_pct == pytest.approx(-10, abs=3)
    assert found.revert_pct == (pytest.approx(11, abs=3) if reverts_cleanly else None)


@pytest.mark.parametrize(
    ("reverts_cleanly", "title", "resolution"),
    [(True, False, "fixed"), (False, True, "fixed"), (False, False, "recovered")],
)
def test_only_a_revert_shows_a_commit_to_be_fixed(series, reverts_cleanly, title, resolution):
    culprit = series.push(0.8)
    series.night()
    series.rewritten = set() if reverts_cleanly else {culprit}
    series.revert(culprit) if title else series.fix(culprit)
    (found,) = series.night().findings
    assert found.ending.resolution == resolution


def test_an_unrelated_gain_does_not_end_a_commit_that_still_costs(series):
    series.push(0.9)
    series.night()
    series.push(1.2)
    (found,) = series.night().findings
    assert (found.over, found.revert_pct) == (None, pytest.approx(11, abs=3))


def test_small_steps_add_up_against_the_control(series):
    for _ in range(20):
        series.push(0.995)
        series.night()
    assert {(found.kind, found.cause) for found in series.verdict.findings} == {("regression", "code")}


def test_a_driver_is_blamed_though_the_build_changed_too(series):
    series.machine, series.driver = 0.7, "2"
    (found,) = series.quiet(2).findings
    assert (found.cause, found.culprit, found.by_experiment) == ("driver", None, True)
    series.machine, series.driver = 1, "1"
    assert blamed(series.quiet(3)) == []


def test_a_commit_and_a_driver_of_one_night_are_two_causes(series):
    series.machine, series.driver = 0.7, "2"
    (culprit,) = among_eight(series, 0.8)
    series.night()
    causes = {(found.cause, found.culprit) for found in series.quiet(2).findings}
    assert causes == {("code", culprit), ("driver", None)}


def test_an_accepted_cause_is_not_ended_and_hides_no_later_one(series):
    first = series.push(0.8)
    series.night()
    series.accept(first)
    second = series.push(0.8)
    assert blamed(series.night()) == [first, second]
    series.revert(second)
    assert blamed(series.night()) == [first]


def test_a_commit_that_cannot_be_built_leaves_a_range_and_no_culprit(series):
    series.push(fails=Status.BUILD_FAILED)
    series.push(0.8)
    (found,) = series.night().findings
    assert (found.cause, found.culprit) == ("code", None)
    assert "cannot be built" in found.bisection.conclusion


def test_with_no_time_for_re_runs_the_nights_pairs_tell_but_name_no_commit(series):
    series.push(0.8)
    series.night(investigate=False)
    series.push()
    (found,) = series.night(investigate=False).findings
    assert (found.cause, found.culprit, found.verified) == ("code", None, False)
    assert math.isclose(found.change.change_pct, -20, abs_tol=3)


def test_judging_once_at_the_end_gives_what_judging_after_each_run_did(series):
    first, _ = among_eight(series, 0.9, 0.8)
    series.night()
    series.revert(first)
    verdict = series.quiet(3)
    evidence = series.evidence()
    without_steps = judge(replace(evidence, steps=()))
    assert evidence.steps, "or both would judge the same evidence"
    assert (without_steps.findings, without_steps.requests) == (verdict.findings, [])


def test_the_order_in_which_a_night_ran_its_comparisons_does_not_matter(series):
    first, second = among_eight(series, 0.9, 0.8)
    series.night()
    series.revert(first)
    verdict = series.quiet(3)
    evidence = series.evidence()
    places = {(pair.old_build, pair.new_build): series.rng.random() for pair in evidence.pairs}
    pairs = sorted(evidence.pairs, key=lambda pair: (pair.night, places[pair.old_build, pair.new_build]))
    shuffled = judge(replace(evidence, pairs=pairs, steps=()))
    assert pairs != evidence.pairs and blamed(shuffled) == [second]
    assert shuffled.requests == []
    for one, other in zip(shuffled.findings, verdict.findings, strict=True):
        # A bisection lists its steps as they ran, and an interval rests on the noise that was known by then.
        assert replace(one, bisection=other.bisection, change=other.change) == other
        assert one.change.change_pct == pytest.approx(other.change.change_pct)
        assert one.bisection.conclusion == other.bisection.conclusion


def nights_without_time(series, count):
    for _ in range(count):
        series.push()
        verdict = series.night(investigate=False)
    return verdict


def test_a_loss_that_no_check_has_time_for_keeps_its_first_night(series):
    series.push(0.92)
    (found,) = nights_without_time(series, 3).findings
    for _ in range(14):
        (later,) = nights_without_time(series, 1).findings
        assert (later.first_bad, later.cause, later.over) == (found.first_bad, "code", None)


def test_a_gain_that_is_proven_late_is_no_step_of_the_machine(series):
    series.push(1.25)
    nights_without_time(series, 6)
    series.driver = "2"
    assert not [found for found in series.quiet(10).findings if found.kind == "regression"]


def two_losses(series, first, second):
    culprits = []
    for factor in (first, second):
        culprits.append(series.push(factor))
        series.quiet(2)
    return culprits


def test_a_fix_that_may_be_of_either_of_two_losses_ends_neither(series):
    first, second = series.rewritten = two_losses(series, 0.9, 0.9)
    series.fix(second)
    verdict = series.quiet(2)
    assert blamed(verdict) == [first, second]
    assert [bool(found.gain) for found in verdict.findings] == [True, False]


def test_a_revert_on_the_latest_build_tells_which_of_two_equal_losses_is_fixed(series):
    first, second = two_losses(series, 0.9, 0.9)
    series.fix(second)
    assert blamed(series.quiet(2)) == [first]


@pytest.mark.parametrize("sizes", [(0.8, 0.4), (0.4, 0.8)])
def test_the_fix_of_a_large_accepted_loss_does_not_end_a_smaller_one(series, sizes):
    series.rewritten = two_losses(series, *sizes)
    small, large = series.rewritten[:: 1 if sizes[0] > sizes[1] else -1]
    series.accept(large)
    series.fix(large, 0.97)
    assert small in blamed(series.quiet(2))


def test_a_series_at_its_baseline_less_what_is_accepted_has_recovered(series):
    first, second = series.rewritten = two_losses(series, 0.6, 0.9)
    series.accept(second)
    series.fix(first)
    assert blamed(series.quiet(2)) == [second]


def test_a_loss_is_not_recovered_by_the_revert_of_another_that_came_with_it(series):
    first, second = series.push(0.4), series.push(0.7)
    series.rewritten = {second}
    series.revert(first)
    assert second in blamed(series.night())


def test_unchecked_losses_on_new_drivers_are_the_codes_and_end_nothing(series):
    series.push(0.7)
    (found,) = nights_without_time(series, 4).findings
    for driver, factor in (("2", 0.4), ("3", 1.5)):
        series.driver = driver
        series.push(factor)
        standing = nights_without_time(series, 3).findings
        assert [later.change.change_pct for later in standing] == pytest.approx([-30, -60], abs=3)
        assert (standing[0].first_bad, {(f.cause, f.over) for f in standing}) == (
            found.first_bad,
            {("code", None)},
        )


@pytest.mark.parametrize("night", range(9, 16))
def test_excluding_any_one_night_leaves_every_proof_and_fix_standing(series, night):
    first, second = two_losses(series, 0.9, 0.8)
    series.revert(first)
    series.quiet(2)
    series.exclude(night)
    found = [(one.culprit, one.verified, bool(one.over)) for one in judge(series.evidence()).findings]
    assert found == [(first, True, True), (second, True, False)]


def test_the_control_moves_on_every_few_weeks_and_creep_still_adds_up():
    series, controls = OneSeries(process=0.002, night=0.002), set()
    for _ in range(70):
        series.push(0.9996)
        controls.add(series.night().control_plan.control)
    assert len(controls - {None}) >= 3
    assert {(found.kind, found.cause) for found in series.verdict.findings} == {("regression", "code")}


def test_creep_adds_up_under_a_driver_that_changes_every_night(series):
    for night in range(25):
        series.driver = f"nightly {night}"
        series.push(0.995)
        series.night()
    assert {(found.kind, found.cause) for found in series.verdict.findings} == {("regression", "code")}


def test_pairs_from_two_machines_are_never_pooled(series):
    series.push(0.8)
    series.night()
    series.driver = "2"
    series.quiet(1)
    trials = timeline_of(series.evidence()).trials
    old, new = series.verdict.findings[0].builds
    machines = [
        {p.fingerprint_ids[1][-1] for p in trials.of(old, new, m).pairs} for m in trials.machines(old, new)
    ]
    assert machines == [{"1"}, {"2"}]


@pytest.mark.parametrize("seed", range(3))
def test_a_commit_is_named_among_builds_that_differ_for_no_reason(seed):
    series = OneSeries(seed, scatter=0.01)
    assert series.quiet(20).findings == []
    culprits = among_eight(series, 0.9)
    assert blamed(series.night()) == culprits


def test_a_control_from_long_before_an_upgrade_does_not_turn_the_drivers_loss_into_the_codes(series):
    """Release 0.2.0 kept one control through every change of machine."""

    def night(factor):
        series.speeds[series.push()] *= factor
        series.verdict.control_plan = series.verdict.control_plan.replace(control="c2", machine={})
        return series.night(investigate=False)

    night(1)
    series.push(0.9)
    series.night()
    night(1)
    series.driver = "2"
    *_, verdict = (night(0.75) for _ in range(8))
    code, machine = (found for found in verdict.findings if not found.over)
    assert code.change.change_pct == pytest.approx(-10, abs=2)
    assert (machine.cause != "code", machine.change.change_pct) == (True, pytest.approx(-25, abs=4))


@pytest.mark.parametrize(("kind", "suspected"), [("regression", True), ("failure", False)])
def test_only_a_commit_that_slows_another_series_is_suspected_of_slowing_this_one(series, kind, suspected):
    (culprit,) = among_eight(series, 0.7)
    for _ in range(3):
        series.night(investigate=False)
    (found,) = judge(replace(series.evidence(), culprits={(kind, culprit): [-10]})).findings
    assert (found.culprit, found.verified) == (culprit if suspected else None, False)


@pytest.mark.parametrize("rewritten", [False, True])
def test_half_of_an_accepted_loss_given_back_is_no_news_of_a_later_one(series, rewritten):
    first = series.push(0.8)
    series.night()
    second = series.push(0.9)
    series.rewritten |= {second} if rewritten else set()
    series.night()
    series.fix(first, left=0.9)
    series.quiet(2)
    series.accept(first)
    accepted, later = series.quiet(2).findings
    assert (bool(accepted.acceptance), accepted.over, later.over, later.gain) == (True, None, None, None)


def test_a_driver_is_not_blamed_for_a_crash_until_the_old_build_has_run_on_it(series):
    series.driver = "2"
    series.push(fails=Status.CRASHED)
    series.verdict.control_plan = None
    (found,) = series.night(investigate=False).findings
    assert (found.kind, found.cause) == ("failure", "unknown")


def test_a_crash_by_chance_on_a_drivers_night_does_not_take_the_blame_for_the_next_commit(series):
    series.driver, build = "2", series.commits[-1].build
    series.night()
    processes = series.evidence().processes
    processes[-1] = processes[-1]._replace(status=Status.CRASHED, value=None)
    culprit = series.push(fails=Status.CRASHED)
    (found,) = series.night().findings
    assert (found.cause, found.culprit, found.builds) == ("code", culprit, (build, culprit))


def night_of_two_pairs(series, factor=1.0):
    series.push(factor)
    return series.night(investigate=False, most_pairs=2)


@pytest.mark.parametrize("seed", range(3))
def test_each_large_loss_is_told_as_provisional_where_a_night_has_time_for_two_pairs(seed):
    series = OneSeries(seed)
    for factor in (1, 1, 1, 1, 0.8, 0.7, 1.4, 0.85):
        verdict = night_of_two_pairs(series, factor)
    assert [found.change.change_pct for found in verdict.findings] == pytest.approx([-20, -30, -15], abs=3)
    assert {(f.cause, f.provisional, f.verified) for f in verdict.findings} == {("code", True, False)}
    assert not series.evidence().steps
    assert {(found.provisional, found.verified) for found in series.quiet(1).findings} == {(False, True)}


def test_a_provisional_loss_that_more_pairs_do_not_show_is_taken_back(series):
    series.speeds[build := series.push()] *= 0.8
    assert series.night(investigate=False, most_pairs=2).findings
    series.speeds[build] /= 0.8
    assert series.quiet(2).findings == []


def test_two_pairs_of_a_noisy_young_series_raise_nothing():
    lives = (OneSeries(seed, process=0.06) for seed in range(40))
    assert not [found for series in lives for _ in range(5) for found in night_of_two_pairs(series).findings]


@pytest.mark.parametrize("seed", range(3))
def test_a_small_loss_beside_a_large_one_is_found_on_a_young_series(seed):
    series = OneSeries(seed)
    series.quiet(2)
    factors = [1, 1, 0.945, 1, 1, 1, 0.7, 1]
    names = [series.push(factor) for factor in factors]
    assert blamed(series.night()) == [names[2], names[6]]


def test_naming_one_of_two_commits_leaves_the_other_loss_in_sight(series):
    _, second = among_eight(series, 0.7, 0.7)
    series.night(investigate=False)
    series.pair_with_parent(second)
    findings = judge(series.evidence()).findings
    assert {found.culprit: round(found.change.change_pct, -1) for found in findings} == {
        None: -30,
        second: -30,
    }


def test_a_baseline_build_that_a_new_driver_slows_does_not_end_a_loss(series):
    old = list(series.speeds)
    culprit = series.push(0.8)
    series.rewritten = {culprit}
    series.quiet(2)
    series.driver = "2"
    series.speeds |= {build: 0.85 * series.speeds[build] for build in (*old, culprit)}
    series.quiet(2)
    series.fix(culprit, 0.87)
    assert blamed(series.quiet(2)) == [culprit]


def test_excluding_the_night_of_a_commit_and_a_driver_does_not_blame_the_driver(series):
    series.driver = "2"
    series.push(0.7)
    series.night(investigate=False)
    series.evidence().steps.clear()
    series.exclude(10)
    assert "driver" not in {found.cause for found in nights_without_time(series, 8).findings}
    assert [found.cause for found in series.quiet(1).findings] == ["code"]


def test_a_fix_on_the_night_of_a_slow_driver_does_not_hide_the_driver(series):
    culprit = series.push(0.6)
    series.quiet(2)
    series.machine, series.driver = 0.8, "2"
    series.revert(culprit)
    assert [found.cause for found in series.quiet(3).findings if not found.over] == ["driver"]


@pytest.mark.parametrize(
    "seed", [11, 29, 34, 42, 56]
)  # in these, a harmless commit differs from its parent too
def test_a_small_step_among_builds_that_differ_is_not_put_on_a_neighbour(seed):
    series = OneSeries(seed, scatter=0.01)
    series.quiet(5, commits=4)
    (culprit,) = among_eight(series, 0.96)
    if not series.night().findings:
        series.quiet(2, commits=4)
    assert {None, culprit} >= set(blamed(series.verdict)) != set()


@pytest.mark.parametrize("seed", range(6))
def test_measuring_a_loss_again_does_not_change_its_size_by_chance(seed):
    series = OneSeries(seed, process=0.025)
    series.quiet(10)
    first, second = two_losses(series, 0.7, 0.85)
    told = series.verdict.findings[1].change
    series.revert(first)
    found = series.quiet(2).findings[1]
    assert (found.culprit, found.change, found.revert_pct > 0) == (second, told, True)


def test_a_commit_that_was_lucky_on_its_first_night_does_not_pass_for_the_next_days_driver():
    series = OneSeries(process=0.001)
    series.quiet(10)
    culprit = series.push()
    series.night()
    series.speeds[culprit], series.driver = Status.CRASHED, "2"
    series.push(fails=Status.CRASHED)
    (found,) = series.night().findings
    assert (found.cause, found.culprit) == ("code", culprit)

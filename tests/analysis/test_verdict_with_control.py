"""The Verdict on a series that has a control: 1% noise between processes, and 3% between nights."""

import math

import pytest

from gpubench_ops.analysis.verdict import judge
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
    series.revert(first, 0.8)
    assert blamed(series.night()) == [second]
    series.revert(second, 0.8)
    assert blamed(series.night()) == []


def test_half_a_mend_is_told_as_that(series):
    culprit = series.push(0.7)
    series.night()
    fix = series.push(9 / 7)
    (found,) = series.night().findings
    assert (found.culprit, found.over, fix in found.partly_mended) == (culprit, None, True)
    assert found.change.change_pct == pytest.approx(-10, abs=3)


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
    series.accepted = frozenset([first])
    second = series.push(0.8)
    assert blamed(series.night()) == [first, second]
    series.revert(second, 0.8)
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


def test_the_same_evidence_gives_the_same_verdict(series):
    among_eight(series, 0.9)
    assert series.night() == judge(series.evidence())


def nights_without_time(series, count):
    for _ in range(count):
        series.push()
        verdict = series.night(investigate=False)
    return verdict


def test_a_loss_that_no_check_has_time_for_keeps_its_first_night_through_an_odd_one(series):
    series.push(0.92)
    (found,) = nights_without_time(series, 3).findings
    series.speeds[series.push()] /= 0.92  # as when the control's process was an outlier
    series.night(investigate=False)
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


@pytest.mark.parametrize("accepted", [False, True])
def test_a_fix_that_may_be_of_either_of_two_losses_ends_neither(series, accepted):
    first, second = two_losses(series, 0.9, 0.9)
    series.accepted = frozenset([second] * accepted)
    series.push(1 / 0.9)
    verdict = series.quiet(2)
    assert blamed(verdict) == [first, second]
    assert verdict.findings[0].partly_mended


def test_the_fix_of_a_large_accepted_loss_does_not_end_a_smaller_one(series):
    first, second = two_losses(series, 0.8, 0.4)
    series.accepted = frozenset([second])
    series.push(0.97 / 0.4)
    assert first in blamed(series.quiet(2))


def test_a_loss_is_resolved_under_a_later_one_that_was_accepted(series):
    _, second = two_losses(series, 0.6, 0.9)
    series.accepted = frozenset([second])
    series.push(1.01 / 0.6)
    assert blamed(series.quiet(2)) == [second]


def test_an_unchecked_loss_that_comes_and_goes_ends_no_earlier_one_and_blames_no_driver(series):
    series.push(0.7)
    (found,) = nights_without_time(series, 4).findings
    for driver, factor, sizes in (("2", 0.4, [-30, -60]), ("3", 1.5, [-30, -40]), ("4", 1 / 0.6, [-30])):
        series.driver = driver
        series.push(factor)
        standing = [later for later in nights_without_time(series, 3).findings if not later.over]
        assert [later.change.change_pct for later in standing] == pytest.approx(sizes, abs=3)
        assert (standing[0].first_bad, {later.cause for later in standing}) == (found.first_bad, {"code"})


def test_leaving_out_one_regressions_night_keeps_the_next_regression(series):
    series.push(0.9)
    series.quiet(2)
    series.more_nightly_pairs(3)
    second = series.push(0.8)
    series.quiet(2)
    series.hold_back(10)
    assert second in blamed(judge(series.evidence()))

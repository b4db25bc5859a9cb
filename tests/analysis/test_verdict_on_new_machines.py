"""What a new driver or kernel may hide, or be blamed for."""

from dataclasses import replace

import pytest

from gpubench_ops.analysis.verdict import judge
from gpubench_ops.analysis.verdict.trials import Trials
from gpubench_ops.records import TOKENS_PER_S, Purpose, Status
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import BuildPair
from tests.analysis.one_series import FIRST, OneSeries, history


def settled(seed=0):
    series = OneSeries(seed, night=0.005)
    series.quiet(10)
    return series


def regressions(verdict):
    return [found for found in verdict.findings if found.kind == "regression"]


def pairs_of(new, values, machine):
    sides = ((Observation(1000.0 + at), Observation(value)) for at, value in enumerate(values))
    return [(BuildPair(FIRST, Purpose.CONFIRMATION, "a", new, *both), machine) for both in sides]


@pytest.mark.parametrize(("machine", "pairs", "direction"), [(0, 3, 1), (1, 3, 0), (1, 4, 0), (1, 5, 1)])
def test_a_new_machine_needs_more_pairs_to_rule_out_a_slow_mode(machine, pairs, direction):
    earlier = pairs_of("b", [1004, 993, 1010, 1001, 996, 1012, 999, 1003], 0)
    slow = pairs_of("c", [150, 151, 149, 150.5, 150][:pairs], machine)
    assert Trials(earlier + slow, TOKENS_PER_S, 0.01).of("a", "c", machine).direction == direction


def with_slow(series, *, own_from):
    """Returns the evidence with every other process of the new driver 85% slower. The night's own begin later."""
    evidence = series.evidence()
    is_new = {id_ for id_, fields in evidence.fingerprints.items() if fields["driver"] == "2"}
    pairs = [
        pair._replace(old=pair.old._replace(value=0.15 * pair.old.value))
        if pair.fingerprint_ids[0] in is_new and at % 2
        else pair
        for at, pair in enumerate(evidence.pairs)
    ]
    late = (
        [one for one in evidence.processes if one.night >= evidence.nights[own_from].night]
        if own_from
        else []
    )
    reruns = [
        one._replace(value=one.value * share, result_id=f"{one.result_id} {at}", purpose=Purpose.CONFIRMATION)
        for one in late[-1:]
        for at, share in enumerate([0.15, 0.15, 1, 0.15, 0.15, 1, 0.15])
    ]
    return replace(evidence, pairs=pairs, processes=[*evidence.processes, *reruns])


def upgraded_for(nights):
    series = settled()
    series.driver = "2"
    for _ in range(nights):
        series.push()
        series.night(investigate=False)
        for _ in range(2):
            series.pair_with_control()
    return series


def test_a_control_with_a_slow_mode_has_the_nights_build_run_again():
    series = upgraded_for(2)
    assert "rerun" not in [request.aim for request in judge(series.evidence()).requests]
    assert "rerun" in [request.aim for request in judge(with_slow(series, own_from=None)).requests]


def test_a_slow_mode_that_spared_the_first_nights_builds_dates_from_the_upgrade():
    (found,) = regressions(judge(with_slow(upgraded_for(4), own_from=-1)))
    assert (found.changed["driver"], "processes ran at" in found.evidence) == (("1", "2"), True)


def test_a_roll_back_of_one_night_parts_two_slow_drivers():
    values = [1000, 1003, 998, 1001, 997, 1002, 700, 702, 699, 960, 750, 752, 749, 751]
    drivers = [*"111111", *"222", "1", *"3333"]
    first, second = regressions(judge(history(values, driver=drivers)))
    assert (first.ending.resolution, second.over, second.changed["driver"]) == ("fixed", None, ("1", "3"))


def test_a_driver_is_not_blamed_while_no_older_build_runs():
    series = settled()
    for name in series.speeds:
        series.speeds[name] = Status.CRASHED
    series.driver = "2"
    series.push(0.4)
    (found,) = regressions(series.night())
    assert (found.cause, set(found.changed)) == ("unknown", {"build", "driver"})


@pytest.mark.parametrize("crashing", [slice(None), slice(-1, None)], ids=["all builds", "last night's"])
def test_a_driver_on_which_a_build_that_ran_always_crashes_is_blamed(crashing):
    series = settled()
    series.push()
    series.night(investigate=False, most_pairs=1)
    series.speeds |= {commit.build: Status.CRASHED for commit in series.commits[crashing]}
    series.driver = "2"
    (found,) = series.night().findings
    assert (found.kind, found.cause, found.culprit) == ("failure", "driver", None)


def test_a_commit_that_costs_less_on_a_new_driver_has_its_new_size():
    series = settled()
    culprit = series.push(0.7)
    series.night()
    series.driver = "2"
    series.speeds[culprit] *= 0.9 / 0.7
    (found,) = regressions(series.night())
    assert (found.culprit, found.over) == (culprit, None)
    assert found.change.change_pct == pytest.approx(-10, abs=2.5)


def test_a_neighbour_on_the_night_of_one_upgrade_does_not_give_it_the_next_ones_loss():
    values = [1000, 1020, 985, 1010, 990, 1015, 700, 1005, 995, 850, 860, 845, 855]
    (found,) = regressions(judge(history(values, kernel=[*"1" * 6, *"2" * 7], driver=[*"1" * 9, *"2" * 4])))
    assert (found.cause, found.first_bad.value) == ("driver", 850)


@pytest.mark.parametrize(("driver", "cause"), [("1", "code"), ("2", "unknown")])
def test_a_new_machines_first_pairs_blame_no_code_until_later_ones_rule_out_a_slow_mode(driver, cause):
    series = settled()
    series.driver = driver
    series.push()
    series.night(investigate=False, most_pairs=1)
    culprit = series.push(0.4)
    (found,) = regressions(series.night(investigate=False, most_pairs=2))
    assert (found.cause, found.provisional, found.builds[1]) == (cause, True, culprit)
    for _ in range(2):
        series.push()
        series.night(investigate=False, most_pairs=1)
    (found,) = regressions(series.verdict)
    assert (found.cause, found.builds[1]) == ("code", culprit)

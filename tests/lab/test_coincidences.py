"""`python -m benchmarks.detection.two_at_once` plays them all."""

import pytest

from tests.lab.checks import assert_rules_kept
from tests.lab.coincidences import live_on, live_the_past, named


@pytest.fixture
def play(lab):
    def play(name):
        one = named(name)
        live_on(lab, live_the_past(lab, one.past), one)
        return [alert for alert in lab.alerts if alert.kind == "regression"]

    return play


@pytest.mark.parametrize("past", ["open", "accepted"])
@pytest.mark.parametrize("repair", ["revert", "fix", "half_fix"])
def test_the_end_of_a_commits_loss_does_not_make_up_for_a_driver_of_the_same_night(lab, play, past, repair):
    (driver,) = (
        alert for alert in play(f"{past} commit: {repair} with slow_driver") if alert.cause == "driver"
    )
    assert_rules_kept(lab)
    assert driver.state == "open"
    assert [view.change_pct for view in driver.series] == pytest.approx([-15, -15], abs=2.5)


@pytest.mark.parametrize(
    "name",
    [
        "open commit: harmless_driver then driver_slow_on_old_builds",
        "accepted commit: revert then driver_slow_on_old_builds",
        "accepted commit: half_fix then driver_slow_on_old_builds",
        "accepted commit: curing_driver then driver_slow_on_old_builds",
        "rewritten commit: fast_driver then driver_slow_on_old_builds",
        "rewritten commit: half_fix then driver_slow_on_old_builds",
        "rewritten commit: driver_slow_on_old_builds then half_fix",
        "rewritten commit: driver_slow_on_old_builds then fast_driver",
    ],
)
def test_a_driver_that_slows_only_old_builds_is_not_blamed_and_ends_nothing(lab, play, name):
    assert [alert.cause for alert in play(name)] == ["code"]
    assert_rules_kept(lab)


def test_a_fix_that_no_revert_can_prove_ends_nothing_while_the_series_is_as_slow(lab, play):
    (alert,) = play("rewritten commit: fix with slow_driver")
    assert alert.state == "open"
    assert "with driver 501.1, yet the series is as slow as before" in lab.world.messages[-1].body


def test_a_driver_that_cures_an_accepted_commit_does_not_end_the_loss_of_the_one_before(lab, play):
    alerts = play("accepted commit: slow_driver then curing_driver")
    assert {alert.cause: alert.state for alert in alerts} == {"driver": "open", "code": "accepted"}
    assert_rules_kept(lab)


def test_no_loss_recovers_on_the_night_of_another(lab, play):
    play("open driver: fast_commit then slow_driver of 30%")
    assert_rules_kept(lab)
    told = next(message for message in lab.world.messages if "501.1 -> 502.1" in message.title)
    assert told.night == lab.world.effects[-1].since


def test_the_next_drivers_night_is_no_part_of_a_provisional_size(lab, play):
    play("open driver: slow_driver then fast_driver")
    sizes = {message.title.split("%")[0][-5:] for message in lab.world.messages}
    assert [float(size) for size in sizes] == pytest.approx([-15] * len(sizes), abs=1.5)


def test_the_roll_back_of_a_faster_driver_is_a_loss(lab, play):
    (alert,) = play("quiet: fast_driver then roll_back")
    assert (alert.state, list(alert.changed["driver"])) == ("open", ["501.1", "500.1"])
    assert_rules_kept(lab)

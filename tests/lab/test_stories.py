"""Each story by itself, with the default settings and the default noise."""

from datetime import timedelta

import pytest

from tests.lab import stories
from tests.lab.checks import assert_rules_kept
from tests.lab.lives import quiet_life
from tests.lab.rules import culprit_of
from tests.lab.world import Noise, Setup


@pytest.fixture
def told(lab):
    """Plays a story on one series after a quiet week, and returns the messages."""

    def play(story):
        world = lab.begin(1, Setup())
        lab.quiet_nights(8)
        stories.play(lab, story, world.of("alpha", test="pp512"))
        assert_rules_kept(lab)
        return world.messages

    yield play
    print("\n".join(lab.world.transcript))


def regressions(lab):
    return [alert for alert in lab.alerts if alert.kind == "regression" and alert.series]


def states(lab):
    return [alert.state for alert in regressions(lab)]


def test_accepting_a_small_loss_does_not_cover_a_large_one_of_the_same_commit(lab, told):
    *_, last = told(stories.accepted_before_a_larger_loss_shows)
    assert (last.severity, "beta" in last.title, states(lab)) == ("critical", True, ["open"])


def test_a_loss_after_an_accepted_one_that_was_not_searched(lab, told):
    *_, last = told(stories.a_loss_after_an_accepted_one_that_was_not_searched)
    assert (last.severity, states(lab)) == ("critical", ["accepted", "open"])
    assert regressions(lab)[1].series[0].change_pct == pytest.approx(-30, abs=3)


def test_reverting_an_accepted_loss_leaves_the_open_one_open(lab, told):
    messages = told(stories.an_accepted_loss_is_reverted_under_an_open_one)
    assert states(lab) == ["accepted", "open"]
    assert not any("Resolved" in message.title for message in messages)


def test_a_gain_that_fixes_neither_of_two_losses_is_told_once(lab, told):
    _, _, gain = told(stories.half_of_the_first_of_two_losses_is_given_back)
    assert (states(lab), gain.severity) == (["open", "open"], "info")
    assert "now stands at -1" in gain.body or "now stands at -2" in gain.body


def test_accepting_the_half_fixed_loss_neither_ends_the_other_nor_tells_the_gain_again(lab, told):
    count = len(told(stories.half_of_the_first_of_two_losses_is_given_back))
    lab.triage(min(regressions(lab), key=lambda alert: alert.id), "accept")
    lab.quiet_nights(2)
    assert (len(lab.world.messages), states(lab)) == (count, ["accepted", "open"])


def test_good_news_pages_nobody(lab, told):
    _, _, news = told(stories.the_first_of_two_losses_is_fixed_under_another_title)
    assert (news.severity, states(lab)[1]) == ("info", "open")


def test_a_commit_is_fixed_under_an_accepted_driver(lab, told):
    told(stories.a_commit_is_reverted_under_an_accepted_driver)
    ends = {alert.cause: (alert.state, alert.resolution) for alert in regressions(lab)}
    assert ends == {"driver": ("accepted", None), "code": ("resolved", "fixed")}


def test_a_driver_that_slows_only_old_builds_is_nothing(lab, told):
    assert (told(stories.a_driver_slows_only_old_builds), lab.alerts) == ([], ())


def test_a_driver_that_slows_only_newer_builds_is_the_cause_on_its_night(lab, told):
    first, *_ = told(stories.a_driver_slows_only_builds_after_an_old_commit)
    (alert,), (mark, driver) = regressions(lab), lab.world.effects
    assert (alert.cause, alert.series[0].first_bad_date) == ("driver", driver.since)
    assert first.night == driver.since == mark.since + timedelta(days=11)
    assert mark in lab.world.commits[culprit_of(alert)].change


def test_a_driver_that_removes_a_commits_cost_fixes_it(lab, told):
    _, end = told(stories.a_driver_removes_a_commits_cost)
    assert [(alert.kind, alert.state) for alert in lab.alerts] == [("regression", "resolved")]
    assert "fixed by driver 501.1" in end.body


def test_a_slow_driver_is_measured_from_the_speed_that_the_one_before_gave_back(lab, told):
    told(stories.a_driver_removes_a_commits_cost_and_the_next_one_is_slow)
    assert states(lab) == ["resolved", "open"]
    assert regressions(lab)[1].series[0].change_pct == pytest.approx(-25, abs=3.5)


def test_accepting_what_is_left_of_a_loss_covers_it(lab, told):
    _, gain = told(stories.a_loss_is_accepted_once_half_of_it_is_given_back)
    assert (states(lab), gain.severity) == (["accepted"], "info")


def test_builds_that_differ_for_no_reason_are_silent_and_cheap(lab):
    costs = quiet_life(lab, 0, 20, Noise(build=1))
    assert lab.world.messages == []
    assert sum(processes for processes, _ in costs) < 800


def test_a_slow_second_mode_is_one_alert_with_both_speeds_and_the_rate(lab, told):
    messages = told(stories.a_kernel_slows_half_of_all_processes)
    (alert,) = regressions(lab)
    assert (alert.state, alert.cause) == ("open", "host")
    assert len([message for message in messages if "Provisional" not in message.title]) == 1
    assert alert.series[0].change_pct == pytest.approx(-85, abs=2)
    assert " processes ran at 1" in alert.series[0].evidence and "and the rest at" in alert.series[0].evidence


def test_a_neighbour_on_the_night_of_an_upgrade_is_provisional_and_then_withdrawn(lab, told):
    first, last = told(stories.a_neighbour_on_the_night_of_an_upgrade)
    assert ("Provisional" in first.title, "Withdrawn" in last.title, states(lab)) == (
        True,
        True,
        ["withdrawn"],
    )


def test_an_edited_preset_has_the_old_ones_control(lab, told):
    (message,) = told(stories.a_preset_is_edited_on_the_night_of_a_slow_build)
    assert (message.night, len(lab.oracle.named)) == (lab.world.preset_since, 1)


def test_a_slow_commit_is_found_inside_a_merge(lab, told):
    (message,) = told(stories.a_slow_commit_inside_a_merge)
    assert "(Rework part" in message.title


def test_both_sides_of_a_trade_are_told(lab, told):
    messages = told(stories.a_commit_trades_generation_for_prompts)
    assert len(lab.oracle.named) == 1
    assert "pp512" in messages[-1].body.partition("The same commit gains: ")[2]

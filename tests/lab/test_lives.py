"""The whole product in simulated histories.

`python -m benchmarks.detection.simulated_lab --replay SEED` tells a random one.
"""

import re

import pytest

from tests.lab import rules
from tests.lab.checks import assert_rules_kept, broken
from tests.lab.lives import quiet_life, random_life
from tests.lab.world import Effect, Noise, Setup

STEADY = Setup(noise=Noise(process=0.3, night=0.3, crashes=0, outliers=0))


def settle(lab):
    lab.begin(1, STEADY)
    lab.quiet_nights(6)
    return lab.world


def night_with(lab, *effects):
    """Runs a night whose commits have these effects, and returns the ids of those commits."""
    lab.world.next_day()
    culprits = set()
    for effect in effects:
        lab.world.push_harmless(2)
        culprits.add(lab.world.push(effect).id)
    lab.world.push_harmless(1)
    lab.night()
    return culprits


@pytest.mark.parametrize("seed", range(6))
def test_the_rules_hold_in_a_random_life(lab, seed):
    random_life(lab, seed, 16, Noise())
    assert_rules_kept(lab, rules.NEVER)


def test_a_quiet_life_sends_nothing(lab):
    quiet_life(lab, 0, 20, Noise())
    assert_rules_kept(lab)
    assert not lab.world.messages


def test_a_seed_gives_the_same_life_again(lab):
    transcripts = []
    for _ in range(2):
        settle(lab)
        night_with(lab, Effect("speed", lab.world.of("alpha"), -20))
        transcripts.append(lab.world.transcript)
    assert transcripts[0] == transcripts[1]
    assert lab.world.messages


def test_two_commits_of_one_night_each_answer_for_their_own_model(lab):
    world = settle(lab)
    culprits = night_with(
        lab, Effect("speed", world.of("alpha"), -20), Effect("speed", world.of("beta"), -20)
    )
    lab.quiet_nights(4)
    assert_rules_kept(lab)
    assert set(lab.oracle.named) == culprits


def test_a_merge_is_searched_on_a_series_whose_loss_a_larger_gain_hides(lab):
    world = settle(lab)
    world.next_day()
    culprit = world.merge(Effect("speed", world.of("alpha"), -15), 1, 2)
    world.push(Effect("speed", world.of(test="pp512"), 25))
    lab.night()
    assert_rules_kept(lab)
    assert set(lab.oracle.named) == {culprit.id}


def test_a_half_fixed_slowdown_stays_open_and_the_fix_is_not_blamed(lab):
    world = settle(lab)
    night_with(lab, slowdown := Effect("speed", world.of("alpha"), -30))
    world.next_day()
    world.fix(slowdown, 1 / 3)
    lab.night()
    lab.quiet_nights(5)
    assert_rules_kept(lab)


def test_a_second_slowdown_does_not_resolve_the_first(lab):
    world = settle(lab)
    culprits = {
        commit for _ in range(2) for commit in night_with(lab, Effect("speed", world.of("alpha"), -10))
    }
    lab.quiet_nights(4)
    assert_rules_kept(lab)
    assert set(lab.oracle.named) == culprits


def test_an_imported_regression_is_not_resolved_by_a_night_that_is_as_slow(lab):
    world, rows = lab.begin(1, STEADY), []
    for night in range(16):
        world.next_day()
        if night == 9:
            world.push(Effect("speed", world.of("alpha"), -75))
        rows += lab.rows_by_hand()
    lab.import_history(rows)
    lab.quiet_nights(3)
    assert_rules_kept(lab)
    assert [alert.state for alert in lab.alerts if alert.kind == "regression"] == ["open"]


def test_a_result_that_is_included_again_counts_again(lab):
    world = settle(lab)
    night_with(lab, Effect("speed", world.of("alpha"), -67))
    result_id = lab.alerts[0].series[0].bad_result_id
    lab.exclude(result_id, "looks odd")
    lab.quiet_nights(1)
    lab.exclude(result_id, None)
    lab.quiet_nights(5)
    assert_rules_kept(lab)


@pytest.mark.parametrize(("kind", "pct"), [("build", 100), ("load", 100), ("crash", 100), ("crash", 80)])
def test_a_commit_that_breaks_something_is_named_and_its_revert_resolves_it(lab, kind, pct):
    world = settle(lab)
    series = {"build": world.of(), "load": world.of("alpha"), "crash": world.of("alpha", test="tg128")}[kind]
    culprits = night_with(lab, failure := Effect(kind, series, pct))
    lab.quiet_nights(8)
    world.next_day()
    world.revert(failure)
    lab.night()
    lab.quiet_nights(7)
    assert_rules_kept(lab)
    assert set(lab.oracle.named) == culprits


@pytest.mark.parametrize(
    ("kind", "pct", "how"),
    [("build", 100, "fix"), ("crash", 80, "fix"), ("crash", 100, "in place"), ("load", 100, "accepted")],
)
def test_a_failure_that_takes_anothers_place_between_two_nights_is_laid_to_its_own_commit(
    lab, kind, pct, how
):
    world = settle(lab)
    series = {"build": world.of(), "load": world.of("alpha"), "crash": world.of("alpha", test="tg128")}[kind]
    (first,) = night_with(lab, failure := Effect(kind, series, pct))
    if how == "accepted":
        lab.triage(lab.alerts[0], "accept")
    lab.quiet_nights(2)
    world.push_harmless(4)
    world.revert(failure) if how == "accepted" else world.fix(failure, in_place=how == "in place")
    (second,) = night_with(lab, Effect(kind, series, pct))
    lab.quiet_nights(4)
    assert_rules_kept(lab)
    ended = {
        rules.culprit_of(a): {bool(view.resolved_date) for view in a.series} for a in lab.alerts if a.series
    }
    assert ended == {first: {True}, second: {False}}
    assert set(lab.oracle.named) == {first, second}


def test_a_failure_that_stands_costs_one_more_build_a_night(lab):
    world = settle(lab)
    night_with(lab, Effect("load", world.of("alpha")))
    before = len(world.built)
    lab.quiet_nights(4)
    assert len(world.built) - before == 2 * 4


def test_a_loss_does_not_hide_behind_the_revert_of_an_accepted_one(lab):
    world = settle(lab)
    night_with(lab, large := Effect("speed", world.of("alpha"), -30))
    lab.triage(lab.alerts[0], "accept")
    world.revert(large)
    assert night_with(lab, Effect("speed", world.of("alpha"), -10)) <= set(lab.oracle.named)


def test_one_failed_fetch_is_no_failure_of_the_code(lab):
    world = settle(lab)
    for world.fetch_works in (False, True):
        lab.quiet_nights(1)
    assert_rules_kept(lab)


def test_what_is_still_open_is_told_when_a_dead_route_comes_back(lab):
    world = settle(lab)
    world.route_is_up = False
    night_with(lab, Effect("speed", world.of("alpha"), -20))
    lab.quiet_nights(8)
    world.route_is_up = True
    lab.quiet_nights(4)
    assert_rules_kept(lab)


def test_an_accepted_slowdown_does_not_read_as_recovered(lab):
    world = settle(lab)
    night_with(lab, Effect("speed", world.of("alpha"), -20))
    lab.triage(lab.alerts[0], "accept")
    lab.quiet_nights(3)
    assert_rules_kept(lab)


def test_the_oracle_objects_to_each_kind_of_untruth(lab):
    world = settle(lab)
    night_with(lab, Effect("speed", world.of("alpha"), -20))
    (true,) = lab.alerts
    assert_rules_kept(lab)
    innocent = true.series[0].model_copy(update={"model": "beta"})
    untruths = [
        (rules.WRONG_COMMIT, {"series": (*true.series, innocent)}),
        (rules.RESOLVED_WHILE_BAD, {"state": "resolved"}),
        (rules.FALSE_ALERT, {"series": (innocent,), "bisection": None}),
        (rules.WRONG_CAUSE, {"cause": "driver", "bisection": None}),
    ]
    for rule, fields in untruths:
        lab.oracle.breaches.clear()
        lab.oracle.check([true.model_copy(update=fields)])
        assert rule in broken(lab)
    world.measured.clear()
    lab.oracle.check([true])
    assert rules.WRONG_COMMIT in broken(lab)


def test_slow_models_leave_a_quick_one_the_time_to_name_the_commit(lab):
    world = lab.begin(
        1, Setup({"alpha": 10, "beta": 600, "gamma": 600}, window_hours=1.5, noise=STEADY.noise)
    )
    lab.quiet_nights(6)
    slow_ones = world.of("beta", "gamma")
    night_with(lab, Effect("speed", slow_ones, -40))
    culprits = night_with(lab, Effect("speed", world.of("alpha"), -10))
    lab.quiet_nights(3)
    assert culprits <= set(lab.oracle.named)


def test_accepting_a_loss_with_no_culprit_yet_does_not_silence_another_model(lab):
    world = lab.begin(
        1, Setup({"alpha": 10, "beta": 600, "gamma": 600}, window_hours=1.5, noise=STEADY.noise)
    )
    lab.quiet_nights(6)
    night_with(lab, Effect("speed", world.of("beta"), -40), Effect("speed", world.of("gamma"), -20))
    while not lab.alerts:
        lab.quiet_nights(1)
    lab.triage(lab.alerts[0], "accept")
    lab.quiet_nights(4)
    assert all(any(model in message.body for message in world.messages) for model in ("beta", "gamma"))


def test_muting_one_commit_does_not_stop_the_search_for_the_next(lab):
    world = settle(lab)
    world.next_day()
    world.push(Effect("speed", world.of("beta"), -10))
    lab.night()
    lab.triage(lab.alerts[0], "mute")
    culprits = night_with(lab, Effect("speed", world.of("alpha"), -10))
    assert culprits <= set(lab.oracle.named)


def test_later_drivers_that_slow_an_old_build_do_not_overrule_its_own_nights_pairs(lab):
    random_life(lab, 8053, 16, Noise())
    assert_rules_kept(lab)


def test_what_is_left_of_a_loss_does_not_hide_in_the_error_of_an_accepted_one(lab):
    random_life(lab, 8132, 16, Noise())
    assert_rules_kept(lab, rules.NEVER)


def test_a_range_that_waits_under_a_suspect_and_comes_back_is_not_told_again(lab):
    random_life(lab, 14157, 16, Noise())
    titles = [message.title for message in lab.world.messages if "llama.cpp " in message.title]
    assert titles and len(set(titles)) == len(titles)


def test_an_edited_preset_keeps_the_old_ones_control_until_a_night_has_had_time_for_it(lab):
    random_life(lab, 8139, 16, Noise())
    assert_rules_kept(lab, rules.NEVER)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(9150, id="a suspect is only a part of what builds around a crash prove"),
        pytest.param(9143, id="a driver that slows a range's old end has not fixed it"),
        pytest.param(11383, id="a loss that waits under another series' commit stays"),
        pytest.param(10290, id="a range with two suspects"),
        pytest.param(10036, id="a driver slows an old control that had to stay"),
        pytest.param(13293, id="a later driver shows less of a commit's loss than its own night did"),
        pytest.param(12201, id="two pairs that disagree hide a step until the control moves on"),
        pytest.param(13103, id="one outlier makes a young series look noisy"),
        pytest.param(14017, id="two pairs of a huge loss"),
        pytest.param(21310, id="a new kernel slows half of all processes, and at first only the new build's"),
        pytest.param(21843, id="such a kernel spares the old build on most of its runs"),
        pytest.param(21810, id="a loss comes on a night that crashed, whose build becomes the control"),
        pytest.param(13131, id="a culprit is only a part of what was told"),
        pytest.param(12159, id="a gain hides a loss that there was no time to check"),
        pytest.param(18069, id="a commit that costs only on a later driver did not cost on its own night"),
        pytest.param(18203, id="the revert of a loss that hid behind a gain makes up for no other"),
        pytest.param(12290, id="a night without a pair is not a good one"),
        pytest.param(14064, id="nor is one that has a part of the loss"),
    ],
)
def test_what_few_pairs_leave_open_is_not_guessed(lab, seed):
    random_life(lab, seed, 16, Noise())
    assert_rules_kept(lab, (*rules.NEVER, rules.FALSE_ALERT))


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(13205, id="the control moves on to the first slow build"),
        pytest.param(14075, id="it comes after a large one, at the end of a night's commits"),
        pytest.param(12032, id="two builds are slow for no reason, and later ones for a commit"),
        pytest.param(12229, id="the same on the very next night"),
        pytest.param(14123, id="the rest of a range gains for no reason"),
        pytest.param(15004, id="a large loss's own build is fast for no reason"),
        pytest.param(15272, id="the control is"),
        pytest.param(15200, id="a commit that costs another series ten times as much"),
        pytest.param(15286, id="the build next to another series' culprit"),
        pytest.param(17085, id="a second, small step"),
        pytest.param(17228, id="a revert clears another series' culprit"),
        pytest.param(13190, id="a neighbour's night is no part of one"),
        pytest.param(19493, id="a loss that is explained does not vouch for a slow last build"),
        pytest.param(19393, id="nor does a gain"),
        pytest.param(19312, id="last night's small gain hides it, beside a large loss"),
        pytest.param(19386, id="it lies between the control and a large loss"),
    ],
)
def test_a_small_step_is_judged_by_the_builds_around_it(lab, seed):
    random_life(lab, seed, 16, Noise())
    assert_rules_kept(lab, (*rules.NEVER, rules.FALSE_ALERT, rules.FALSE_IMPROVEMENT))


def test_a_small_culprit_whose_revert_gives_nothing_back_is_not_named(lab):
    random_life(lab, 17032, 16, Noise())
    assert_rules_kept(lab, [rules.WRONG_COMMIT])


@pytest.mark.parametrize("pct", [100, 80])
def test_a_new_series_that_fails_from_its_first_night_joins_the_commit_that_fails_others(lab, pct):
    world = settle(lab)
    crash = Effect("crash", world.of("alpha", test="pp512"), pct)
    (culprit,) = night_with(lab, crash)
    lab.quiet_nights(2)
    lab.edit_the_preset()
    lab.quiet_nights(2)
    assert all(culprit[:12] in message.title for message in world.messages[1:])
    assert "and 1 more" in world.messages[-1].title
    world.fix(crash)
    lab.quiet_nights(3)
    assert_rules_kept(lab)


def test_three_crashes_by_chance_are_not_told_once_pairs_have_cleared_their_build(lab):
    random_life(lab, 22128, 16, Noise())
    assert_rules_kept(lab, (*rules.NEVER, rules.FALSE_ALERT))


def test_a_harmless_driver_is_not_blamed_for_crashes_that_spared_the_builds_first_runs(lab):
    random_life(lab, 22230, 3, Noise())
    assert_rules_kept(lab)
    assert "commit 96e9a1739113" in lab.world.messages[-1].title


def test_a_slow_mode_is_not_laid_to_a_commit_of_its_nights(lab):
    random_life(lab, 21853, 16, Noise())
    assert_rules_kept(lab, rules.NEVER)


def test_a_commit_that_crashes_most_runs_is_named_though_its_first_runs_were_lucky(lab):
    random_life(lab, 14155, 16, Noise())
    assert_rules_kept(lab)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(14302, id="a driver slows the control, after nights away"),
        pytest.param(14345, id="one build is lucky, beside a loss"),
    ],
)
def test_no_gain_is_told_that_nobody_would_feel(lab, seed):
    random_life(lab, seed, 16, Noise())
    assert_rules_kept(lab, (*rules.NEVER, rules.FALSE_IMPROVEMENT))


def test_a_driver_that_slows_only_old_builds_is_not_told_for_a_low_night(lab):
    random_life(lab, 19696, 16, Noise())
    assert_rules_kept(lab)


@pytest.mark.parametrize("seed", [19328, 20084])
def test_a_slow_driver_is_told_after_several_others_within_days(lab, seed):
    random_life(lab, seed, 16, Noise())
    assert_rules_kept(lab)


def test_a_slow_driver_under_a_slower_one_is_named_too(lab):
    random_life(lab, 19111, 16, Noise())
    assert_rules_kept(lab, [rule for rule in rules.RULES if rule != rules.TOLD_LATE])
    assert any(message.title.endswith("driver 501.1 -> 503.1") for message in lab.world.messages)


def test_a_neighbour_on_an_upgrades_first_night_neither_hides_its_loss_nor_adds_to_it(lab):
    random_life(lab, 19892, 16, Noise())
    assert_rules_kept(lab)
    titles = [message.title for message in lab.world.messages if "(main, beta)" in message.title]
    sizes = [float(re.search(r"-([0-9.]+)%", title)[1]) for title in titles if "pp512" in title]
    assert sizes[-1] == pytest.approx(15, abs=3)


def test_a_loss_that_was_supposed_and_ended_within_one_night_is_in_no_message(lab):
    random_life(lab, 20367, 16, Noise())
    assert_rules_kept(lab, rules.NEVER)
    title = next(message.title for message in lab.world.messages if "Resolved" in message.title)
    assert "(main, beta) and 1 more" in title


def test_a_lucky_revert_does_not_end_a_small_loss_with_a_gain_that_ended_another(lab):
    random_life(lab, 19987, 16, Noise())
    assert_rules_kept(lab, rules.NEVER)

from datetime import UTC, datetime, time, timedelta

import pytest
from sqlalchemy import select

from gpubench_ops.alerts import triage
from gpubench_ops.alerts.culprits import offer_culprits
from gpubench_ops.config.alert_settings import AlertSettings, Budget
from gpubench_ops.errors import InputError
from gpubench_ops.records import LOAD_S, PEAK_VRAM_MIB, Purpose, Status, utc_now
from gpubench_ops.suites.server.metrics import CACHE_REUSE_PCT
from gpubench_ops.warehouse.loading import load_plan
from gpubench_ops.warehouse.tables.alerts import AlertMember, Watch
from gpubench_ops.warehouse.tables.results import Series
from tests import made
from tests.alerts.histories import add, checked, noisy, switching

IMPORTED = Purpose.IMPORTED
VRAM = PEAK_VRAM_MIB.at("warm")


def at_noon(number):
    return datetime.combine(made.night(number), time(12), UTC)


def test_noise_and_one_bad_night_raise_nothing(warehouse):
    for number, value in enumerate([*noisy(100, 15), 85, *noisy(100, 8, seed=1)]):
        add(warehouse, [value], start=number, fingerprint=lambda n: {"build": f"b{n}"})
        listing = checked(warehouse)
        assert listing.alerts == ()
        assert bool(listing.suspected) or number != 15


def test_a_refresh_that_cuts_prefill_alone_is_told_at_once(warehouse):
    """Field case 1."""
    refreshed = switching(5, build=("8010", "8070"), image=("sha256:aaa", "sha256:bbb"))
    add(warehouse, [251, 249, 250, 252, 248, 75], fingerprint=refreshed)
    add(warehouse, [27] * 6, point=made.TG128, fingerprint=refreshed)
    (alert,) = checked(warehouse).alerts
    assert (alert.kind, alert.provisional, alert.cause) == ("regression", True, "environment")
    assert alert.changed == {"build": ("8010", "8070"), "image": ("sha256:aaa", "sha256:bbb")}
    assert [(series.test, round(series.change_pct)) for series in alert.series] == [("pp512", -70)]

    add(warehouse, [76, 75], start=6, fingerprint=refreshed)
    (confirmed,) = checked(warehouse, states=None).alerts
    assert (confirmed.id, confirmed.provisional, confirmed.state) == (alert.id, False, "open")


@pytest.mark.parametrize(("second", "driver", "alerts"), [(40, "2", 1), (40, "1", 0), (60, "2", 0)])
def test_one_point_needs_half_the_speed_and_a_change(warehouse, second, driver, alerts):
    add(warehouse, [100, second], fingerprint=switching(1, driver=("1", driver)))
    assert len(checked(warehouse).alerts) == alerts


def test_a_large_drop_at_the_second_point_is_found_later_too(warehouse):
    add(warehouse, [250, 75, 76, 75], fingerprint=switching(1, driver=("1", "2")))
    assert [alert.series[0].first_bad_date for alert in checked(warehouse).alerts] == [made.night(1)]


def test_only_the_environment_that_dropped_is_named_and_it_stays_open(warehouse):
    """Field case 2."""
    builds = switching(8, build=("7670", "7938"))
    add(warehouse, noisy(1260, 8) + noisy(340, 3), environment="amdvlk", purpose=IMPORTED, fingerprint=builds)
    add(warehouse, noisy(1126, 11), environment="radv", purpose=IMPORTED, fingerprint=builds)
    (alert,) = checked(warehouse).alerts
    assert ([series.environment for series in alert.series], alert.unmoved) == (["amdvlk"], ())
    assert "the same builds did no such thing in radv" in alert.series[0].evidence
    assert alert.series[0].first_bad_date == made.night(8)
    assert "history alone" in alert.series[0].evidence

    add(warehouse, noisy(340, 200), start=11, environment="amdvlk", purpose=IMPORTED, fingerprint=builds)
    assert [(a.id, a.state, len(a.series)) for a in checked(warehouse).alerts] == [(alert.id, "open", 1)]


def test_one_driver_gives_one_alert_also_for_a_weekly_series(warehouse):
    upgrade = switching(30, driver=("570", "580"))
    for seed, environment in enumerate(["cuda", "vulkan"]):
        add(
            warehouse, noisy(100, 30, seed) + noisy(90, 4, seed), environment=environment, fingerprint=upgrade
        )
        add(
            warehouse,
            noisy(2, 30, seed) + noisy(3, 4, seed),
            environment=environment,
            fingerprint=upgrade,
            point=LOAD_S.at("cold"),
        )
    checked(warehouse)
    for week, value in enumerate([50, 50.1, 49.9, 50, 50.1, 40, 40.1]):
        add(warehouse, [value], start=7 * week, model="large", fingerprint=upgrade)
    (alert,) = checked(warehouse).alerts
    assert (alert.cause, alert.changed, len(alert.series)) == ("driver", {"driver": ("570", "580")}, 5)
    assert all(series.low_pct < series.change_pct < series.high_pct for series in alert.series)


def test_two_causes_give_two_alerts(warehouse):
    add(warehouse, noisy(100, 20) + noisy(90, 9), fingerprint=switching(20, kernel=("6.1", "6.2")))
    add(
        warehouse,
        noisy(100, 25) + noisy(90, 4),
        model="other",
        fingerprint=switching(25, model_hash=("a", "b")),
    )
    assert [alert.cause for alert in checked(warehouse).alerts] == ["host", "environment"]


@pytest.mark.parametrize(("purpose", "cause"), [(Purpose.IMPORTED, "driver"), (Purpose.NIGHTLY, "unknown")])
def test_a_driver_outweighs_a_nightly_build_only_where_no_pairs_can_tell(warehouse, purpose, cause):
    add(
        warehouse,
        noisy(100, 20) + noisy(90, 6),
        fingerprint=lambda n: {"build": f"b{n}", "driver": f"{n >= 20}"},
        purpose=purpose,
    )
    (alert,) = checked(warehouse).alerts
    assert alert.cause == cause
    assert "build changed too" in alert.series[0].evidence


def test_two_rare_changes_at_once_wait_for_pairs_and_are_not_guessed_between(warehouse):
    both = switching(20, build=("a", "b"), driver=("1", "2"))
    add(warehouse, noisy(100, 20) + noisy(90, 4), fingerprint=both)
    assert [suspect.evidence for suspect in checked(warehouse).suspected] == ["waits to be measured again"]
    add(warehouse, noisy(90, 2), start=24, fingerprint=both)
    assert [alert.cause for alert in checked(warehouse).alerts] == ["unknown"]


def test_with_nothing_changed_later_nights_must_agree(warehouse):
    add(warehouse, noisy(100, 20) + noisy(90, 2))
    listing = checked(warehouse)
    assert (listing.alerts, [suspect.evidence for suspect in listing.suspected]) == (
        (),
        ["waits for later nights"],
    )
    add(warehouse, [90], start=22)
    assert [(alert.cause, alert.changed) for alert in checked(warehouse).alerts] == [("unknown", {})]


def test_recovery_resolves_and_a_relapse_is_new(warehouse):
    add(warehouse, noisy(100, 20) + noisy(90, 4))
    assert len(checked(warehouse).alerts) == 1
    add(warehouse, noisy(100, 5, seed=1), start=24)
    assert [alert.state for alert in checked(warehouse, states=None).alerts] == ["resolved"]
    add(warehouse, noisy(90, 4, seed=1), start=29)
    assert [alert.state for alert in checked(warehouse, states=None).alerts] == ["resolved", "open"]


def test_slow_creep_is_caught(warehouse):
    add(warehouse, [value * (1 - 0.0008 * max(0, n - 40)) for n, value in enumerate(noisy(100, 120))])
    assert [alert.kind for alert in checked(warehouse).alerts] == ["regression"]


def test_an_improvement_is_no_regression_and_losing_it_is_one(warehouse):
    add(warehouse, noisy(100, 20) + noisy(120, 6))
    listing = checked(warehouse)
    assert ([alert.kind for alert in listing.alerts], listing.has_open("regression")) == (
        ["improvement"],
        False,
    )
    add(warehouse, noisy(100, 4, seed=1), start=26)
    assert [alert.kind for alert in checked(warehouse).alerts] == ["regression"]


def test_the_smallest_change_that_matters_is_configurable(warehouse):
    add(warehouse, noisy(100, 20) + noisy(95, 9))
    assert checked(warehouse, AlertSettings(min_change_pct={"tokens_per_s": 8})).alerts == ()


def test_a_series_that_ended_long_ago_is_stale(warehouse):
    add(warehouse, noisy(100, 20) + noisy(50, 5), purpose=IMPORTED)
    add(warehouse, noisy(100, 5), start=200, model="newer", purpose=IMPORTED)
    assert [alert.state for alert in checked(warehouse, states=None).alerts] == ["stale"]


def test_accepting_makes_the_new_level_the_baseline(warehouse):
    add(warehouse, noisy(100, 20) + noisy(90, 5))
    (alert,) = checked(warehouse).alerts
    with warehouse.writing() as session:
        triage.accept(session, alert.id, "the price of a fix")
    add(warehouse, noisy(90, 10, seed=1), start=25)
    assert checked(warehouse).alerts == ()
    add(warehouse, noisy(81, 4), start=35)
    (further,) = checked(warehouse).alerts
    assert further.series[0].change_pct == pytest.approx(-10, abs=1)
    with warehouse.writing() as session, pytest.raises(InputError, match="already accepted"):
        triage.acknowledge(session, alert.id)


def test_a_mute_ends_on_its_date(warehouse):
    add(warehouse, noisy(100, 20) + noisy(90, 5))
    (alert,) = checked(warehouse).alerts
    with warehouse.writing() as session:
        triage.mute(session, alert.id, utc_now().date() + timedelta(days=3))
    assert not checked(warehouse).has_open("regression")
    assert checked(warehouse, now=utc_now() + timedelta(days=3)).has_open("regression")


def test_excluding_the_bad_result_ends_its_alert(warehouse):
    *_, bad = add(warehouse, [100, 101, 30], fingerprint=switching(2, driver=("1", "2")))
    assert len(checked(warehouse).alerts) == 1
    with warehouse.writing() as session:
        triage.exclude(session, bad.id[:8], "a game was running")
    assert checked(warehouse).alerts == ()


def test_a_fall_back_to_the_cpu_is_one_failure_until_it_runs_again(warehouse):
    refreshed = switching(3, image=("sha256:aaa", "sha256:bbb"))
    for model in ("a", "b"):
        add(warehouse, [100, 100, 100, Status.CPU_FALLBACK], model=model, fingerprint=refreshed)
    (alert,) = checked(warehouse).alerts
    assert (alert.kind, alert.cause, len(alert.series)) == ("failure", "environment", 2)
    add(warehouse, [100], start=4, model="a")
    assert len(checked(warehouse).alerts) == 1
    add(warehouse, [100], start=4, model="b")
    assert checked(warehouse).alerts == ()


def test_a_hang_must_repeat_and_a_case_that_never_ran_is_no_alert(warehouse):
    add(warehouse, [Status.OUT_OF_MEMORY] * 5, model="too large")
    add(warehouse, [100, 100, Status.DEVICE_LOST, 100, Status.DEVICE_LOST])
    assert checked(warehouse).alerts == ()
    add(warehouse, [Status.DEVICE_LOST] * 2, start=5)
    assert [series.model for alert in checked(warehouse).alerts for series in alert.series] == ["qwen"]


def test_three_quarantines_running_are_missing(warehouse):
    for number, value in enumerate([100, -1, -1, -1]):
        made.store(warehouse, [made.result(made.job(number), [value])], gated=True)
        assert [alert.kind for alert in checked(warehouse).alerts] == ["missing"] * (number == 3)


def test_planned_results_that_do_not_arrive_and_a_silent_host(warehouse):
    def plan(number, deferred=False):
        job = made.job(number)
        with warehouse.writing() as session:
            load_plan(session, [job], {job.id: "no time"} if deferred else {})
        return job

    for number in range(4):
        plan(number, deferred=number == 1)
    assert checked(warehouse, now=at_noon(3)).alerts == ()  # night 3 may still be running
    job = plan(4)
    (alert,) = checked(warehouse, now=at_noon(4)).alerts
    assert (alert.kind, alert.series[0].first_bad_date) == ("missing", made.night(0))
    made.store(warehouse, [made.result(job, [100])])
    assert checked(warehouse, now=at_noon(5)).alerts == ()
    (silent,) = checked(warehouse, now=at_noon(8)).alerts
    assert "no night has run since" in silent.series[0].evidence


def test_a_stopped_host_is_one_critical_alert(warehouse):
    for number in range(2):
        made.store(
            warehouse,
            [made.result(made.job(number, task="host", suite="", points=()), [], status=Status.DEVICE_LOST)],
        )
        assert [alert.severity for alert in checked(warehouse, now=at_noon(number)).alerts] == ["critical"]
    made.store(warehouse, [made.result(made.job(2, task="host", suite="", points=()), [])])
    assert checked(warehouse, now=at_noon(2)).alerts == ()


def test_a_configured_budget(warehouse):
    settings = AlertSettings(budgets=[Budget(metric="peak_vram_mib", at_most=1000, models=["qwen"])])
    add(warehouse, [999, 999, 1001], point=VRAM)
    add(warehouse, [2000] * 3, point=VRAM, model="other")
    (alert,) = checked(warehouse, settings).alerts
    assert (alert.kind, [series.model for series in alert.series]) == ("budget", ["qwen"])
    add(warehouse, [999], start=3, point=VRAM)
    assert checked(warehouse, settings).alerts == ()


@pytest.mark.parametrize(
    ("marks", "alerts"),
    [([["over_budget"]] * 2, 0), ([[], ["over_budget"]], 1), ([["over_budget", "budget_configured"]], 1)],
)
def test_a_default_budget_alerts_only_if_it_was_once_met(warehouse, marks, alerts):
    for number, own in enumerate(marks):
        measured = [VRAM.measured([[900]], marks=own)]
        made.store(warehouse, [made.result(made.job(number, points=(VRAM,)), [900], measurements=measured)])
    assert len(checked(warehouse).alerts) == alerts


def test_one_profile_a_side_names_no_kernel(warehouse):
    for number, (speed, kernel) in enumerate([(100, 200)] * 3 + [(40, 900)]):
        facts = {"kernels_us": {"GATED_DELTA_NET": kernel, "ADD": 50}}
        fingerprint = {"driver": str(kernel)}
        made.store(warehouse, [made.result(made.job(number), [speed], facts=facts, fingerprint=fingerprint)])
    assert checked(warehouse).alerts[0].kernels == ()


def test_history_alone_shows_no_environment_to_be_unmoved(warehouse):
    add(warehouse, noisy(1000, 20) + noisy(400, 5), environment="amdvlk")
    add(warehouse, noisy(1000, 25), environment="steady")
    (alert,) = checked(warehouse).alerts
    assert alert.unmoved == ()
    as_json = alert.model_dump(mode="json")
    assert (as_json["held"], as_json["held_settings"]) == ([], [])
    assert as_json["series"][0]["partly_mended"] is None


def test_what_repeats_exactly_is_told_on_its_night_once_re_runs_agree(warehouse):
    reuse = CACHE_REUSE_PCT.at("second-turn")
    add(warehouse, [94, 94, 94, 0], point=reuse, fingerprint=lambda n: {"build": "a"})
    assert checked(warehouse).alerts == ()
    for _ in range(3):
        add(
            warehouse,
            [0],
            start=3,
            point=reuse,
            purpose=Purpose.CONFIRMATION,
            fingerprint=lambda n: {"build": "a"},
        )
    (alert,) = checked(warehouse).alerts
    assert (alert.series[0].change_pct, alert.provisional, alert.changed) == (-100, False, {})


def test_a_failure_after_a_good_run_of_the_same_date_links_the_failed_one(warehouse):
    good, bad = (
        made.result(made.job(), [one], minute=at) for at, one in enumerate([100, Status.CPU_FALLBACK])
    )
    made.store(warehouse, [good, bad])
    (series,) = checked(warehouse).alerts[0].series
    assert (series.good_result_id, series.bad_result_id) == (good.id, bad.id)
    assert series.evidence == bad.measurements[0].reason


def test_a_new_culprit_is_offered_to_the_live_series_of_its_environment_alone(warehouse):
    add(warehouse, noisy(100, 12) + noisy(80, 5))
    add(warehouse, noisy(100, 17), model="beside")
    add(warehouse, noisy(100, 17), model="imported", purpose=Purpose.IMPORTED)
    add(warehouse, noisy(100, 17), model="elsewhere", environment="rocm")
    checked(warehouse)
    with warehouse.writing() as session:
        member = session.scalars(select(AlertMember)).one()
        member.verified, member.alert.culprit = True, "abc"
        offer_culprits(session, frozenset({("regression", "abc")}))
        assert set(session.scalars(select(Series.model).join(Watch).where(Watch.dirty))) == {"qwen", "beside"}


def test_an_alert_leads_with_the_largest_loss_that_is_sure_and_not_with_its_noisiest_series(warehouse):
    upgraded = switching(12, driver=("1", "2"))
    add(warehouse, [100, 100.2] * 6 + [70, 70.2] * 3, fingerprint=upgraded)
    add(warehouse, [96, 104, 100] * 4 + [64, 70, 67] * 2, point=made.TG128, fingerprint=upgraded)
    (alert,) = checked(warehouse).alerts
    assert [(one.test, round(one.change_pct)) for one in alert.series] == [("pp512", -30), ("tg128", -33)]

import random
from datetime import timedelta

import pytest

from gpubench_ops.alerts import triage, wording
from gpubench_ops.analysis.lagging import HostHistory, HostStanding
from gpubench_ops.config.alert_settings import AlertSettings, Route
from gpubench_ops.experiments.investigation import tell
from gpubench_ops.records import LOAD_S, TOKENS_PER_S, Environment, Gpu, Purpose, utc_now
from gpubench_ops.records.history import Night
from tests import made
from tests.alerts.histories import add, checked, noisy

LIKE = {"gpu_name": "NVIDIA L4", "build": "b7000", "model_hash": "aa", "power_limit_w": "72", "driver": "580"}
on_sqlite = pytest.mark.parametrize("warehouse", ["sqlite"], indirect=True)


def run(warehouse, host, level, count, start=0, *, fields=None, **job):
    values = noisy(level, count, seed=f"{host} {start}")
    return add(warehouse, values, start=start, host=host, fingerprint=lambda _: LIKE | (fields or {}), **job)


def fleet(warehouse, levels, count, start=0, *, fields=None, **job):
    """The last host has these fields."""
    for number, level in enumerate(levels, 1):
        run(
            warehouse,
            f"n{number}",
            level,
            count,
            start,
            fields=fields if number == len(levels) else None,
            **job,
        )


def alerts(warehouse, kind="lagging"):
    return [alert for alert in checked(warehouse, states=None).alerts if alert.kind == kind]


def told(warehouse, webhook):
    checked(warehouse)
    before = len(webhook.received)
    tell(warehouse, AlertSettings(routes={"hook": Route(url=f"json://{webhook.address}/hook")}))
    return webhook.received[before:]


def test_one_slow_host_of_four_is_told_once_with_what_sets_it_apart_and_so_is_its_end(warehouse, webhook):
    capped = {"power_limit_w": "50", "kernel": "6.17"}
    for point in (made.PP512, made.TG128):
        for host, kernel in (("n1", "6.17"), ("n2", "6.18"), ("n3", "6.18")):
            run(warehouse, host, 100, 20, point=point, fields={"kernel": kernel})
        run(warehouse, "n4", 85, 20, point=point, fields=capped)
    (message,) = told(warehouse, webhook)
    assert "Lagging: n4" in message["title"] and "power_limit_w 50 against 72" in message["title"]
    assert "3 of 3 like hosts (n1, n2, n3) on the last 20 nights" in message["message"]
    (alert,) = alerts(warehouse)
    assert (alert.cause, alert.changed) == ("host", {"power_limit_w": ("72", "50")})
    assert [(one.host, one.first_bad_date) for one in alert.series] == [("n4", made.night(0))] * 2
    assert all(one.low_pct < -15 < one.high_pct < -13 for one in alert.series)
    assert alert.reproduce == "gpubench compare host=n1 host=n4 --env radv --model qwen"
    assert told(warehouse, webhook) == []

    for point in (made.PP512, made.TG128):
        fleet(warehouse, [100] * 4, 3, 20, point=point)
    (message,) = told(warehouse, webhook)
    assert "Resolved: Lagging" in message["title"] and "power_limit_w 50 -> 72" in message["message"]
    (alert,) = alerts(warehouse)
    assert (alert.resolution, alert.series[0].resolved_date) == ("recovered", made.night(20))


@on_sqlite
@pytest.mark.parametrize(
    ("levels", "nights", "slow"),
    [
        ([100, 85], 3, ["n2"]),
        ([100, 85], 2, []),
        ([100, 92], 12, []),
        ([100, 100, 92], 12, ["n3"]),
        ([100, 100, 96], 12, []),
        ([100, 100, 120], 12, []),
        ([100, 100, 85, 85], 12, ["n3", "n4"]),
    ],
)
def test_a_host_must_be_well_behind_most_others(warehouse, levels, nights, slow):
    fleet(warehouse, levels, nights)
    found = alerts(warehouse)
    assert sorted(alert.series[0].host for alert in found) == slow
    assert all("nothing recorded sets it apart" in wording.title(alert) for alert in found)


@on_sqlite
@pytest.mark.parametrize(
    "other",
    [
        *({"fields": {name: "other"}} for name in ("gpu_name", "build", "model_hash", "build_options")),
        {"fields": {"llama_settings": "LLAMA_ARG_FLASH_ATTN=0"}},
        {"point": TOKENS_PER_S.at("pp512", n_ubatch=512, flash_attn=0)},
        {"environment": "amdvlk"},
        {"environment": Environment(name="radv", backend="cuda")},
        {"purpose": Purpose.IMPORTED},
        {"start": 40},
    ],
    ids=str,
)
def test_other_work_is_not_compared(warehouse, other):
    fleet(warehouse, [100, 100], 6)
    run(warehouse, "n3", 70, 6, **other)
    assert alerts(warehouse) == []


@on_sqlite
def test_disks_and_unknown_hardware_are_not_compared(warehouse):
    fleet(warehouse, [2, 2, 6], 6, point=LOAD_S.at("cold"))
    fleet(warehouse, [100, 100, 70], 6, gpu=Gpu(name="cpu"))
    assert alerts(warehouse) == []


@on_sqlite
def test_a_fast_host_that_finishes_its_night_first_makes_no_other_lag(warehouse):
    fleet(warehouse, [120, 100], 3)
    run(warehouse, "n3", 100, 2)
    assert alerts(warehouse) == []


@on_sqlite
def test_a_host_with_many_gpus_has_one_vote(warehouse):
    fleet(warehouse, [100, 100], 6)
    for number in range(4):
        run(warehouse, "big", 120, 6, gpu=Gpu(name=f"gpu{number}"))
    assert alerts(warehouse) == []


@on_sqlite
def test_hosts_are_paired_by_build_when_one_is_a_night_behind(warehouse):
    def speeds(host, behind, factor):
        values = [factor * 100 * 1.2 ** max(night - behind - 11, 0) for night in range(16)]
        add(warehouse, values, host=host, fingerprint=lambda night: LIKE | {"build": f"b{night - behind}"})

    speeds("n1", 0, 1)
    speeds("n2", 1, 1)
    assert alerts(warehouse) == []
    speeds("n3", 1, 0.8)
    (alert,) = alerts(warehouse)
    assert (alert.series[0].host, round(alert.series[0].change_pct)) == ("n3", -20)


@on_sqlite
def test_a_loss_that_a_regression_tells_is_not_told_again_even_when_accepted(warehouse):
    fleet(warehouse, [100] * 3, 15)
    for night in range(15, 21):
        fleet(warehouse, [100, 100, 85], 1, night, fields={"driver": "590"})
        assert alerts(warehouse) == []
    (regression,) = alerts(warehouse, "regression")
    with warehouse.writing() as session:
        triage.accept(session, regression.id)
    fleet(warehouse, [100, 100, 85], 12, 21, fields={"driver": "590"})
    assert alerts(warehouse) == []


@on_sqlite
def test_a_regression_of_every_host_hides_no_lag(warehouse):
    fleet(warehouse, [100, 100, 85], 15)
    for host, level in (("n1", 80), ("n2", 80), ("n3", 68)):
        run(warehouse, host, level, 8, 15, fields={"driver": "590"})
    (alert,) = alerts(warehouse)
    assert alerts(warehouse, "regression") and alert.series[0].change_pct == pytest.approx(-15, abs=1.5)


@on_sqlite
def test_it_has_not_recovered_when_the_others_slow_down(warehouse):
    fleet(warehouse, [100, 100, 85], 12)
    assert [alert.state for alert in alerts(warehouse)] == ["open"]
    fleet(warehouse, [85] * 3, 4, 12)
    assert [alert.state for alert in alerts(warehouse)] == ["withdrawn"]


@on_sqlite
def test_it_is_stale_without_the_others_and_opens_again_with_them(warehouse):
    fleet(warehouse, [100, 85], 5)
    assert [alert.state for alert in alerts(warehouse)] == ["open"]
    run(warehouse, "n2", 85, 50, 5)
    assert [alert.state for alert in alerts(warehouse)] == ["stale"]
    fleet(warehouse, [100, 85], 3, 55)
    assert [alert.state for alert in alerts(warehouse)] == ["open"]


@on_sqlite
def test_triage_holds_and_an_acceptance_covers_its_size(warehouse, webhook):
    fleet(warehouse, [100, 100, 85], 6)
    (alert,) = alerts(warehouse)
    assert len(told(warehouse, webhook)) == 1
    steps = [
        ("acknowledged", triage.acknowledge, ()),
        ("muted", triage.mute, (utc_now().date() + timedelta(days=3),)),
        ("accepted", triage.accept, ()),
        ("open", triage.reopen, ()),
        ("accepted", triage.accept, ()),
    ]
    for night, (state, step, arguments) in enumerate(steps, 6):
        with warehouse.writing() as session:
            step(session, alert.id, *arguments)
        fleet(warehouse, [100, 100, 85], 1, night)
        assert told(warehouse, webhook) == []
        assert [one.state for one in alerts(warehouse)] == [state]
    fleet(warehouse, [120, 120, 85], 4, 11)
    (message,) = told(warehouse, webhook)
    assert "Beyond what was accepted: Lagging" in message["title"]
    assert alerts(warehouse)[0].series[0].change_pct == pytest.approx(-29.2, abs=1)


@on_sqlite
def test_excluding_its_nights_withdraws_it(warehouse):
    fleet(warehouse, [100, 100], 6)
    run(warehouse, "n3", 100, 3)
    slow = run(warehouse, "n3", 80, 3, 3)
    assert [alert.state for alert in checked(warehouse).alerts] == ["open"]
    with warehouse.writing() as session:
        for result in slow:
            triage.exclude(session, result.id)
    assert [alert.state for alert in checked(warehouse, states=None).alerts] == ["withdrawn"]


def nights_until_told(rng, levels, noise, nights):
    """Returns the first night on which each lagging host is found. One night in 30 is an outlier."""
    histories, found = [[] for _ in levels], {}
    for number in range(nights):
        for history, level in zip(histories, levels, strict=True):
            value = level * rng.lognormvariate(0, noise) * (0.7 if rng.random() < 1 / 30 else 1)
            night = Night(made.night(number), value, "ok", None, None, [], "", "", "nightly")
            history.append((night, "like"))
        hosts = [HostHistory(str(at), TOKENS_PER_S, own[-30:]) for at, own in enumerate(histories)]
        for at, host in enumerate(hosts):
            if at not in found and HostStanding(host, hosts, made.night(number)).lag():
                found[at] = number + 1
    return found


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.06])
def test_noise_and_outliers_make_no_host_lag(noise):
    rng = random.Random(noise)
    assert [nights_until_told(rng, [100] * hosts, noise, 40) for hosts in (2, 3, 4) * 4] == [{}] * 12


def test_a_slow_host_is_found_through_noise():
    rng = random.Random(0)
    found = [nights_until_told(rng, [100, 100, 100, 85], 0.03, 20) for _ in range(8)]
    assert [list(one) for one in found] == [[3]] * 8

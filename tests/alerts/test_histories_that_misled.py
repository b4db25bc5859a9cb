"""Stored histories in which an alert could vanish, point to the wrong night, or blame the code without proof."""

from datetime import date, timedelta
from functools import partial

import pytest

from gpubench_ops.alerts import triage
from gpubench_ops.alerts.view import triage_of_result
from gpubench_ops.cli.main import main
from gpubench_ops.records import Purpose, Status, utc_now
from gpubench_ops.warehouse import open_warehouse
from tests import made
from tests.alerts.histories import add, checked, noisy, switching

UPGRADE = switching(20, driver=("570", "580"))


def states(warehouse):
    return [alert.state for alert in checked(warehouse, states=None).alerts if alert.kind == "regression"]


def regress(warehouse, **job):
    return add(warehouse, noisy(100, 20) + noisy(70, 5), fingerprint=UPGRADE, **job)


def test_published_regressions_go_stale_and_open_again_when_measured_as_bad(shared_data, tmp_path):
    table = shared_data / "strix-halo/timeseries.csv"
    main(["import", str(table)])
    warehouse = open_warehouse()
    before = [alert for alert in checked(warehouse).alerts if alert.kind == "regression"]
    assert {alert.state for alert in before} == {"open"}
    assert all(series.high_pct < 0 for alert in before for series in alert.series)
    later = (date(2026, 9, 1) - made.FIRST_NIGHT).days
    add(warehouse, [100], start=later)
    stale = {alert.id for alert in checked(warehouse, states=("stale",)).alerts}
    assert checked(warehouse).alerts == () and stale >= {alert.id for alert in before}

    header, *rows = table.read_text().splitlines()
    columns = header.split(",")
    wanted = {"vulkan_amdvlk", "fa1", "llama-2-7b.Q4_0", "pp512"}
    slow = max(
        (row.split(",") for row in rows if wanted <= set(row.split(","))),
        key=lambda r: r[columns.index("date")],
    )
    slow[columns.index("date")] = "2026-09-02"
    (tmp_path / "again.csv").write_text(f"{header}\n{','.join(slow)}\n")
    main(["import", str(tmp_path / "again.csv")])
    (again,) = checked(warehouse).alerts
    assert again.id in stale


def test_code_is_not_blamed_where_the_same_commits_held_elsewhere(shared_data):
    main(["import", str(shared_data / "field/r9700")])
    (alert,) = checked(open_warehouse()).alerts
    assert alert.cause == "unknown"
    assert "the same builds did no such thing in" in alert.series[0].evidence
    # The first bad run of pp512 recorded no build.
    found = {(series.test, round(series.change_pct), series.first_bad_date.day) for series in alert.series}
    assert found == {("tg128", -97, 6), ("pp512", -95, 5)}


@pytest.mark.parametrize("model", ["qwen", "another"])
def test_a_row_dated_2062_changes_nothing(warehouse, model):
    regress(warehouse)
    assert states(warehouse) == ["open"]
    add(
        warehouse,
        [100],
        start=(date(2062, 3, 1) - made.FIRST_NIGHT).days,
        purpose=Purpose.IMPORTED,
        model=model,
    )
    assert states(warehouse) == ["open"]
    add(warehouse, noisy(100, 3), start=25, fingerprint=UPGRADE)
    assert states(warehouse) == ["resolved"]


@pytest.mark.parametrize(("level", "state"), [(70, "open"), (100, "resolved")])
def test_a_stale_alert_ends_only_by_a_measurement(warehouse, level, state):
    regress(warehouse)
    checked(warehouse)
    add(warehouse, noisy(100, 60), model="other")
    assert [alert.state for alert in checked(warehouse, states=None).alerts] == ["stale"]
    add(warehouse, noisy(level, 3), start=60, fingerprint=UPGRADE)
    assert states(warehouse) == [state]


def test_first_after_stays_the_first_bad_night(warehouse):
    results = regress(warehouse)
    checked(warehouse)
    add(warehouse, noisy(70, 5), start=25, fingerprint=UPGRADE)
    (series,) = checked(warehouse).alerts[0].series
    assert (series.good_result_id, series.bad_result_id) == (results[19].id, results[20].id)


def test_an_acceptance_covers_only_the_series_that_were_shown(warehouse):
    regress(warehouse)
    (alert,) = checked(warehouse).alerts
    with warehouse.writing() as session:
        triage.accept(session, alert.id)
    for week, value in enumerate([50, 50.1, 49.9, 50, 35, 35.1, 35]):
        add(warehouse, [value], start=7 * week - 5, model="large", fingerprint=UPGRADE)
    (again,) = checked(warehouse).alerts
    assert (again.id, {s.model: s.accepted for s in again.series}) == (
        alert.id,
        {"qwen": True, "large": False},
    )


def test_an_accept_can_be_taken_back(warehouse):
    regress(warehouse)
    (alert,) = checked(warehouse).alerts
    for action, state in ((triage.accept, "accepted"), (triage.reopen, "open"), (triage.accept, "accepted")):
        with warehouse.writing() as session:
            action(session, alert.id)
        assert states(warehouse) == [state]


def test_a_mute_outlasts_an_exclusion_and_including_keeps_the_note(warehouse):
    *_, bad = add(warehouse, [100, 101, 30], fingerprint=switching(2, driver=("1", "2")))
    (alert,) = checked(warehouse).alerts
    with warehouse.writing() as session:
        triage.mute(session, alert.id, utc_now().date() + timedelta(days=3))
    for action, state in ((triage.exclude, "withdrawn"), (triage.include, "muted")):
        with warehouse.writing() as session:
            action(session, bad.id, f"now {state}", "ann")
        assert states(warehouse) == [state]
    with warehouse.reading() as session:
        steps = [(step.action, step.who, step.note) for step in triage_of_result(session, bad.id)]
    assert steps == [("excluded", "ann", "now withdrawn"), ("included", "ann", "now muted")]


def test_an_improvement_that_loses_its_evidence_is_withdrawn_and_not_accepted(warehouse):
    results = add(warehouse, noisy(100, 20) + noisy(120, 5))
    assert [alert.kind for alert in checked(warehouse).alerts] == ["improvement"]
    with warehouse.writing() as session:
        triage.exclude(session, results[-1].id)
    assert [alert.state for alert in checked(warehouse, states=None).alerts] == ["withdrawn"]


def test_the_order_of_an_import_and_a_live_night_does_not_matter(shared_data, tmp_path, monkeypatch):
    seen = []
    for live_first in (False, True):
        monkeypatch.setenv("GPUBENCH_HOME", str(tmp_path / str(live_first)))
        live = partial(add, open_warehouse(), [100], start=(date(2026, 9, 1) - made.FIRST_NIGHT).days)
        imported = partial(main, ["import", str(shared_data / "strix-halo/timeseries.csv")])
        for step in (live, imported) if live_first else (imported, live):
            step()
        alerts = checked(open_warehouse(), states=None).alerts
        seen.append(
            sorted(
                (a.kind, a.state, s.environment_label, s.model, s.test, s.first_bad_date)
                for a in alerts
                for s in a.series
            )
        )
    assert seen[0] == seen[1]
    assert ("regression", "stale") in {row[:2] for row in seen[0]}


def test_crashes_in_most_attempts_are_a_failure(warehouse):
    add(warehouse, [100] * 3)
    for night, crashes in enumerate([2, 2, 2, 2, 1, 2, 1, 1], 3):
        job = made.job(night)
        outcomes = [*[Status.CRASHED] * crashes, 100][:2]
        made.store(warehouse, [made.result(job, [one], minute=at) for at, one in enumerate(outcomes)])
    (alert,) = checked(warehouse).alerts
    assert (alert.kind, alert.state) == ("failure", "open")
    assert alert.series[0].evidence.startswith("13 of 16 runs failed")


def test_a_test_that_has_always_crashed_is_a_failure(warehouse):
    add(warehouse, [Status.CRASHED] * 3)
    (alert,) = checked(warehouse).alerts
    assert "it has never run" in alert.series[0].evidence
    assert alert.series[0].first_bad_date == made.night(0)

import pytest

from gpubench_ops.records import Purpose, Status
from gpubench_ops.warehouse.loading import load_plan
from gpubench_ops.warehouse.moves import read_moves
from gpubench_ops.warehouse.nights import night_before, read_night
from tests import made
from tests.alerts.histories import add


def test_a_job_stands_by_its_last_attempt_that_ran(warehouse):
    outcomes = {
        "fixed": [Status.CRASHED, 5],
        "broken": [Status.CRASHED, Status.DEFERRED],
        "late": [Status.DEFERRED],
    }
    for model, values in outcomes.items():
        job = made.job(model=model)
        made.store(warehouse, [made.result(job, [value], minute=turn) for turn, value in enumerate(values)])
    made.store(warehouse, [made.result(made.job(model="broken", purpose=Purpose.MANUAL), [5], minute=9)])
    with warehouse.reading() as session:
        night = read_night(session, made.night(0))
    assert [result.model for result in night.succeeded] == ["fixed"]
    assert [result.model for result in night.failed] == ["broken"]
    assert [absent.job.model.name for absent in night.deferred] == ["late"]


def test_a_plan_alone_makes_a_night_and_a_host_without_one_is_noticed(warehouse):
    add(warehouse, [1], host="other")
    add(warehouse, [1], start=5, purpose=Purpose.BACKFILL)
    with warehouse.writing() as session:
        load_plan(session, [made.job(1), made.job(1)], {})
        assert night_before(session) == made.night(1)
        night = read_night(session, made.night(1))
    assert (len(night.missing), night.hosts, night.silent_hosts) == (1, ["box"], {"other": made.night(0)})


def test_moves_are_against_the_seven_nights_before(warehouse):
    add(warehouse, [1] * 9 + [100] * 7 + [110])
    add(warehouse, [0] * 17, model="zero")
    add(warehouse, [50], start=16, model="new")
    with warehouse.reading() as session:
        _, moves = read_moves(session, made.night(16))
    assert [(move.gain_pct, move.earlier_nights) for move in moves] == [
        (pytest.approx(10), 7),
        (0, 7),
        (0, 0),
    ]

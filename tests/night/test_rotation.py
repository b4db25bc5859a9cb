from datetime import timedelta

from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.night.cases import Candidate
from gpubench_ops.night.rotation import BookedTime, expected_s, rotate
from gpubench_ops.records import Gpu, Run, Status
from gpubench_ops.warehouse.cases import CasePast, read_case_pasts
from tests import made
from tests.fake_machine import at_one

TONIGHT = made.night(30)


def plan(budget_s, **cases):
    """Each case is (seconds, days since it ran, further fields of its job)."""
    candidates, pasts = [], {}
    for name, (seconds, days_ago, fields) in cases.items():
        fields = dict(fields)
        every_days = fields.pop("every_days", 1)
        candidates.append(Candidate(made.job(30, model=name, expected_s=seconds, **fields), every_days))
        if days_ago is not None:
            pasts[candidates[-1].job.case] = CasePast(made.night(30 - days_ago))
    return rotate(candidates, pasts, TONIGHT, budget_s)


def names(jobs):
    return [job.model.name for job in jobs]


def test_pinned_cases_come_first_then_the_most_overdue_that_fit():
    rotation = plan(
        100,
        fresh=(30, 1, {}),
        overdue=(30, 5, {}),
        new=(30, None, {}),
        pin=(30, 1, {"pinned": True}),
        tiny=(5, 1, {}),
    )
    assert names(rotation.tonight) == ["pin", "new", "overdue", "tiny"]
    assert [(job.model.name, "do not fit" in why) for job, why in rotation.deferred] == [("fresh", True)]


def test_a_weekly_case_is_neither_run_nor_deferred_before_it_is_due():
    rotation = plan(100, early=(1, 6, {"every_days": 7}), due=(1, 7, {"every_days": 7}))
    assert (names(rotation.tonight), rotation.deferred) == (["due"], [])


def test_a_weekly_case_waits_no_longer_past_its_day_than_a_nightly_one():
    assert names(plan(10, nightly=(10, 4, {}), weekly=(10, 11, {"every_days": 7})).tonight) == ["weekly"]


def test_gpus_work_side_by_side_except_during_a_cold_load():
    second = {"gpu": Gpu(name="gpu1")}
    assert names(plan(100, a=(90, 3, {}), b=(90, 2, second)).tonight) == ["a", "b"]
    assert names(plan(100, a=(90, 3, {}), b=(90, 2, second | {"suite": "load_time"})).tonight) == ["a"]


def test_a_case_too_long_for_any_night_gets_its_turn_beside_pinned_ones():
    rotation = plan(100, pin=(40, 1, {"pinned": True}), huge=(500, 9, {}), small=(10, 1, {}))
    assert [(job.model.name, job.expected_s) for job in rotation.tonight] == [("pin", 40), ("huge", 60)]
    assert names(rotation.too_long) == ["huge"]


@given(st.lists(st.tuples(st.integers(1, 150), st.booleans()), min_size=1, max_size=12), st.integers(1, 300))
def test_no_night_is_overbooked_and_no_case_starves(cases, spare_s):
    candidates = [
        Candidate(made.job(model=f"m{n}", expected_s=seconds, pinned=pinned))
        for n, (seconds, pinned) in enumerate(cases)
    ]
    pinned = {c.job.case for c in candidates if c.job.pinned}
    budget_s = sum(seconds for seconds, is_pinned in cases if is_pinned) + spare_s
    pasts = {}
    for night in map(made.night, range(len(cases))):
        tonight = rotate(candidates, pasts, night, budget_s).tonight
        assert BookedTime.of(tonight).seconds <= budget_s and pinned <= {job.case for job in tonight}
        pasts |= {job.case: CasePast(night) for job in tonight}
    assert len(pasts) == len(cases)


def test_durations_are_learnt_with_retries_and_without_deferrals(warehouse):
    nights = [made.job(number) for number in range(3)]
    made.store(
        warehouse,
        [
            made.result(nights[0], [100], seconds=200),
            made.result(nights[1], [Status.CRASHED], seconds=50),
            made.result(nights[1], [100], minute=5, seconds=210),
            made.result(nights[2], [Status.DEFERRED], seconds=900, detail="the GPU is held"),
        ],
    )
    with warehouse.reading() as session:
        past = read_case_pasts(session, "box", TONIGHT)[nights[0].case]
    assert (past.last_night, past.durations_s) == (made.night(1), [200, 260])
    assert expected_s(nights[0], past, 50) == 230


def deferred(number, *, window_s, runs):
    """A result that was deferred after 4,000 seconds."""
    job = made.job(number, deadline=at_one(made.night(number)) + timedelta(seconds=window_s))
    return made.result(job, [Status.DEFERRED], seconds=4000, detail="in any words", runs=runs)


def test_a_pause_or_a_wait_until_the_window_closed_says_nothing_of_a_cases_length(warehouse):
    paused = deferred(0, window_s=9000, runs=[Run(label="pp512", status=Status.DEFERRED)])
    made.store(warehouse, [paused, deferred(1, window_s=4000, runs=[])])
    with warehouse.reading() as session:
        assert read_case_pasts(session, "box", TONIGHT) == {}


def test_a_case_that_the_window_cut_short_gets_longer_and_after_two_cuts_goes_to_the_back(warehouse):
    def after_a_cut(number):
        cut = deferred(number, window_s=4000, runs=[Run(label="pp512", status=Status.DEFERRED)])
        made.store(warehouse, [cut])
        with warehouse.reading() as session:
            return read_case_pasts(session, "box", TONIGHT)[cut.job.case]

    past = after_a_cut(0)
    assert (past.last_night, expected_s(made.job(), past, 1)) == (None, 8000)
    assert after_a_cut(1).last_night == made.night(1)

"""The statistics of a backfill's verdict, on made-up results."""

import random
from datetime import timedelta

import pytest

from gpubench_ops.experiments.backfill.by_commit import judge_backfill
from gpubench_ops.experiments.backfill.planning import BackfillDate
from gpubench_ops.experiments.backfill.targets import Target
from gpubench_ops.records import PEAK_VRAM_MIB, Purpose, Revision, Source, Status
from gpubench_ops.reports.driver_verdict import driver_verdict_markdown, driver_verdict_message
from gpubench_ops.runner.registry import metric_of
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.loading import load_results
from tests import made

VRAM = PEAK_VRAM_MIB.at("pp512")
NIGHTS, BACKFILLED = 20, range(12, 20)


def commit(number):
    return f"{number:02}" * 20


def judged(old, new, *, model="qwen", points=(made.PP512,), quarantined=None):
    """`old(n)` gives night n's values. `new(n)` gives those of its backfill, all measured on one later night."""
    nightly, backfilled, dates = [], [], []
    for number in range(NIGHTS):
        job = made.job(number, model=model, points=points)
        nightly.append(made.result(job, old(number), fingerprint={"build": commit(number), "driver": "old"}))
        if number in BACKFILLED:
            revision = Revision(source=Source(git="x"), commit=commit(number))
            job = job.replace(purpose=Purpose.BACKFILL, revision=revision)
            minute = timedelta(days=NIGHTS - number) / timedelta(minutes=1) + number
            fingerprint = {"build": commit(number), "driver": "new"}
            backfilled.append(made.result(job, new(number), fingerprint=fingerprint, minute=minute))
            dates.append(
                BackfillDate(host="box", night=job.night, targets=[Target.of(job, {"driver": "new"})])
            )
    with open_warehouse().writing() as session:
        quarantine = {(result.id, quarantined): "not alone on the GPU" for result in backfilled}
        load_results(session, nightly + backfilled, quarantine)
        return judge_backfill(session, dates, metric_of)


def test_a_backfill_on_one_unlucky_night_is_not_taken_for_a_worse_driver():
    rng = random.Random(1)
    nights = [1000 * rng.lognormvariate(0, 0.02) for _ in range(NIGHTS)]
    level = sum(nights) / NIGHTS
    (unlucky,) = judged(lambda n: [nights[n]], lambda n: [0.975 * level]).series
    (slower,) = judged(lambda n: [nights[n]], lambda n: [0.9 * level], model="other").series
    assert (unlucky.outcome, slower.outcome) == ("undecided", "worse")
    assert 1 < slower.night_noise_pct < 3 and slower.low_pct < -10 < slower.high_pct


def test_a_change_of_code_within_the_range_cancels_out():
    def speed(number):
        return [1000 if number < 16 else 1500]

    (change,) = judged(speed, speed).series
    assert (change.outcome, change.pairs) == ("same", 8)


def test_memory_and_fixed_failures_have_their_sections_and_names_stay_text():
    verdict = judged(
        lambda n: [Status.DEVICE_LOST, 4000], lambda n: [900, 4400], model="<b>|x", points=(made.PP512, VRAM)
    )
    speed, memory = driver_verdict_markdown(verdict).split("### Memory")
    assert "### Speed" not in speed and "+10.0%" in memory and "Failed before, works now" in memory
    assert "&lt;b>\\|x" in memory and "<b>|x pp512 peak_vram_mib: worse, +10.0%" in driver_verdict_message(
        verdict
    )


def test_quarantined_numbers_are_never_judged():
    verdict = judged(lambda n: [1000], lambda n: [500], quarantined=0)
    assert verdict.parts == () and "not alone on the GPU" in verdict.gate.reasons[0]


def test_a_verdict_is_fine_only_if_it_rules_out_a_loss():
    rng = random.Random(2)
    nights = [1000 * rng.lognormvariate(0, 0.05) for _ in range(NIGHTS)]
    noisy = judged(lambda n: [nights[n]], lambda n: [950])
    assert noisy.gate.result == "undecided" and noisy.title.endswith(", incomplete")
    assert (
        "is possible, and the tolerance is 5%" in driver_verdict_message(noisy)
        and "pairs" in noisy.gate.advice[-1]
    )
    assert judged(lambda n: [1000], lambda n: [1000], model="quiet").gate.result == "pass"


@pytest.mark.parametrize(
    ("old", "new", "quarantined", "why"),
    [
        (4000, 4000, 1, "not alone on the GPU"),
        (4000, Status.DEFERRED, None, "Not measured in full"),
        (Status.CRASHED, Status.CRASHED, None, "fails too"),
        (Status.DEFERRED, Status.CRASHED, None, "it ends in crashed"),
        (Status.DEFERRED, 4000, None, "no result to pair with"),
    ],
)
def test_one_good_test_does_not_make_up_for_one_that_could_not_be_judged(old, new, quarantined, why):
    verdict = judged(
        lambda n: [1000, old], lambda n: [1000, new], points=(made.PP512, VRAM), quarantined=quarantined
    )
    assert (verdict.tally, verdict.gate.result) == ("1 same", "undecided")
    assert why in driver_verdict_message(verdict)


def test_a_commit_with_no_old_result_matters_only_if_it_fails():
    def old(number):
        return [Status.DEFERRED if number == 15 else 1000]

    assert judged(old, lambda n: [1000]).gate.result == "pass"
    verdict = judged(old, lambda n: [Status.CRASHED if n == 15 else 1000], model="other")
    assert verdict.gate.result == "undecided" and "it ends in crashed" in verdict.gate.reasons[0]

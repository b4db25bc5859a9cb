from functools import partial

import numpy as np
import pytest

from gpubench_ops.analysis.change import change_between
from gpubench_ops.analysis.gating import gate_of, gated, needs_more_runs
from gpubench_ops.records import LOAD_S, PEAK_VRAM_MIB, TOKENS_PER_S, Status
from gpubench_ops.records.change import Observation, SeriesChange

CRASH = Observation(None, failure=Status.CRASHED, reason="killed by SIGSEGV")
WRONG = Observation(None, failure=Status.WRONG_OUTPUT)
UNKNOWN = Observation(None, reason="no telemetry")
QUARANTINED = Observation(None, reason="the GPU was busy", quarantined=True)


def row_of(old, new, metric=TOKENS_PER_S, tolerance=None, rows=1):
    sides = [
        [one if isinstance(one, Observation) else Observation(one) for one in side] for side in (old, new)
    ]
    change = partial(change_between, *sides, metric, "adjacent pairs")
    names = {"suite": "gdn", "model": "qwen", "test": "pp512", "metric": metric.name, "unit": metric.unit}
    row = SeriesChange(**dict(change(alpha=0.05 / rows)), **names)
    return gated(row, lambda alpha: change(alpha=alpha), metric, tolerance)


def pairs(change_pct, noise_pct, count, seed=0):
    ratios = np.exp(np.random.default_rng(seed).normal(0, noise_pct / 100, count))
    return [100.0] * count, list((100 + change_pct) * ratios)


@pytest.mark.parametrize(
    ("measured", "metric", "tolerance", "ruling"),
    [
        ((-50, 0, 1), TOKENS_PER_S, None, "undecided"),
        ((50, 0, 1), TOKENS_PER_S, None, "undecided"),
        ((-11.6, 30, 10), TOKENS_PER_S, None, "undecided"),
        ((0, 3, 30), TOKENS_PER_S, None, "pass"),
        ((0, 3, 30), TOKENS_PER_S, 0.5, "undecided"),
        ((-3, 0.1, 10), TOKENS_PER_S, None, "fail"),
        ((-3, 0.1, 10), TOKENS_PER_S, 5, "pass"),
        ((-10, 0.1, 10), TOKENS_PER_S, 5, "fail"),
        ((-0.8, 0.01, 10), TOKENS_PER_S, 0.5, "fail"),
        ((0, 15, 30), LOAD_S, None, "pass"),
        ((0, 15, 30), TOKENS_PER_S, None, "undecided"),
        ((0, 15, 30), LOAD_S, 8, "pass"),
        ((0, 15, 30), LOAD_S, 1, "undecided"),
        ((20, 1, 10), LOAD_S, None, "fail"),
        ((-20, 1, 10), LOAD_S, None, "pass"),
    ],
)
def test_only_a_loss_that_is_ruled_out_passes(measured, metric, tolerance, ruling):
    assert row_of(*pairs(*measured), metric, tolerance).gate == ruling


def test_a_loss_at_the_tolerance_seldom_passes_however_often_it_is_looked_at():
    def ever_passes(seed):
        old, new = pairs(-5, 6, 30, seed)
        return any(row_of(old[:n], new[:n], tolerance=5).gate == "pass" for n in (4, 8, 15, 30))

    assert sum(map(ever_passes, range(100))) <= 5


def test_many_rows_make_a_pass_no_harder():
    assert row_of(*pairs(0, 5, 30), rows=40).max_loss_pct == row_of(*pairs(0, 5, 30)).max_loss_pct


@pytest.mark.parametrize(
    ("old", "new", "ruling"),
    [
        (UNKNOWN, UNKNOWN, None),
        (UNKNOWN, 100, None),
        (100, UNKNOWN, "undecided"),
        (UNKNOWN, CRASH, "undecided"),
        (QUARANTINED, QUARANTINED, "undecided"),
        (CRASH, CRASH, "undecided"),
        (100, CRASH, "fail"),
        (WRONG, WRONG, "fail"),
        (CRASH, 100, "pass"),
    ],
)
def test_only_a_number_that_the_machine_cannot_give_is_excused(old, new, ruling):
    assert row_of([old] * 3, [new] * 3, PEAK_VRAM_MIB).gate == ruling


def test_one_crash_among_good_runs_is_no_pass_and_no_call_for_more_pairs():
    row = row_of([100] * 9, [CRASH, *[100] * 8])
    assert (row.outcome, row.gate, needs_more_runs(row)) == ("same", "undecided", False)
    assert "1 of 9 new runs failed (killed by SIGSEGV)" in gate_of([row], None).reasons[0]


def test_the_advised_number_of_pairs_usually_settles_it():
    settled = []
    for seed in range(40):
        old, new = pairs(0, 12, 600, seed)
        gate = gate_of([row_of(old[:30], new[:30])], None)
        if gate.result == "undecided":
            count = int(gate.advice[0].split("--max-pairs ")[1].split()[0])
            settled.append(row_of(old[:count], new[:count]).gate == "pass")
    assert len(settled) > 20 and sum(settled) > 0.75 * len(settled)


def test_a_failure_outranks_doubt_and_nothing_compared_is_a_failure():
    fine, vague, unknown = row_of(*pairs(0, 0, 9)), row_of([1], [1]), row_of([UNKNOWN], [UNKNOWN])
    assert gate_of([fine, unknown], None).result == "pass"
    assert gate_of([fine], None, unchecked=["a model is missing"]).result == "undecided"
    assert gate_of([vague], None, failed=["a budget"]).result == "fail"
    assert gate_of([unknown], None).result == "fail"

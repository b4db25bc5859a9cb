import numpy as np
import pytest

from gpubench_ops.analysis import sequential
from gpubench_ops.analysis.planned import PrecisionPlan, planned_interval
from gpubench_ops.analysis.spending import typical_of_turns, wants_more_turns

PLAN = PrecisionPlan(precision_pct=2, most_pairs=12)


def first_precise(differences, interval):
    for count in range(3, len(differences) + 1):
        bounds = interval(differences[:count])
        if bounds and (bounds[1] - bounds[0] <= 0.04 or count == len(differences)):
            return count, bounds
    raise AssertionError("the budget ended with no interval")


@pytest.mark.parametrize(("noise", "tails"), [(0.007, 1e6), (0.02, 1e6), (0.03, 1e6), (0.015, 3)])
def test_the_interval_that_a_run_stops_at_holds_the_truth(noise, tails):
    runs = noise * np.random.default_rng(1).standard_t(tails, (300, PLAN.most_pairs))
    ends = [first_precise(run, lambda own: planned_interval(own, PLAN, 0.05)[1])[1] for run in runs]
    assert sum(low > 0 or high < 0 for low, high in ends) <= 0.05 * len(runs)


def test_a_plan_saves_a_fifth_of_the_pairs():
    runs = np.random.default_rng(2).normal(0, 0.015, (40, 30))
    planned = sum(
        first_precise(run, lambda own: planned_interval(own, PrecisionPlan(2, 30), 0.05)[1])[0]
        for run in runs
    )
    assert planned < 0.8 * sum(
        first_precise(run, lambda own: sequential.interval(own, 0.05))[0] for run in runs
    )


def test_one_stalled_process_does_not_hold_up_the_answer():
    run = np.append(np.random.default_rng(3).normal(0, 0.003, 11), 0.7)[::-1]
    count, (low, high) = first_precise(run, lambda own: planned_interval(own, PLAN, 0.05)[1])
    assert count == 8 and -0.01 < low < 0 < high < 0.01


def test_the_one_pair_that_disagrees_still_shows_the_noise():
    """An H100's generation at depth, with one build on both sides."""
    old = np.array([392.6, 392.2, 415.4, 398.6, 406.4, 384.9, 401.1, 408.3, 420.6])
    new = np.array([370.0, 366.7, 401.3, 383.8, 396.3, 416.8, 392.9, 385.5, 398.6])
    _, (low, high) = planned_interval(np.log(new / old), PrecisionPlan(2, 30), 0.05)
    assert low < 0 < high


def test_turns_cancel_a_drift_and_leave_out_a_stall():
    random = np.random.default_rng(4)
    machine = 300 * np.exp(np.cumsum(random.normal(0, 0.05, 30)))
    old, new = machine, 0.97 * machine * np.exp(random.normal(0, 0.005, 30))
    new[7] /= 3
    before, after = typical_of_turns(old, new)
    assert after / before == pytest.approx(0.97, abs=0.003)


def test_noise_and_a_slow_load_both_buy_more_turns():
    def turns(noise, load_s):
        ratios = np.random.default_rng(5).normal(0, noise, 999)
        return next(n for n in range(999) if not wants_more_turns(ratios[:n], 0.1 * n, load_s, 0.01))

    assert turns(0, 1) == 4 < turns(0.02, 1) < turns(0.02, 30) < turns(0.06, 30)
    assert turns(5, 1) <= 81

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.analysis.paired import paired_change

FASTER = {"better": "higher", "min_change_pct": 1.0}


def first_answer(pairs, alpha=1e-3, **options):
    for count in range(1, len(pairs) + 1):
        verdict = paired_change(pairs[:count], alpha=alpha, **FASTER | options)
        if verdict.outcome != "undecided":
            break
    return verdict


def simulate(rng, count, factor, sd=0.015, rho=0.0, outliers=0.0):
    noise = rng.normal(size=2 * count)
    for index in range(1, len(noise)):
        noise[index] = rho * noise[index - 1] + math.sqrt(1 - rho**2) * noise[index]
    processes = 100 * np.exp(sd * noise) * (1 - (rng.random(2 * count) < outliers) * 0.3)
    return [(old, new * factor) for old, new in rng.permuted(processes.reshape(count, 2), axis=1)]


@pytest.mark.parametrize(
    ("new", "outcome", "most_pairs"),
    [(1200, "worse", 3), (1000, "better", 3), (1123, "same", 2), (1124, "same", 2)],
)
def test_exact_repeats_are_decided_at_once(new, outcome, most_pairs):
    verdict = first_answer([(1123, new)] * 10, better="lower", alpha=1e-5)
    assert (verdict.outcome, verdict.pairs) == (outcome, most_pairs)
    assert verdict.change_pct == pytest.approx(100 * (new / 1123 - 1))


def test_one_pair_decides_nothing():
    for pairs in ([], [(100, 1)], [(100, 1), (math.nan, 1)]):
        verdict = paired_change(pairs, alpha=0.05, **FASTER)
        assert (verdict.outcome, verdict.low_pct, verdict.high_pct) == ("undecided", None, None)


@pytest.mark.parametrize("noise", [{}, {"outliers": 0.05}, {"sd": 0.06, "rho": 0.6}])
def test_looking_after_every_pair_keeps_the_error_rate(noise):
    rng = np.random.default_rng(1)
    answers = [first_answer(simulate(rng, 20, 1, **noise), 0.05, min_change_pct=0) for _ in range(200)]
    assert sum(answer.outcome != "undecided" for answer in answers) <= 10


@pytest.mark.parametrize(
    ("factor", "noise", "usual_pairs"),
    [(0.9, {}, 8), (0.95, {"outliers": 0.05}, 20), (0.9, {"sd": 0.06, "rho": 0.6}, 16)],
)
def test_real_changes_stop_early_with_an_interval_that_covers(factor, noise, usual_pairs):
    rng = np.random.default_rng(2)
    answers = [first_answer(simulate(rng, 60, factor, **noise)) for _ in range(30)]
    assert {answer.outcome for answer in answers} == {"worse"}
    assert np.median([answer.pairs for answer in answers]) <= usual_pairs
    assert all(answer.low_pct < 100 * (factor - 1) < answer.high_pct < 0 for answer in answers)


def test_an_outlier_process_neither_makes_nor_hides_a_change():
    rng = np.random.default_rng(3)
    assert first_answer([(100, 5), *simulate(rng, 60, 1, sd=0.005)]).outcome == "same"
    verdict = first_answer([(5, 90), *simulate(rng, 60, 0.9)])
    assert (verdict.outcome, round(verdict.change_pct, -1)) == ("worse", -10)


@given(st.lists(st.tuples(st.floats(1e-3, 1e6), st.floats(1e-3, 1e6)), max_size=15))
def test_swapping_old_and_new_mirrors_the_verdict(pairs):
    options = {"better": "higher", "min_change_pct": 0, "alpha": 0.01}
    forth, back = paired_change(pairs, **options), paired_change([p[::-1] for p in pairs], **options)
    assert back.outcome == {"worse": "better", "better": "worse"}.get(forth.outcome, forth.outcome)
    assert forth.low_pct is None or forth.low_pct <= forth.change_pct <= forth.high_pct


def test_zeros_and_negatives():
    assert first_answer([(0, 0)] * 5).outcome == "same"
    assert first_answer([(0, 8)] * 5, better="lower").outcome == "worse"
    assert first_answer([(-10, -5)] * 5, better="lower").outcome == "worse"


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="alpha"):
        paired_change([], alpha=0, **FASTER)
    with pytest.raises(ValueError, match="min_change_pct"):
        paired_change([], alpha=0.1, better="higher", min_change_pct=-1)

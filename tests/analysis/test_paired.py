import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.analysis.paired import compare_groups, compare_nights, night_alpha, paired_verdict

FASTER = {"better": "higher", "min_change_pct": 1.0}


def first_answer(pairs, alpha=1e-3, **options):
    for count in range(1, len(pairs) + 1):
        verdict = paired_verdict(pairs[:count], alpha=alpha, **FASTER | options)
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
        verdict = paired_verdict(pairs, alpha=0.05, **FASTER)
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
    forth, back = paired_verdict(pairs, **options), paired_verdict([p[::-1] for p in pairs], **options)
    assert back.outcome == {"worse": "better", "better": "worse"}.get(forth.outcome, forth.outcome)
    assert forth.low_pct is None or forth.low_pct <= forth.change_pct <= forth.high_pct


def test_zeros_and_negatives():
    assert first_answer([(0, 0)] * 5).outcome == "same"
    assert first_answer([(0, 8)] * 5, better="lower").outcome == "worse"
    assert first_answer([(-10, -5)] * 5, better="lower").outcome == "worse"


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="alpha"):
        paired_verdict([], alpha=0, **FASTER)
    with pytest.raises(ValueError, match="min_change_pct"):
        paired_verdict([], alpha=0.1, better="higher", min_change_pct=-1)


@given(st.integers(0, 10**6))
def test_a_whole_night_stays_under_five_percent(series):
    assert 0 < night_alpha(series) <= 1e-3
    assert series * night_alpha(series) <= 0.05 + 1e-12


def test_groups():
    assert compare_groups([100, 101, 99], [90, 91, 89.5], **FASTER).outcome == "worse"
    assert compare_groups([100, 101, 99, 100, 10], [110, 111, 109, 110, 110], **FASTER).outcome == "better"
    assert compare_groups([5, 5, 5], [5, 5], **FASTER).outcome == "same"
    assert compare_groups([100], [50], **FASTER).outcome == "undecided"
    assert compare_groups([100], [50], night_noise_pct=2, **FASTER).outcome == "worse"
    assert compare_groups([], [1, 2], **FASTER).pairs == 0


def test_groups_keep_their_error_rate_with_unequal_noise():
    rng = np.random.default_rng(4)
    verdicts = [compare_groups(rng.normal(100, 1, 12), rng.normal(100, 4, 4), **FASTER) for _ in range(600)]
    assert 10 < sum(not verdict.low_pct < 0 < verdict.high_pct for verdict in verdicts) < 45


def test_many_pairs_from_one_night_do_not_hide_that_nights_noise():
    rng = np.random.default_rng(5)
    nights = [simulate(rng, 30, math.exp(0.02 * math.sqrt(2) * rng.normal()), sd=0.005) for _ in range(400)]

    def false_verdicts(noise_pct):
        verdicts = [compare_nights(pairs, night_noise_pct=noise_pct, **FASTER) for pairs in nights]
        return sum(verdict.outcome in ("worse", "better") for verdict in verdicts)

    assert false_verdicts(2) <= 30
    assert false_verdicts(0) > 200


def test_more_nights_narrow_the_interval():
    pairs = simulate(np.random.default_rng(6), 10, 0.96, sd=0.002)
    assert compare_nights(pairs, night_noise_pct=2, **FASTER).outcome == "undecided"
    assert compare_nights(pairs, night_noise_pct=2, old_nights=10, new_nights=10, **FASTER).outcome == "worse"

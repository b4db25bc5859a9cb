import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.records import Status
from gpubench_ops.suites.vram_sweep.assessment import against_declared, drift
from gpubench_ops.suites.vram_sweep.budget import recommend, verify
from gpubench_ops.suites.vram_sweep.fit import NoFormulaError, fit
from gpubench_ops.suites.vram_sweep.formula import BatchRun, Formula

BATCHES = (32, 64, 96, 128, 144, 160, 180, 200, 220)
TRUTHS = {
    "line": lambda batch: 800 + 84 * batch,
    "bend": lambda batch: 800 + 60 * batch + 90 * max(0, batch - 150),
    "curve": lambda batch: 800 + 50 * batch + 0.2 * batch**2,
}
line = TRUTHS["line"]


def sweep(truth=line, noise=0.0, seed=0, batches=BATCHES, wild=None):
    random = np.random.default_rng(seed)
    return [
        BatchRun(batch_size=batch, mib=(wild or {}).get(batch, truth(batch) + noise * random.normal()))
        for batch in batches
    ]


def out_of_memory(batch):
    return BatchRun(batch_size=batch, status=Status.OUT_OF_MEMORY)


@given(st.integers(100, 20_000), st.floats(0.5, 500), st.sets(st.integers(1, 4096), min_size=3, max_size=30))
def test_any_exact_line_is_recovered(intercept, slope, batches):
    formula = fit(sweep(lambda batch: intercept + slope * batch, batches=[*batches, 5000]))
    assert formula.shape == "line"
    assert (formula.intercept.value, formula.slope.value) == pytest.approx((intercept, slope))
    assert Formula.model_validate_json(formula.model_dump_json()) == formula


@given(st.sampled_from(BATCHES), st.sampled_from([0.3, 0.8, 1.2, 4]), st.integers(0, 1000))
def test_one_wild_reading_anywhere_is_set_aside(batch, factor, seed):
    formula = fit(sweep(noise=10, seed=seed, wild={batch: factor * line(batch)}))
    assert [point.batch_size for point in formula.points if point.outlier] == [batch]
    assert formula.predict(150) == pytest.approx(line(150), rel=0.005)


@pytest.mark.parametrize("shape", TRUTHS)
def test_held_out_points_choose_the_shape(shape):
    chosen = [fit(sweep(TRUTHS[shape], noise=25, seed=seed)).shape for seed in range(40)]
    assert chosen.count(shape) >= 38


def test_a_bend_says_where_it_is():
    assert fit(sweep(TRUTHS["bend"])).text == "800.0 + 60 x batch + 90 x max(0, batch - 150)"


@pytest.mark.parametrize(("shape", "noise"), [("line", 20), ("line", 150), ("bend", 40), ("curve", 40)])
def test_the_upper_bound_covers_new_runs_and_wastes_little(shape, noise):
    truth, random = TRUTHS[shape], np.random.default_rng(1)
    largest = max(batch for batch in range(400) if truth(batch) <= 14_400)
    covered, shares = [], []
    for seed in range(200):
        formula = fit(sweep(truth, noise, seed))
        covered += [
            truth(batch) + noise * random.normal() <= formula.upper(batch) for batch in (50, 170, 260)
        ]
        shares.append(recommend(formula, 14_400).max_batch / largest)
    assert np.mean(covered) >= 0.975
    assert np.median(shares) >= 0.95


def test_the_intervals_hold_the_truth_about_95_times_in_100():
    formulas = [fit(sweep(noise=30, seed=seed)) for seed in range(300)]
    assert 0.91 <= np.mean([f.slope.low <= 84 <= f.slope.high for f in formulas]) <= 0.98
    assert 0.91 <= np.mean([f.intercept.low <= 800 <= f.intercept.high for f in formulas]) <= 0.98


def test_failed_and_unreadable_runs_are_not_points():
    extra = [
        BatchRun(batch_size=240, mib=3000, status=Status.OUT_OF_MEMORY),
        BatchRun(batch_size=50, mib=10, status=Status.TIMEOUT),
        BatchRun(batch_size=70),
        BatchRun(batch_size=80, mib=0),
    ]
    formula = fit(sweep() + extra)
    assert tuple(point.batch_size for point in formula.points) == BATCHES
    assert formula.out_of_memory_at == 240


def test_scatter_between_repeats_widens_the_bound():
    repeats = [r for shift in (-100, 0, 100) for r in sweep(lambda batch, shift=shift: line(batch) + shift)]
    assert fit(repeats).upper(100) > line(100) + 200


@pytest.mark.parametrize(
    ("readings", "reason"),
    [
        ([], "too few points"),
        ([*sweep(batches=(32, 32, 64)), out_of_memory(96)], r"has 2 \(1 more failed"),
        (sweep(lambda batch: 5000), "flat"),
        (sweep(lambda batch: 5000, noise=80), "flat"),
        (sweep(lambda batch: 5000, wild={220: 9000}), "flat"),
        (sweep(lambda batch: 9000 - 10 * batch), "falls"),
        (sweep(batches=range(1, 2002)), "the limit is 2,000"),
    ],
)
def test_refusals(readings, reason):
    with pytest.raises(NoFormulaError, match=reason):
        fit(readings)


@given(st.sampled_from(list(TRUTHS)), st.integers(1, 400), st.integers(100, 60_000), st.integers(0, 100))
def test_a_recommendation_is_the_largest_that_every_limit_allows(shape, wall, budget, seed):
    formula = fit([*sweep(TRUTHS[shape], 20, seed), out_of_memory(wall)])
    advice = recommend(formula, budget)
    if advice.max_batch is None:
        assert wall == 1 or formula.upper(1) > budget
        return
    assert advice.max_batch < wall
    assert formula.upper(advice.max_batch) <= budget
    assert advice.extrapolated == (not 32 <= advice.max_batch <= 220)
    assert advice.limited_by != "budget" or formula.upper(advice.max_batch + 1) > budget


def test_a_high_last_reading_is_not_extrapolated_past():
    assert recommend(fit(sweep(wild={220: 25_000})), 26_000).max_batch <= 223


def test_a_plateau_is_not_trusted_to_go_on():
    formula = fit(sweep(lambda batch: min(line(batch), 12_000)))
    assert formula.shape == "bend"
    assert 220 < recommend(formula, 14_400).max_batch < 300


def test_verification_confirms_or_lowers_the_batch():
    formula = fit(sweep())
    first = recommend(formula, 14_400)
    assert (first.max_batch, first.verdict) == (161, "not_run")
    assert recommend(formula, 14_400, checks=(BatchRun(batch_size=161, mib=14_330),)).verdict == "verified"
    over = BatchRun(batch_size=161, mib=14_700)
    second = recommend(formula, 14_400, checks=(over,))
    assert (second.max_batch, second.verdict) == (157, "failed")
    third = recommend(formula, 14_400, checks=(over, BatchRun(batch_size=157, mib=14_380)))
    assert (third.max_batch, third.verdict) == (157, "verified")


def test_running_out_of_memory_in_verification_goes_halfway_back():
    assert recommend(fit(sweep()), 26_000, checks=(out_of_memory(299),)).max_batch == 259


def test_the_last_try_is_a_batch_that_has_run():
    def run(batch):
        return out_of_memory(batch) if batch > 220 else BatchRun(batch_size=batch, mib=line(batch))

    advice = verify(fit(sweep()), 26_000, None, run)
    assert [check.batch_size for check in advice.checks] == [299, 259, 220]
    assert advice.verdict == "verified"


def test_a_budget_beyond_the_card_cannot_be_verified():
    advice = recommend(fit(sweep(batches=(8, 16, 32, 64))), 14_400, card_mib=8192)
    assert (advice.verdict, advice.extrapolated) == ("card_too_small", True)


def test_drift_needs_a_change_beyond_both_noise_and_two_percent():
    before = fit(sweep(noise=30))
    assert not any(drift(before, fit(sweep(noise=30, seed=seed))).significant for seed in range(1, 60))
    change = drift(before, fit(sweep(lambda batch: 800 + 92.4 * batch)))
    assert (change.significant, change.batch_size) == (True, 220)
    assert change.change_pct == pytest.approx(9.6, abs=0.3)


def test_a_declared_figure_is_compared_at_its_own_batch():
    formula = fit(sweep())
    assert not against_declared(formula, 144, 13_200).significant
    assert against_declared(formula, 144, 6448).change_pct == pytest.approx(100)
    assert against_declared(formula, 144, 6448).significant


def test_advice_stays_within_reach_of_the_data():
    advice = recommend(fit(sweep()), 10**7)
    assert (advice.max_batch, advice.limited_by) == (4 * max(BATCHES), "reach")

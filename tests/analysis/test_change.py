import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.analysis.change import change_between
from gpubench_ops.analysis.noise import Noise, latest_level, night_noise
from gpubench_ops.records import PEAK_VRAM_MIB, TOKENS_PER_S, Status
from gpubench_ops.records.change import Observation
from tests import made

DESIGNS = ["adjacent pairs", "matched pairs", "unpaired"]
CRASH = Status.CRASHED


def side(values, every_days=1):
    """A number is a value, a Status a failure, and None neither."""
    return [
        Observation(None, made.night(n * every_days), failure=value)
        if isinstance(value, Status)
        else Observation(value, made.night(n * every_days))
        for n, value in enumerate(values)
    ]


def change(old, new, design="unpaired", *, noise=0.01, metric=TOKENS_PER_S, alpha=0.05):
    return change_between(old, new, metric, design, alpha=alpha, noise=(Noise(noise), Noise(noise)))


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ([50, 50, 50], [CRASH, CRASH, CRASH], "newly failing"),
        ([50, 50, 50], [CRASH, 50, CRASH], "newly failing"),
        ([50] * 8, [CRASH] + [40] * 7, "worse"),
        ([CRASH, CRASH], [50, 50], "mended"),
        ([Status.ENVIRONMENT_ERROR], [50], "not measured"),
        ([CRASH], [CRASH], "not measured"),
        ([50], [None], "not measured"),
        ([None], [CRASH], "not measured"),
    ],
)
def test_failures_are_treated_alike_in_every_design(design, old, new, outcome):
    assert change(side(old), side(new), design).outcome == outcome


@pytest.mark.parametrize("design", DESIGNS)
@given(st.lists(st.tuples(st.floats(1e-3, 1e6), st.floats(1e-3, 1e6)), min_size=1, max_size=12))
def test_the_change_follows_from_its_values_and_swapping_mirrors_it(design, pairs):
    old, new = (side(values) for values in zip(*pairs, strict=True))
    forth, back = change(old, new, design, alpha=1e-4), change(new, old, design, alpha=1e-4)
    assert forth.change_pct == pytest.approx(100 * (forth.new / forth.old - 1))
    assert (back.old, back.new) == pytest.approx((forth.new, forth.old))
    if forth.low_pct is not None:
        assert forth.low_pct - 1e-6 <= forth.change_pct <= forth.high_pct * (1 + 1e-9) + 1e-6
        assert forth.high_pct + 100 <= 100.01 * (forth.low_pct + 100)


def test_a_change_must_reach_the_absolute_limit_too():
    metric = PEAK_VRAM_MIB.replace(min_change=16)
    outcomes = [change(side([100]), side([new]), metric=metric, noise=0).outcome for new in (110, 120)]
    assert outcomes == ["same", "worse"]
    assert change(side([0]), side([5]), metric=metric, noise=0).outcome == "same"


def test_many_values_from_one_night_do_not_hide_that_nights_noise():
    rng = np.random.default_rng(5)

    def one_night():
        level = 100 * rng.lognormal(0, 0.02)
        return [Observation(level * rng.lognormal(0, 0.005), made.night(0)) for _ in range(30)]

    nights = [(one_night(), one_night()) for _ in range(300)]

    def false_outcomes(noise):
        return sum(
            change(*sides, "matched pairs", noise=noise).outcome in ("worse", "better") for sides in nights
        )

    assert false_outcomes(0.02) <= 20
    assert false_outcomes(0) > 150


def test_more_nights_narrow_the_interval():
    assert change(side([100]), side([96]), noise=0.02).outcome == "undecided"
    assert change(side([100] * 10), side([96] * 10), noise=0.02).outcome == "worse"


def test_the_measured_spread_counts_where_it_exceeds_the_noise():
    scattered = [Observation(14.92, made.night(0), repeats=(13.73, 14.92, 16.12))]
    assert change(scattered, side([13.92])).outcome == "undecided"
    assert change(side([14.92]), side([13.92])).outcome == "worse"


@pytest.mark.parametrize("nights", [4, 12, 60])
@pytest.mark.parametrize("deviation", [0.005, 0.03])
def test_learnt_noise_keeps_the_error_rate(nights, deviation):
    rng, wrong = np.random.default_rng(nights), 0
    for _ in range(300):
        old, new = (side(100 * rng.lognormal(0, deviation, nights)) for _ in range(2))
        noise = night_noise(old, TOKENS_PER_S), night_noise(new, TOKENS_PER_S)
        found = change_between(old[-1:], new[-1:], TOKENS_PER_S, "matched pairs", noise=noise)
        wrong += not found.low_pct < 0 < found.high_pct
    assert wrong <= 0.07 * 300


def test_one_estimate_of_the_noise_for_both_sides_keeps_a_small_error_rate():
    rng, wrong = np.random.default_rng(0), 0
    for _ in range(10_000):
        old, new = (side(100 * rng.lognormal(0, 0.03, 4)) for _ in range(2))
        noise = Noise(0.03 * np.sqrt(rng.chisquare(10) / 10), 10)
        found = change_between(old, new, TOKENS_PER_S, "unpaired", alpha=0.005, noise=(noise, noise))
        wrong += not found.low_pct < 0 < found.high_pct
    assert wrong <= 70  # 50 are due


def test_a_run_of_close_nights_does_not_turn_the_usual_ones_into_outliers():
    differences = np.array([1, -1, 1, -1, 4, -5, 1, -1, 1, 6, -8, 1, -1, 1, -10, 11, -1, 1, -1]) / 1000
    history = side(100 * np.exp(np.cumsum([0, *differences])))
    assert night_noise(history, TOKENS_PER_S).deviation == pytest.approx(np.sqrt(np.mean(differences**2) / 2))


def test_steps_and_gains_over_months_are_not_noise():
    rng = np.random.default_rng(1)
    stepped = np.repeat([100, 150, 90, 200], 10) * rng.lognormal(0, 0.01, 40)
    assert night_noise(side(stepped), TOKENS_PER_S).deviation == pytest.approx(0.01, rel=0.3)
    assert night_noise(side([100, 130, 190, 300], every_days=40), TOKENS_PER_S).deviation == 0.01
    assert night_noise(side([100, 170]), TOKENS_PER_S).deviation == 0.01
    assert night_noise(side([4000, 4000, 4400]), PEAK_VRAM_MIB).deviation == 0


@pytest.mark.parametrize(
    ("values", "every_days", "count"),
    [
        ([90, 90, 100, 101, 99.5], 1, 3),
        ([100, 100, 100], 20, 2),
        ([100, CRASH, CRASH], 1, 2),
        ([CRASH, 100], 1, 1),
    ],
)
def test_the_latest_level_ends_at_a_step_a_failure_or_a_month(values, every_days, count):
    assert latest_level(side(values, every_days), Noise(0.01)) == count


@pytest.mark.parametrize("processes", [(9, 3), (3, 1)])
def test_noisy_processes_of_one_night_seldom_prove_a_change_that_is_none(processes):
    """As in a first baseline and backfill, where no history shows the noise."""
    rng = np.random.default_rng(1)

    def night(count):
        repeats = tuple(rng.lognormal(4, 0.1, count))
        return [Observation(float(np.median(repeats)), made.night(0), repeats=repeats)]

    outcomes = [change(*map(night, processes), "matched pairs").outcome for _ in range(400)]
    assert outcomes.count("worse") <= 0.05 * len(outcomes)

"""A family of series raises no more false alerts than one series, and still names a real loss."""

from dataclasses import replace

import pytest

from gpubench_ops.analysis.noise import Noise
from gpubench_ops.analysis.verdict.trials import Trial
from gpubench_ops.records import TOKENS_PER_S, Purpose
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import BuildPair
from tests.analysis.one_series import FIRST, OneSeries

FAMILY = 300


class Member(OneSeries):
    def __init__(self, seed, family, **noise):
        super().__init__(seed, **noise)
        self._metric = TOKENS_PER_S.replace(family=family)

    def evidence(self):
        return replace(super().evidence(), metric=self._metric)


def raises_an_alert(seed, family, nights=6):
    """Nothing changes speed, but one process in ten is an outlier and every night has a new driver."""
    series = Member(seed, family, process=0.02, night=0.03, outliers=0.1, control=False)
    series.push()
    for night in range(nights):
        series.driver = str(night)
        if series.night().findings:
            return True
    return False


def test_hundreds_of_unchanged_series_raise_nothing_together_though_they_would_apart():
    alone = sum(raises_an_alert(seed, 1) for seed in range(FAMILY))
    together = sum(raises_an_alert(seed, FAMILY) for seed in range(3 * FAMILY))
    assert (alone > 2, together) == (True, 0)


@pytest.mark.parametrize(("family", "direction"), [(1, 1), (FAMILY, 0)])
def test_three_slow_pairs_prove_a_loss_in_one_series_but_not_in_one_of_hundreds(family, direction):
    pairs = [
        BuildPair(FIRST, Purpose.NIGHTLY, "a", "b", Observation(100), Observation(new))
        for new in (80, 81, 79)
    ]
    trial = Trial("a", "b", tuple(pairs), TOKENS_PER_S.replace(family=family), 0.01, Noise(0.01, 20))
    assert (trial.direction, trial.is_plain) == (direction, bool(direction))


def test_one_outlier_of_the_control_on_a_new_driver_is_no_loss():
    series = Member(205, FAMILY, process=0.02, night=0.03, outliers=0.1, scatter=0.01)
    for night in range(6):  # on the fifth, the control's only process is 30% slow
        series.driver = str(night // 2)
        assert not series.quiet(1).findings


@pytest.mark.parametrize("seed", range(3))
def test_a_loss_in_one_of_hundreds_is_traced_to_its_commit(seed):
    series = Member(seed, FAMILY)
    series.quiet(5)
    series.push()
    slow = series.push(0.9)
    series.push()
    assert [finding.culprit for finding in series.night().findings] == [slow]


@pytest.mark.parametrize("factor", [0.4, 0.8])
def test_a_driver_that_slows_one_of_hundreds_is_told_on_its_first_night(factor):
    series = Member(0, FAMILY, night=0.01, control=False)
    series.push()
    series.quiet(12, commits=0)
    series.driver, series.machine = "2", factor
    assert [finding.cause for finding in series.night().findings] == ["driver"]

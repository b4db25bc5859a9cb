"""A family of series raises no more false alerts than one series, and still names a real loss."""

from dataclasses import replace

import pytest

from gpubench_ops.records import TOKENS_PER_S
from tests.analysis.one_series import OneSeries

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
    alone, together = (sum(raises_an_alert(seed, size) for seed in range(FAMILY)) for size in (1, FAMILY))
    assert (alone > 0, together) == (True, 0)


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

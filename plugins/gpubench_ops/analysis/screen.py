"""Decides from a night's pairs with the control whether a series needs a closer look."""

from collections.abc import Sequence

from gpubench_ops.analysis.sequential import log_odds
from gpubench_ops.records.control import Expectation

# The log odds of a change above which a night's pairs go on, and those above which further pairs do. They trade the
# GPU time of quiet nights against the nights that a 2% step takes. Tuned, on benchmarks/detection/simulated_lab.py.
_WORTH_A_LOOK, _GIVE_UP = 0.1, -0.5
_DISAGREEING = 5  # standard deviations of one pair
MOST_NIGHTLY_PAIRS = 3  # further ones wait until every case has had its turn


def looks_changed(differences: Sequence[float], expected: Expectation) -> bool:
    """This is the lower bound of Wald's sequential probability ratio test, in both directions."""
    unexpected = [difference - expected.difference for difference in differences]
    if len(differences) == 2 and abs(differences[0] - differences[1]) > _DISAGREEING * expected.noise:
        return True  # one is an outlier, and only a third can say which
    bound = _WORTH_A_LOOK if len(differences) <= MOST_NIGHTLY_PAIRS else _GIVE_UP
    return any(log_odds(unexpected, size, expected.noise) > bound for size in (expected.loss, -expected.gain))

"""Tests whether a series that was bad has come back."""

import statistics
from collections.abc import Sequence

# Tuned, so that a clear revert needs one point and a noisy one several; tests/analysis/test_verdict.py holds them.
_LONGEST_RUN = 30
_MIN_LOG_ODDS = 7.0


def recovered(above: Sequence[float], size: float, noise: float, min_change: float, *, expected: bool) -> int:
    """Returns how many of the latest points show the series back at its baseline, or 0 if they do not.

    `above` is how far each point is worse than the baseline, which a step of `size` left. The points must lie near
    it, and be too good for a series that is only half fixed. If the cause was undone, so that recovery is
    `expected`, they need only be too good for one that is not fixed at all.
    """
    noise, rival = max(noise, 1e-9), size if expected else size / 2
    for count in range(1, min(len(above), _LONGEST_RUN) + 1):
        run = above[-count:]
        is_near = statistics.median(run) < max(min_change, 2 * noise / count**0.5)
        # No point counts for more than one that is exactly on the baseline would, give or take the noise.
        odds = sum(rival * (rival / 2 - min(max(value, -noise), size)) for value in run) / noise**2
        if is_near and odds >= _MIN_LOG_ODDS:
            return count
    return 0

"""Tests whether a series that was bad has come back."""

import math
from collections.abc import Sequence

import numpy as np

from gpubench_ops.analysis.scale import RESOLUTION, Better, Scale, median, without_gaps, worse_sign

# Tuned, so that a clear revert needs one point and a noisy one several; tests/analysis/test_history.py holds them.
_LONGEST_RUN = 30
_MIN_LOG_ODDS = 8.0


def recovered(
    values_since_first_bad: Sequence[float],
    *,
    baseline: float,
    bad_level: float,
    noise_pct: float,
    better: Better,
    min_change_pct: float,
) -> bool:
    """Tests whether the latest points are back at the baseline.

    They must lie near it, and a normal likelihood ratio must show them too good to be luck at the bad level.
    """
    sign = worse_sign(better)
    values, _ = without_gaps(values_since_first_bad)
    everything = np.concatenate([[baseline, bad_level], values[-_LONGEST_RUN:]])
    badness = sign * Scale.of(everything).forward(everything)
    gap, latest_first = float(badness[1] - badness[0]), (badness[2:] - badness[0])[::-1]
    noise = max(noise_pct / 100, RESOLUTION)
    for count in range(1, len(latest_first) + 1):
        run = latest_first[:count]
        left = median(run)
        back = left < max(min_change_pct / 100, 2.5 * noise / math.sqrt(count)) and left < gap / 2
        if count == 1 and not back:
            return False
        # No point counts for more than one that is exactly on the baseline would, give or take the noise.
        log_odds = float((gap * (gap / 2 - np.clip(run, -noise / 2, gap))).sum()) / noise**2
        if back and log_odds >= _MIN_LOG_ODDS:
            return True
    return False

"""A t-test that may be looked at after every observation, and the interval that inverts it.

It is the scale-invariant Gaussian mixture of Wang and Ramdas, "Anytime-valid t-tests and confidence sequences
for Gaussian means with unknown variance" (arXiv:2310.03722). The clipping of outliers is our addition, and
rests on simulation.
"""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from gpubench_ops.analysis.scale import RESOLUTION, Floats, median

# The prior on the effect size is a mixture of normals, from one standard deviation up to exact repeats.
# These three are tuned, and held by tests/analysis/test_paired.py.
_PRIOR_VARIANCES = np.array([1.0, 30.0, 1e3, 1e8])
_PRIOR_WEIGHTS = np.array([0.6, 0.25, 0.1, 0.05])
_CLIP_MEDIANS = 2.5  # a difference counts for at most this many times the median size
# The grids on which an end of the interval is looked for: in standard deviations, then within one cell.
_COARSE = np.concatenate([[0.0], np.geomspace(1e-2, 1e6, 25)])
_FINE = np.linspace(0, 1, 25)

# Where the noise is known, one normal prior will do, here for steps of about 2.5 standard deviations.
_KNOWN_NOISE_PRIOR = 6.0
_OUTLIER_DEVIATIONS = 4


def log_evidence(differences: Floats, centres: Floats) -> Floats:
    """Returns the log e-value against each of `centres` being the true difference.

    At the true centre, the chance that the e-value ever reaches 1 / alpha is at most alpha. Outliers are
    clipped by size alone, which leaves their signs fair.
    """
    count = len(differences)
    offsets = differences - centres[:, None]
    limit = _CLIP_MEDIANS * np.sort(np.abs(offsets), axis=1)[:, count // 2, None]
    offsets = np.minimum(np.maximum(offsets, -limit), limit)
    power = np.einsum("ij,ij->i", offsets, offsets)
    agreement = np.minimum(offsets.sum(axis=1) ** 2 / (count * (power + RESOLUTION**2)), 1.0)
    reach = count * _PRIOR_VARIANCES
    each = -0.5 * np.log1p(reach) - count / 2 * np.log1p(-agreement[:, None] * reach / (1 + reach))
    evidence: Floats = np.logaddexp.reduce(each + np.log(_PRIOR_WEIGHTS), axis=1)
    return evidence


def estimate(differences: Floats) -> float:
    """Returns the mean, with outliers clipped to a band around the median."""
    middle = median(differences)
    limit = _CLIP_MEDIANS * median(np.abs(differences - middle))
    return middle + float(np.clip(differences - middle, -limit, limit).mean())


def interval(differences: Floats, alpha: float) -> tuple[float, float] | None:
    """Returns the range of centres that the evidence has not ruled out, or None while it is unbounded."""
    middle, needed = estimate(differences), -math.log(alpha)
    width = max(float(differences.std()), RESOLUTION)
    ends = []
    for side in (-width, width):
        ruled_out = log_evidence(differences, middle + side * _COARSE) >= needed
        if not ruled_out[-1]:
            return None
        last = int(np.flatnonzero(~ruled_out).max(initial=0))
        distances = _COARSE[last] + (_COARSE[last + 1] - _COARSE[last]) * _FINE
        kept = log_evidence(differences, middle + side * distances[:-1]) < needed
        ends.append(middle + side * float(distances[np.flatnonzero(kept).max(initial=0) + 1]))
    return ends[0], ends[1]


def without_outliers(differences: Sequence[float], deviation: float, one_in: int = 3) -> list[float]:
    """Drops the differences that are far from the median, the farthest first, and no more than one in so many."""
    if len(differences) < one_in:
        return list(differences)
    middle = statistics.median(differences)
    ranked = sorted(differences, key=lambda one: abs(one - middle))
    limit = _OUTLIER_DEVIATIONS * max(deviation, 1.4826 * abs(ranked[len(ranked) // 2] - middle))
    sure = len(ranked) - len(ranked) // one_in
    return [one for rank, one in enumerate(ranked) if rank < sure or abs(one - middle) <= limit]


def known_noise_interval(
    differences: Sequence[float], deviation: float, degrees_of_freedom: float, alpha: float
) -> tuple[float, tuple[float, float] | None]:
    """Returns the estimate and the interval of the same test, where earlier pairs have shown the noise.

    They enter as further observations of the variance alone, and the interval then has a closed form.
    """
    kept = without_outliers(differences, deviation, one_in=4)
    count, mean = len(kept), statistics.fmean(kept)
    own = sum((one - mean) ** 2 for one in kept)
    if own > (count - 1) * (_OUTLIER_DEVIATIONS * deviation) ** 2 / 2:
        degrees_of_freedom = 0  # these pairs are not like the earlier ones, so those cannot vouch for them
    squares = degrees_of_freedom * deviation**2 + own
    reach = 1 + count * _KNOWN_NOISE_PRIOR
    needed = (math.sqrt(reach) / alpha) ** (2 / (degrees_of_freedom + count))
    if needed >= reach:
        return mean, None
    margin = math.sqrt(squares * (needed - 1) / (count * (1 - needed / reach)))
    return mean, (mean - margin, mean + margin)


def log_odds(differences: Sequence[float], size: float, deviation: float) -> float:
    """Returns the log likelihood ratio of a step of `size` against none, for normal noise with rare outliers."""
    reach = max(2.5 * deviation, abs(size) / 2)
    offsets = (min(max(one - size / 2, -reach), reach) for one in without_outliers(differences, deviation))
    return size * sum(offsets) / deviation**2

"""A t-test that may be looked at after every observation, and the interval that inverts it."""

import math

import numpy as np

from gpubench_ops.analysis.scale import RESOLUTION, Floats, median

# The squared effect sizes that the test bets on, from one noise width to exact repeats, and the stakes.
_EFFECTS = np.array([1.0, 30.0, 1e3, 1e8])
_STAKES = np.array([0.6, 0.25, 0.1, 0.05])
_CLIP_MEDIANS = 2.5
_COARSE = np.concatenate([[0.0], np.geomspace(1e-2, 1e6, 25)])
_FINE = np.linspace(0, 1, 25)


def log_evidence(differences: Floats, centres: Floats) -> Floats:
    """The log e-value against each of `centres` being the true difference.

    It is the Bayes factor of a scale-free t-test, so at the true centre it ever reaches 1 / alpha with a
    chance of at most alpha. Outliers are clipped by size alone, which leaves their signs fair.
    """
    count = len(differences)
    offsets = differences - centres[:, None]
    limit = _CLIP_MEDIANS * np.sort(np.abs(offsets), axis=1)[:, count // 2, None]
    offsets = np.minimum(np.maximum(offsets, -limit), limit)
    power = np.einsum("ij,ij->i", offsets, offsets)
    agreement = np.minimum(offsets.sum(axis=1) ** 2 / (count * (power + RESOLUTION**2)), 1.0)
    reach = count * _EFFECTS
    each = -0.5 * np.log1p(reach) - count / 2 * np.log1p(-agreement[:, None] * reach / (1 + reach))
    evidence: Floats = np.logaddexp.reduce(each + np.log(_STAKES), axis=1)
    return evidence


def estimate(differences: Floats) -> float:
    """The mean with outliers pulled in."""
    middle = median(differences)
    limit = _CLIP_MEDIANS * median(np.abs(differences - middle))
    return middle + float(np.clip(differences - middle, -limit, limit).mean())


def interval(differences: Floats, alpha: float) -> tuple[float, float] | None:
    """The centres that the evidence has not ruled out, or None while it rules out none."""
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

"""Finds which of many possible effects best explain a few measurements.

This is Bayesian variable selection in a linear model (George and McCulloch, 1993). Each effect is absent, or has a
normal size. The noise is one of several covariances, which are weighed by Bayes' rule. The search is a tabu search.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from gpubench_ops.analysis.scale import Floats

# Two outliers may explain what neither does alone, so the search goes on for so many moves that gain nothing.
_IDLE_MOVES = 4


class Explanation(NamedTuple):
    score: float  # its log probability, up to a constant
    sizes: dict[int, float]  # of the effects that it has, by position


class Selection:
    """`effects` has a column for each effect, with what it adds to each measurement at its usual size."""

    def __init__(
        self,
        measured: Floats,
        effects: Floats,
        log_odds: Sequence[float],
        covariances: Floats,
        log_weights: Floats,
    ) -> None:
        both = np.column_stack([effects, measured])
        self._products = both.T @ np.linalg.solve(covariances, both[None])
        self._scores = log_weights - (np.linalg.slogdet(covariances)[1] + self._products[:, -1, -1]) / 2
        self._log_odds = np.array(log_odds)

    def best(self, without: Collection[int] = ()) -> Explanation:
        """Returns the likeliest explanation, with sizes in multiples of the usual ones."""
        products, scores, count = self._products.copy(), self._scores, len(self._log_odds)
        signs, moves, idle = np.ones(count), list[int](), 0  # a sign is -1 while the effect is in
        best = Explanation(float(np.logaddexp.reduce(scores)), {})
        while idle < _IDLE_MOVES and len(closed := {*without, *moves[-_IDLE_MOVES:]}) < count:
            # Taking one effect in or out changes the covariance by rank one (Sherman and Morrison).
            pivots = 1 + signs * np.einsum("kii->ki", products)[:, :-1]
            gains = signs * (products[:, :-1, -1] ** 2 / pivots / 2 + self._log_odds) - np.log(pivots) / 2
            totals = np.logaddexp.reduce(scores[:, None] + gains)
            totals[list(closed)] = -np.inf
            moves.append(at := int(totals.argmax()))
            column, scores = products[:, at], scores + gains[:, at]
            products -= (signs[at] / pivots[:, at, None] * column)[:, :, None] * column[:, None]
            signs[at], idle = -signs[at], idle + 1
            if totals[at] > best.score + 1e-6:
                sizes = np.exp(scores - totals[at]) @ products[:, :-1, -1]
                chosen = {int(one): float(sizes[one]) for one in np.flatnonzero(signs < 0)}
                best, idle = Explanation(float(totals[at]), chosen), 0
        return best

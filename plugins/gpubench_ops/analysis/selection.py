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
        self._both = np.column_stack([effects, measured])
        self._weighed = np.linalg.inv(covariances) @ self._both
        # Of all the products of two columns, a search needs these, and the rows of the few effects that it tries.
        self._squares = np.einsum("mi,kmi->ki", self._both, self._weighed)
        self._fits = measured @ self._weighed
        self._scores = log_weights - (np.linalg.slogdet(covariances)[1] + self._fits[:, -1]) / 2
        self._log_odds = np.array(log_odds)

    def best(self, without: Collection[int] = ()) -> Explanation:
        """Returns the likeliest explanation, with sizes in multiples of the usual ones."""
        squares, fits, scores, count = self._squares, self._fits, self._scores, len(self._log_odds)
        signs, moves, idle = np.ones(count), list[int](), 0  # a sign is -1 while the effect is in
        rows, factors = np.empty((len(scores), 0, count + 1)), np.empty((len(scores), 0))  # of each move
        best = Explanation(float(np.logaddexp.reduce(scores)), {})
        while idle < _IDLE_MOVES and len(closed := {*without, *moves[-_IDLE_MOVES:]}) < count:
            # Taking one effect in or out changes the covariance by rank one (Sherman and Morrison).
            pivots = 1 + signs * squares[:, :-1]
            moved = scores[:, None] + signs * (fits[:, :-1] ** 2 / pivots / 2 + self._log_odds)
            moved -= np.log(pivots) / 2
            highest = moved.max(axis=0)
            totals = highest + np.log(np.exp(moved - highest).sum(axis=0))
            totals[list(closed)] = -np.inf
            moves.append(at := int(totals.argmax()))
            row = self._weighed[:, :, at] @ self._both - ((factors * rows[:, :, at])[:, None] @ rows)[:, 0]
            factor, scores = signs[at] / pivots[:, at, None], moved[:, at]
            squares, fits = squares - factor * row**2, fits - factor * row[:, -1:] * row
            rows, factors = np.hstack([rows, row[:, None]]), np.hstack([factors, factor])
            signs[at], idle = -signs[at], idle + 1
            if totals[at] > best.score + 1e-6:
                sizes = np.exp(scores - totals[at]) @ fits[:, :-1]
                chosen = {int(one): float(sizes[one]) for one in np.flatnonzero(signs < 0)}
                best, idle = Explanation(float(totals[at]), chosen), 0
        return best

"""Least squares for the three shapes of a memory formula, with outliers set aside."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from gpubench_ops.suites.vram_sweep.formula import Floats, Shape, terms

Mask = NDArray[np.bool_]

PARAMETERS: dict[Shape, int] = {"line": 2, "curve": 3, "bend": 4}
ROUNDING_MIB = 12**-0.5  # the standard deviation of rounding to whole MiB, as drivers do
# A point is an outlier only past both. They are judgements, strict because a sweep has few points to lose.
OUTLIER_P = 0.001
OUTLIER_SHARE = 0.01
# These two only bound the time of a fit.
MAX_KNEES = 400
MAX_FOLDS = 20


@dataclass(frozen=True)
class Solution:
    shape: Shape
    knee: float | None
    coefficients: Floats
    unit_covariance: Floats
    squared_error: float
    degrees_of_freedom: int

    @property
    def scatter(self) -> float:
        return max(float(np.sqrt(self.squared_error / max(1, self.degrees_of_freedom))), float(ROUNDING_MIB))

    def predict(self, x: Floats) -> Floats:
        return terms(self.shape, x, self.knee)[:, : len(self.coefficients)] @ self.coefficients

    def studentized_residuals(self, x: Floats, y: Floats) -> Floats:
        """Returns the studentized residuals of points that the fit did not see."""
        rows = terms(self.shape, x, self.knee)
        leverage = np.maximum(((rows @ self.unit_covariance) * rows).sum(axis=1), 0)
        return np.asarray(np.abs(y - self.predict(x)) / (self.scatter * np.sqrt(1 + leverage)))


class Peaks:
    """Memory at distinct, ascending batch sizes. A mask picks the points that a fit may see."""

    def __init__(self, x: Floats, y: Floats) -> None:
        self.x, self.y = x, y

    def solve(self, shape: Shape, seen: Mask) -> Solution:
        """Fits a shape to the seen points by ordinary least squares."""
        x, y = self.x[seen], self.y[seen]
        knee = self._best_knee(x, y) if shape == "bend" else None
        design = terms(shape, x, knee)
        inverse = _inverse(design)
        # The knee is found by search, so its column counts only towards the covariance.
        coefficients = inverse @ y if knee is None else _inverse(design[:, :3]) @ y
        errors = y - design[:, : len(coefficients)] @ coefficients
        spare = len(x) - PARAMETERS[shape]
        return Solution(shape, knee, coefficients, inverse @ inverse.T, float(errors @ errors), spare)

    def _best_knee(self, x: Floats, y: Floats) -> float:
        """Returns the knee that cuts the squared error most, by grid search."""
        # Two points lie well clear on each side, or one stray reading could pass for a bend.
        last = len(self.x) - 1
        positions = np.linspace(1.25, last - 1.25, MAX_KNEES)
        knees = np.unique(np.interp(positions, np.arange(last + 1), self.x).round())
        line, _ = np.linalg.qr(terms("line", x, None))
        hinges = np.maximum(x[:, None] - knees, 0)
        hinges -= line @ (line.T @ hinges)
        gains = (y @ hinges) ** 2 / np.maximum((hinges**2).sum(axis=0), 1e-6)
        return float(knees[np.argmax(gains >= gains.max() * (1 - 1e-9))])

    def held_out_pct(self, shape: Shape, kept: Mask) -> Floats:
        """Returns each point's cross-validated error: leave-one-out, or k-fold beyond MAX_FOLDS points."""
        predicted = np.empty_like(self.y)
        folds = np.arange(len(self.x)) % MAX_FOLDS
        for fold in np.unique(folds):
            held_out = folds == fold
            predicted[held_out] = self.solve(shape, kept & ~held_out).predict(self.x[held_out])
        return 100 * (predicted / self.y - 1)

    def inliers(self, shape: Shape) -> Mask:
        """Returns the points that are no outliers.

        It fits the best three quarters by least trimmed squares (Rousseeuw 1984), and then takes back each point
        that agrees with that fit.
        """
        count = len(self.x)
        core = max(count - count // 4, PARAMETERS[shape] + 2)
        everything = np.ones(count, dtype=bool)
        if core >= count:
            return everything
        starts = [self._off_repeated_median(), self.held_out_pct(shape, everything) * self.y]
        cores = [self._concentrate(shape, errors, core) for errors in starts]
        kept = min(cores, key=lambda mask: self.solve(shape, mask).squared_error)
        while True:
            solution = self.solve(shape, kept)
            limit = special.stdtrit(solution.degrees_of_freedom, 1 - OUTLIER_P / 2)
            close = np.abs(self.y - solution.predict(self.x)) <= OUTLIER_SHARE * self.y
            agreeing = ~kept & (close | (solution.studentized_residuals(self.x, self.y) <= limit))
            if not agreeing.any():
                return kept
            kept = kept | agreeing

    def _off_repeated_median(self) -> Floats:
        """Returns the residuals from the repeated-median line (Siegel 1982), which outliers cannot pull."""
        others = ~np.eye(len(self.x), dtype=bool)
        slopes = (self.y[:, None] - self.y)[others] / (self.x[:, None] - self.x)[others]
        levels = self.y - np.median(np.median(slopes.reshape(len(self.x), -1), axis=1)) * self.x
        return np.asarray(levels - np.median(levels))

    def _concentrate(self, shape: Shape, errors: Floats, size: int) -> Mask:
        """Improves a subset by the concentration steps of FAST-LTS (Rousseeuw and Van Driessen 2006)."""
        for _ in range(3):
            kept = np.zeros(len(self.x), dtype=bool)
            kept[np.argsort(np.abs(errors), kind="stable")[:size]] = True
            errors = self.y - self.solve(shape, kept).predict(self.x)
        return kept


def _inverse(design: Floats) -> Floats:
    sizes = np.maximum(np.abs(design).max(axis=0), 1)
    return np.asarray(np.linalg.pinv(design / sizes, rcond=1e-10) / sizes[:, None])

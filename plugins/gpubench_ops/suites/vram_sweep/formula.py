"""A memory formula: what it predicts, and how far above that a run may land."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from gpubench_ops.records import Record, Status

Shape = Literal["line", "bend", "curve"]
Floats = NDArray[np.float64]

UPPER_BOUND_CONFIDENCE = (
    0.99  # stricter than the usual 95%, since a batch that is too large ends a training run
)


class BatchRun(Record):
    """One run of a sweep. It has no `mib` if it failed, or if the machine could not say."""

    batch_size: int
    mib: float | None = None
    status: Status = Status.OK


class Estimate(Record):
    """A coefficient and its 95% interval."""

    value: float
    low: float
    high: float


class FittedPoint(Record):
    batch_size: int
    mib: float  # the median, where the batch size was run more than once
    held_out_pct: float  # the error of a fit that did not see this point
    outlier: bool = False


def terms(shape: Shape, batch: ArrayLike, knee: float | None) -> Floats:
    """Returns the design matrix, with one row per batch size.

    A bend's last column carries the uncertainty of its knee into the covariance (Muggeo 2003, Estimating
    regression models with unknown break-points).
    """
    x = np.atleast_1d(np.asarray(batch, dtype=float))
    columns = [np.ones_like(x), x]
    if shape == "curve":
        columns.append(x**2)
    elif knee is not None:
        columns += [np.maximum(x - knee, 0), (x > knee).astype(float)]
    return np.column_stack(columns)


class Formula(Record):
    """`intercept + slope x batch`. A curve adds `extra x batch^2`, a bend `extra x (batch - knee)`."""

    shape: Shape
    intercept: Estimate
    slope: Estimate
    extra: Estimate | None = None
    knee: float | None = None
    points: tuple[FittedPoint, ...]
    out_of_memory_at: int | None = None
    line_held_out_pct: float  # a straight line's mean held-out error, which a bend or a curve had to beat
    scatter_mib: float
    degrees_of_freedom: int
    covariance: tuple[tuple[float, ...], ...]

    @property
    def fitted(self) -> list[FittedPoint]:
        return [point for point in self.points if not point.outlier]

    @property
    def span(self) -> tuple[int, int]:
        return self.fitted[0].batch_size, self.fitted[-1].batch_size

    @property
    def held_out_pct(self) -> float:
        """The worst held-out error, outliers aside."""
        return max(abs(point.held_out_pct) for point in self.fitted)

    @property
    def mean_slope(self) -> float:
        first, last = self.span
        return (self.predict(last) - self.predict(first)) / (last - first)

    @property
    def text(self) -> str:
        text = f"{self.intercept.value:.1f} {_signed(self.slope.value)} x batch"
        if self.extra is None:
            return text
        term = "batch^2" if self.knee is None else f"max(0, batch - {self.knee:.0f})"
        return f"{text} {_signed(self.extra.value)} x {term}"

    def predict(self, batch: float) -> float:
        values = [estimate.value for estimate in (self.intercept, self.slope, self.extra) if estimate]
        return float(terms(self.shape, batch, self.knee)[0, : len(values)] @ values)

    def margin(self, batch: float) -> float:
        """Returns how far the one-sided Student's t prediction bound lies above the prediction."""
        row = terms(self.shape, batch, self.knee)[0]
        variance = self.scatter_mib**2 + max(0.0, float(row @ np.array(self.covariance) @ row))
        return float(special.stdtrit(self.degrees_of_freedom, UPPER_BOUND_CONFIDENCE) * variance**0.5)

    def upper(self, batch: float) -> float:
        """Returns the memory that 99 runs in 100 stay under."""
        bound = self.predict(batch) + self.margin(batch)
        last = self.span[1]
        if batch <= last:
            return bound
        # Past the fitted points, trust no flattening, and take a high last reading for the start of a bend.
        slopes = [self.mean_slope] if self.shape != "line" else []
        slopes += [
            (point.mib - self.predict(last)) / (point.batch_size - last)
            for point in self.points
            if point.batch_size > last
        ]
        return max([bound, *(self.upper(last) + slope * (batch - last) for slope in slopes)])


def _signed(value: float) -> str:
    return f"{'-' if value < 0 else '+'} {abs(value):.5g}"

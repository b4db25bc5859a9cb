"""The scale that the statistics work on, and the robust estimates that they share."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Better = Literal["higher", "lower"]

# Differences below this are rounding, not measurement.
RESOLUTION = 1e-9
_MAD_TO_SD = 1.4826  # for normal noise, the standard deviation over the median absolute deviation
_LARGEST_LOG = 700.0  # exp() overflows a float at 709.8


def percent_change(old: float, new: float) -> float:
    """Returns 100 x (new / old - 1). A change away from zero has no ratio, and counts as 100% up or down."""
    if old == 0:
        return math.copysign(100.0, new) if new else 0.0
    return 100 * (new / old - 1)


def log_ratio(old: float, new: float) -> float:
    """Returns the logarithm of new over old. Unless both are positive, it is their difference over their size."""
    return math.log(new / old) if old > 0 and new > 0 else (new - old) / (max(abs(old), abs(new)) or 1)


def worse_sign(better: Better) -> int:
    """Returns +1 where a rise is worse, and -1 where a fall is."""
    if better not in ("higher", "lower"):
        raise ValueError(f"better must be 'higher' or 'lower', not {better!r}")
    return 1 if better == "lower" else -1


def without_gaps(values: Iterable[float | None]) -> tuple[Floats, NDArray[np.intp]]:
    """Returns the finite values, and the index that each one had."""
    array = np.array(list(values), dtype=np.float64)
    if array.ndim != 1:
        raise ValueError("a series is a flat sequence of numbers")
    kept = np.flatnonzero(np.isfinite(array))
    return array[kept], kept


@dataclass(frozen=True)
class Scale:
    """Transforms a series so that a difference of 0.01 is about 1%.

    A positive series becomes its logarithms. Any other is divided by `unit`, its typical size.
    """

    unit: float | None = None

    @classmethod
    def of(cls, values: Floats) -> "Scale":
        if (values > 0).all():
            return cls()
        sizes = np.abs(values[values != 0])
        # The bound keeps squares finite when sizes differ by hundreds of orders of magnitude.
        return cls(max(median(sizes), float(sizes.max()) * 1e-100) if sizes.size else 1.0)

    def forward(self, values: Floats) -> Floats:
        return np.log(values) if self.unit is None else values / self.unit

    def back(self, level: float) -> float:
        return math.exp(min(level, _LARGEST_LOG)) if self.unit is None else level * self.unit

    def percent(self, level: float, difference: float) -> float:
        """Returns the change in percent from `level` to `level + difference`, both on this scale."""
        if self.unit is None:
            return 100 * math.expm1(min(difference, _LARGEST_LOG))
        return percent_change(level, level + difference)

    def interval(self, level: float, low: float, high: float) -> tuple[float, float]:
        """Returns the changes in percent for the differences `low` and `high`, the smaller first."""
        ends = self.percent(level, low), self.percent(level, high)
        return min(ends), max(ends)


def median(values: Floats) -> float:
    """Returns the median, several times faster than NumPy does on the short arrays used here."""
    ordered = np.sort(values)
    low, high = float(ordered[(len(ordered) - 1) // 2]), float(ordered[len(ordered) // 2])
    return low if low == high else low / 2 + high / 2


def spread(residuals: Floats) -> float:
    """Returns the residuals' standard deviation, without those beyond 3.5 MAD-based standard deviations."""
    sizes = np.sort(np.abs(residuals))
    limit = 3.5 * _MAD_TO_SD * sizes[len(sizes) // 2]
    core = sizes[: sizes.searchsorted(limit, side="right")]
    return math.sqrt(float(core @ core) / max(len(core) - 1, 1))


def centre(values: Floats, noise: float) -> float:
    """Returns the mean of the values within three times `noise` of the median.

    That resists outliers as a median does, and is nearly as precise as a mean.
    """
    middle = median(values)
    near = values[np.abs(values - middle) <= 3 * noise]
    return middle + float((near - middle).sum()) / len(near) if len(near) else middle


def autocorrelation(residuals: Floats, noise: float) -> float:
    """Returns the lag-1 autocorrelation, with outliers clipped, kept within 0 to 0.9.

    A short series underestimates it by about (1 + 3 rho) / n, which is added back (Kendall, "Note on bias in
    the estimation of autocorrelation", Biometrika, 1954).
    """
    if len(residuals) < 10 or noise <= RESOLUTION:
        return 0.0
    clipped = np.minimum(np.maximum(residuals, -2.5 * noise), 2.5 * noise)
    clipped -= clipped.sum() / len(clipped)
    power = float(clipped @ clipped)
    estimate = float(clipped[1:] @ clipped[:-1]) / power if power else 0.0
    return min(max(estimate + (1 + 3 * estimate) / len(clipped), 0.0), 0.9)


def mean_variance(count: int, rho: float) -> float:
    """Returns the variance of the mean of `count` neighbouring points of an AR(1) process of variance 1."""
    return ((1 + rho) / (1 - rho) - 2 * rho * (1 - rho**count) / (count * (1 - rho) ** 2)) / count


def normal_score(t: float, degrees_of_freedom: float) -> float:
    """Returns the z-score whose tail probability is that of Student's `t`, without its sign."""
    from scipy.special import ndtri, stdtr  # slow to import, and most commands never get here

    return -float(ndtri(stdtr(degrees_of_freedom, -abs(t))))


def t_quantile(probability: float, degrees_of_freedom: float) -> float:
    """Returns the value that Student's t stays below with this probability."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, probability))

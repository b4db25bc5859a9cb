"""What kind of number a measurement is, and the metrics that several suites share."""

import math
from typing import Literal

from gpubench_ops.records.base import Record, Scalar
from gpubench_ops.records.measurement import Direction, Point

# The nightly points of a quiet GPU wander by about this much (docs/figures.md), so less cannot be acted on.
DEFAULT_MIN_CHANGE_PCT = 1.0
# Load times and host memory move by a few percent with the disk and the allocator.
_NOISY_MIN_CHANGE_PCT = 5.0


class Metric(Record):
    """A change matters only if it reaches both `min_change_pct` and `min_change`, which is in `unit`."""

    name: str
    unit: str
    better: Direction
    quantity: Literal["speed", "memory", "output", "other"] = "other"
    watched: bool = True  # false for a number that is kept, but never alerts
    compared: bool = False  # `compare` gives it a row even though it is not watched
    min_change_pct: float = DEFAULT_MIN_CHANGE_PCT
    min_change: float = 0.0
    repeats_exactly: bool = False  # the same build on the same machine gives the same value
    non_finite_fails: bool = False  # NaN or infinity is the program's failure, not a faulty reading
    has_limit: bool = False  # its suite fails a value beyond a limit, and the values within it are all alike
    checked: bool = False  # a time that is given only if the result was right
    family: int = 1  # how many series are judged together with this one; see `Suite.in_family`

    def smallest_pct(self, level: float) -> float:
        """Returns the smallest change that matters at this level. At zero, `min_change` is no share of anything."""
        return max(self.min_change_pct, 100 * self.min_change / abs(level) if level else 0)

    def smallest_log(self, level: float) -> float:
        """Returns the same as the logarithm of a ratio, which is what the statistics compare."""
        return math.log1p(self.smallest_pct(level) / 100)

    @property
    def family_odds(self) -> float:
        """The further log odds that a finding needs, for its family to raise no more false ones than one series."""
        return math.log(self.family)

    @property
    def family_runs(self) -> int:
        """The further runs that must agree with a finding. No interval allows for one run in ten being an outlier."""
        return math.ceil(math.log10(self.family))

    def family_score(self, score: float) -> float:
        """Returns the standard errors that chance reaches in the whole family as seldom as `score` in one series."""
        return math.sqrt(score**2 + 2 * self.family_odds)

    def at(self, test: str, **params: Scalar) -> Point:
        """Returns the point that measures this metric on a test."""
        return Point(
            test=test,
            metric=self.name,
            unit=self.unit,
            better=self.better,
            params=params,
            watched=self.watched,
        )


TOKENS_PER_S = Metric(name="tokens_per_s", unit="tokens/s", better="higher", quantity="speed")
LOAD_S = Metric(
    name="load_s", unit="s", better="lower", quantity="speed", min_change_pct=_NOISY_MIN_CHANGE_PCT
)
WALL_S = Metric(
    name="wall_s", unit="s", better="lower", quantity="speed", min_change_pct=_NOISY_MIN_CHANGE_PCT
)
KERNEL_US = Metric(name="kernel_us", unit="us", better="lower", quantity="speed")
GPU_US = Metric(name="gpu_us", unit="us", better="lower", quantity="speed")  # all kernels of one sample
PEAK_VRAM_MIB = Metric(
    name="peak_vram_mib", unit="MiB", better="lower", quantity="memory", repeats_exactly=True
)
# One GPU's part of a job on several. The total is what is watched.
GPU_VRAM_MIB = PEAK_VRAM_MIB.replace(name="gpu_vram_mib", watched=False)
PEAK_RAM_MIB = Metric(
    name="peak_ram_mib", unit="MiB", better="lower", quantity="memory", min_change_pct=_NOISY_MIN_CHANGE_PCT
)
SHARED_METRICS = (TOKENS_PER_S, LOAD_S, WALL_S, KERNEL_US, GPU_US, PEAK_VRAM_MIB, PEAK_RAM_MIB)

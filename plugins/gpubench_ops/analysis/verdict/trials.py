"""What a series' pairs say of any two builds, given the noise that its earlier pairs showed.

Differences are logarithms of ratios, signed so that up is worse.
"""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.noise import Noise, pair_noise
from gpubench_ops.analysis.scale import log_ratio, worse_sign
from gpubench_ops.analysis.sequential import log_odds, without_outliers
from gpubench_ops.records import Metric, Purpose, Status
from gpubench_ops.records.change import Change, Observation
from gpubench_ops.records.history import BuildPair

# The chance that two builds which are alike are ever called different.
_ALPHA = 1e-4
# Two processes that were slow by chance can agree.
_FEWEST_PAIRS = 3
# Enough for a change of 0.7 times one pair's noise. A smaller one is left undecided.
MOST_PAIRS = 60
# A few processes in a hundred end like this by chance, so it takes three in a row to believe them.
BY_CHANCE = (Status.CRASHED, Status.DEVICE_LOST, Status.TIMEOUT)
FAILURES_TO_BELIEVE = 3
# Until a series has shown its own, a pair's noise is taken as this, with the weight of two pairs. It only steers
# the spending of pairs: no change is ever called on it.
_USUAL_NOISE, _USUAL_WEIGHT = 0.015, 2
# The smallest loss that is looked for, in standard deviations of one pair. Tuned, on benchmarks/simulated_lab.py.
_SOUGHT_DEVIATIONS = 1.4
_PROVING_DEVIATIONS = 5.0  # standard errors, fewer than which prove no change


def does_not_run(side: Sequence[Observation]) -> bool:
    """Tells whether a build's latest processes show that it gives no value."""
    needed = FAILURES_TO_BELIEVE if not side or side[-1].failure in (*BY_CHANCE, None) else 1
    return len(side) >= needed and all(one.value is None for one in side[-needed:])


@dataclass(frozen=True, eq=False)
class Trial:
    """All the pairs of two builds. `noise` is what was known before the first, so later nights change nothing."""

    old: str
    new: str
    pairs: tuple[BuildPair, ...]
    metric: Metric
    min_change: float
    noise: Noise

    @property
    def sides(self) -> tuple[list[Observation], list[Observation]]:
        return [pair.old for pair in self.pairs], [pair.new for pair in self.pairs]

    @cached_property
    def differences(self) -> list[float]:
        sign = worse_sign(self.metric.better)
        values = ((pair.old.value, pair.new.value) for pair in self.pairs)
        return [sign * log_ratio(old, new) for old, new in values if old is not None and new is not None]

    @cached_property
    def deviation(self) -> float:
        """The noise of one pair, from the earlier pairs and these."""
        own = without_outliers(self.differences, self.noise.deviation or _USUAL_NOISE)
        mean, known = sum(own) / max(len(own), 1), self.noise.degrees_of_freedom
        weight = max(_USUAL_WEIGHT - known / 4, 0)
        usual = 0 if self.metric.repeats_exactly else _USUAL_NOISE
        squares = sum((one - mean) ** 2 for one in own) + known * self.noise.deviation**2 + weight * usual**2
        return max(math.sqrt(squares / (max(len(own) - 1, 0) + known + weight)), self.min_change / 4, 1e-6)

    @property
    def size(self) -> float:
        return statistics.fmean(without_outliers(self.differences, self.deviation) or [0.0])

    @property
    def sought(self) -> float:
        """The smallest loss that is looked for. Half of it, where a test turns, is never under the minimum change."""
        return max(2 * self.min_change, _SOUGHT_DEVIATIONS * self.deviation)

    @cached_property
    def direction(self) -> int:
        """Is 1 once the new build is proven worse, -1 once it is proven better, and until then 0."""
        if len(self.differences) < _FEWEST_PAIRS:
            return 0
        values = tuple((pair.old.value, pair.new.value) for pair in self.pairs[:MOST_PAIRS])
        decision = _first_decision(values, self.metric, self.noise)
        return decision if decision * self.size >= self.min_change / 2 else 0

    @cached_property
    def is_spent(self) -> bool:
        """Whether more pairs are pointless: they are used up, or a side does not run."""
        return len(self.pairs) >= MOST_PAIRS or any(map(does_not_run, self.sides))

    def log_odds(self, size: float) -> float:
        """Returns the log odds that the builds differ by `size`, rather than not at all."""
        return log_odds(self.differences, size, self.deviation)

    def rules_out(self, loss: float, gain: float, bound: float) -> bool:
        """Tells whether neither such a loss nor such a gain has log odds above `-bound`."""
        fewest = 1 if self.metric.repeats_exactly else 2
        return len(self.differences) >= fewest and max(self.log_odds(loss), self.log_odds(-gain)) <= -bound

    def is_open(self, loss: float, gain: float, bound: float) -> bool:
        return not (self.direction or self.is_spent or self.rules_out(loss, gain, bound))

    def lacking(self, loss: float, bound: float) -> int:
        """Returns how many more pairs it will take at least, by a low guess, to prove a change or rule out `loss`."""
        count, size = len(self.differences), abs(self.size)
        if count < 2:
            return max(1, 2 - len(self.pairs))
        if size > loss / 2:
            needed = min((_PROVING_DEVIATIONS * self.deviation / size) ** 2, 2 * count) - count
        else:
            needed = (bound + self.log_odds(math.copysign(loss, self.size))) * (self.deviation / loss) ** 2
        return max(1, min(round(needed), MOST_PAIRS - len(self.pairs)))

    @cached_property
    def change(self) -> Change:
        return change_between(*self.sides, self.metric, "adjacent pairs", alpha=ALPHA, pair_noise=self.noise)


# A series is judged again after every step of a search, and all but one of its trials are as they were.
_trial = lru_cache(maxsize=1024)(Trial)
_pair_noise = lru_cache(maxsize=1024)(pair_noise)


@lru_cache(maxsize=4096)
def _first_decision(
    values: tuple[tuple[float | None, float | None], ...], metric: Metric, noise: Noise
) -> int:
    """Returns the first outcome that the sequential test reached, so that a few more pairs cannot make it waver."""
    whole = [(a, b) for a, b in values if a is not None and b is not None]
    if len(whole) < _FEWEST_PAIRS:
        return 0
    if earlier := _first_decision(values[:-1], metric, noise):
        return earlier
    old, new = ([Observation(pair[side]) for pair in whole] for side in (0, 1))
    outcome = change_between(old, new, metric, "adjacent pairs", alpha=_ALPHA, pair_noise=noise).outcome
    return {"worse": 1, "better": -1}.get(outcome, 0)


class Trials:
    """A series' pairs, by their two builds."""

    def __init__(self, pairs: Sequence[BuildPair], metric: Metric, min_change: float) -> None:
        self.metric, self.min_change = metric, min_change
        self._pairs = pairs
        self._positions: dict[tuple[str, str], list[int]] = defaultdict(list)
        for position, pair in enumerate(pairs):
            self._positions[pair.old_build, pair.new_build].append(position)
        self._trials: dict[tuple[str, str], Trial] = {}

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._positions)

    def count(self, old: str, new: str) -> int:
        return len(self._positions.get((old, new), ())) + len(self._positions.get((new, old), ()))

    def of(self, old: str, new: str) -> Trial:
        if (old, new) not in self._trials:
            positions = sorted({*self._positions.get((old, new), ()), *self._positions.get((new, old), ())})
            found = (self._pairs[position] for position in positions)
            pairs = tuple(pair if pair.old_build == old else pair.reversed() for pair in found)
            noise = self.noise(before=positions[0] if positions else None)
            self._trials[old, new] = _trial(old, new, pairs, self.metric, self.min_change, noise)
        return self._trials[old, new]

    def noise(self, before: int | None = None) -> Noise:
        """Returns the noise of one pair, as the pairs before this position show it."""
        positions, deviations = self._deviations
        end = len(deviations) if before is None else bisect_left(positions, before)
        return _pair_noise(tuple(deviations[max(0, end - MOST_PAIRS) : end]), self.min_change / 10)

    @cached_property
    def _deviations(self) -> tuple[list[int], list[float]]:
        """The differences between neighbouring pairs that should have been alike, each with its later position.

        A night's first pair is set against the night before: it gets a second only if it looks odd.
        """
        latest: dict[object, float] = {}
        nights: set[object] = set()
        positions, deviations = [], []
        for position, pair in enumerate(self._pairs):
            if pair.old.value is None or pair.new.value is None:
                continue
            group: object = (pair.old_build, pair.new_build)
            if pair.purpose is Purpose.NIGHTLY and pair.night not in nights:
                nights.add(pair.night)
                group = pair.old_build
            difference = log_ratio(pair.old.value, pair.new.value)
            if group in latest:
                positions.append(position)
                deviations.append((difference - latest[group]) / math.sqrt(2))
            latest[group] = difference
        return positions, deviations

    @cached_property
    def broken(self) -> set[str]:
        """The builds that gave no value while the other side of their pairs did."""
        sides: dict[str, list[Observation]] = defaultdict(list)
        for pair in self._pairs:
            if pair.old.value is not None:
                sides[pair.new_build].append(pair.new)
            if pair.new.value is not None:
                sides[pair.old_build].append(pair.old)
        return {build for build, side in sides.items() if does_not_run(side)}

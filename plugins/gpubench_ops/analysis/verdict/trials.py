"""What a series' pairs say of any two builds on one machine, given the noise that its earlier pairs showed.

Differences are logarithms of ratios, signed so that up is worse.
"""

import math
import statistics
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from gpubench_ops.analysis.agreement import NOISY_PAIR, turns_agree
from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.noise import Noise, pair_noise
from gpubench_ops.analysis.scale import log_ratio, worse_sign
from gpubench_ops.analysis.scatter import LARGEST
from gpubench_ops.analysis.sequential import log_odds, without_outliers
from gpubench_ops.analysis.verdict.evidence import Suspected
from gpubench_ops.records import Metric, Purpose, Status
from gpubench_ops.records.change import Change, Method, Observation
from gpubench_ops.records.history import BuildPair, Step

# The chance that two builds which are alike are ever called different.
_ALPHA = 1e-4
# The same for a proven culprit and its parent, at about the size that it has elsewhere. No search picked the two for
# this series, and a mistake is one more row in a true alert.
_ALPHA_IF_EXPECTED, _LIKE = 0.01, 2
# Two processes that were slow by chance can agree.
FEWEST_PAIRS = 3
# Between two modes; tuned. Until a new machine has had so many pairs, it may have a slow mode that has not shown.
# That would give as many pairs of one slow and one fast process, the same way round, one time in 500 at most.
SMALLEST_GAP, _PAIRS_TO_TRY = math.log(1.25), 5
# Enough for a change of 0.7 times one pair's noise. A smaller one is left undecided.
MOST_PAIRS = 60
_ENOUGH_PAIRS = 20  # to know the noise by
# A few processes in a hundred end like this by chance, so it takes three in a row to believe them.
BY_CHANCE = (Status.CRASHED, Status.DEVICE_LOST, Status.TIMEOUT)
FAILURES_TO_BELIEVE = 3
_FAILURES_IF_FLAKY = 12  # of a build that has run again after a failure; one in five may still give a value
# Until a series has shown its own, a pair's noise is taken as this, with the weight of two pairs. It only steers
# the spending of pairs: no change is ever called on it.
USUAL_NOISE, _USUAL_WEIGHT = 0.015, 2
# The smallest loss that is looked for, in standard deviations of one pair.
# Tuned, on benchmarks/detection/simulated_lab.py.
_SOUGHT_DEVIATIONS = 1.4
# Two builds count as alike at these log odds: a loss of just the size that is sought slips through one time in
# twenty, and a larger one hardly ever.
UNCHANGED = 3
# Standard errors, fewer than which prove no change.
_PROVING_DEVIATIONS = {_ALPHA: 5.0, _ALPHA_IF_EXPECTED: 3.5}
# Where there is no time for a proof, a change of this many standard errors is told as provisional. Until a series
# has shown its noise, one of its pairs is taken to be that of a noisy GPU.
_PLAIN_ERRORS, _HIGH_NOISE, _KNOWN_FREEDOM = 7, 0.05, 4


def way_of_failing(status: str | None) -> str | None:
    """One fault may end one process in a crash and the next in a hang."""
    return BY_CHANCE[0] if status in BY_CHANCE else status


def does_not_run(side: Sequence[Observation]) -> bool:
    """Tells whether a build's latest processes show that it gives no value."""
    needed = FAILURES_TO_BELIEVE if not side or side[-1].failure in (*BY_CHANCE, None) else 1
    if needed > 1 and any(a.value is None and b.value is not None for a, b in pairwise(side)):
        needed = _FAILURES_IF_FLAKY
    return len(side) >= needed and all(one.value is None for one in side[-needed:])


@dataclass(frozen=True, eq=False)
class Trial:
    """All the pairs of two builds on one machine. `noise` is that of the series' other pairs.

    With a `step`, they are proven to differ already. `elsewhere` has the differences that they made on other series.
    """

    old: str
    new: str
    pairs: tuple[BuildPair, ...]
    metric: Metric
    min_change: float
    noise: Noise
    machine: int = 0
    step: Step | None = None
    is_untried: bool = False  # its machine was new
    elsewhere: tuple[float, ...] = ()

    @property
    def method(self) -> Method:
        return self.pairs[0].method if self.pairs else "processes"

    @property
    def sides(self) -> tuple[list[Observation], list[Observation]]:
        return [pair.old for pair in self.pairs], [pair.new for pair in self.pairs]

    @property
    def whole_pairs(self) -> tuple[BuildPair, ...]:
        """Those in which both sides gave a value, in the order of `differences`."""
        return tuple(pair for pair in self.pairs if None not in (pair.old.value, pair.new.value))

    @cached_property
    def differences(self) -> list[float]:
        sign = worse_sign(self.metric.better)
        values = ((pair.old.value, pair.new.value) for pair in self.pairs)
        return [sign * log_ratio(old, new) for old, new in values if old is not None and new is not None]

    @cached_property
    def deviation(self) -> float:
        """The noise of one pair, from the earlier pairs and these."""
        own = without_outliers(self.differences, self.noise.deviation or USUAL_NOISE)
        mean, known = sum(own) / max(len(own), 1), self.noise.degrees_of_freedom
        weight = max(_USUAL_WEIGHT - known / 4, 0)
        usual = 0 if self.metric.repeats_exactly else USUAL_NOISE
        squares = sum((one - mean) ** 2 for one in own) + known * self.noise.deviation**2 + weight * usual**2
        return max(math.sqrt(squares / (max(len(own) - 1, 0) + known + weight)), self.min_change / 4, 1e-6)

    @cached_property
    def size(self) -> float:
        if self.step and len(self.differences) < FEWEST_PAIRS:
            return self._step_size(self.step)
        return statistics.fmean(without_outliers(self.differences, self.deviation) or [0.0])

    def _step_size(self, step: Step) -> float:
        sign = worse_sign(self.metric.better) * (1 if step.old_build == self.old else -1)
        return sign * log_ratio(step.change.old or 0, step.change.new or 0)

    @property
    def error(self) -> float:
        """The standard error of `size`."""
        return self.deviation / math.sqrt(max(len(self.differences), 1))

    @property
    def sought(self) -> float:
        """The smallest loss that is looked for. Half of it, where a test turns, is never under the minimum change."""
        return max(2 * self.min_change, self.metric.family_score(_SOUGHT_DEVIATIONS) * self.deviation)

    @property
    def is_faint(self) -> bool:
        """No question of a verdict takes so small a difference for a change."""
        return abs(self.size) < 2 * self.error

    def may_be_a_mode(self, pairs: int) -> bool:
        """A new machine may slow only some processes, and by chance only one side's of so few pairs."""
        return self.is_untried and pairs < _PAIRS_TO_TRY and abs(self.size) > SMALLEST_GAP

    @property
    def _alpha(self) -> float:
        is_expected = any(1 / _LIKE < self.size / one < _LIKE for one in self.elsewhere)
        return _ALPHA_IF_EXPECTED if is_expected else _ALPHA

    @cached_property
    def direction(self) -> int:
        """Is 1 once the new build is proven worse, -1 once it is proven better, and until then 0."""
        if self.step:
            decision = 1 if self._step_size(self.step) > 0 else -1
        elif len(self.differences) < FEWEST_PAIRS or self.is_faint:
            return 0  # the test would only take longer to say so
        elif self.may_be_a_mode(len(self.differences)):
            return 0
        else:
            values = tuple((pair.old.value, pair.new.value) for pair in self.pairs[:MOST_PAIRS])
            decision = _first_decision(values, self.metric, self.noise, self._alpha)
        return decision if decision * self.size >= self.min_change / 2 else 0

    @cached_property
    def is_plain(self) -> bool:
        """Whether every pair shows one clear change, though they are too few to prove it."""
        count, known = len(self.differences), self.noise.degrees_of_freedom
        if (
            count < 2 + self.metric.family_runs
            or abs(self.size) < self.sought
            or min(one / self.size for one in self.differences) < 0.6
        ):
            return False
        doubt = max(1 - known / _KNOWN_FREEDOM, 0)
        squares = (count - 1) * statistics.variance(self.differences) + known * self.noise.deviation**2
        variance = (squares + doubt * _HIGH_NOISE**2) / (count - 1 + known + doubt)
        return count * self.size**2 >= self.metric.family_score(_PLAIN_ERRORS) ** 2 * variance

    @property
    def joins(self) -> bool:
        """A pair that is far off may be a step or an outlier, so it joins no builds until others say which."""
        own = self.differences
        if len(own) >= FEWEST_PAIRS or self.direction or all(abs(one) <= LARGEST for one in own):
            return bool(own)
        return len(own) > 1 and max(own) - min(own) <= max(LARGEST, abs(self.size) / 2)

    def stands_for(self, processes: "Trial") -> bool:
        """Turns may prove a change that the processes bear out. Only processes can clear a build of one."""
        if processes.direction or not (processes.pairs and (self.direction or abs(self.size) >= self.sought)):
            return False
        ours, theirs = ([(pair.old, pair.new) for pair in one.pairs] for one in (processes, self))
        is_opposite = processes.size * math.copysign(1, self.size) < -processes.error
        return not is_opposite and turns_agree(ours, theirs, processes.error)

    def less(self, size: float) -> "Trial":
        """Returns its pairs as if the old build had had this much of the change already."""
        factor = math.exp(worse_sign(self.metric.better) * size)
        pairs = (
            p._replace(old=p.old._replace(value=p.old.value and p.old.value * factor)) for p in self.pairs
        )
        return replace(self, pairs=tuple(pairs), step=None)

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
        """Returns how many more pairs it will take at least, by a low guess, to prove a change or rule out `loss`.

        They run with no look between, and the guess is only as good as the pairs so far, so it at most doubles those.
        """
        count, size = len(self.differences), abs(self.size)
        if count < 2:
            return max(1, 2 - len(self.pairs))
        needed = (bound + self.log_odds(math.copysign(loss, self.size))) * (self.deviation / loss) ** 2
        if size > loss / 2:
            needed = min(needed, (_PROVING_DEVIATIONS[self._alpha] * self.deviation / size) ** 2 - count)
        return max(1, min(round(needed), count, MOST_PAIRS - len(self.pairs)))

    @cached_property
    def change(self) -> Change:
        """The change in value, which the pairs that have both show even if most of a side's processes fail."""
        if self.change_or_failure.has_values or not self.differences:
            return self.change_or_failure
        return replace(self, pairs=self.whole_pairs).change_or_failure

    @cached_property
    def change_or_failure(self) -> Change:
        if self.step and self.step.old_build == self.old and len(self.differences) < FEWEST_PAIRS:
            return self.step.change
        found = change_between(*self.sides, self.metric, "adjacent pairs", alpha=ALPHA, pair_noise=self.noise)
        return found if self.method == found.method else found.replace(method=self.method)


# A series is judged again after every step of a search, and all but one of its trials are as they were.
_trial = lru_cache(maxsize=1024)(Trial)
_pair_noise = lru_cache(maxsize=1024)(pair_noise)


@lru_cache(maxsize=4096)
def _first_decision(
    values: tuple[tuple[float | None, float | None], ...], metric: Metric, noise: Noise, alpha: float
) -> int:
    """Returns the first outcome that the sequential test reached, so that a few more pairs cannot make it waver."""
    whole = [(a, b) for a, b in values if a is not None and b is not None]
    if len(whole) < FEWEST_PAIRS + metric.family_runs:
        return 0
    if earlier := _first_decision(values[:-1], metric, noise, alpha):
        return earlier
    old, new = ([Observation(pair[side]) for pair in whole] for side in (0, 1))
    change = change_between(old, new, metric, "adjacent pairs", alpha=alpha / metric.family, pair_noise=noise)
    return {"worse": 1, "better": -1}.get(change.outcome, 0)


class Trials:
    """A series' pairs and steps, each with its machine's number.

    Pairs from two machines are never pooled. Those in `turns` are apart again, with noise and steps of their own.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[BuildPair, int]],
        metric: Metric,
        min_change: float,
        steps: Sequence[tuple[Step, int]] = (),
        turns: Sequence[tuple[BuildPair, int]] = (),
        method: Method = "processes",
        suspected: Suspected | None = None,
    ) -> None:
        self.metric, self.min_change, self._suspected = metric, min_change, suspected or {}
        self._pairs = [pair for pair, _ in pairs]
        self._machines = [machine for _, machine in pairs]
        self._stored = [
            (s, at) for s, at in steps if s.change.outcome != "same" and s.change.method == method
        ]
        self._turns = Trials(turns, metric, min_change, steps, (), "turns", suspected) if turns else None
        self._trials: dict[tuple[str, str, int | None], Trial] = {}

    @cached_property
    def _positions(self) -> dict[frozenset[str], dict[int, list[int]]]:
        found: dict[frozenset[str], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for position, (pair, machine) in enumerate(zip(self._pairs, self._machines, strict=True)):
            found[frozenset((pair.old_build, pair.new_build))][machine].append(position)
        return dict(found)

    @cached_property
    def _untried(self) -> set[int]:
        """The positions of a machine's first few pairs, if another machine had some before them."""
        found, earlier = set(), Counter[int]()
        for position, machine in enumerate(self._machines):
            if earlier[machine] < min(position, _PAIRS_TO_TRY):
                found.add(position)
            earlier[machine] += 1
        return found

    def pairs_since(self, machine: int) -> int:
        """Counts the whole pairs of any builds since a machine's first."""
        since = self._pairs[self._machines.index(machine) :] if machine in self._machines else []
        return sum(None not in (pair.old.value, pair.new.value) for pair in since)

    @cached_property
    def _steps(self) -> dict[frozenset[str], dict[int, Step]]:
        """The steps that stand: one that rests on a result which is gone leaves the other pairs to speak."""
        present = {id_ for pair in self._pairs for id_ in pair.result_ids}
        found: dict[frozenset[str], dict[int, Step]] = defaultdict(dict)
        for step, machine in self._stored:
            if step.old_build and step.new_build and step.result_ids <= present:
                found[frozenset((step.old_build, step.new_build))].setdefault(machine, step)
        return dict(found)

    @property
    def latest_machine(self) -> int:
        return self._machines[-1] if self._machines else 0

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(dict.fromkeys((pair.old_build, pair.new_build) for pair in self._pairs))

    def machines(self, old: str, new: str) -> list[int]:
        """Returns those on which two builds have been paired."""
        both = frozenset((old, new))
        return list({**self._steps.get(both, {}), **self._positions.get(both, {})})

    def of(self, old: str, new: str, machine: int | None = None) -> Trial:
        """Where any machine will do, it is the first that proved a difference, or else the one with most pairs."""
        if (old, new, machine) not in self._trials:
            if machine is None:
                each = [self.of(old, new, one) for one in self.machines(old, new) or [0]]
                trial = next(
                    (one for one in each if one.direction), max(each, key=lambda one: len(one.pairs))
                )
            else:
                trial = self.of_processes(old, new, machine)
                turns = self._turns and self._turns.of(old, new, machine)
                if turns and turns.stands_for(trial) and (turns.direction or turns.error < trial.error):
                    trial = turns
            self._trials[old, new, machine] = trial
        return self._trials[old, new, machine]

    def of_processes(self, old: str, new: str, machine: int) -> Trial:
        both = frozenset((old, new))
        positions = self._positions.get(both, {}).get(machine, ())
        found = (self._pairs[position] for position in positions)
        pairs = tuple(pair if pair.old_build == old else pair.reversed() for pair in found)
        step = self._steps.get(both, {}).get(machine)
        noise = self.noise(positions)
        is_untried = (
            any(first in self._untried for first in positions[:1]) and not self.metric.repeats_exactly
        )
        elsewhere = self._elsewhere(old, new) if self._suspected else ()
        return _trial(
            old, new, pairs, self.metric, self.min_change, noise, machine, step, is_untried, elsewhere
        )

    def _elsewhere(self, old: str, new: str) -> tuple[float, ...]:
        """A series whose own proof is undone may be the one that made the commit a suspect."""
        ends, sign = ((old, new), 1) if (old, new) in self._suspected else ((new, old), -1)
        changes = self._suspected.get(ends, ())
        if len(changes) <= (ends in self.undone):
            return ()
        return tuple(sign * abs(log_ratio(100, 100 + one)) for one in changes if one)

    def wants_turns(self, old: str, new: str, machine: int) -> bool:
        """Turns may need a server built, so the first pairs are processes, which often settle the matter."""
        own = self.of_processes(old, new, machine)
        if len(own.differences) < 2 or own.deviation < NOISY_PAIR or own.direction:
            return False
        turns = self._turns and self._turns.of(old, new, machine)
        if not (turns and turns.pairs):
            return True
        is_quieter = len(turns.pairs) < FEWEST_PAIRS or turns.deviation < own.deviation
        return is_quieter and turns.stands_for(own)

    @cached_property
    def undone(self) -> set[tuple[str, str]]:
        """The builds that were proven to differ by results of which some are excluded now."""
        steps = (step for step, _ in self._stored if step.old_build and step.new_build)
        named = {(str(step.old_build), str(step.new_build)) for step in steps}
        own = {builds for builds in named if frozenset(builds) not in self._steps}
        return own | self._turns.undone if self._turns else own

    @cached_property
    def with_steps_or_turns(self) -> set[frozenset[str]]:
        """The builds of which more is known than their pairs of processes."""
        own = {frozenset((str(step.old_build), str(step.new_build))) for step, _ in self._stored}
        return own.union(self._turns._positions, self._turns.with_steps_or_turns) if self._turns else own

    def inputs(self, builds: Sequence[frozenset[str]]) -> tuple[Any, ...]:
        """Returns all that these builds' sizes and errors are made from, where processes alone have paired them."""
        places = [list(self._positions.get(both, {}).items()) for both in builds]
        end = 1 + max((own[-1] for place in places for _, own in place), default=-1)
        values = [(p.old_build, p.old.value, p.new.value) for p in self._pairs[:end]]
        known = max(bisect_left(self._deviations[0], end), _ENOUGH_PAIRS + MOST_PAIRS)
        more = [both in self.with_steps_or_turns for both in builds]
        deviations = [own[:known] for own in self._deviations]
        return repr(self.metric), self.min_change, places, values, deviations, more

    def pooled(self, trials: Sequence[Trial]) -> Trial:
        """Returns several builds' pairs with one old build as if they were all the last one's."""
        pairs = tuple(pair for trial in trials for pair in trial.pairs)
        return (
            trials[0] if len(trials) == 1 else replace(trials[0], new=trials[-1].new, pairs=pairs, step=None)
        )

    @property
    def usual(self) -> Trial:
        """A trial that has no pairs yet, for its noise."""
        return self.of("", "")

    def new_steps(self) -> Iterator[Step]:
        """Yields what the pairs prove and no stored step says yet."""
        if self._turns:
            for step, machine in self._turns._proven():
                if self.of(str(step.old_build), str(step.new_build), machine).method == "turns":
                    yield step
        yield from (step for step, _ in self._proven() if step.change.method == "processes")

    def _proven(self) -> Iterator[tuple[Step, int]]:
        for machine, positions in (item for own in self._positions.values() for item in own.items()):
            first, last = self._pairs[positions[0]], self._pairs[positions[-1]]
            if len(positions) >= FEWEST_PAIRS:
                trial = self.of(first.old_build, first.new_build, machine)
                if trial.direction and not trial.step:
                    ids = frozenset(id_ for pair in trial.pairs for id_ in pair.result_ids)
                    yield (
                        Step(trial.old, trial.new, last.fingerprint_ids[1], last.night, trial.change, ids),
                        machine,
                    )

    def noise(self, own: Sequence[int] = ()) -> Noise:
        """Returns the noise of one pair, as the pairs before these show it. A series' first have the next instead."""
        positions, deviations = self._deviations
        end = bisect_left(positions, own[0]) if own else len(deviations)
        known = deviations[max(0, end - MOST_PAIRS) : end]
        if own and end < _ENOUGH_PAIRS:
            known = [one for at, one in zip(positions, deviations, strict=True) if at not in own][
                :_ENOUGH_PAIRS
            ]
        return _pair_noise(tuple(known), self.min_change / 10)

    @cached_property
    def _deviations(self) -> tuple[list[int], list[float]]:
        """The differences between neighbouring pairs that should have been alike, each with its later position.

        A night's first pair is set against the night before, unless it looked so odd that it may be a step.
        """
        whole = [
            (at, p) for at, p in enumerate(self._pairs) if p.old.value is not None and p.new.value is not None
        ]
        counts = Counter((pair.old_build, pair.new_build) for _, pair in whole)
        latest: dict[object, float] = {}
        positions, deviations = [], []
        for position, pair in whole:
            difference, machine = (
                log_ratio(pair.old.value or 0, pair.new.value or 0),
                self._machines[position],
            )
            own, control = (pair.old_build, pair.new_build, machine), (pair.old_build, machine)
            is_first = own not in latest and pair.purpose is Purpose.NIGHTLY and abs(difference) < LARGEST
            earlier = latest.get(control if is_first and counts[own[:2]] < FEWEST_PAIRS else own)
            if earlier is not None:
                positions.append(position)
                deviations.append((difference - earlier) / math.sqrt(2))
            latest |= {own: difference, control: difference} if is_first else {own: difference}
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

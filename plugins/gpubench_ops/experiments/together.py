"""One row for tests that move together, whose pairs can show a loss long before those of any one of them."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from gpubench_ops.analysis.change import change_between
from gpubench_ops.experiments.loop import Experiment
from gpubench_ops.records import Metric, Point
from gpubench_ops.records.change import Change, Method, Pair, SeriesChange
from gpubench_ops.runner.registry import all_suites

_ALIKE = 2  # a test within this factor of its pool has no change of its own


@dataclass(frozen=True)
class Together:
    experiment: Experiment
    name: str
    members: Sequence[Point]

    @property
    def point(self) -> Point:
        """It only names the row: no series has it."""
        return self.members[0].replace(test=self.name, params={})

    def tests(self, method: Method) -> list[Point]:
        """Returns the members that this method has measured, and may speak for."""
        if method == "processes":
            return [point for point in self.members if self.experiment.pairs[point]]
        in_turns = self.experiment.turns.pairs
        return [point for point in self.members if in_turns[point] and self.experiment.takes_turns(point)]

    def change(self, method: Method, metric: Metric, alpha: float) -> Change:
        pairs = list(self._pairs(method)) if self.tests(method)[1:] else []
        old, new = ([pair[side] for pair in pairs] for side in (0, 1))
        return change_between(old, new, metric, "adjacent pairs", alpha=alpha).replace(method=method)

    def _pairs(self, method: Method) -> Iterator[Pair]:
        """Tests that shared a server, or a pair of jobs, shared its luck too. So they make only one pair."""
        experiment, tests = self.experiment, self.tests(method)
        groups, pairs = [tests], experiment.pairs
        if method == "turns":
            groups = all_suites()[experiment.new.suite].turn_groups(experiment.new.replace(points=tests))
            pairs = experiment.turns.pairs
        for group in groups:
            for alike in zip_longest(*(pairs[point] for point in group)):
                if whole := [pair for pair in alike if pair and pair[0].value and pair[1].value]:
                    old, new = (
                        side[0]._replace(
                            value=statistics.geometric_mean(one.value for one in side), repeats=()
                        )
                        for side in zip(*whole, strict=True)
                    )
                    yield old, new


def together_in(experiment: Experiment) -> Together | None:
    name, members = all_suites()[experiment.new.suite].moving_together(experiment.new.points)
    return Together(experiment, name, members) if members[1:] else None


def is_like(test: Change, pool: Change) -> bool:
    return 1 / _ALIKE < (test.change_pct or 0) / (pool.change_pct or 1) < _ALIKE


def says_more(pool: SeriesChange, tests: Sequence[SeriesChange]) -> bool:
    """Is false where the tests that moved are each proven, and the others did not move."""
    proven = [test for test in tests if test.outcome == pool.outcome and pool.gate in (None, test.gate)]
    return not proven or any(is_like(test, pool) for test in tests if test not in proven)

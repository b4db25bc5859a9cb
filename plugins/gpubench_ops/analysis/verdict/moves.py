"""What a series' nights have shown of the code: the builds that are proven to differ, and those that are harmless."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from gpubench_ops.analysis.scatter import LARGEST, Level, Scatter
from gpubench_ops.analysis.verdict.evidence import Suspected
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import MOST_PAIRS, UNCHANGED, Trial
from gpubench_ops.records import Purpose

PATIENCE = 5  # nights for which a difference that is not yet believed is followed; tuned


@dataclass(frozen=True)
class Move:
    """Two nights' builds that are proven to differ. `start`, `onset` and `end` are positions in the timeline.

    If the nights' own pairs showed no such difference and a later machine does, it is `of_machine`.
    """

    start: int
    onset: int  # the night on which it most likely began
    end: int
    trial: Trial
    of_machine: bool = False
    is_partial: bool = False  # only one of the night's commits was measured


@dataclass(frozen=True)
class Lift:
    """A commit that cost from night `first` and, on the new machine of night `index`, no longer does."""

    first: int
    index: int
    cost: Trial


@dataclass(frozen=True)
class Doubt:
    """Two builds that differ by so little that builds may do so for no reason."""

    index: int
    trial: Trial
    request: Request | None


@dataclass
class Code:
    """What the nights so far have shown of the code."""

    timeline: Timeline
    # The commits that are proven to slow another series, by their night.
    suspects: Mapping[int, Suspected] = field(default_factory=dict)
    calm: frozenset[int] = frozenset()  # old nights whose build is known to be like its control
    moves: list[Move] = field(default_factory=list)
    baseline: str | None = None
    gaps: list[tuple[int, str, str]] = field(default_factory=list)  # from a baseline to the start of a move
    doubt: Doubt | None = None
    wanted: list[Request] = field(default_factory=list)  # to tell whether there are more moves
    harmless: list[int] = field(default_factory=list)  # the nights whose builds teach the scatter
    positions: dict[str, int] = field(default_factory=dict)  # each build's latest night

    @property
    def floor(self) -> int:
        return self.moves[-1].end if self.moves else -1

    def check(self, old: str, new: str, size: float) -> list[Request]:
        """Asks for pairs on the present machine, until they prove a change or rule out one of this size."""
        trial = self.timeline.trials.of(old, new, self.timeline.machine_now)
        return [Request("check", old, new)] * trial.is_open(size, size, UNCHANGED)

    def is_felt(self, index: int, gain: float) -> bool:
        """A gain that came with a new machine, and left the series as slow, may only be a loss of older builds."""
        timeline = self.timeline
        if not timeline.is_new_machine(index):
            return True
        steps = [
            *(move.onset for move in self.moves),
            *filter(timeline.is_new_machine, range(timeline.last + 1)),
        ]
        first = max((step for step in steps if step < index), default=0)
        return not timeline.is_as_slow(first, index, gain, min((s for s in steps if s > index), default=None))

    def levels(self, before: int) -> dict[str, list[Level]]:
        """Returns the latest harmless builds before a night, by the control that they ran beside."""
        groups: dict[str, list[Level]] = {}
        nights = [index for index in self.harmless if index < before][-MOST_PAIRS:]
        for trial in dict.fromkeys(trial for index in nights for trial in self._beside_the_control(index)):
            if (level := level_of(trial)) and abs(level.mean) < LARGEST:
                groups.setdefault(trial.old, [Level(0)]).append(level)
        return groups

    def _beside_the_control(self, index: int) -> Iterator[Trial]:
        """Yields a night's build, after those of its commits that a doubt has had run too."""
        timeline = self.timeline
        if own := timeline.against_control(index):
            ranges, last = timeline.evidence.ranges, str(timeline.builds[index - 1])
            for commit in (ranges.get((last, own.new)) or ranges.get((own.old, own.new), ()))[1:-1]:
                if timeline.trials.machines(own.old, commit.build):
                    yield timeline.trials.of(own.old, commit.build, own.machine)
            yield own

    def scatter(self, before: int, without: str = "") -> Scatter:
        return Scatter.of(group for control, group in self.levels(before).items() if control != without)


@lru_cache(maxsize=1024)
def level_of(trial: Trial, searched: bool = False) -> Level | None:
    """Leaves out the pairs of a search, unless asked, since they would change what it set out from."""
    own = [
        d
        for d, pair in zip(trial.differences, trial.whole_pairs, strict=True)
        if searched or pair.purpose is not Purpose.BISECTION
    ]
    if not own:
        return None
    mean = trial.size if len(own) == len(trial.differences) else statistics.median(own)
    # Of two that disagree, either may be an outlier.
    variance = max(trial.deviation**2, statistics.variance(own) / 4 if len(own) == 2 else 0)
    return Level(mean, variance / len(own))

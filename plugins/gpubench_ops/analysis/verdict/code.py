"""Did the code change it? Each night's build is paired with the control, and each new control with the baseline.

The baseline is the last build that was proven to differ from those before it, so small losses add up against it.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, pairwise

from gpubench_ops.analysis.scale import worse_sign
from gpubench_ops.analysis.scatter import LARGEST, Level, Scatter
from gpubench_ops.analysis.sequential import log_odds
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import FEWEST_PAIRS, MOST_PAIRS, UNCHANGED, Trial
from gpubench_ops.records import Purpose
from gpubench_ops.records.change import Change
from gpubench_ops.records.history import BuildPair, Step

# All are tuned, on benchmarks/simulated_lab.py.
BELIEVED = 6  # the log odds of a step against scatter
_DOUBTFUL = (-1, 2)  # and those from which more builds are run: until a series has shown scatter, and after
_MOST_PROBES, _PROBE_PAIRS = 16, 6  # builds, and pairs of each
PATIENCE = 5  # nights for which a difference that is not yet believed is followed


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
    moves: list[Move] = field(default_factory=list)
    baseline: str | None = None
    gaps: list[tuple[int, str, str]] = field(default_factory=list)  # from a baseline to the start of a move
    doubt: Doubt | None = None
    harmless: list[int] = field(default_factory=list)  # the nights whose builds teach the scatter
    positions: dict[str, int] = field(default_factory=dict)  # each build's latest night

    @property
    def floor(self) -> int:
        return self.moves[-1].end if self.moves else -1

    def levels(self, before: int) -> dict[str, list[Level]]:
        """Returns the latest harmless builds before a night, by the control that they ran beside."""
        groups: dict[str, list[Level]] = {}
        nights = [index for index in self.harmless if index < before][-MOST_PAIRS:]
        for trial in dict.fromkeys(filter(None, map(self.timeline.against_control, nights))):
            if (level := _level(trial)) and abs(level.mean) < LARGEST:
                groups.setdefault(trial.old, [Level(0)]).append(level)
        return groups

    def scatter(self, before: int, without: str = "") -> Scatter:
        return Scatter.of(group for control, group in self.levels(before).items() if control != without)


@lru_cache(maxsize=1024)
def _level(trial: Trial) -> Level | None:
    """Leaves out the pairs of a search, which would otherwise change what it set out from."""
    whole = (pair for pair in trial.pairs if None not in (pair.old.value, pair.new.value))
    own = [
        d for d, pair in zip(trial.differences, whole, strict=True) if pair.purpose is not Purpose.BISECTION
    ]
    if not own:
        return None
    mean = trial.size if len(own) == len(trial.differences) else statistics.median(own)
    return Level(mean, trial.deviation**2 / len(own))


def read_code(timeline: Timeline) -> Code:
    code = Code(timeline)
    checks: dict[str, dict[str, int]] = defaultdict(
        dict
    )  # by new and old build, the last night of their pairs
    for pair in (pair for pair in timeline.evidence.pairs if pair.purpose is not Purpose.BISECTION):
        checks[pair.new_build][pair.old_build] = timeline.index(pair.night)
    for old, new in timeline.trials.undone:
        checks[new].setdefault(old, timeline.last)
    for index, build in enumerate(timeline.builds):
        control = timeline.controls[index]
        if control:
            code.positions.setdefault(control, index - 1)
            code.baseline = code.baseline or control
        olds = [old for old, night in checks.get(build or "", {}).items() if night >= index]
        if olds and (move := _move_to(code, index, olds)):
            _add(code, move)
        if code.floor < index and control and code.positions[control] >= code.floor:
            code.harmless.append(index)
        if build:
            code.positions[build] = index
    _add_carried(code)
    if code.doubt and (code.doubt.index <= code.floor or code.doubt.index < timeline.last - PATIENCE):
        code.doubt = None
    code.harmless = [index for index in code.harmless if not code.doubt or index < code.doubt.index]
    return code


def _add(code: Code, move: Move) -> None:
    code.moves.append(move)
    if (
        code.baseline
        and code.baseline != move.trial.old
        and move.start > code.positions.get(code.baseline, 0)
    ):
        code.gaps.append((move.end, code.baseline, move.trial.old))
    code.baseline = move.trial.new
    is_doubtful = code.doubt and code.doubt.index > move.start
    since = min(move.onset, code.doubt.index) if code.doubt and is_doubtful else move.onset
    code.harmless, code.doubt = [index for index in code.harmless if index < since], None


def _add_carried(code: Code) -> None:
    """Adds what an earlier release proved, unless the pairs show a move on that night themselves."""
    timeline, found = code.timeline, list(code.moves)
    for step in timeline.evidence.steps:
        index = timeline.index(step.first_bad) if step.first_bad else 0
        is_known = any(move.start < index <= move.end for move in found)
        if step.old_build and step.new_build and 0 < index <= timeline.last and not is_known:
            code.baseline = timeline.builds[index] if index > code.floor else code.baseline
            code.moves.append(
                Move(index - 1, index, index, timeline.trials.of(step.old_build, step.new_build))
            )
            code.moves.sort(key=lambda move: move.end)


def _scaled(trial: Trial, factor: float) -> tuple[BuildPair, ...]:
    """Returns a trial's pairs as if its old build had been so many times as large."""
    return tuple(
        p._replace(old=p.old._replace(value=p.old.value and p.old.value * factor)) for p in trial.pairs
    )


def _factor(trial: Trial) -> float:
    return math.exp(worse_sign(trial.metric.better) * trial.size)


def _against_the_baseline(code: Code, index: int) -> Trial | None:
    """Returns a night's pairs. Those of a control from before the last step are held to the baseline instead."""
    own = code.timeline.against_control(index)
    if not (own and own.differences) or code.positions.get(own.old, index) >= code.floor:
        return own if own and own.differences else None
    link = code.timeline.trials.of(own.old, code.baseline or "")
    return (
        replace(own, old=link.new, pairs=_scaled(own, _factor(link)), step=None) if link.differences else None
    )


def _with_later_nights(code: Code, index: int) -> Iterator[Trial]:
    """Yields a changed night's pairs with those of more and more later nights: a proof where no check has time."""
    first = _against_the_baseline(code, index)
    if not first or abs(first.size) < first.sought / 2 or first.old == first.new:
        return
    yield (pooled := first)
    for later in range(index + 1, min(index + PATIENCE, code.timeline.last) + 1):
        own = _against_the_baseline(code, later)
        if own and (own.old, own.machine) == (first.old, first.machine) and own.new != first.new:
            # A further step the same way bears this one out too, but must not add to it.
            is_further = (own.size - first.size) * math.copysign(1, first.size) > 2 * first.sought
            if own.size / first.size < 0.5 or (is_further and len(first.differences) < 2):
                return
            pairs = _scaled(own, _factor(own) / _factor(first)) if is_further else own.pairs
            yield (pooled := replace(pooled, pairs=pooled.pairs + pairs, step=None))


def _move_to(code: Code, index: int, olds: Sequence[str]) -> Move | None:
    """Returns the move that ends on this night, if there is one. The shortest that is proven says most."""
    timeline, build = code.timeline, str(code.timeline.builds[index])
    replaced = timeline.planned[index] if timeline.planned[index] != timeline.controls[index] else None
    olds = [old for old in olds if old != build and code.positions.get(old, -2) >= code.floor]
    trials = [
        timeline.trials.of(old, build, machine)
        for old in sorted(olds, key=lambda old: -code.positions[old])
        for machine in timeline.trials.machines(old, build) or [timeline.machines[index]]
        if (old, machine) != (replaced, timeline.machines[index])
    ]
    for one in chain(trials, (pooled for pooled in _with_later_nights(code, index) if pooled not in trials)):
        is_step = one.direction and _is_believed(code, index, one)
        if trial := one if is_step else _by_its_culprits(one, timeline):
            start = code.positions[trial.old]
            return Move(
                start, _onset(timeline, start, index, trial), index, trial, _is_new(code, index, trial)
            )
    return None


def _by_its_culprits(trial: Trial, timeline: Timeline) -> Trial | None:
    """Returns two builds as differing by their proven commits, if the results that set the search off are excluded."""
    trials, ends = timeline.trials, (trial.old, trial.new)
    commits = timeline.evidence.ranges.get(ends, ()) if ends in trials.undone else ()
    proofs = [one.change for a, b in pairwise(commits) if (one := trials.of(a.build, b.build)).direction]
    if not proofs:
        return None
    factor = math.prod(1 + (proof.change_pct or 0) / 100 for proof in proofs)
    change = Change(outcome=proofs[0].outcome, old=1, new=factor, change_pct=100 * (factor - 1))
    return replace(trial, pairs=(), step=Step(*ends, "", timeline.nights[-1].night, change))


def _is_believed(code: Code, index: int, trial: Trial) -> bool:
    """Tells whether a proven difference is a step, which later builds share, and notes a doubt if that is open."""
    timeline, ranges = code.timeline, code.timeline.evidence.ranges
    commits = ranges.get((trial.old, trial.new))
    is_an_upgrade = commits == () and timeline.builds.count(trial.old) > 1  # no other builds will come
    if abs(trial.size) > LARGEST or trial.metric.repeats_exactly or is_an_upgrade:
        return True
    between = (
        [c.build for c in commits] if commits else timeline.builds[code.positions[trial.old] + 1 : index + 1]
    )
    builds = [
        b for b in dict.fromkeys([*between, *_alike_after(timeline, index, trial)]) if b and b != trial.old
    ]
    trials = {build: timeline.trials.of(trial.old, build, trial.machine) for build in builds}
    levels = {build: level for build in builds if (level := _level(trials[build]))}
    if trial.new not in levels:
        return False
    measured = [trial.old, *levels]
    odds, first = code.scatter(index, without=trial.old).step_odds(
        [Level(0), *levels.values()], measured.index(trial.new), trial.direction
    )
    doubtful = _DOUBTFUL[bool(code.scatter(index).spread)]
    if doubtful < odds < BELIEVED and not (code.doubt and code.doubt.index >= index - PATIENCE):
        edge = builds.index(measured[first])
        near = sorted(builds, key=lambda build: abs(builds.index(build) - edge - _MOST_PROBES / 4))[
            :_MOST_PROBES
        ]
        lacking = [b for b in near if len(trials[b].pairs) < _PROBE_PAIRS and not trials[b].is_spent]
        probe = min(lacking, key=lambda build: len(trials[build].pairs), default=None)
        request = (
            Request("check", trial.old, probe, 2) if probe and trial.machine == timeline.machine_now else None
        )
        code.doubt = Doubt(
            index, trial, Request("list", trial.old, trial.new) if commits is None else request
        )
    return odds >= BELIEVED


def _alike_after(timeline: Timeline, index: int, trial: Trial) -> Iterator[str | None]:
    """Yields the next nights' builds, until one of them has another step."""
    for later in range(index + 1, min(index + PATIENCE, timeline.last) + 1):
        own = timeline.against_control(later)
        if not own or own.old != trial.old or abs(own.size) > LARGEST:
            return
        yield own.new


def _is_new(code: Code, index: int, trial: Trial) -> bool:
    """Tells whether the pairs of the latest nights up to this one rule out a difference that another machine shows."""
    timeline = code.timeline
    if timeline.machines[index] == trial.machine:
        return False
    nights = range(index, max(code.positions[trial.old], index - PATIENCE), -1)
    trials = (own for own in map(timeline.against_control, nights) if own and own.machine != trial.machine)
    differences = [
        one + (timeline.trials.of(trial.old, own.old, own.machine).size if own.old != trial.old else 0)
        for own in trials
        for one in own.differences
    ]
    return log_odds(differences[:FEWEST_PAIRS], trial.size, trial.deviation) <= -UNCHANGED


def _onset(timeline: Timeline, start: int, end: int, trial: Trial) -> int:
    """Returns the night from which the builds have half of the change, or with a control a clear part of it."""
    if timeline.builds[start + 1] == trial.new or not trial.size:
        return start + 1
    edge = min(0.5, 2 * trial.sought / abs(trial.size)) if timeline.controls[end] else 0.5
    best, score, first = (0.0, end), 0.0, timeline.nights[max(start, 0)].value
    for index in range(end - 1, start, -1):
        own, value = timeline.trials.of(trial.old, timeline.builds[index] or ""), timeline.nights[index].value
        if own.differences:
            share = own.size / trial.size
        elif value is not None and first and trial.change.change_pct and not timeline.controls[index]:
            share = 100 * (value / first - 1) / trial.change.change_pct
        else:
            continue
        score += min(max(share / edge - 1, -1), 1)
        best = max(best, (score, index))
    return best[1]

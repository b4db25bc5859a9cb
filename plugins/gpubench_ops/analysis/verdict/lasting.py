"""Tells a small step, which the builds around it bear out, from one build that differs for no reason."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpubench_ops.analysis.scatter import LARGEST, Level, Scatter
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.moves import PATIENCE, Code, Doubt, level_of
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import Trial, Trials
from gpubench_ops.records import Purpose

# All are tuned, on benchmarks/detection/simulated_lab.py.
BELIEVED = 8  # the log odds of a step against scatter
STILL_BELIEVED = 5  # once it has been searched, so that a few more pairs cannot make it waver
# A loss that is looked for however much the builds scatter. No one build vouches for less, however little they do.
ALWAYS_SOUGHT = 0.045
_SHORTFALL_A_BUILD, _WITNESSES = 0.006, 3  # one more build for each so much less, up to so many
_DOUBTFUL = (-1, 2)  # and those from which more builds are run: until a series has shown scatter, and after
_LOCATED = 0.95  # the chance that a small step begins at the commit that is named for it
_MOST_PROBES, _PROBE_PAIRS = 16, 6  # builds, and pairs of each
_NEIGHBOURS, _NEIGHBOUR_PAIRS = 4, 20  # the same, to tell where a step begins


class Weighed(NamedTuple):
    odds: float  # the log odds of a step against scatter
    probe: Request | None  # the pairs that would tell most


class Later(NamedTuple):
    builds: list[str]
    unlisted: list[Request]  # for the nights of which only the last commit is known


def least_alone(scatter: Scatter, odds: float = STILL_BELIEVED) -> float:
    """Returns the smallest difference between two builds that is a step, with no others to bear it out."""
    return max(scatter.least_step(odds), ALWAYS_SOUGHT)


def _levels(trials: dict[str, Trial], size: float, searched: bool) -> dict[str, Level]:
    """Leaves out a difference that a step of this size is far from explaining: an outlier, or a step of its own."""
    levels = {build: level_of(trial, searched) for build, trial in trials.items()}
    return {b: level for b, level in levels.items() if level and abs(level.mean - size / 2) < LARGEST}


def is_located(
    trials: Trials, builds: Sequence[str], proof: Trial, scatter: Scatter, suspects: Collection[str]
) -> bool | Request:
    """Says whether a range's step begins where two neighbours differ, or which pairs would tell.

    Among builds that differ for no reason, any two may do so by as much as a small step.
    """
    own = {build: trials.of(builds[0], build) for build in builds[1:]}
    levels = {builds[0]: Level(0), **_levels(own, proof.size, searched=True)}
    if not (parent := levels.get(proof.old)):
        return (
            bool(own[proof.old].differences)
            or own[proof.old].is_spent
            or Request("search", builds[0], proof.old, 2)
        )
    if proof.old != builds[0]:
        direct = Level(parent.mean + proof.size, parent.variance + proof.error**2)
        levels[proof.new] = direct.joined(levels[proof.new]) if proof.new in levels else direct
    if proof.new not in levels:
        return True
    measured = [build for build in builds if build in levels]
    rivals = [at for at, build in enumerate(measured) if at and build in suspects and build != proof.new]
    if (
        scatter.chance_at([levels[b] for b in measured], measured.index(proof.new), proof.size, rivals)
        >= _LOCATED
    ):
        return True
    middle = list(own).index(proof.new) - 0.5
    probe = _probe(own, middle, _NEIGHBOURS, _NEIGHBOUR_PAIRS) or _probe(
        own, middle, _MOST_PROBES, _PROBE_PAIRS
    )
    return probe._replace(aim="search") if probe else False


def weigh(
    trials: Trials,
    trial: Trial,
    builds: Iterable[str | None],
    scatter: Scatter,
    *,
    earlier: Sequence[str] = (),
    searched: bool = False,
) -> Weighed | None:
    """Weighs a difference by these builds, which are in order and include its new one, and those before its old one.

    The pairs of a search count only where the difference was `searched` out itself.
    """
    machine = None if searched else trial.machine  # a search goes on whatever the machine has become
    before, own = (
        {b: trials.of(trial.old, b, machine) for b in side if b and b != trial.old}
        for side in (earlier, builds)
    )
    past, levels = _levels(before, trial.size, searched=True), _levels(own, trial.size, searched)
    if trial.new not in levels:
        return None
    firsts = range(len(past) + 1, len(past) + list(levels).index(trial.new) + 2)
    odds, first = scatter.step_odds([*past.values(), Level(0), *levels.values()], firsts, trial.size)
    at, in_order = list(own).index(list(levels)[first - firsts.start]), list(own.values())
    # The builds after the step's likeliest first one are the least known.
    probe = _probe(own, at + _MOST_PROBES / 4, _MOST_PROBES, _PROBE_PAIRS)
    # The very next builds must share a small step, since those further on may be slow for a step of their own.
    needed = min(max(math.ceil((ALWAYS_SOUGHT - abs(trial.size)) / _SHORTFALL_A_BUILD), 0), _WITNESSES)
    following = [one for one in in_order[at + 1 :] if one.differences or not one.is_spent]
    if sum(bool(one.differences) for one in following[:needed]) < needed:
        odds = min(odds, STILL_BELIEVED - 1)
    # And one or two builds before it may have been fast by luck.
    preceding = [*before.values(), *in_order[:at]]
    lacking = [one for one in preceding if not (one.differences or one.is_spent)]
    can_run = searched or trial.machine == trials.latest_machine
    if lacking and can_run and len(preceding) - len(lacking) < _WITNESSES - 1 and odds >= STILL_BELIEVED:
        odds, probe = min(odds, BELIEVED - 1), Request("check", trial.old, lacking[-1].new, 2)
    return Weighed(odds, probe._replace(aim="search") if probe and searched else probe)


def is_believed(code: Code, index: int, trial: Trial) -> bool:
    """Tells whether a difference is a step, and notes a doubt if more builds could tell."""
    timeline = code.timeline
    commits = timeline.evidence.ranges.get((trial.old, trial.new))
    is_an_upgrade = commits == () and timeline.builds.count(trial.old) > 1  # no other builds will come
    if abs(trial.size) > LARGEST or trial.metric.repeats_exactly or is_an_upgrade:
        return True
    if trial.size < 0 and any(
        one.commit in timeline.evidence.reverts_of_culprits for one in (commits or ())[1:]
    ):
        return True  # it was to be expected
    nightly = timeline.builds[code.positions[trial.old] + 1 : index + 1]
    later = builds_after(timeline, index)
    builds = [*([commit.build for commit in commits] if commits else nightly), *later.builds]
    scatter = code.scatter(index, without=trial.old)
    if not (found := weigh(timeline.trials, trial, builds, scatter, earlier=_builds_before(code, trial.old))):
        return False
    within = {commit.build for commit in commits or ()}
    is_searched = any(
        pair.purpose is Purpose.BISECTION and within >= {pair.old_build, pair.new_build}
        for pair in timeline.evidence.pairs
    )
    needed = STILL_BELIEVED if is_searched else BELIEVED + trial.metric.family_odds
    if _DOUBTFUL[bool(code.scatter(index).spread)] < found.odds < needed:
        probe = found.probe if trial.machine == timeline.machine_now else None
        unlisted = [Request("list", trial.old, trial.new)] if commits is None else later.unlisted
        request = next(iter(unlisted), probe)
        if not code.doubt or code.doubt.index < index - PATIENCE:
            code.doubt = Doubt(index, trial, request)
        else:  # the first doubt's own pairs may go no further
            code.doubt = replace(code.doubt, request=code.doubt.request or request)
    return found.odds >= needed


def _probe(trials: dict[str, Trial], middle: float, builds: int, pairs: int) -> Request | None:
    """Asks for the least known of so many builds around a position, until each has so many pairs."""
    near = [trial for _, trial in sorted(enumerate(trials.values()), key=lambda one: abs(one[0] - middle))]
    lacking = (one for one in near[:builds] if len(one.pairs) < pairs and not one.is_spent)
    least = min(lacking, key=lambda one: len(one.pairs), default=None)
    return Request("check", least.old, least.new, 2) if least else None


def _builds_before(code: Code, build: str) -> list[str]:
    """Returns the last few builds before a control."""
    timeline, index = code.timeline, code.positions[build]
    listed = (commits for (_, end), commits in timeline.evidence.ranges.items() if end == build)
    earlier = [commit.build for commit in min(filter(None, listed), key=len, default=())]
    if not earlier and index > code.floor:
        earlier = list(dict.fromkeys(filter(None, timeline.builds[max(code.floor, 0) : index + 1])))
    return [one for one in earlier[-_WITNESSES:] if one != build and one not in timeline.trials.broken]


def builds_after(timeline: Timeline, index: int) -> Later:
    """Returns the commits of the next nights, until one of those has another step."""
    found = Later([], [])
    for later in range(index + 1, min(index + PATIENCE, timeline.last) + 1):
        if timeline.builds[later] == timeline.builds[later - 1]:
            continue
        if not (own := timeline.against_control(later)) or abs(own.size) > LARGEST:
            break
        ends = str(timeline.builds[later - 1]), own.new
        commits = timeline.evidence.ranges.get(ends)
        found.builds.extend([commit.build for commit in (commits or ())[1:]] or [own.new])
        found.unlisted.extend([Request("list", *ends)] * (commits is None))
    return found

"""Tries a commit that is proven to slow one series on the others, where their own nights could not have shown it."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from gpubench_ops.analysis.verdict.evidence import Suspected
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.lasting import ALWAYS_SOUGHT
from gpubench_ops.analysis.verdict.moves import PATIENCE, Code, Move
from gpubench_ops.analysis.verdict.search import is_enough_for_a_suspect
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import FEWEST_PAIRS, UNCHANGED
from gpubench_ops.records.history import Step


def suspects_by_night(timeline: Timeline) -> Mapping[int, Suspected]:
    evidence, found = timeline.evidence, defaultdict[int, dict[tuple[str, str], Sequence[float]]](dict)
    if not evidence.suspected:
        return {}
    nights = {new: index for index, (old, new) in enumerate(pairwise(timeline.builds), 1) if old != new}
    for commits in evidence.ranges.values():
        for at, ends in enumerate(pairwise(one.build for one in commits), 1):
            if ends not in evidence.suspected:
                continue
            index = next((nights[one.build] for one in commits[at:] if one.build in nights), None)
            if index and any(one.build == timeline.builds[index - 1] for one in commits[:at]):
                found[index][ends] = evidence.suspected[ends]
    return found


def move_by_a_suspect(code: Code, index: int) -> Move | None:
    timeline = code.timeline
    sure_until = code.doubt.index if code.doubt else index  # what may be a step teaches no scatter
    for builds, elsewhere_pct in code.suspects.get(index, {}).items() if index > code.floor else ():
        trial = timeline.trials.of(*builds)
        is_proven = trial.direction > 0 and is_enough_for_a_suspect(
            trial, elsewhere_pct, code.scatter(sure_until)
        )
        # The night's own build must bear out a small loss, since one build may differ for no reason, and the loss
        # on another machine, which may be that machine's.
        is_enough = trial.size >= ALWAYS_SOUGHT and trial.machine == timeline.machines[index]
        if is_proven and (is_enough or _log_odds(timeline, index, trial.size) >= 0):
            old, new = str(timeline.builds[index - 1]), str(timeline.builds[index])
            step = Step(old, new, "", timeline.nights[index].night, trial.change)
            return Move(index - 1, index, index, replace(trial, old=old, new=new, step=step), is_partial=True)
    return None


def rests_on_a_suspect(code: Code, move: Move) -> bool:
    """Tells whether one of a loss's commits is proven on this series, so that its two ends need no proof."""
    within = (
        builds for index in range(move.start + 1, move.end + 1) for builds in code.suspects.get(index, ())
    )
    return move.trial.size > 0 and any(code.timeline.trials.of(*builds).direction > 0 for builds in within)


def _log_odds(timeline: Timeline, index: int, loss: float) -> float:
    """Weighs a loss by a night's own pairs. A gain since the control would hide it, so that is taken out."""
    own, before = timeline.against_control(index), timeline.against_control(index - 1)
    if own and before and before.old == own.old and before.size < -ALWAYS_SOUGHT / 2:
        own = own.less(before.size)
    return own.log_odds(loss) if own and own.differences else 0


def untried_suspects(code: Code) -> Iterator[Request]:
    """A series that is too noisy for a proof gets only the few pairs that show it, unless its night shows the loss."""
    timeline, least = code.timeline, 2 * code.timeline.evidence.min_change
    loss = max(ALWAYS_SOUGHT, least)
    for index in (index for index in code.suspects if index > max(code.floor, timeline.last - PATIENCE)):
        if (odds := _log_odds(timeline, index, loss)) <= -UNCHANGED:
            yield from _second_pair(code, index)
            continue
        for builds, elsewhere_pct in code.suspects[index].items():
            trial = timeline.trials.of(*builds, timeline.machine_now)
            would_count = not any(elsewhere_pct) or statistics.median(map(abs, elsewhere_pct)) >= 100 * least
            has_a_chance = len(trial.pairs) < FEWEST_PAIRS or trial.deviation < loss or odds >= UNCHANGED
            if would_count and has_a_chance and trial.is_open(loss, 2 * loss, UNCHANGED):
                yield Request("search", trial.old, trial.new)


def _second_pair(code: Code, index: int) -> Iterator[Request]:
    """Where a commit slows a case's other tests, a lone pair that clears this one is likely to be an outlier."""
    timeline = code.timeline
    if not code.suspects[index].keys() & timeline.evidence.suspected_in_its_case:
        return
    own = timeline.against_control(index)
    if own and own.machine == timeline.machine_now and len(own.pairs) == 1 and not own.metric.repeats_exactly:
        yield Request("check", own.old, own.new)

"""Did the code change it? Each night's build is paired with the control, and each new control with the baseline.

The baseline is the last build that was proven to differ from those before it, so small losses add up against it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise

from gpubench_ops.analysis.scatter import LARGEST
from gpubench_ops.analysis.sequential import log_odds
from gpubench_ops.analysis.verdict.lasting import is_believed
from gpubench_ops.analysis.verdict.moves import PATIENCE, Code, Move
from gpubench_ops.analysis.verdict.suspects import move_by_a_suspect, suspects_by_night, untried_suspects
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import FEWEST_PAIRS, UNCHANGED, Trial
from gpubench_ops.analysis.verdict.unchecked import fitted_moves, is_worth_a_fit, unexplained
from gpubench_ops.records import Purpose
from gpubench_ops.records.change import Change
from gpubench_ops.records.history import Step

_SURE_ERRORS = 3  # standard errors, by which two ranges' losses are told apart


def read_code(timeline: Timeline, calm: frozenset[int]) -> Code:
    code = Code(timeline, suspects_by_night(timeline), calm)
    # The last night on which two builds were paired, by the new one and then the old.
    checks: dict[str, dict[str, int]] = defaultdict(dict)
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
        is_current = control and code.positions[control] >= code.floor
        if olds and not (index in calm and olds == [control] and is_current):
            _drop_a_partial_move(code, index, olds)
            for move in _moves_to(code, index, olds):
                _add(code, move)
        if own := move_by_a_suspect(code, index):
            _add(code, own)
        if code.floor < index and control and code.positions[control] >= code.floor:
            code.harmless.append(index)
        if build:
            code.positions[build] = index
    _add_carried(code)
    code.wanted += untried_suspects(code)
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


def _drop_a_partial_move(code: Code, index: int, olds: Sequence[str]) -> None:
    """Makes way for the whole range, if builds on either side of a suspect prove far more than its cost."""
    if not (code.moves and code.moves[-1].is_partial):
        return
    *earlier, last = code.moves
    floor, build = earlier[-1].end if earlier else -1, str(code.timeline.builds[index])
    around = (old for old in olds if floor <= code.positions.get(old, -2) <= last.start)
    trials = (code.timeline.trials.of(old, build) for old in around)
    if any(one.direction > 0 and unexplained(code, one) > LARGEST for one in trials):
        code.moves.pop()


def _add_carried(code: Code) -> None:
    """Adds what an earlier release proved, unless the pairs show a move on that night themselves."""
    timeline, found = code.timeline, list(code.moves)
    for step in timeline.evidence.steps:
        index = timeline.index(step.first_bad) if step.first_bad and step.change.is_worse else 0
        is_known = any(move.start < index <= move.end for move in found)
        if step.old_build and step.new_build and 0 < index <= timeline.last and not is_known:
            code.baseline = timeline.builds[index] if index > code.floor else code.baseline
            code.moves.append(
                Move(index - 1, index, index, timeline.trials.of(step.old_build, step.new_build))
            )
            code.moves.sort(key=lambda move: move.end)


def _moves_to(code: Code, index: int, olds: Sequence[str]) -> Iterator[Move]:
    """Yields the moves that a night's build shows. The shortest proven one says most, if it has the whole loss."""
    timeline, build = code.timeline, str(code.timeline.builds[index])
    replaced = timeline.planned[index] if timeline.planned[index] != timeline.controls[index] else None
    olds = [old for old in olds if old != build and old in code.positions]
    trials = [
        timeline.trials.of(old, build, machine)
        for old in sorted(olds, key=lambda old: -code.positions[old])
        for machine in timeline.trials.machines(old, build) or [timeline.machines[index]]
    ]
    trial = None
    for one in trials:
        if (
            code.positions[one.old] >= code.floor
            and (one.old, one.machine) != (replaced, timeline.machines[index])
            # Another machine never overrules what the night's own has proven.
            and one.direction * timeline.trials.of(one.old, build, timeline.machines[index]).direction >= 0
            and (not trial or _loses_more(code, index, one, trial))
        ):
            is_proven = one.direction and is_believed(code, index, one)
            trial = one if is_proven else _by_its_culprits(one, timeline) or trial
    if trial:
        start = code.positions[trial.old]
        yield Move(start, _onset(timeline, start, index, trial), index, trial, _is_new(code, index, trial))
    elif not timeline.evidence.metric.repeats_exactly and is_worth_a_fit(code, index, trials):
        yield from fitted_moves(code, index)


def _loses_more(code: Code, index: int, longer: Trial, shorter: Trial) -> bool:
    """Tells whether the night's own machine has proven a loss that begins before the shorter range does."""
    if longer.direction <= 0 or longer.old == shorter.old or longer.machine != code.timeline.machines[index]:
        return False
    error = math.hypot(longer.error, shorter.error, code.scatter(index).spread)
    return longer.size - shorter.size > max(longer.sought, _SURE_ERRORS * error)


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


def _is_new(code: Code, index: int, trial: Trial) -> bool:
    """Tells whether the pairs of the latest nights up to this one rule out a difference that another machine shows."""
    timeline = code.timeline
    if timeline.machines[index] == trial.machine:
        return False
    nights = range(index, max(code.positions[trial.old], index - PATIENCE), -1)
    trials = (own for own in map(timeline.against_control, nights) if own and own.machine != trial.machine)
    links = ((own, timeline.trials.of(trial.old, own.old, own.machine)) for own in trials)
    nightly = [
        [one + link.size for one in own.differences]
        for own, link in links
        if own.differences and (link.differences or own.old == trial.old or _is_harmless(code, link))
    ]
    latest, together = (
        log_odds(list(chain(*some))[:FEWEST_PAIRS], trial.size, trial.deviation)
        for some in (nightly[:1], nightly)
    )
    return latest < 0 and together <= -UNCHANGED  # the nights before the latest may be from before the step


def _is_harmless(code: Code, trial: Trial) -> bool:
    """Tells whether every night from one build to another was paired, so that no step can hide between them."""
    nights = range(code.positions[trial.old] + 1, code.positions.get(trial.new, 0) + 1)
    return all(index in code.harmless for index in nights if "build" in code.timeline.changed[index])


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

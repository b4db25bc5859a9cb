"""Says which of tonight's pairs need a closer look, and what the next night's control is to be."""

import math
from collections.abc import Iterable, Iterator
from datetime import timedelta

from gpubench_ops.analysis.scatter import LARGEST
from gpubench_ops.analysis.screen import looks_changed
from gpubench_ops.analysis.verdict.findings import Answer, Request, Suspect
from gpubench_ops.analysis.verdict.moves import PATIENCE, Code
from gpubench_ops.analysis.verdict.suspects import rests_on_a_suspect
from gpubench_ops.analysis.verdict.timeline import machine_fields
from gpubench_ops.analysis.verdict.trials import Trial
from gpubench_ops.analysis.verdict.unchecked import unexplained
from gpubench_ops.records import Purpose
from gpubench_ops.records.control import ControlPlan, Expectation

_CONTROL_AGE = timedelta(days=21)
# The rest are tuned, on benchmarks/detection/simulated_lab.py.
_GAINS_SOUGHT = 3  # times the loss: smaller gains are not worth the pairs, unless they may end a regression
_SCATTERS_SOUGHT = 4  # no loss is looked for that is smaller than this many times the builds' scatter
_KNOWN_NOISE = 4  # degrees of freedom; with fewer, a night runs two pairs
_CANDIDATES = 3
_ALL_BUT_PROVEN = 3  # times a pair's noise


def expectation(code: Code, control: str | None, before: int, *, awaits_fix: bool) -> Expectation:
    """Returns what a harmless build's pairs with a control show, by the nights before this position."""
    usual, scatter = code.timeline.trials.usual, code.scatter(before)
    own = code.levels(before).get(control or "") if scatter.spread else None
    loss = max(usual.sought, _SCATTERS_SOUGHT * scatter.spread)
    is_young = usual.noise.degrees_of_freedom < _KNOWN_NOISE and not usual.metric.repeats_exactly
    return Expectation(
        difference=scatter.centre(own) if own else 0,
        noise=math.hypot(usual.deviation, scatter.spread),
        loss=loss,
        gain=loss * (1 if awaits_fix else _GAINS_SOUGHT),
        fewest_pairs=2 if is_young or code.timeline.evidence.thorough else 1,
    )


def _reference(code: Code) -> str | None:
    """Returns the build that tonight's is held to. A control from before a step cannot be it."""
    timeline = code.timeline
    control = timeline.controls[-1]
    is_outdated = control and timeline.last and code.positions[control] < code.floor
    return timeline.builds[-2] if is_outdated else control


def open_checks(code: Code, *, awaits_fix: bool) -> Answer:
    """Asks for pairs of tonight's build and its control, and of a new control and the baseline, until they tell."""
    timeline, answer = code.timeline, Answer()
    reference, tonight, trials = _reference(code), timeline.builds[-1], timeline.trials
    answer.requests += code.wanted
    if (doubt := code.doubt) and (doubt.trial.direction > 0 or awaits_fix):
        answer.requests += filter(None, [doubt.request])
        answer.suspect = _suspect(code, doubt.index, doubt.trial)
    for move in code.moves:
        if (
            not move.trial.direction
            and move.end >= timeline.last - PATIENCE
            and not rests_on_a_suspect(code, move)
        ):
            answer.requests += code.check(move.trial.old, move.trial.new, abs(move.trial.size))
    answer.requests += _still_unchecked(code)
    if not (reference and tonight) or timeline.machine_now != timeline.machines[-1]:
        return answer
    links = [(old, new) for index, old, new in code.gaps if index >= timeline.last - PATIENCE]
    if code.positions[reference] > code.floor:
        since = timeline.controls[code.floor + 1 :]
        links += [(old, reference) for old in (code.baseline, *since) if old and old not in trials.broken][:1]
    for old, new in [(reference, tonight)] * (code.floor < timeline.last) + links:
        trial = trials.of(old, new, timeline.machine_now)
        if old == new or trial.direction or trial.is_spent or trials.broken & {old, new}:
            continue
        # One outlier can hide a step, which no later night would show against the new control.
        fewest = 1 if new == tonight or trial.metric.repeats_exactly else 2
        if _is_suspect(code, trial, awaits_fix=awaits_fix):
            times, is_large = trial.lacking(trial.sought, 0), trial.size > _ALL_BUT_PROVEN * trial.deviation
            answer.requests.append(Request("check", old, new, times, may_go_ahead=is_large))
            answer.suspect = answer.suspect or _suspect(code, code.positions.get(new, timeline.last), trial)
        elif len(trial.differences) < fewest:
            answer.requests.append(Request("check" if new == tonight else "link", old, new))
    return answer


def _still_unchecked(code: Code) -> Iterator[Request]:
    """A large loss that its night had no time to check stays in question, though a later gain may hide it."""
    timeline = code.timeline
    for index in range(max(code.floor + 1, timeline.last - PATIENCE), timeline.last):
        own = timeline.against_control(index)
        if own and (size := unexplained(code, own)) > max(LARGEST, own.sought) and not own.direction:
            yield from code.check(own.old, own.new, size)


def _is_suspect(code: Code, trial: Trial, *, awaits_fix: bool) -> bool:
    if trial.direction or trial.is_spent or not trial.differences:
        return False
    return looks_changed(
        trial.differences, expectation(code, trial.old, code.timeline.last, awaits_fix=awaits_fix)
    )


def _suspect(code: Code, index: int, trial: Trial) -> Suspect | None:
    return Suspect(code.timeline.nights[index], trial.change.change_pct) if trial.size > 0 else None


def _is_unproven(code: Code, tonight: Trial | None) -> bool:
    """Where there was no time to check a large change, only more nights with the same control can prove it."""
    timeline = code.timeline
    own = tonight or (timeline.against_control(timeline.last) if code.floor < timeline.last else None)
    if not own or (tonight and own.direction):
        return False
    return abs(unexplained(code, own)) > max(LARGEST / 2, own.sought)


def plan_control(code: Code, *, awaits_fix: bool, needed: Iterable[str | None]) -> ControlPlan:
    """The control moves on to last night's build after a step, when it no longer runs, and every few weeks."""
    timeline, broken = code.timeline, code.timeline.trials.broken
    night, paired = timeline.nights[-1], timeline.last
    # A night whose programs had not changed ran no control, and leaves it as it was.
    while paired and not (timeline.planned[paired] or timeline.is_new_machine(paired)):
        paired -= 1
    control = timeline.planned[paired]
    position = code.positions.get(control or "", timeline.last - 1)
    is_usable, is_unproven, is_unsettled = control not in broken and position >= code.floor, False, False
    if not timeline.evidence.metric.has_limit:  # else its values are all alike
        tonight = timeline.trials.of(control or "", timeline.builds[-1] or "", timeline.machines[-1])
        is_unproven = _is_unproven(code, tonight if is_usable else None)
        is_unsettled = is_unproven or (
            is_usable and bool(code.doubt or _is_suspect(code, tonight, awaits_fix=False))
        )
    is_due = night.night - timeline.nights[max(position, 0)].night >= _CONTROL_AGE and not is_unsettled
    if not is_unproven and (not is_usable or control != timeline.controls[paired] or is_due):
        control = None
    fields = machine_fields(timeline.evidence.fingerprints[night.fingerprint_id], timeline.routine[-1])
    nightly = [
        b for one, b in zip(timeline.nights, timeline.builds, strict=True) if one.purpose == Purpose.NIGHTLY
    ]
    candidates = [
        build for build in dict.fromkeys(nightly[::-1][:_CANDIDATES]) if build and build not in broken
    ]
    return ControlPlan(
        night=night.night,
        machine={} if is_unproven else fields,
        control=control,
        is_unsettled=bool(control) and is_unsettled,
        was_paired=bool(timeline.evidence.pairs),
        candidates=tuple(candidates),
        unusable=tuple(sorted(broken)),
        needed=tuple(dict.fromkeys(filter(None, [control, code.baseline, *candidates, *needed]))),
        expectation=expectation(code, control, len(timeline.nights), awaits_fix=awaits_fix),
    )

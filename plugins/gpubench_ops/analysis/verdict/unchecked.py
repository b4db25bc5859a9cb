"""Finds the moves that no two builds have had the time to prove, from all the pairs and values around them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpubench_ops.analysis.joint_fit import BELIEVED, Difference, FittedStep, Stretch, fit_steps
from gpubench_ops.analysis.noise import YOUNG_NOISE, Noise, night_noise
from gpubench_ops.analysis.scale import worse_sign
from gpubench_ops.analysis.scatter import LARGEST
from gpubench_ops.analysis.screen import MOST_NIGHTLY_PAIRS
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.lasting import ALWAYS_SOUGHT
from gpubench_ops.analysis.verdict.moves import PATIENCE, Code, Move
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import FEWEST_PAIRS, SMALLEST_GAP, USUAL_NOISE, Trial
from gpubench_ops.records.change import Observation

_WORTH_A_FIT = 2.8  # standard errors; a lower one would only slow the analysis
# The log odds for an older loss that is huge or holds another series' culprit, so that it does not waver.
_STILL_SUSPECTED = 3
_ROBUST_PAIRS = 5  # from so many, a trial can tell its own outliers
_KNOWN_FREEDOM = 8  # degrees, from which the fit takes a series' noise as it is
_FIT_NIGHT_NOISE = 0.04  # between nights, until a series has shown its own


def unexplained(code: Code, trial: Trial) -> float:
    """Returns how much two builds differ beyond the moves between them."""
    since = code.positions.get(trial.old, code.floor)
    crossed = (move for move in code.moves if move.onset > since and not move.of_machine)
    return trial.size - sum(move.trial.size for move in crossed) if trial.differences else 0


def is_worth_a_fit(code: Code, index: int, trials: Sequence[Trial]) -> bool:
    """Where a night has had time for more pairs, a small difference is for the builds around it to judge."""
    had_time = any(len(trial.differences) > MOST_NIGHTLY_PAIRS for trial in trials)
    least = LARGEST if had_time and index not in code.suspects else 0
    return any(
        size >= max(least, trial.sought, _WORTH_A_FIT * trial.error)
        and size > _WORTH_A_FIT * math.hypot(trial.error, code.scatter(index).spread)
        for trial in trials
        if (size := abs(unexplained(code, trial)))
    )


def fitted_moves(code: Code, index: int) -> Iterator[Move]:
    """Yields the moves that have come by this night. Each must be added before the next is asked for."""
    rows = list(_differences(code, index))
    if not (rows and (stretch := _stretch(code, index, rows)).builds):
        return
    fit = fit_steps(stretch)
    for step in fit.steps:
        ends = _build(code, step.first - 1), _build(code, step.last)
        if not (code.floor < step.first and step.last <= index and abs(step.size) >= rows[0][1].sought):
            continue
        if abs(step.size) < ALWAYS_SOUGHT and ends[1] == code.timeline.builds[-1]:
            continue  # no later build has shared it yet
        is_likely = step.onset in code.suspects or step.size > SMALLEST_GAP
        is_settled = is_likely and step.last < code.timeline.last - 1
        needed = _STILL_SUSPECTED if is_settled else BELIEVED
        if step.odds < needed + code.timeline.evidence.metric.family_odds:
            code.wanted += _would_tell(code, step, ends)
        elif trial := _pooled(code, step, rows, fit.residuals):
            start = code.positions[trial.old] if trial.old != ends[0] else step.first - 1
            yield Move(start, step.onset, step.last, trial)


def _would_tell(code: Code, step: FittedStep, ends: tuple[str, str]) -> Iterator[Request]:
    """One of a likely loss's commits may be proven on another series. A large one is also worth pairs of its own."""
    timeline = code.timeline
    if step.size > 0 and ends not in timeline.evidence.ranges:
        yield Request("list", *ends)
    if step.size > LARGEST and timeline.last - PATIENCE <= step.last < timeline.last:
        yield from code.check(*ends, step.size)


def _build(code: Code, position: int) -> str:
    timeline = code.timeline
    return (timeline.builds[position] if position >= 0 else timeline.controls[0]) or ""


def _differences(code: Code, index: int) -> Iterator[tuple[Difference, Trial]]:
    """Yields the pairs between nights' builds, of which the later one came near this night."""
    timeline, positions = code.timeline, dict(code.positions)
    for at in range(min(index + PATIENCE, timeline.last), index - 1, -1):
        positions.setdefault(timeline.builds[at] or "", at)
    positions[timeline.builds[index] or ""] = index
    for old, new in timeline.trials:
        if old in positions and positions.get(new, -math.inf) >= max(index - PATIENCE, positions[old] + 1):
            for machine in timeline.trials.machines(old, new):
                trial, ends = (
                    timeline.trials.of_processes(old, new, machine),
                    (positions[old], positions[new]),
                )
                if len(trial.differences) >= _ROBUST_PAIRS:
                    yield Difference(*ends, machine, trial.size, len(trial.differences)), trial
                    continue
                for pair, size in zip(trial.whole_pairs, trial.differences, strict=True):
                    yield Difference(*ends, machine, size), replace(trial, pairs=(pair,), step=None)


def _stretch(code: Code, index: int, rows: list[tuple[Difference, Trial]]) -> Stretch:
    timeline, evidence = code.timeline, code.timeline.evidence
    near = range(max(index - PATIENCE, 0), min(index + PATIENCE, timeline.last) + 1)
    olds = {one.old + 1 for one, _ in rows}
    builds = [at for at in sorted({*near, *olds}) if _build(code, at - 1) not in ("", _build(code, at))]
    builds = [at for at in builds if _build(code, at) and any(one.old < at <= one.new for one, _ in rows)]
    upgrades = tuple(filter(timeline.is_new_machine, range(max(near.start - FEWEST_PAIRS, 0), near.stop)))
    noise = max((trial.noise for _, trial in rows), key=lambda one: one.degrees_of_freedom)
    likely = min(max(noise.deviation or USUAL_NOISE, USUAL_NOISE / 2), YOUNG_NOISE)
    if noise.degrees_of_freedom < _KNOWN_FREEDOM and likely != noise.deviation:
        # So few pairs may have agreed by luck, or hold outliers, which the fit weighs for itself.
        noise = Noise(likely, min(noise.degrees_of_freedom, 1))
    earlier = zip(timeline.nights[:index], timeline.machines, strict=False)
    before = [Observation(one.value, one.night, machine=machine) for one, machine in earlier if one.valid]
    return Stretch(
        tuple(one for one, _ in rows),
        tuple(_values(timeline, near, index)),
        tuple((at, timeline.machines[at]) for at in builds),
        upgrades,
        frozenset(at + later for at in upgrades for later in range(FEWEST_PAIRS)),
        frozenset(code.suspects).intersection(builds),
        noise,
        night_noise(before, evidence.metric, _FIT_NIGHT_NOISE).deviation,
        tuple(code.scatter(index).weights.round(1).tolist()),
    )


def _values(timeline: Timeline, near: range, index: int) -> Iterator[tuple[int, float]]:
    """The night in question is left out, since its value and its pairs come from the same processes."""
    sign = worse_sign(timeline.evidence.metric.better)
    for at in near:
        night = timeline.nights[at]
        if night.valid and night.value and night.value > 0 and at != index:
            yield at, sign * math.log(night.value)


def _pooled(
    code: Code, step: FittedStep, rows: list[tuple[Difference, Trial]], residuals: tuple[float, ...]
) -> Trial | None:
    """Returns one machine's pairs across a step, less the other steps that they cross."""
    across = [
        (one, trial.less(one.size - step.size - left))
        for (one, trial), left in zip(rows, residuals, strict=True)
        if one.old < step.onset <= one.new and abs(left) < abs(step.size) / 2 + 2 * trial.deviation
    ]
    own = code.timeline.machines[step.onset]
    # Another machine's pairs may stand in for those of the night's own, but never overrule them.
    has_own = any(one.machine == own and one.old < step.onset <= one.new for one, _ in rows)
    if not any(one.machine == own or not has_own for one, _ in across):
        return None
    first = min(across, key=lambda row: (row[0].machine != own, row[0].new))[1]
    pairs = tuple(pair for _, trial in across if trial.machine == first.machine for pair in trial.pairs)
    # A small step is placed by the builds around it, so its range keeps them. So it does a night whose pairs disagree.
    start = code.positions[first.old]
    between = filter(None, map(code.timeline.against_control, range(start + 1, step.first)))
    is_unplaced = abs(step.size) < LARGEST or any(one.differences[1:] and not one.joins for one in between)
    is_wide = is_unplaced and code.floor <= start < step.first
    old = first.old if is_wide else _build(code, step.first - 1)
    return replace(first, old=old, new=_build(code, step.last), pairs=pairs)

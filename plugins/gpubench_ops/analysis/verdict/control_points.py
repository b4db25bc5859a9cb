"""The control's values from night to night.

When the control moves on, the old and the new one have run side by side, so their values join up without a step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpubench_ops.analysis.scale import Scale, worse_sign
from gpubench_ops.analysis.scatter import LARGEST
from gpubench_ops.analysis.verdict.moves import Code, Lift
from gpubench_ops.analysis.verdict.trials import FEWEST_PAIRS, Trial

_SURE_ERRORS = 3  # two builds that are nearer than this many standard errors count as alike


class ControlPoint(NamedTuple):
    at: int  # its place in the timeline
    value: float  # the control's, or the night's own where it has none
    level: float  # how much worse that build was measured to be than the series' first
    own_level: float  # and the night's own build
    is_joined: bool  # to the night before: by one build that ran on both, or by pairs


def _apart(trial: Trial, scale: Scale) -> float:
    """Returns how much worse the new build is on the series' scale, or 0 if that may be noise or one outlier."""
    agree = all(one * trial.size > trial.size**2 / 2 for one in trial.differences[:2])
    agree &= len(trial.differences) > trial.metric.family_runs
    if not (trial.direction or (agree and abs(trial.size) > _SURE_ERRORS * trial.error)):
        return 0
    if scale.unit is None:
        return trial.size
    old, new = scale.forward(np.array([trial.change.old or 0, trial.change.new or 0])).tolist()
    return float(worse_sign(trial.metric.better) * (new - old))


def _cleared_elsewhere(trial: Trial) -> Trial | None:
    """Another machine's pairs may show that a far-off pair was an outlier."""
    is_alike = len(trial.differences) >= FEWEST_PAIRS and abs(trial.size) < trial.sought
    return trial if is_alike and not trial.direction else None


def control_points(code: Code, scale: Scale, lifted: Sequence[Lift]) -> list[ControlPoint]:
    timeline, points = code.timeline, list[ControlPoint]()
    moves = {i: move for move in code.moves if not move.of_machine for i in range(move.onset, move.end + 1)}
    levels, level, baseline = dict[str | None, float](), 0.0, ""
    placed = {*timeline.builds, *timeline.controls}  # the builds whose level holds on the present machine
    # The builds since the last point that nothing joins to it, as when one is excluded.
    adrift = set[str | None]()
    for index, (night, build) in enumerate(zip(timeline.nights, timeline.builds, strict=True)):
        for lift in [lift for lift in lifted if lift.index == index] if lifted else ():
            level -= (cost := _apart(lift.cost, scale))
            levels.update(
                {build: levels[build] - cost for build in levels.keys() & timeline.builds[lift.first : index]}
            )
        if timeline.is_new_machine(index):
            placed = set(timeline.builds[index - 1 :])
        old, move = timeline.controls[index] or "", moves.get(index)
        is_calm = index in code.calm and old in placed
        trial = None if is_calm else timeline.against_control(index)
        if trial and not trial.joins:
            trial = _cleared_elsewhere(timeline.trials.of(trial.old, trial.new)) or trial
        is_paired, reference = (
            is_calm or bool(trial and trial.joins),
            levels.get(timeline.controls[index], level),
        )
        # Another machine may treat the two builds differently, so one night's own pairs come first.
        is_foreign = move and move.start == index - 1 and move.trial.machine != timeline.machines[index]
        if move and (not is_paired or (index == move.end and not is_foreign)):
            before = levels.setdefault(move.trial.old, points[-1].own_level if points else 0)
            level = before + _apart(move.trial, scale)
        elif is_paired:
            apart = _apart(trial, scale) if trial else 0
            # A new machine may treat an older control differently, so its level is taken anew from last night's.
            if trial and old not in placed and abs(reference + apart - level) > trial.sought:
                reference = levels[old] = level - apart
            placed.add(old)
            level = reference + apart
            # Creep that no one night shows adds up against the baseline. More is a step, or a new machine's work.
            is_linked = baseline != old and timeline.trials.machines(baseline, str(build))
            creep = _apart(timeline.trials.of(baseline, str(build)), scale) if is_linked else 0
            level = levels.get(baseline, reference) + creep if 0 < abs(creep) < LARGEST / 2 else level
        baseline = (build if move and index == move.end else baseline or timeline.controls[index]) or ""
        levels[build] = level
        is_same_build = build and timeline.builds[index - 1] and "build" not in timeline.changed[index]
        is_joined = bool(
            move
            or not index
            or (is_paired and timeline.controls[index] not in adrift)
            or (is_same_build and build not in adrift)
        )
        if not is_joined:
            adrift.add(build)
        if night.valid and night.value is not None:
            # A step that the pairs leave open must show here, and not when the control moves on.
            control = timeline.control_value(index) if is_joined else None
            value = (night.value, level) if control is None else (control, reference)
            points.append(ControlPoint(index, *value, level, is_joined))
            adrift.clear()
    return points

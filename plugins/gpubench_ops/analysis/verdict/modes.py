"""Finds a slow second mode: some processes run far slower than others. It is judged by its rate, as crashes are."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta
from itertools import groupby, pairwise
from typing import NamedTuple

from gpubench_ops.analysis.scale import percent_change, worse_sign
from gpubench_ops.analysis.verdict.evidence import Evidence
from gpubench_ops.analysis.verdict.failure_search import Symptom
from gpubench_ops.analysis.verdict.failures import MOST_RERUNS, find_failures
from gpubench_ops.analysis.verdict.findings import Answer, Finding, Request
from gpubench_ops.analysis.verdict.timeline import timeline_of
from gpubench_ops.analysis.verdict.trials import SMALLEST_GAP
from gpubench_ops.records import Status
from gpubench_ops.records.change import Change, Observation
from gpubench_ops.records.history import Night

Process = tuple[str, float | None]  # a result, and the value of one of its processes

# All are tuned, on benchmarks/detection/simulated_lab.py.
_GAP_DEVIATIONS = 6  # between two modes, in the noise of the fast one
# A mode shows when the speed has fallen so often within so many nights, or once less if it has halved, with such a
# share of slow processes. A neighbour that comes or goes during a night moves the speed only once.
_TIMES, _NIGHTS, _SHARE = 3, 4, 0.15
_NEW = 3.5  # log odds that the earlier nights had none: six fast processes, where half are slow now


class _Run(NamedTuple):
    process: Process
    value: float  # its logarithm, where up is worse
    gap: float  # to the best of its build that night
    build: str  # its fingerprint
    is_own: bool  # the night's own build, and not a control or a commit of a search


class Modes(NamedTuple):
    slow: set[Process]
    is_doubtful: bool  # tonight may have a mode that has not shown yet


def _runs_by_night(evidence: Evidence) -> dict[date, list[list[_Run]]]:
    """Returns each night's processes, a list for each build."""
    builds: dict[date, dict[str, dict[Process, None]]] = defaultdict(lambda: defaultdict(dict))
    for one in evidence.processes:
        builds[one.night][one.fingerprint_id][one.result_id, one.value if one.valid else None] = None
    for pair in evidence.pairs:
        for side, result_id, key in zip(
            (pair.old, pair.new), pair.result_ids, pair.fingerprint_ids, strict=True
        ):
            builds[pair.night][key][result_id, side.value] = None
    sign, found = worse_sign(evidence.metric.better), defaultdict(list)
    own = {(one.night, one.fingerprint_id) for one in evidence.processes}
    for night in sorted(builds):
        for build, processes in builds[night].items():
            values = {one: sign * math.log(one[1]) for one in processes if one[1] and one[1] > 0}
            best = min(values.values(), default=0)
            is_own = (night, build) in own
            found[night].append(
                [_Run(one, value, value - best, build, is_own) for one, value in values.items()]
            )
    return found


def _times_slow(night: list[list[_Run]]) -> int:
    """Counts the times that a night's speed must have fallen, by the build that shows most of that."""
    slow = [[run.gap > SMALLEST_GAP for run in runs] for runs in night]
    falls, returns = (
        max((sum(switch == (a, b) for a, b in pairwise(own)) for own in slow), default=0)
        for switch in ((False, True), (True, False))
    )
    spells = max((sum(is_slow for is_slow, _ in groupby(own)) for own in slow), default=0)
    return max(spells, 2 * bool(falls and returns and sum(map(any, slow)) > 1))


def _gap(nights: Sequence[list[list[_Run]]], times: int) -> float | None:
    """Returns how far apart two modes are, if these nights show two."""
    runs = [run for night in nights for build in night for run in build]
    slow = [run.gap for run in runs if run.gap > SMALLEST_GAP]
    gap = statistics.median(slow)
    fast = statistics.median([run.gap for run in runs if 0 < run.gap <= SMALLEST_GAP] or [0])
    is_often = sum(map(_times_slow, nights)) >= times - (min(slow) > math.log(2)) and len(
        slow
    ) >= _SHARE * len(runs)
    return gap if is_often and gap > _GAP_DEVIATIONS * fast else None


def find_modes(evidence: Evidence) -> Modes:
    if evidence.metric.repeats_exactly or len(evidence.processes) + len(evidence.pairs) <= len(
        evidence.nights
    ):
        return Modes(set(), False)
    by_night, slow = _runs_by_night(evidence), set[Process]()
    nights, index = list(by_night.values()), 0
    times = _TIMES + evidence.metric.family_runs
    while index < len(nights):
        runs = [run for build in nights[index] for run in build]
        if any(run.gap > SMALLEST_GAP for run in runs):
            windows = (nights[start : index + 1] for start in range(index, max(index - _NIGHTS, -1), -1))
            gaps = filter(None, (_gap(window, times) for window in windows))
            least = evidence.metric.smallest_log(min(run.process[1] or 0 for run in runs))
            if gap := next((one for one in gaps if one >= least), None):
                fast = statistics.median(run.value - run.gap for run in runs if run.gap > SMALLEST_GAP)
                _follow(nights[index::-1], fast, gap, slow)
                index += _follow(nights[index:], fast, gap, slow) - 1
        index += 1
    builds = by_night.get(evidence.nights[-1].night, [])
    tonight = [run for build in builds for run in build]
    apart = [run for run in tonight if run.gap > SMALLEST_GAP and run.process not in slow]
    # On a series' first night nothing can be new, so nothing is worth more runs. Nor is one wide spread.
    is_odd = len(nights) > 1 and len(apart) >= max(_TIMES - 1, _SHARE * len(tonight))
    return Modes(slow, is_odd and _gap([builds], times=0) is not None)


def _follow(nights: Sequence[list[list[_Run]]], fast: float, gap: float, slow: set[Process]) -> int:
    """Adds the slow processes of one night after another, while the mode lasts. Returns how many nights it read."""
    quiet, own_fast, by_build = 0, fast, dict[str, float]()
    for count, night in enumerate(nights, 1):
        found, others = list[_Run](), list[_Run]()
        for runs in night:
            # A build with one speed all night is held to itself on another night, or else to the night before.
            is_mixed = any(run.gap > gap / 2 for run in runs)
            for run in runs:
                level = by_build.get(run.build, own_fast if run.is_own else fast)
                is_slow = run.gap > gap / 2 if is_mixed else run.value - level > 0.75 * gap
                (found if is_slow else others).append(run)
        slow.update(run.process for run in found)
        by_build |= {run.build: run.value for run in others}
        own_fast = max((run.value for run in others if run.is_own), default=own_fast)
        fast, quiet = max((run.value for run in others), default=fast), 0 if found else quiet + 1
        if quiet == _NIGHTS:
            return count
    return len(nights)


def without_slow(evidence: Evidence, slow: set[Process]) -> Evidence:
    """Returns the evidence of the fast mode alone."""
    processes = [one for one in evidence.processes if (one.result_id, one.value) not in slow]
    touched = {one.night for one in evidence.processes if (one.result_id, one.value) in slow}

    def fast(night: Night) -> Night:
        values = [one.value for one in processes if one.night == night.night and one.valid and one.value]
        return night._replace(value=statistics.median(values) if values else None)

    return replace(
        evidence,
        nights=[
            fast(night) if night.night in touched and night.valid else night for night in evidence.nights
        ],
        processes=processes,
        pairs=[
            p
            for p in evidence.pairs
            if slow.isdisjoint(zip(p.result_ids, (p.old.value, p.new.value), strict=True))
        ],
    )


def judge_modes(evidence: Evidence, modes: Modes) -> Answer:
    """Finds when the slow processes began and ended, and their commit, as if each had been a crash."""
    if not modes.slow:
        is_due = modes.is_doubtful and len(evidence.reruns(evidence.nights[-1])) < MOST_RERUNS
        return Answer(requests=[Request("rerun", times=2)] * is_due)

    def side(result_id: str, one: Observation) -> Observation:
        return (
            Observation(None, failure=Status.CRASHED)
            if (result_id, one.value) in modes.slow
            else one._replace(failure=None)
        )

    crashing = replace(
        evidence,
        processes=[
            one._replace(value=None, status=Status.CRASHED)
            if (one.result_id, one.value) in modes.slow
            else one
            for one in evidence.processes
            if one.valid
        ],
        pairs=[
            p._replace(old=side(p.result_ids[0], p.old), new=side(p.result_ids[1], p.new))
            for p in evidence.pairs
        ],
        steps=(),
        fails_at_any_rate=True,
    )
    found = find_failures(timeline_of(crashing))
    findings = [
        _with_speeds(finding, evidence, modes.slow)
        for finding in found.findings
        if finding.last_good and _is_new(finding, crashing)
    ]
    return Answer(findings, found.requests or [Request("rerun", times=2)] * _may_be_lucky(crashing))


def _may_be_lucky(crashing: Evidence) -> bool:
    """Tells whether only older builds have been slow lately, while the nights' own have had few runs."""
    recent = crashing.nights[-_NIGHTS:][0].night
    since = min((p.night for p in crashing.pairs if p.night >= recent and p.old.failure), default=None)
    own = [one.failed for one in crashing.processes if since and one.night >= since]
    return (
        0 < len(own) < MOST_RERUNS
        and not any(own)
        and len(crashing.reruns(crashing.nights[-1])) < MOST_RERUNS
    )


def _is_new(finding: Finding, crashing: Evidence) -> bool:
    """A busy machine has had slow processes all along, so the runs before must have been too many to miss them."""
    assert finding.last_good
    began = min(finding.last_good.night + timedelta(days=1), finding.first_bad.night)
    since = [one.failed for one in crashing.processes if began <= one.night <= (finding.over or date.max)]
    before = [one.failed for one in crashing.processes if one.night < began]
    before += [pair.old.value is None for pair in crashing.pairs if pair.night < began]
    symptom = Symptom(Status.CRASHED, min(statistics.fmean(since), 0.5))
    earlier = [Observation(None, failure=Status.CRASHED) if failed else Observation(1.0) for failed in before]
    return finding.cause == "code" or symptom.mark(earlier, _NEW) == "good"


def _with_speeds(finding: Finding, evidence: Evidence, slow: set[Process]) -> Finding:
    nights = finding.first_bad.night, finding.over or date.max
    own = [
        (one.result_id, one.value)
        for one in evidence.processes
        if one.valid and nights[0] <= one.night <= nights[1]
    ]
    slow_values = [value or 0 for id_, value in own if (id_, value) in slow]
    fast_values = [value or 0 for id_, value in own if (id_, value) not in slow]
    before = finding.last_good.value if finding.last_good else None
    new, old = statistics.median(slow_values), statistics.median(fast_values or [before or 0])
    unit, change = (
        evidence.metric.unit,
        Change(outcome="worse", old=old, new=new, change_pct=percent_change(old, new)),
    )
    said = f"{len(slow_values)} of {len(own)} processes ran at {new:,.5g} {unit}, and the rest at {old:,.5g} {unit}"
    if bisection := finding.bisection:
        steps = [step.replace(reason=None, outcome=None) for step in bisection.steps]
        proof = bisection.proof and bisection.proof.replace(
            reason=None, outcome="worse", change_pct=change.change_pct
        )
        bisection = bisection.replace(steps=steps, proof=proof)
    return replace(finding, kind="regression", status=None, evidence=said, change=change, bisection=bisection)

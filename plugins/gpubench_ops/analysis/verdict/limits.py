"""Finds a series that is outside its budget, or whose nights keep giving nothing to judge."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from gpubench_ops.analysis.attribution import cause_of
from gpubench_ops.analysis.verdict.evidence import Evidence
from gpubench_ops.analysis.verdict.findings import Finding
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.records import Status
from gpubench_ops.records.change import Change
from gpubench_ops.records.history import Night

TIMES_RUNNING = 3
Limits = Sequence[tuple[float | None, float | None]]  # each budget's least and most


def _streak(nights: Sequence[Night], holds: Callable[[Night], bool]) -> list[Night]:
    """Returns the latest nights for which it holds, oldest first."""
    return list(takewhile(holds, reversed(nights)))[::-1]


def quarantined(evidence: Evidence) -> Finding | None:
    streak = _streak(evidence.nights, lambda night: night.quarantine is not None)
    if len(streak) < TIMES_RUNNING:
        return None
    said = f"quarantined {len(streak)} times running: {streak[-1].quarantine}"
    return Finding("missing", streak[0], None, said, status="quarantined")


def without_source(evidence: Evidence) -> Finding | None:
    """A fetch that fails says nothing of the code, and one night's is usually the network's."""
    lacking = _streak(evidence.nights, lambda n: n.status == Status.BUILD_FAILED and not evidence.build(n))
    if len(lacking) < TIMES_RUNNING:
        return None
    said = f"the source could not be had {len(lacking)} times running: {lacking[-1].reason}"
    return Finding("missing", lacking[0], None, said, status="no source")


def limit_missed(value: float, limits: Limits) -> float | None:
    """Returns the first limit that the value lies beyond."""
    for least, most in limits:
        if most is not None and value > most:
            return most
        if least is not None and value < least:
            return least
    return None


def over_budget(timeline: Timeline, limits: Limits) -> Finding | None:
    evidence, points = timeline.evidence, timeline.evidence.points
    over = _streak(
        points, lambda p: "over_budget" in p.marks or limit_missed(p.value or 0, limits) is not None
    )
    if not over:
        return None
    value, good = over[-1].value or 0, points[: -len(over)]
    limit = limit_missed(value, limits)
    if limit is None and not good and "budget_configured" not in over[-1].marks:
        return None  # a default budget that was never met
    if limit is not None and len(over) < 2 and evidence.metric.quantity != "memory":
        return None  # unlike memory, a speed can have one bad night
    changed = evidence.changes(good, over)
    return Finding(
        "budget",
        over[0],
        good[-1] if good else None,
        f"{value:,.6g} {evidence.metric.unit} is outside its budget"
        + (f" of {limit:,.6g}" if limit is not None else f" ({over[-1].reason})" if over[-1].reason else ""),
        cause=cause_of(timeline.notable(changed, over[0].night)),
        changed=changed,
        change=Change(outcome="worse", old=limit, new=value, change_pct=100 * (value / limit - 1))
        if limit
        else None,
    )

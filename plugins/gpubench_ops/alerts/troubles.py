"""Finds what is wrong with a series apart from its level: failures, quarantines and budgets."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from gpubench_ops.alerts.watched import Finding, Suspect, Watched
from gpubench_ops.analysis.attribution import cause_of
from gpubench_ops.config.alert_settings import Budget
from gpubench_ops.records import Status
from gpubench_ops.records.patterns import matches
from gpubench_ops.warehouse.history import Night

TIMES_RUNNING = 3
# Some runs in a hundred end like this by chance, so one of them proves nothing.
_BY_CHANCE = (Status.CRASHED, Status.DEVICE_LOST, Status.TIMEOUT)
_RETRIES = 2


def _streak(nights: Sequence[Night], holds: Callable[[Night], bool]) -> list[Night]:
    """The latest nights for which it holds, oldest first."""
    return list(takewhile(holds, reversed(nights)))[::-1]


def failure(watched: Watched) -> Finding | Suspect | None:
    """A case that used to run, and now does not."""
    failed = _streak(watched.nights, lambda night: night.failed)
    good = next((night for night in reversed(watched.nights) if night.value is not None), None)
    if not (failed and good):
        return None
    tonight = failed[-1]
    results = {night.result_id for night in failed}
    retries = [
        rerun.new for rerun in watched.reruns if rerun.new_result_id in results and not rerun.good_result_id
    ]
    tonights = [
        r.new for r in watched.reruns if r.new_result_id == tonight.result_id and not r.good_result_id
    ]
    if tonight.status in _BY_CHANCE:
        if any(value is not None for value in tonights):
            return None
        failures = (
            len(failed) + len(retries) if all(value is None for value in retries) else 1 + len(tonights)
        )
        if failures <= _RETRIES:
            return Suspect("retry" if watched.is_live else "wait", failed[0], tonight)
    changed = watched.changes(good, failed[0])
    rerunnable = watched.can_rerun(good, failed[0])
    # Where the build changes every night, only running the old one can blame the code.
    unproven = rerunnable or "build" in watched.routine_fields
    return Finding(
        "failure",
        first_bad=failed[0],
        last_good=good,
        evidence=tonight.reason or tonight.status,
        cause=cause_of(changed, code_cleared=unproven),
        changed=changed,
        status=tonight.status,
        rerunnable=rerunnable,
    )


def quarantined(watched: Watched) -> Finding | None:
    held = _streak(watched.nights, lambda night: night.quarantine is not None)
    if len(held) < TIMES_RUNNING:
        return None
    evidence = f"quarantined {len(held)} times running: {held[-1].quarantine}"
    return Finding("missing", held[0], None, evidence, status="quarantined")


def _limit_passed(value: float, budgets: Sequence[Budget]) -> float | None:
    for budget in budgets:
        if budget.at_most is not None and value > budget.at_most:
            return budget.at_most
        if budget.at_least is not None and value < budget.at_least:
            return budget.at_least
    return None


def over_budget(watched: Watched) -> Finding | None:
    series = watched.series
    own = [
        budget
        for budget in watched.settings.budgets
        if budget.metric == series.metric
        and matches(budget.environments, series.environment, series.environment_label)
        and matches(budget.models, series.model)
        and matches(budget.tests, series.test, series.test_label)
    ]
    points = [night for night in watched.nights if night.valid]
    over = _streak(points, lambda p: "over_budget" in p.marks or _limit_passed(p.value or 0, own) is not None)
    if not over:
        return None
    value = over[-1].value or 0
    limit = _limit_passed(value, own)
    good = points[-len(over) - 1] if len(over) < len(points) else None
    if limit is None and not good and "budget_configured" not in over[-1].marks:
        return None  # a default budget that was never met
    if limit is not None and len(over) < 2 and watched.metric.quantity != "memory":
        return None  # unlike memory, a speed can have one bad night
    changed = watched.changes(good, over[0]) if good else {}
    return Finding(
        "budget",
        first_bad=over[0],
        last_good=good,
        evidence=f"{value:,.6g} {series.unit} is outside its budget"
        + ("" if limit is None else f" of {limit:,.6g}"),
        cause=cause_of(watched.notable(changed)),
        changed=changed,
        change_pct=100 * (value / limit - 1) if limit else None,
    )

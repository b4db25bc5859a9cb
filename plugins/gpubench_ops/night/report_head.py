"""How a report opens: what needs attention, worst first, and then one table of models by environments."""

import re
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy.orm import Session

from gpubench_ops.alerts import wording
from gpubench_ops.alerts.caveats import read_caveats
from gpubench_ops.alerts.view import most_urgent_first, view_alert
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.night.planning import Plan
from gpubench_ops.night.running import fails_the_run, final_results
from gpubench_ops.records import Job, Status
from gpubench_ops.records.result import show_command
from gpubench_ops.reports.markdown import number, table, text
from gpubench_ops.reports.overview import JobOutcome, OverviewCell, overview
from gpubench_ops.warehouse.nights import night_before
from gpubench_ops.warehouse.results import StoredResult

DETAILS = "# Details"
NOT_ANALYSED = "## Alerts\n\nThese results have not been analysed yet."
_ALERTS = re.compile(r"^## Alerts\n.*?(?=\n\n#|\Z)", re.MULTILINE | re.DOTALL)
_WORST_FIRST = ("failed", "missing", "set-up", "quarantined", "known", "unknown", "retried", "deferred")

_Problem = tuple[str, tuple[str, str, str, str]]  # its kind, and its row


def head_of(report: Path) -> str:
    return report.read_text().partition(f"\n\n{DETAILS}\n")[0].rstrip()


def _problems_of(stored: StoredResult, *, is_final: bool) -> list[_Problem]:
    result, label = stored.result, stored.result.job.label
    log = show_command(result.id)
    found = [
        ("quarantined", (label, "quarantined", why, log))
        for why in dict.fromkeys(stored.quarantined.values())
    ]
    if result.status is Status.OK:
        lacking = (m for m in result.measurements if m.value is None and m.status is Status.OK)
        reasons = dict.fromkeys(f"{m.test} {m.metric}: {m.reason}" for m in lacking)
        return found + [("unknown", (label, "unknown", reason, "")) for reason in reasons]
    if not result.status.is_failure:
        return [*found, ("deferred", (label, result.status.value, result.detail or "", ""))]
    kind = "retried" if not is_final else "failed" if fails_the_run(result) else "known"
    what = result.status.value + ("" if kind == "failed" else f" ({kind})")
    return [*found, (kind, (label, what, result.detail or "", log))]


def problems_section(plan: Plan, results: Sequence[StoredResult], missing: Sequence[Job]) -> str:
    final = {result.id for result in final_results([stored.result for stored in results])}
    found: list[_Problem] = [("set-up", ("", "set-up", problem, "")) for problem in plan.problems]
    found += [one for stored in results for one in _problems_of(stored, is_final=stored.result.id in final)]
    found += [("missing", (job.label, "missing", "planned, but no result arrived", "")) for job in missing]
    found += [("deferred", (label, "deferred", reason, "")) for label, reason in plan.deferred_in_brief()]
    if not found:
        return ""
    rows = [row for _, row in sorted(found, key=lambda one: _WORST_FIRST.index(one[0]))]
    return f"## Failed, missing, quarantined or deferred\n\n{table(['job', 'what', 'why', 'its log'], rows)}"


def _cell(cell: OverviewCell) -> str:
    said = [] if cell.value is None else [number(cell.value)]
    said += [f"{entry.suite}: {entry.status.value.replace('_', ' ')}" for entry in cell.failures]
    said += ["over budget"] * bool(cell.over_budget)
    return "; ".join(dict.fromkeys(said)) or cell.otherwise


def overview_section(results: Sequence[StoredResult]) -> str:
    final = {result.id for result in final_results([stored.result for stored in results])}
    entries = [
        JobOutcome(
            *(job.subject, job.environment.label, job.suite),
            stored.result.status if stored.result.id in final else Status.OK,
            stored.result.id,
            {m.point: m.value for m in stored.valid if m.value is not None},
            over_budget=any(m.misses_a_budget for m in stored.valid),
        )
        for stored in results
        if (job := stored.result.job).suite
    ]
    found = overview(entries)
    rows = [(row.model, row.test or "-", *map(_cell, row.cells)) for row in found.rows]
    heading = "## Models by environments\n\nThe pp and tg tests are in tokens a second, at the best ubatch."
    return f"{heading}\n\n{table(['model', 'test', *found.environments], rows)}" if rows else ""


def _alerts_section(session: Session) -> str:
    alerts = [view_alert(session, alert, brief=True) for alert in most_urgent_first(session)]
    lines = [f"- {text(wording.title(a))} ({a.state}; `gpubench alerts show {a.id}`)" for a in alerts]
    caveats = read_caveats(session)
    parts = ["\n".join(lines), caveats.said()] if lines else [caveats.when_none_is_open]
    return "\n\n".join(["## Alerts", *filter(None, parts)])


def add_alerts(session: Session) -> None:
    """Brings the latest night's reports up to date. They are written before their results are analysed."""
    section = _alerts_section(session)
    for report in state_folder("reports").glob(f"{night_before(session)}-*/report.md"):
        before = report.read_text()
        if (after := _ALERTS.sub(lambda _: section, before, count=1)) != before:
            write_atomically(report, after)

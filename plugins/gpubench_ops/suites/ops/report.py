"""The operations that cost each graph most, and those that failed."""

from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.records.facts import ProfileFacts
from gpubench_ops.reports.markdown import table, text
from gpubench_ops.suites.ops.settings import OP_CHECKS, OP_US
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult

_SHOWN = 10  # of each graph


def _section(stored: StoredResult) -> str:
    result = stored.result
    timed = [one for one in result.measurements if one.metric == OP_US.name and one.value]
    passed = sum(one.value or 0 for one in result.measurements if one.metric == OP_CHECKS.name)
    title = text(f"{result.job.environment.label}, {result.job.model.name}")
    parts = [f"**{title}:** {len(timed)} timed, {passed:.0f} checks passed."]
    profiles = ProfileFacts.of(result).profiles
    for graph, costs in profiles.items():
        heaviest, total = sorted(costs, key=lambda name: -costs[name])[:_SHOWN], sum(costs.values())
        rows = [(name, f"{costs[name]:,.1f}", f"{100 * costs[name] / total:.1f}%") for name in heaviest]
        parts.append(table([f"{graph}: runs x operation", "us in all", "share of those timed"], rows))
    if timed and not profiles:
        parts.append(table(["case", "us"], [(one.test, f"{one.value:,.2f}") for one in timed]))
    if lacking := [one for one in result.measurements if one.value is None and one.watched]:
        rows = [(one.test, one.status if one.is_failure else "no value", one.reason or "") for one in lacking]
        parts.append(table(["case", "outcome", "reason"], list(dict.fromkeys(rows))))
    return "\n\n".join(parts)


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    return "\n\n".join(["## Operations", *map(_section, results)])

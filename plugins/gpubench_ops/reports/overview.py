"""One night as one table: models by environments, with their main speeds and whatever failed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpubench_ops.records import TOKENS_PER_S, Point, Status
from gpubench_ops.records.measurement import point_label

USUAL_TESTS = ("pp512", "tg128")
UBATCH = "n_ubatch"


class JobOutcome(NamedTuple):
    """What came of one job."""

    model: str
    environment: str
    suite: str
    status: Status
    result_id: str
    values: Mapping[Point, float]  # the valid ones
    is_excluded: bool = False
    over_budget: bool = False  # one that the user set


@dataclass
class OverviewCell:
    speed: float | None = None
    result_id: str | None = None
    failures: list[JobOutcome] = field(default_factory=list)
    over_budget: str | None = None  # the result that is
    otherwise: str = "-"  # with none of these


class OverviewRow(NamedTuple):
    model: str
    test: str  # empty for a model with no speed
    cells: list[OverviewCell]

    def best_first(self, environments: Sequence[str]) -> list[tuple[str, OverviewCell]]:
        """Returns the environments that ran, each with its cell."""
        named = zip(environments, self.cells, strict=True)
        ran = [(name, cell) for name, cell in named if cell.result_id or cell.failures]
        return sorted(ran, key=lambda one: -(one[1].speed or 0))


class Overview(NamedTuple):
    environments: list[str]
    rows: list[OverviewRow]


def _speeds(entries: Iterable[JobOutcome]) -> dict[str, dict[str, tuple[float, str]]]:
    """Returns each llama-bench test's speed and result in each environment, at its best ubatch."""
    speeds: dict[str, dict[str, tuple[float, str]]] = defaultdict(dict)
    for entry in entries:
        for point, value in entry.values.items():
            if point.metric == TOKENS_PER_S.name and point.watched and point.test[:2] in ("pp", "tg"):
                own = speeds[point_label(point.test, {k: v for k, v in point.params.items() if k != UBATCH})]
                own[entry.environment] = max((value, entry.result_id), own.get(entry.environment, (0, "")))
    return speeds


def _rows(model: str, entries: Sequence[JobOutcome], environments: Sequence[str]) -> list[OverviewRow]:
    speeds = _speeds(entries)
    by_prominence = sorted(
        speeds, key=lambda t: (-len(speeds[t]), t.split()[0] not in USUAL_TESTS, len(t), t)
    )
    tests: list[str] = []
    for kind in ("pp", "tg"):
        shown: set[str] = set()
        for test in by_prominence:
            # One test of a kind will do, unless it leaves an environment with no speed.
            if test.startswith(kind) and not speeds[test].keys() <= shown:
                tests.append(test)
                shown.update(speeds[test])
    rows = [
        OverviewRow(
            model, test, [OverviewCell(*speeds[test].get(name, (None, None))) for name in environments]
        )
        for test in tests or [""]
    ]
    for cell, name in zip(rows[0].cells, environments, strict=True):
        own = [entry for entry in entries if entry.environment == name]
        cell.failures = [entry for entry in own if entry.status.is_failure]
        cell.over_budget = next((entry.result_id for entry in own if entry.over_budget), None)
        if own and not any(name in speeds[test] for test in tests):
            cell.otherwise, cell.result_id = max(own, key=lambda e: e.status).status.value, own[0].result_id
            if excluded := next((entry for entry in own if entry.is_excluded), None):
                cell.otherwise, cell.result_id = "excluded", excluded.result_id
    return rows


def worst_models_first(jobs: Iterable[tuple[str, Status]]) -> list[str]:
    failures: Counter[str] = Counter()
    for model, status in jobs:
        failures[model] += status.is_failure
    return sorted(filter(None, failures), key=lambda model: (-failures[model], model.casefold()))


def overview(entries: Sequence[JobOutcome]) -> Overview:
    usual = {entry.environment for entry in entries if any(p.test in USUAL_TESTS for p in entry.values)}
    environments = sorted(
        {e.environment for e in entries if e.model}, key=lambda name: (name not in usual, name)
    )
    models = worst_models_first((entry.model, entry.status) for entry in entries)
    rows = (_rows(model, [e for e in entries if e.model == model], environments) for model in models)
    return Overview(environments, [row for own in rows for row in own])

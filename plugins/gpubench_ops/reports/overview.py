"""One night as one table: models by environments, with their main speeds, suites' headlines and failures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from gpubench_ops.records import TOKENS_PER_S, Point, Status
from gpubench_ops.records.measurement import Direction, point_label
from gpubench_ops.runner.registry import headlines_of
from gpubench_ops.runner.suite import ANY_TEST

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
    value: float | None = None
    result_id: str | None = None
    failures: list[JobOutcome] = field(default_factory=list)
    over_budget: str | None = None  # the result that is
    otherwise: str = "-"  # with none of these


class OverviewRow(NamedTuple):
    model: str
    test: str  # empty for a model with no figure
    cells: list[OverviewCell]
    better: Direction = "higher"

    def best_first(self, environments: Sequence[str]) -> list[tuple[str, OverviewCell]]:
        """Returns the environments that ran, each with its cell."""
        named = zip(environments, self.cells, strict=True)
        ran = [(name, cell) for name, cell in named if cell.result_id or cell.failures]
        sign = -1 if self.better == "higher" else 1
        return sorted(ran, key=lambda one: (one[1].value is None, sign * (one[1].value or 0)))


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


def _headlines(entries: Iterable[JobOutcome]) -> Iterator[tuple[str, Point, JobOutcome, float]]:
    for entry in entries:
        for label, wanted in headlines_of(entry.suite).items():
            fitting = (
                p for p in entry.values if p.metric == wanted.metric and wanted.test in (p.test, ANY_TEST)
            )
            if point := next(fitting, None):
                fields = defaultdict[str, object](lambda: "?", point.params, test=point.test)
                yield label.format_map(fields), point, entry, entry.values[point]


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
    figures, better = {test: speeds[test] for test in tests}, dict[str, Direction]()
    for label, point, entry, value in sorted(_headlines(entries), key=itemgetter(0)):
        figures.setdefault(label, {})[entry.environment] = value, entry.result_id
        better[label] = point.better
    rows = [
        OverviewRow(
            model,
            label,
            [OverviewCell(*found.get(name, (None, None))) for name in environments],
            better.get(label, "higher"),
        )
        for label, found in (figures or {"": {}}).items()
    ]
    for cell, name in zip(rows[0].cells, environments, strict=True):
        own = [entry for entry in entries if entry.environment == name]
        cell.failures = [entry for entry in own if entry.status.is_failure]
        cell.over_budget = next((entry.result_id for entry in own if entry.over_budget), None)
        if own and not any(name in found for found in figures.values()):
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

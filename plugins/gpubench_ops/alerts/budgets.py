"""Holds values to the budgets that the user set. A budget is an assertion, so one miss counts, alert or none."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.verdict.limits import limit_missed
from gpubench_ops.config.alert_settings import Budget
from gpubench_ops.records import Job, Measurement, Point
from gpubench_ops.records.patterns import matches
from gpubench_ops.reports.markdown import number
from gpubench_ops.warehouse.nights import night_before
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import StoredResult, point_of
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember
from gpubench_ops.warehouse.tables.results import Series


class BudgetCheck(NamedTuple):
    """A line for each budget that was missed, and for each that had no value to be held to."""

    missed: list[str]
    unchecked: list[str]


def covers(budget: Budget, environment: Sequence[str], model: str, point: Point) -> bool:
    """`environment` is its name and its label."""
    return (
        budget.metric == point.metric
        and matches(budget.environments, *environment)
        and matches(budget.models, model)
        and matches(budget.tests, point.test, point.label)
    )


def _missed_in_words(budget: Budget, value: float) -> str | None:
    limit = limit_missed(value, [(budget.at_least, budget.at_most)])
    return None if limit is None else f"at {'most' if value > limit else 'least'} {limit:,.6g}"


def _line(where: str, point: Point, value: float, limit: str | None) -> str:
    return f"{where}, {point.label}: {point.metric} is {number(value)} {point.unit}, outside its budget ({limit})"


def _median(measurements: Sequence[Measurement]) -> float:
    return statistics.median(one.value for one in measurements if one.value is not None)


@dataclass
class _CaseValues:
    """All that one case's results gave."""

    job: Job
    valid: dict[Point, list[Measurement]] = field(default_factory=dict)
    lacking: dict[Point, str] = field(default_factory=dict)  # with the reason
    asserted: dict[Point, None] = field(default_factory=dict)  # by a budget in its suite's settings

    def add(self, stored: StoredResult) -> None:
        for position, one in enumerate(stored.result.measurements):
            if one.value is None or position in stored.quarantined:
                self.lacking[one.point] = stored.quarantined.get(position) or one.reason or one.status.value
            else:
                self.valid.setdefault(one.point, []).append(one)
            if "budget_configured" in one.marks:
                self.asserted[one.point] = None

    def _covered(self, budget: Budget) -> list[Point]:
        names, model = (self.job.environment.name, self.job.environment.label), self.job.model.name
        return [point for point in self.valid | self.lacking if covers(budget, names, model, point)]

    def missed(self, budgets: Sequence[Budget]) -> Iterator[str]:
        for point, own in self.valid.items():
            if 2 * len(over := [one for one in own if one.misses_a_budget]) >= len(own):
                yield _line(self.job.label, point, _median(over), over[-1].reason)
        for budget in budgets:
            for point in (point for point in self._covered(budget) if point in self.valid):
                if limit := _missed_in_words(budget, value := _median(self.valid[point])):
                    yield _line(self.job.label, point, value, limit)

    def unchecked(self, budgets: Sequence[Budget]) -> Iterator[str]:
        for points in [*([point] for point in self.asserted), *map(self._covered, budgets)]:
            if points and self.valid.keys().isdisjoint(points):
                point, why = points[0], self.lacking[points[0]]
                yield f"{self.job.label}, {point.label}: {point.metric} has a budget, but no value ({why})"


def check_budgets(results: Sequence[StoredResult], budgets: Sequence[Budget]) -> BudgetCheck:
    """Checks the suites' own budgets, and these. Several results of one case count by their median."""
    cases: dict[object, _CaseValues] = {}
    for stored in results:
        job = stored.result.job
        cases.setdefault((job.case, job.build_key), _CaseValues(job)).add(stored)
    return BudgetCheck(
        [line for case in cases.values() for line in case.missed(budgets)],
        [line for case in cases.values() for line in case.unchecked(budgets)],
    )


def first_misses(session: Session, budgets: Sequence[Budget]) -> list[str]:
    """Returns the latest night's misses that have no alert: a speed raises one only on its second."""
    alerted = select(AlertMember.series_id).join(Alert)
    alerted = alerted.where(Alert.kind == "budget", AlertMember.resolved_date.is_(None))
    query = select(Series).where(
        Series.metric.in_([budget.metric for budget in budgets]),
        Series.joins_id.is_(None),
        Series.id.not_in(alerted),
    )
    series = {one.id: one for one in session.scalars(query)}
    lines, latest = [], night_before(session)
    for key, nights in observe_histories(session, series.keys(), 1).items() if series else ():
        one, point = series[key], point_of(series[key])
        if nights and nights[-1].night == latest and (value := nights[-1].value) is not None:
            lines += [
                _line(f"{one.host} / {one.environment_label} / {one.model}", point, value, limit)
                for budget in budgets
                if covers(budget, (one.environment, one.environment_label), one.model, point)
                and (limit := _missed_in_words(budget, value))
            ]
    return lines

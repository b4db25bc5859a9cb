"""A against B from what is stored: two dates, builds, drivers or environments."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

from sqlalchemy import ColumnElement, case, func, literal, or_, select
from sqlalchemy.orm import Session, aliased

from gpubench_ops.analysis.history import judge_history
from gpubench_ops.analysis.paired import PairedVerdict, compare_groups
from gpubench_ops.errors import InputError
from gpubench_ops.records import Purpose, Record
from gpubench_ops.records.patterns import matches
from gpubench_ops.warehouse.history import HISTORY_ID, read_histories
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series

By = Literal["date", "environment", "driver", "build"]
KINDS: tuple[By, ...] = ("date", "environment", "driver", "build")
_NIGHTS_A_SIDE = 10


class ComparedSeries(Record):
    host: str
    environment: str
    model: str
    test: str
    metric: str
    old: float
    new: float
    outcome: str
    change_pct: float
    low_pct: float | None
    high_pct: float | None

    @classmethod
    def of(
        cls, verdict: PairedVerdict, old: Sequence[float], new: Sequence[float], **names: str
    ) -> "ComparedSeries":
        sizes = {name: getattr(verdict, name) for name in ("outcome", "change_pct", "low_pct", "high_pct")}
        return cls.model_validate(
            {**names, **sizes, "old": statistics.median(old), "new": statistics.median(new)}
        )


class Comparison(Record):
    by: By
    old: str
    new: str
    evidence: str
    series: tuple[ComparedSeries, ...]


@dataclass(frozen=True)
class Narrowing:
    environments: Sequence[str] = ("*",)
    models: Sequence[str] = ("*",)
    tests: Sequence[str] = ("*",)

    def keeps(self, series: Series) -> bool:
        return (
            matches(self.environments, series.environment, series.environment_label)
            and matches(self.models, series.model)
            and matches(self.tests, series.test)
        )


@dataclass
class _Side:
    series: Series
    nights: dict[date, list[list[float]]] = field(
        default_factory=lambda: defaultdict(list)
    )  # a list per result

    def values(self, nights: Sequence[date]) -> list[float]:
        """A value for each night; from a lone night, one for each process."""
        processes = [[value for result in self.nights[night] for value in result] for night in nights]
        return processes[0] if len(processes) == 1 else list(map(statistics.median, processes))


_HEAD = aliased(Series)


def _condition(by: By, name: str) -> ColumnElement[bool] | None:
    if by == "date":
        try:
            return (
                MeasurementRow.night == date.fromisoformat(name)
                if re.fullmatch(r"\d{4}-\d\d-\d\d", name)
                else None
            )
        except ValueError:
            return None
    if by == "environment":
        return (
            case((_HEAD.variant == "", _HEAD.environment), else_=_HEAD.environment + "+" + _HEAD.variant)
            == name
        )
    if by == "driver":
        return FingerprintRow.driver == name
    build = FingerprintRow.build
    abbreviates = (func.length(build) >= 7) & (func.substr(literal(name), 1, func.length(build)) == build)
    return or_(build.startswith(name, autoescape=True), abbreviates) if len(name) >= 6 else build == name


def _read_side(session: Session, by: By, name: str, narrowing: Narrowing) -> dict[object, _Side]:
    condition, row = _condition(by, name), MeasurementRow
    sides: dict[object, _Side] = {}
    if condition is None:
        return sides
    query = (
        select(_HEAD, row.night, row.value, row.samples)
        .select_from(row)
        .join(Series, row.series_id == Series.id)
    )
    query = (
        query.join(_HEAD, _HEAD.id == HISTORY_ID)
        .join(ResultRow, row.result_id == ResultRow.id)
        .join(FingerprintRow)
    )
    query = query.where(
        condition, _HEAD.watched, row.value.is_not(None), row.quarantine.is_(None), row.excluded.is_(None)
    )
    if by != "build":  # other runs are of other builds than their date's
        query = query.where(ResultRow.purpose.in_([Purpose.NIGHTLY.value, Purpose.IMPORTED.value]))
    for series, night, value, samples in session.execute(query.order_by(ResultRow.started_at)):
        if value is not None and narrowing.keeps(series):
            apart = (
                series.host,
                series.suite,
                series.suite_version,
                series.model,
                series.test_label,
                series.metric,
            )
            side = sides.setdefault(apart if by == "environment" else series.id, _Side(series))
            side.nights[night].append([statistics.median(process) for process in samples] or [value])
    return sides


def _night_noise_pct(session: Session, series: Series, min_change_pct: float) -> float:
    values = [
        n.value for n in read_histories(session, [series.id])[series.id] if n.valid and n.value is not None
    ]
    better: Literal["higher", "lower"] = "higher" if series.better == "higher" else "lower"
    return judge_history(values, better=better, min_change_pct=min_change_pct).noise_pct


def _compare(
    session: Session, old: _Side, new: _Side, by: By, min_change_pct: float, alpha: float
) -> ComparedSeries:
    # Environments are compared on the nights that they share, when they ran the same llama.cpp.
    shared = old.nights.keys() & new.nights.keys() if by == "environment" else set()
    nights = [sorted(shared or side.nights)[-_NIGHTS_A_SIDE:] for side in (old, new)]
    before, after = old.values(nights[0]), new.values(nights[1])
    series = new.series
    few_nights = min(map(len, nights)) < 3
    verdict = compare_groups(
        before,
        after,
        better="higher" if series.better == "higher" else "lower",
        min_change_pct=min_change_pct,
        alpha=alpha,
        night_noise_pct=_night_noise_pct(session, series, min_change_pct) if few_nights else 0,
    )
    names = {"host": series.host, "environment": series.environment_label, "model": series.model}
    return ComparedSeries.of(verdict, before, after, **names, test=series.test_label, metric=series.metric)


def compare_stored(
    session: Session,
    old: str,
    new: str,
    *,
    min_change: Callable[[str], float],
    by: By | None = None,
    narrowing: Narrowing | None = None,
) -> Comparison:
    """Without `by`, A and B are taken for the first kind of thing that the warehouse has both of."""
    known = set()
    for kind in (by,) if by else KINDS:
        olds, news = (_read_side(session, kind, name, narrowing or Narrowing()) for name in (old, new))
        known |= {name for name, sides in ((old, olds), (new, news)) if sides}
        if not (olds and news):
            continue
        if not (shared := [key for key in news if key in olds]):
            raise InputError(f"{old} and {new} have no model and test in common")
        alpha = 0.05 / len(shared)
        rows = [
            _compare(session, olds[k], news[k], kind, min_change(news[k].series.metric), alpha)
            for k in shared
        ]
        evidence = (
            "stored results; the 95% intervals hold for all rows together, and allow for night-to-night noise"
        )
        return Comparison(
            by=kind,
            old=old,
            new=new,
            evidence=evidence,
            series=tuple(sorted(rows, key=lambda r: r.change_pct)),
        )
    if unknown := [name for name in (old, new) if name not in known]:
        raise InputError(
            f"no stored result has the {by or 'date (YYYY-MM-DD), environment, driver or build'} {unknown[0]!r}"
        )
    raise InputError(
        f"{old} and {new} are not two of a kind: give two dates, environments, drivers or builds"
    )

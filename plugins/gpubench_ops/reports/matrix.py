"""Models by environments: which is best at a test, and which cannot be told from the best."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.noise import Noise, night_noise
from gpubench_ops.analysis.ranking import Rank, standings
from gpubench_ops.records import TOKENS_PER_S, Metric, Point, content_id
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import Night
from gpubench_ops.records.measurement import point_label
from gpubench_ops.warehouse.catalogue import watched_series
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.results import Series

CURRENT = timedelta(days=30)
UBATCH = "n_ubatch"
_USUAL_TESTS = ("pp512", "tg128")


@dataclass(frozen=True)
class Contest:
    """One test on one GPU, at any ubatch, and the series that currently take part."""

    place: str
    test: str
    metric: str
    series: tuple[Series, ...]

    @property
    def id(self) -> str:
        return content_id(self.place, self.test, self.metric)[:12]

    @property
    def models(self) -> list[str]:
        return sorted({series.model for series in self.series}, key=str.casefold)


@dataclass(frozen=True)
class Cell:
    series: Series
    latest: Night
    observation: Observation
    noise: Noise
    rank: Rank | None = None  # None without a value, or without a rival
    gap_pct: float | None = None  # against the best
    ubatches: tuple["Cell", ...] = ()  # where several were measured

    @property
    def value(self) -> float | None:
        return self.latest.value if self.latest.valid else None

    @property
    def ubatch(self) -> int:
        stated = str(self.series.params.get(UBATCH, ""))
        return int(stated) if stated.isdecimal() else 0


@dataclass(frozen=True)
class Matrix:
    contest: Contest
    environments: list[str]
    rows: dict[str, dict[str, Cell]]  # by model, then environment

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows.values() for cell in row.values()]

    @property
    def newest(self) -> date | None:
        return max((cell.latest.night for cell in self.cells), default=None)

    @property
    def ubatches(self) -> list[int]:
        return sorted({tried.ubatch for cell in self.cells for tried in cell.ubatches})


_ContestKey = tuple[str, str, str]


def _key(series: Series) -> _ContestKey:
    place = series.host if series.gpu == "unknown" else f"{series.host} / {series.gpu}"
    settings = {name: value for name, value in series.params.items() if name != UBATCH}
    return place, point_label(series.test, settings), series.metric


def _follow_joined_imports(session: Session, groups: dict[_ContestKey, list[Series]]) -> None:
    """Keeps imported rivals in one table when some of them have joined live series."""
    current = {series.id: series for members in groups.values() for series in members}
    joined: dict[_ContestKey, list[Series]] = defaultdict(list)
    for member in session.scalars(select(Series).where(Series.imported, Series.joins_id.is_not(None))):
        if (
            (head := current.get(member.joins_id or 0))
            and _key(head) != _key(member)
            and _key(member) in groups
        ):
            joined[_key(member)].append(head)
    for key, heads in joined.items():
        if len({_key(head) for head in heads}) == 1 and _key(heads[0]) in groups:
            groups[_key(heads[0])] += groups.pop(key)
        else:  # they continue in several places, which must not be pooled
            groups[key] += heads


def read_contests(session: Session) -> list[Contest]:
    """Returns the contests, the usual speed tests first. A series that its GPU has not run for 30 days is left out."""
    found = watched_series(session)
    newest: dict[tuple[str, str], date] = {}
    for series, night in found:
        newest[series.host, series.gpu] = max(night, newest.get((series.host, series.gpu), night))
    groups: dict[_ContestKey, list[Series]] = defaultdict(list)
    for series, night in found:
        if newest[series.host, series.gpu] - night <= CURRENT:
            groups[_key(series)].append(series)
    _follow_joined_imports(session, groups)

    def prominence(contest: Contest) -> tuple[object, ...]:
        own = contest.series[0]
        last = newest[own.host, own.gpu].toordinal()
        usual = (own.metric != TOKENS_PER_S.name, own.test not in _USUAL_TESTS, -len(contest.series))
        return -last, contest.place, *usual, contest.metric, contest.test

    return sorted((Contest(*key, tuple(members)) for key, members in groups.items()), key=prominence)


def read_matrix(
    session: Session, contest: Contest, models: Sequence[str], metric_of: Callable[[Point], Metric]
) -> Matrix:
    """Ranks the environments for each model, each at its best ubatch."""
    rows, metric = {}, metric_of(point_of(contest.series[0]))
    for model in models:
        own = {series.id: series for series in contest.series if series.model == model}
        observed = observe_histories(session, own)
        cells = [
            Cell(own[id_], nights[-1], observed[id_][-1], night_noise(observed[id_], metric))
            for id_, nights in read_histories(session, list(own)).items()
            if nights
        ]
        tried: dict[str, dict[int, Cell]] = defaultdict(dict)
        # Of two versions of a suite, the one that ran last counts.
        for cell in sorted(cells, key=lambda cell: (cell.latest.night, cell.series.suite_version)):
            tried[cell.series.environment_label][cell.ubatch] = cell
        entrants = [_at_best_ubatch(list(cells.values()), metric) for cells in tried.values()]
        rows[model] = dict(zip(tried, _ranked(entrants, metric), strict=True))
    return Matrix(contest, sorted({name for row in rows.values() for name in row}), rows)


def _best_first(cells: Sequence[Cell], metric: Metric) -> list[Cell]:
    valued = [cell for cell in cells if cell.value is not None]
    return sorted(valued, key=lambda cell: cell.value or 0, reverse=metric.better == "higher")


def _at_best_ubatch(cells: list[Cell], metric: Metric) -> Cell:
    """Picks the best of an environment's current ubatches. One that it left long ago is no longer its speed."""
    newest = max(cell.latest.night for cell in cells)
    cells = [cell for cell in cells if newest - cell.latest.night <= CURRENT]
    chosen = (_best_first(cells, metric) or cells)[0]
    return replace(chosen, ubatches=tuple(_ranked(cells, metric))) if len(cells) > 1 else chosen


def _ranked(cells: Sequence[Cell], metric: Metric) -> list[Cell]:
    """Ranks each cell against the leader."""
    ordered = _best_first(cells, metric)
    if len(ordered) < 2:
        return list(cells)
    found = standings([(cell.observation, cell.noise) for cell in ordered], metric)
    ranked = {
        cell.series.id: replace(cell, rank=rank, gap_pct=gap_pct)
        for cell, (rank, gap_pct) in zip(ordered, found, strict=True)
    }
    return [ranked.get(cell.series.id, cell) for cell in cells]

"""Models by environments: which is best at a test, and which cannot be told from the best."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.noise import NOISE_NIGHTS, Noise, night_noise
from gpubench_ops.analysis.ranking import Rank, standings
from gpubench_ops.records import TOKENS_PER_S, Metric, Point, content_id
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import Night
from gpubench_ops.records.measurement import point_label
from gpubench_ops.reports.overview import UBATCH, USUAL_TESTS
from gpubench_ops.warehouse.catalogue import model_sizes_gib, read_fingerprints, watched_series
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.results import Series

CURRENT = timedelta(days=30)


@dataclass(frozen=True)
class Contest:
    """One test on one GPU, at any ubatch, and the series that currently take part."""

    place: str
    test: str
    metric: str
    series: tuple[Series, ...]
    older_models: int = 0  # those that are left out, as they are no longer measured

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
    history: Sequence[Night] = ()

    @property
    def spread_pct(self) -> float | None:
        """Half the range of the night's processes."""
        repeats = self.observation.repeats
        return 50 * (max(repeats) - min(repeats)) / self.value if self.value and len(repeats) > 1 else None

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
    fingerprints: dict[str, dict[str, str]]  # of the cells' latest results, by id
    sizes_gib: dict[str, float]  # of the models, where that is known

    def setup(self, environment: str, field: str) -> list[str]:
        """Returns the builds, drivers or the like that a column's values come from, the latest first."""
        cells = [row[environment] for row in self.rows.values() if environment in row]
        newest_first = sorted(cells, key=lambda cell: cell.latest.night, reverse=True)
        found = (self.fingerprints[cell.latest.fingerprint_id].get(field) for cell in newest_first)
        return list(dict.fromkeys(filter(None, found)))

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


def read_contests(session: Session, *, older_too: bool = False) -> list[Contest]:
    """Returns the contests, the usual speed tests first. A series is older if its GPU has run 30 days without it."""
    found = watched_series(session)
    newest: dict[tuple[str, str], date] = {}
    for series, night in found:
        newest[series.host, series.gpu] = max(night, newest.get((series.host, series.gpu), night))
    groups: dict[_ContestKey, list[Series]] = defaultdict(list)
    models: dict[_ContestKey, set[str]] = defaultdict(set)
    for series, night in found:
        models[key := _key(series)].add(series.model)
        if older_too or newest[series.host, series.gpu] - night <= CURRENT:
            groups[key].append(series)
    _follow_joined_imports(session, groups)

    def prominence(contest: Contest) -> tuple[object, ...]:
        own = contest.series[0]
        last = newest[own.host, own.gpu].toordinal()
        usual = (own.metric != TOKENS_PER_S.name, own.test not in USUAL_TESTS, -len(contest.series))
        return -last, contest.place, *usual, contest.metric, contest.test

    contests = (
        Contest(*key, tuple(members), len(models[key] - {series.model for series in members}))
        for key, members in groups.items()
    )
    return sorted(contests, key=prominence)


def read_matrix(
    session: Session,
    contest: Contest,
    models: Sequence[str],
    metric_of: Callable[[Point], Metric],
    *,
    with_history: bool = False,
) -> Matrix:
    """Ranks the environments for each model, each at its best ubatch. A cell's history is whole only if asked for."""
    rows, metric = {}, metric_of(point_of(contest.series[0]))
    for model in models:
        own = {series.id: series for series in contest.series if series.model == model}
        observed = observe_histories(session, own, NOISE_NIGHTS)
        cells = [
            Cell(own[id_], nights[-1], observed[id_][-1], night_noise(observed[id_], metric), history=nights)
            for id_, nights in read_histories(session, list(own), None if with_history else 1).items()
            if nights
        ]
        tried: dict[str, dict[int, Cell]] = defaultdict(dict)
        # Of two versions of a suite, the one that ran last counts.
        for cell in sorted(cells, key=lambda cell: (cell.latest.night, cell.series.suite_version)):
            tried[cell.series.environment_label][cell.ubatch] = cell
        entrants = [_at_best_ubatch(list(cells.values()), metric) for cells in tried.values()]
        rows[model] = dict(zip(tried, _ranked(entrants, metric), strict=True))
    latest = {model: [cell.latest for cell in row.values()] for model, row in rows.items()}
    return Matrix(
        contest,
        sorted({name for row in rows.values() for name in row}),
        rows,
        read_fingerprints(session, (night.fingerprint_id for nights in latest.values() for night in nights)),
        model_sizes_gib(session, (night.result_id for nights in latest.values() for night in nights)),
    )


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

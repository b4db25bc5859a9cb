"""Models by environments: which is best at a test, and which cannot be told from the best."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.noise import NOISE_NIGHTS, Noise, night_noise
from gpubench_ops.analysis.ranking import Rank, standings
from gpubench_ops.records import TOKENS_PER_S, Metric, Point, content_id
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import Night
from gpubench_ops.records.measurement import point_label
from gpubench_ops.reports.overview import UBATCH, USUAL_TESTS
from gpubench_ops.warehouse.catalogue import model_size_gib, read_fingerprints, watched_series
from gpubench_ops.warehouse.guesses import guessed_series
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.results import Series

CURRENT = timedelta(days=30)


_ContestKey = tuple[str, str, str]


def natural(name: str) -> list[str | int]:
    """A sort key by which d4096 comes before d16384."""
    parts = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def _key(series: Series) -> _ContestKey:
    place = series.host if series.gpu == "unknown" else f"{series.host} / {series.gpu}"
    settings = {name: value for name, value in series.params.items() if name != UBATCH}
    return place, point_label(series.test, settings), series.metric


@dataclass(frozen=True)
class Contest:
    """One test on one GPU, at any ubatch, and all the series that ever took part. Its first series names it."""

    series: tuple[Series, ...]
    last_nights: Mapping[int, date]  # by series

    @property
    def place(self) -> str:
        return _key(self.series[0])[0]

    @property
    def test(self) -> str:
        return _key(self.series[0])[1]

    @property
    def metric(self) -> str:
        return self.series[0].metric

    @property
    def id(self) -> str:
        return content_id(*_key(self.series[0]))[:12]

    @cached_property
    def nights(self) -> dict[str, date]:
        """Each model's last night."""
        ordered = sorted(self.series, key=lambda series: self.last_nights[series.id])
        return {series.model: self.last_nights[series.id] for series in ordered}

    @cached_property
    def periods(self) -> list[list[str]]:
        """The models, in groups that were last measured within 30 days of each other. The latest comes first."""
        groups: list[list[str]] = []
        for model, night in sorted(self.nights.items(), key=itemgetter(1), reverse=True):
            if not groups or self.nights[groups[-1][0]] - night > CURRENT:
                groups.append([])
            groups[-1].append(model)
        return [sorted(group, key=natural) for group in groups]

    @property
    def models(self) -> list[str]:
        return [model for group in self.periods for model in group]


@dataclass(frozen=True)
class MatrixCell:
    series: Series
    latest: Night
    observation: Observation
    noise: Noise
    rank: Rank | None = None  # None without a value, or without a rival
    gap_pct: float | None = None  # against the best
    ubatches: tuple["MatrixCell", ...] = ()  # where several were measured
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
class MatrixRow:
    """One model's ranking."""

    cells: dict[str, MatrixCell]  # by environment, the best first
    older: int  # environments that are left out, as the model has long been measured without them
    outrun_by: MatrixCell | None  # the best of all that is left out, if it beats the leader
    size_gib: float | None

    @property
    def night(self) -> date:
        return max(cell.latest.night for cell in self.cells.values())

    def ranked(self, *ranks: Rank) -> list[str]:
        return [name for name, cell in self.cells.items() if cell.rank in ranks]


@dataclass(frozen=True)
class Matrix:
    contest: Contest
    rows: dict[str, MatrixRow]  # by model
    fingerprints: dict[str, dict[str, str]]  # of the cells' latest results, by id

    def setup(self, environment: str, field: str) -> list[str]:
        """Returns the builds, drivers or the like that a column's values come from, the latest first."""
        cells = [row.cells[environment] for row in self.rows.values() if environment in row.cells]
        newest_first = sorted(cells, key=lambda cell: cell.latest.night, reverse=True)
        found = (self.fingerprints[cell.latest.fingerprint_id].get(field) for cell in newest_first)
        return list(dict.fromkeys(filter(None, found)))

    @property
    def environments(self) -> list[str]:
        """Those that ran the most models come first."""
        models = Counter(name for row in self.rows.values() for name in row.cells)
        return sorted(models, key=lambda name: (-models[name], natural(name)))

    @property
    def cells(self) -> list[MatrixCell]:
        return [cell for row in self.rows.values() for cell in row.cells.values()]

    @property
    def ubatches(self) -> list[int]:
        return sorted({tried.ubatch for cell in self.cells for tried in cell.ubatches})

    @property
    def periods(self) -> list["Matrix"]:
        """Splits it by when its models were last measured, since each time had its own environments."""
        groups = ({m: self.rows[m] for m in models if m in self.rows} for models in self.contest.periods)
        return [replace(self, rows=rows) for rows in groups if rows]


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


class Contests(NamedTuple):
    ranked: list[Contest]  # the usual speed tests first
    guessed: int  # the series that are in none, since their model or environment is a guess


def read_contests(session: Session) -> Contests:
    guessed = guessed_series(session)
    found = [(series, night) for series, night in watched_series(session) if series.id not in guessed]
    last_nights = {series.id: night for series, night in found}
    newest: dict[str, date] = {}
    groups: dict[_ContestKey, list[Series]] = defaultdict(list)
    for series, night in sorted(found, key=itemgetter(1)):
        groups[key := _key(series)].append(series)
        newest[key[0]] = night
    _follow_joined_imports(session, groups)

    def prominence(contest: Contest) -> tuple[object, ...]:
        last, is_usual = newest[contest.place], contest.series[0].test in USUAL_TESTS
        current = sum(last - last_nights[series.id] <= CURRENT for series in contest.series)
        usual = (contest.metric != TOKENS_PER_S.name, -current * is_usual)
        return -last.toordinal(), contest.place, *usual, contest.metric, natural(contest.test)

    contests = (Contest(tuple(members), last_nights) for members in groups.values())
    return Contests(sorted(contests, key=prominence), len(guessed))


def read_matrix(
    session: Session,
    contest: Contest,
    models: Sequence[str],
    metric_of: Callable[[Point], Metric],
    *,
    older_too: bool = False,
    with_history: bool = False,
) -> Matrix:
    """Ranks the environments for each model, each at its best ubatch. A cell's history is whole only if asked for."""
    rows, metric = {}, metric_of(point_of(contest.series[0]))
    for model in models:
        own = {series.id: series for series in contest.series if series.model == model}
        observed = observe_histories(session, own, NOISE_NIGHTS)
        cells = [
            MatrixCell(
                own[id_], nights[-1], observed[id_][-1], night_noise(observed[id_], metric), history=nights
            )
            for id_, nights in read_histories(session, list(own), None if with_history else 1).items()
            if nights
        ]
        if cells:
            size_gib = model_size_gib(session, (cell.latest.result_id for cell in cells))
            rows[model] = _row(cells, metric, size_gib, older_too)
    latest = (cell.latest.fingerprint_id for row in rows.values() for cell in row.cells.values())
    return Matrix(contest, rows, read_fingerprints(session, latest))


def _row(cells: Sequence[MatrixCell], metric: Metric, size_gib: float | None, older_too: bool) -> MatrixRow:
    """A series is older once its own GPU, or with `older_too` its own environment, has run the model 30 days on."""

    def judge(cell: MatrixCell) -> tuple[str, ...]:
        return (cell.series.environment_label,) if older_too else (cell.series.host, cell.series.gpu)

    # Of two versions of a suite, the one that ran last counts.
    ordered = sorted(cells, key=lambda cell: (cell.latest.night, cell.series.suite_version))
    newest = {judge(cell): cell.latest.night for cell in ordered}
    tried: dict[str, list[MatrixCell]] = defaultdict(list)
    older: list[MatrixCell] = []
    for cell in {(cell.series.environment_label, cell.ubatch): cell for cell in ordered}.values():
        is_current = newest[judge(cell)] - cell.latest.night <= CURRENT
        (tried[cell.series.environment_label] if is_current else older).append(cell)
    ranked = _ranked([_at_best_ubatch(own, metric) for own in tried.values()], metric)
    best = next(iter(_best_first([ranked[0], *older], metric)), ranked[0])
    return MatrixRow(
        {cell.series.environment_label: cell for cell in ranked},
        len({cell.series.environment_label for cell in older} - tried.keys()),
        None if best is ranked[0] else best,
        size_gib,
    )


def _best_first(cells: Sequence[MatrixCell], metric: Metric) -> list[MatrixCell]:
    valued = [cell for cell in cells if cell.value is not None]
    return sorted(valued, key=lambda cell: cell.value or 0, reverse=metric.better == "higher")


def _at_best_ubatch(cells: Sequence[MatrixCell], metric: Metric) -> MatrixCell:
    chosen = (_best_first(cells, metric) or cells)[0]
    return replace(chosen, ubatches=tuple(_ranked(cells, metric))) if len(cells) > 1 else chosen


def _ranked(cells: Sequence[MatrixCell], metric: Metric) -> list[MatrixCell]:
    """Ranks each cell against the leader. The best comes first, and those without a value last."""
    ordered = _best_first(cells, metric)
    if len(ordered) > 1:
        found = standings([(cell.observation, cell.noise) for cell in ordered], metric)
        ordered = [replace(c, rank=rank, gap_pct=gap) for c, (rank, gap) in zip(ordered, found, strict=True)]
    return [*ordered, *(cell for cell in cells if cell.value is None)]

"""Models by environments: which is best at a test, and which cannot be told from the best."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Literal

from sqlalchemy.orm import Session

from gpubench_ops.analysis.history import judge_history
from gpubench_ops.records import TOKENS_PER_S, content_id
from gpubench_ops.warehouse.catalogue import watched_series
from gpubench_ops.warehouse.history import Night, read_histories
from gpubench_ops.warehouse.tables.results import Series

CURRENT = timedelta(days=30)
UBATCH = "n_ubatch"
_NOISE_POINTS = 30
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
    noise_pct: float
    rank: Literal["best", "tie", "behind"] | None = None  # None without a value, or without a rival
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


def read_contests(session: Session) -> list[Contest]:
    """The usual speed tests first. A series that its GPU has not run for 30 days takes no part."""
    found = watched_series(session)
    newest: dict[tuple[str, str], date] = {}
    for series, night in found:
        newest[series.host, series.gpu] = max(night, newest.get((series.host, series.gpu), night))
    groups: dict[tuple[str, str, str], list[Series]] = defaultdict(list)
    for series, night in found:
        if newest[series.host, series.gpu] - night <= CURRENT:
            place = series.host if series.gpu == "unknown" else f"{series.host} / {series.gpu}"
            settings = [f"{name}={value}" for name, value in sorted(series.params.items()) if name != UBATCH]
            groups[place, " ".join([series.test, *settings]), series.metric].append(series)

    def prominence(contest: Contest) -> tuple[object, ...]:
        own = contest.series[0]
        last = newest[own.host, own.gpu].toordinal()
        usual = (own.metric != TOKENS_PER_S.name, own.test not in _USUAL_TESTS, -len(contest.series))
        return -last, contest.place, *usual, contest.metric, contest.test

    return sorted((Contest(*key, tuple(members)) for key, members in groups.items()), key=prominence)


def read_matrix(session: Session, contest: Contest, models: Sequence[str], min_change_pct: float) -> Matrix:
    """Each environment stands at its best ubatch."""
    rows = {}
    for model in models:
        own = {series.id: series for series in contest.series if series.model == model}
        tried: dict[str, dict[int, Cell]] = defaultdict(dict)
        histories = read_histories(session, list(own))
        cells = [_cell(own[id_], nights, min_change_pct) for id_, nights in histories.items() if nights]
        # Of two versions of a suite, the one that ran last counts.
        for cell in sorted(cells, key=lambda cell: (cell.latest.night, cell.series.suite_version)):
            tried[cell.series.environment_label][cell.ubatch] = cell
        entrants = [_at_best_ubatch(list(cells.values()), min_change_pct) for cells in tried.values()]
        rows[model] = dict(zip(tried, _ranked(entrants, min_change_pct), strict=True))
    return Matrix(contest, sorted({name for row in rows.values() for name in row}), rows)


def _cell(series: Series, nights: Sequence[Night], min_change_pct: float) -> Cell:
    values = [night.value for night in nights if night.valid and night.value is not None][-_NOISE_POINTS:]
    # Which way is better has no bearing on the noise.
    noise_pct = judge_history(values, better="higher", min_change_pct=min_change_pct).noise_pct
    return Cell(series, nights[-1], noise_pct)


def _best(cells: Sequence[Cell]) -> Cell | None:
    sign = 1 if cells and cells[0].series.better == "higher" else -1
    valued = (cell for cell in cells if cell.value is not None)
    return max(valued, key=lambda cell: sign * (cell.value or 0), default=None)


def _at_best_ubatch(cells: list[Cell], min_change_pct: float) -> Cell:
    chosen = _best(cells) or cells[0]
    return replace(chosen, ubatches=tuple(_ranked(cells, min_change_pct))) if len(cells) > 1 else chosen


def _ranked(cells: Sequence[Cell], min_change_pct: float) -> list[Cell]:
    """A gap within two standard deviations of night-to-night noise is a tie.

    All rivals get their median noise, or a slower but noisier one would tie where a faster one does not.
    """
    best = _best(cells)
    rivals = [cell for cell in cells if cell.value is not None and cell is not best]
    if best is None or not best.value or not rivals:
        return list(cells)
    leader, top = best, best.value
    noise_pct = math.hypot(leader.noise_pct, statistics.median(rival.noise_pct for rival in rivals))

    def gap_pct(cell: Cell) -> float:
        return 100 * ((cell.value or 0) / top - 1)

    def ties(cell: Cell) -> bool:
        return abs(gap_pct(cell)) <= max(min_change_pct, 2 * noise_pct)

    def ranked(cell: Cell) -> Cell:
        if cell is leader:
            return replace(cell, rank="tie" if any(map(ties, rivals)) else "best")
        if cell.value is None:
            return cell
        return replace(cell, rank="tie" if ties(cell) else "behind", gap_pct=gap_pct(cell))

    return list(map(ranked, cells))

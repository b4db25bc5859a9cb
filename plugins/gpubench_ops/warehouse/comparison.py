"""A against B from what is stored: two dates, builds, drivers or environments."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from itertools import product
from typing import get_args

from sqlalchemy import ColumnElement, false, select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.gating import gate_of, gated
from gpubench_ops.analysis.noise import NOISE_NIGHTS, Noise, latest_level, night_noise
from gpubench_ops.errors import InputError
from gpubench_ops.records import Metric, Point
from gpubench_ops.records.change import By, Change, Comparison, Observation, SeriesChange, worst_first
from gpubench_ops.records.commits import same_commit
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.narrowing import Narrowing
from gpubench_ops.warehouse.nights import IS_WATCHED
from gpubench_ops.warehouse.observations import observe, observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, Series

_EVIDENCE = (
    "stored results, at each side's latest level and paired where they share nights;"
    " the 95% intervals hold for all rows together, and allow for night-to-night noise"
)
_IF_ASSUMED = (
    ". Where too few nights have shown that noise, it is assumed, and the interval is only as good as that"
)

Sides = Mapping[int, Sequence[Observation]]  # by history


def compare_stored(
    session: Session,
    old: str,
    new: str,
    *,
    metric_of: Callable[[Point], Metric],
    by: By | None = None,
    narrowing: Narrowing | None = None,
    tolerance_pct: float | None = None,
) -> Comparison:
    """Compares A and B. Without `by`, they are the first kind of thing that the warehouse has both of."""
    series = {one.id: one for one in session.scalars(select(Series))}
    if narrowing and series:
        narrowing.refuse_unused(series.values())
    known: set[str] = set()
    for kind in (by,) if by else get_args(By):
        sides = [_read_side(session, kind, name, series) for name in (old, new)]
        known |= {name for name, side in zip((old, new), sides, strict=True) if side}
        if not all(sides):
            continue
        narrowing = narrowing or Narrowing()
        chosen = {
            key
            for key, one in series.items()
            if narrowing.keeps(one) and (one.watched or metric_of(point_of(one)).compared)
        }
        olds, news = ({k: v for k, v in side.items() if k in chosen} for side in sides)
        matched = (
            list(_rivals(olds, news, series))
            if kind == "environment"
            else [(k, k) for k in news if k in olds]
        )
        if not matched:
            narrowed = " among those chosen" if narrowing != Narrowing() else ""
            raise InputError(f"{old} and {new} have no model and test in common{narrowed}")
        narrowing.refuse_unused([series[k] for pair in matched for k in pair], " that both sides ran")
        rows = []
        for before, after in matched:
            metric = metric_of(point_of(series[after]))
            noises = {
                k: night_noise(nights, metric)
                for k, nights in observe_histories(session, {before, after}, NOISE_NIGHTS).items()
            }
            noise = noises[before], noises[after]
            change_at = partial(latest_change, olds[before], news[after], metric, noise)
            row = _named(change_at(ALPHA / len(matched)), series[before], series[after])
            rows.append(gated(row, change_at, metric, tolerance_pct))
        rows = worst_first(rows)
        alone = [(k, olds[k][-1:], ()) for k in olds.keys() - {before for before, _ in matched}]
        alone_new = [(k, (), news[k][-1:]) for k in news.keys() - {after for _, after in matched}]
        unmatched = [
            _named(change_between(a, b, metric_of(point_of(series[k])), "unpaired"), series[k], series[k])
            for k, a, b in sorted([*alone, *alone_new], key=lambda entry: entry[0])
        ]
        return Comparison(
            by=kind,
            old=old,
            new=new,
            evidence=_EVIDENCE + _IF_ASSUMED * any(row.assumed_noise_pct is not None for row in rows),
            series=tuple(rows),
            gate=gate_of(rows, tolerance_pct),
            unmatched=tuple(unmatched),
        )
    if unknown := [name for name in (old, new) if name not in known]:
        raise InputError(
            f"no stored result has the {by or 'date (YYYY-MM-DD), environment, driver or build'} {unknown[0]!r}"
        )
    raise InputError(
        f"{old} and {new} are not two of a kind: give two dates, environments, drivers or builds"
    )


def latest_change(
    old: Sequence[Observation],
    new: Sequence[Observation],
    metric: Metric,
    noise: tuple[Noise, Noise],
    alpha: float,
) -> Change:
    """Compares two sides' latest levels, night by night if they share any."""
    old, new = ([one for one in side if one.failure or one.value is not None] or side for side in (old, new))
    if shared := {one.night for one in old} & {one.night for one in new}:
        old, new = ([one for one in side if one.night in shared] for side in (old, new))
    counts = [latest_level(side, own) for side, own in zip((old, new), noise, strict=True)]
    if shared:
        count = min(counts)
        return change_between(old[-count:], new[-count:], metric, "matched pairs", alpha=alpha, noise=noise)
    return change_between(old[-counts[0] :], new[-counts[1] :], metric, "unpaired", alpha=alpha, noise=noise)


def _read_side(session: Session, by: By, name: str, series: Mapping[int, Series]) -> Sides:
    if by == "build":  # of any purpose: only here does a re-run of an old commit belong with its like
        builds = session.scalars(select(FingerprintRow.build).distinct())
        # As in git, the start of a commit will do, from six characters on.
        same = [b for b in builds if b and (same_commit(b, name) or (len(name) >= 6 and b.startswith(name)))]
        return observe(session, FingerprintRow.build.in_(same), pooled=True)
    condition: ColumnElement[bool] = FingerprintRow.driver == name
    if by == "environment":
        condition = HISTORY_ID.in_([key for key, one in series.items() if one.environment_label == name])
    elif by == "date":
        try:
            is_date = re.fullmatch(r"\d{4}-\d\d-\d\d", name)
            condition = MeasurementRow.night == date.fromisoformat(name) if is_date else false()
        except ValueError:
            condition = false()
    return observe(session, condition, IS_WATCHED)


def _rivals(olds: Sides, news: Sides, series: Mapping[int, Series]) -> Iterator[tuple[int, int]]:
    """Matches two environments' histories of the same test on one host, and on one GPU where both ran there.

    An import that has joined a live series still meets the other imports, under the names that it came with.
    """
    tests: dict[object, tuple[dict[int, str], dict[int, str]]] = defaultdict(lambda: ({}, {}))
    for one in series.values():
        for index, side in enumerate((olds, news)):
            if (history := one.joins_id or one.id) in side:
                key = one.host, one.suite, one.suite_version, one.model, one.test_label, one.metric
                tests[key][index][history] = one.gpu
    matched: dict[tuple[int, int], None] = {}
    for before, after in tests.values():
        every = list(product(before, after))
        matched |= dict.fromkeys([(a, b) for a, b in every if before[a] == after[b]] or every)
    yield from matched


def _named(change: Change, old: Series, new: Series) -> SeriesChange:
    return SeriesChange(
        **dict(change),
        host=new.host,
        gpu=new.gpu,
        old_gpu=old.gpu if "unknown" not in (old.gpu, new.gpu) and old.gpu != new.gpu else None,
        environment=new.environment_label,
        suite=new.suite,
        model=new.model,
        test=new.test_label,
        metric=new.metric,
        unit=new.unit,
    )

"""A against B from what is stored: two dates, environments, hosts or values of a fingerprint's field."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.gating import gate_of, gated
from gpubench_ops.analysis.noise import NOISE_NIGHTS, Noise, gate_noise, latest_level
from gpubench_ops.errors import InputError
from gpubench_ops.records import Metric, Point
from gpubench_ops.records.change import Change, Comparison, Observation, Part, SeriesChange, worst_first
from gpubench_ops.warehouse.catalogue import read_fingerprints
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.narrowing import Narrowing
from gpubench_ops.warehouse.nights import IS_WATCHED
from gpubench_ops.warehouse.observations import observe, observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.sides import StoredSide, find_sides
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series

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
    by: str | None = None,
    narrowing: Narrowing | None = None,
    tolerance_pct: float | None = None,
) -> Comparison:
    """Compares A and B, whose names `find_sides` reads."""
    series = {one.id: one for one in session.scalars(select(Series))}
    if narrowing and series:
        narrowing.refuse_unused(series.values())
    narrowing = narrowing or Narrowing()
    sides = find_sides(session, series.values(), old, new, by)
    by, old, new = sides[0].by, sides[0].name, sides[1].name
    chosen = {
        key
        for key, one in series.items()
        if narrowing.keeps(one) and (one.watched or metric_of(point_of(one)).compared)
    }
    olds, news = ({k: v for k, v in _read_side(session, side).items() if k in chosen} for side in sides)
    is_place = by in ("environment", "host")
    matched = list(_rivals(olds, news, series, by)) if is_place else [(k, k) for k in news if k in olds]
    if not matched:
        narrowed = " among those chosen" if narrowing != Narrowing() else ""
        where = {"environment": " on one host", "host": " in environments of one name"}
        raise InputError(
            f"{old} and {new} have no model and test in common{narrowed}"
            + where.get(by, " on one host and in one environment")
        )
    narrowing.refuse_unused([series[k] for pair in matched for k in pair], " that both sides ran")
    rows = []
    for before, after in matched:
        metric = metric_of(point_of(series[after]))
        noises = {
            k: gate_noise(nights, metric)
            for k, nights in observe_histories(session, {before, after}, NOISE_NIGHTS).items()
        }
        noise = noises[before], noises[after]
        change_at = partial(latest_change, olds[before], news[after], metric, noise)
        row = _named(change_at(ALPHA / len(matched)), series[before], series[after])
        rows.append(gated(row, change_at, metric, tolerance_pct))
    changed = _changed(session, sides, matched, rows)
    rows = worst_first(rows)
    alone = [(k, olds[k][-1:], ()) for k in olds.keys() - {before for before, _ in matched}]
    alone_new = [(k, (), news[k][-1:]) for k in news.keys() - {after for _, after in matched}]
    unmatched = [
        _named(change_between(a, b, metric_of(point_of(series[k])), "unpaired"), series[k], series[k])
        for k, a, b in sorted([*alone, *alone_new], key=lambda entry: entry[0])
    ]
    return Comparison(
        by=by,
        old=old,
        new=new,
        evidence=_EVIDENCE + _IF_ASSUMED * any(row.assumed_noise_pct is not None for row in rows),
        series=tuple(rows),
        gate=gate_of(rows, tolerance_pct),
        unmatched=tuple(unmatched),
        parts=(Part(by=by, old=old, new=new, changed=changed),),
        notes=[
            f"{side.name} stands for {' and '.join(side.values)}."
            for side in sides
            if by != "build" and len(side.values) > 1
        ],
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


def _its_rows(side: StoredSide) -> list[ColumnElement[bool]]:
    # Of any purpose for a build: only there does a re-run of an old commit belong with its like.
    return [side.condition] if side.by == "build" else [side.condition, IS_WATCHED]


def _read_side(session: Session, side: StoredSide) -> Sides:
    if found := observe(session, *_its_rows(side), pooled=side.by == "build"):
        return found
    raise InputError(
        f"no night or import has a value for the {side.by} {side.name!r}."
        " Other runs are compared by `gpubench backfill` and by --measure"
    )


def _changed(
    session: Session,
    sides: Sequence[StoredSide],
    matched: Sequence[tuple[int, int]],
    rows: Sequence[SeriesChange],
) -> dict[str, tuple[str, str]]:
    """Returns the fingerprint fields that differ between the last nights that some row rests on."""
    ends = [
        ((before, row.old_basis.nights[-1]), (after, row.new_basis.nights[-1]))
        for (before, after), row in zip(matched, rows, strict=True)
        if row.old_basis.nights and row.new_basis.nights
    ]
    query = select(HISTORY_ID, MeasurementRow.night, FingerprintRow.id).select_from(MeasurementRow)
    query = query.join(Series).join(ResultRow).join(FingerprintRow).order_by(ResultRow.started_at)
    olds, news = (
        {
            (history, night): fingerprint
            for history, night, fingerprint in session.execute(
                query.where(*_its_rows(side), MeasurementRow.night.in_({end[index][1] for end in ends}))
            )
        }
        for index, side in enumerate(sides)
    )
    fields = read_fingerprints(session, [*olds.values(), *news.values()])
    found: dict[str, tuple[str, str]] = {}
    for before, after in sorted(ends, key=lambda end: end[1][1]):
        found |= changed_fields(fields[olds[before]], fields[news[after]])
    return dict(sorted(found.items()))


def _rivals(olds: Sides, news: Sides, series: Mapping[int, Series], by: str) -> Iterator[tuple[int, int]]:
    """Matches the same test in two environments of one host, or in one environment of two hosts.

    It keeps to GPUs of one name where both sides have them.
    An import that has joined a live series still meets the other imports, under the names that it came with.
    """
    tests: dict[object, tuple[dict[int, str], dict[int, str]]] = defaultdict(lambda: ({}, {}))
    for one in series.values():
        for index, side in enumerate((olds, news)):
            if (history := one.joins_id or one.id) in side:
                place = one.environment_label if by == "host" else one.host
                key = place, one.suite, one.suite_version, one.model, one.test_label, one.metric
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
        old_host=old.host if "unknown" not in (old.host, new.host) and old.host != new.host else None,
        gpu=new.gpu,
        old_gpu=old.gpu if "unknown" not in (old.gpu, new.gpu) and old.gpu != new.gpu else None,
        environment=new.environment_label,
        suite=new.suite,
        model=new.model,
        test=new.test_label,
        metric=new.metric,
        unit=new.unit,
    )

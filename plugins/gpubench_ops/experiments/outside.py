"""A comparison in which a side is somebody else's: a site's results.csv, a bundle, or a contributor's bundles."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from datetime import date
from itertools import product
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.gating import gate_of, gated
from gpubench_ops.analysis.lagging import GAP_TO_ONE_PCT
from gpubench_ops.analysis.noise import gate_noise, latest_level
from gpubench_ops.config.validation import suggestion
from gpubench_ops.errors import InputError
from gpubench_ops.importers.bundle_file import is_bundle, read_bundle
from gpubench_ops.importers.site_results import read_site_results
from gpubench_ops.llama.settings import is_default
from gpubench_ops.records import Metric, Point, Purpose, Scalar
from gpubench_ops.records.bundle import Contribution
from gpubench_ops.records.change import Change, Comparison, Observation, Part, SeriesChange, worst_first
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.history import LONGEST_TURN
from gpubench_ops.records.track import Track
from gpubench_ops.records.units import conversion_factor
from gpubench_ops.runner.registry import all_metrics
from gpubench_ops.warehouse.bundles import contributors, read_contributions
from gpubench_ops.warehouse.catalogue import read_fingerprints
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.narrowing import Narrowing
from gpubench_ops.warehouse.nights import IS_WATCHED
from gpubench_ops.warehouse.observations import observe
from gpubench_ops.warehouse.sides import find_side, split_field
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series

CONTRIBUTED = "contributed"
_EVIDENCE = (
    "each side's latest level, on a build that both ran where there is one."
    " The sides are different machines, and the other people's numbers are as they gave them"
)
_MOST_RIVALS = 10_000
_TOLD_APART = ("gpu_name", "driver", "cpu", "power_limit_w")
# A newcomer has run by hand, and has had no night yet. An experiment's sides are trial builds.
_IS_OURS = IS_WATCHED | ((ResultRow.purpose == Purpose.MANUAL.value) & ResultRow.experiment.is_(None))


def _contributor(session: Session, name: str) -> str | None:
    """A bare name that one of our own hosts or environments has too is ours."""
    field, value = split_field(name)
    known = contributors(session)
    if field == CONTRIBUTED and value not in known:
        raise InputError(f"no bundle is stored as {value!r}; {suggestion(value, known)}")
    is_ours = select(Series.id).where((Series.host == name) | (Series.environment == name)).limit(1)
    return value if field == CONTRIBUTED or (name in known and not session.scalar(is_ours)) else None


def _is_a_file(name: str) -> bool:
    exists = ("/" in name or "." in name) and os.path.isfile(name)  # noqa: PTH113 (is_file can raise)
    return not split_field(name)[0] and (exists or name.lower().endswith((".csv", ".json")))


def is_outside(session: Session, name: str) -> bool:
    return _is_a_file(name) or _contributor(session, name) is not None


def _contributed(contributions: Iterable[Contribution]) -> list[Track]:
    tracks: dict[Hashable, Track] = {}
    for name, bundle in sorted(contributions, key=lambda one: one.bundle.date):
        for row in bundle.rows:
            # A comparison's new side is a trial.
            side = row.old or row.new
            setup = bundle.setups[side.setup]
            names = f"{name} (contributed)", setup.environment, row.model, row.test, row.metric, row.unit
            earlier = tracks.get(key := (*names, setup.hardware))
            one = Observation(side.value, bundle.date, setup.build or None, side.repeats, side.failure)
            values = [*(earlier.values if earlier else ()), one]
            tracks[key] = Track(*names, setup.model_dump(), values, row.better)
    return list(tracks.values())


def _ours(session: Session, name: str) -> list[Track]:
    series = {one.id: one for one in session.scalars(select(Series))}
    side = find_side(session, series.values(), name)
    found = observe(session, side.condition, _IS_OURS)
    query = select(HISTORY_ID, FingerprintRow.id).select_from(MeasurementRow).join(Series).join(ResultRow)
    query = query.join(FingerprintRow).where(side.condition, _IS_OURS).order_by(ResultRow.started_at)
    latest: dict[int, str] = dict(session.execute(query).all())
    fingerprints = read_fingerprints(session, latest.values())
    return [
        Track(
            *(one.host, one.environment_label, one.model, one.test_label, one.metric, one.unit),
            fingerprints[latest[one.id]],
            values,
            "higher" if one.better == "higher" else "lower",
            one.suite,
        )
        for one, values in ((series[key], values) for key, values in found.items())
    ]


def _tracks(session: Session, name: str) -> list[Track]:
    if _is_a_file(name):
        path = Path(name).expanduser()
        if is_bundle(path) or path.suffix.lower() == ".json":
            return _contributed([Contribution(path.name, read_bundle(path))])
        return read_site_results(path)
    if contributor := _contributor(session, name):
        return _contributed(read_contributions(session, contributor))
    return _ours(session, name)


def _split(label: str) -> tuple[str, dict[str, Scalar]]:
    test, *settings = re.split(r" (?=\w+=)", label)
    params: dict[str, Scalar] = {}
    for name, _, value in (setting.partition("=") for setting in settings):
        params[name] = {"True": True, "False": False}.get(
            value, int(value) if re.fullmatch(r"-?\d{1,18}", value) else value
        )
    return test, params


def _work(track: Track) -> Hashable:
    """A setting at llama.cpp's default is the same work as one that is not stated."""
    test, params = _split(track.test)
    stated = frozenset((name, value) for name, value in params.items() if not is_default(name, value))
    return track.model.casefold(), test, stated, track.metric


def _matched(olds: Sequence[Track], news: Sequence[Track]) -> Iterator[tuple[Track, Track]]:
    """Keeps to the same GPU, and then to environments of one name, where both sides have them."""
    tests: dict[Hashable, tuple[list[Track], list[Track]]] = defaultdict(lambda: ([], []))
    for index, side in enumerate((olds, news)):
        for track in side:
            tests[_work(track)][index].append(track)
    for before, after in tests.values():
        if len(before) * len(after) > _MOST_RIVALS:
            raise InputError(f"too many machines and environments ran {before[0].test!r}; choose with --env")
        pairs = [(a, b) for a, b in product(before, after) if conversion_factor(a.unit, b.unit)]
        pairs = [(a, b) for a, b in pairs if _gpu(a) == _gpu(b) != ""] or pairs
        yield from [(a, b) for a, b in pairs if a.environment == b.environment] or pairs


def _gpu(track: Track) -> str:
    return track.fields.get("gpu_name", "")


def _on_one_build(old: Track, new: Track) -> list[Sequence[Observation]]:
    """Returns each side's values up to the latest build that both ran, unless ours of that build are out of date."""

    def usable(track: Track) -> list[Observation]:
        last = track.values[-1].night or date.min
        return [
            one for one in track.values if not track.is_ours or last - (one.night or last) <= LONGEST_TURN
        ]

    olds, news = usable(old), usable(new)
    for build in dict.fromkeys(one.build for one in reversed(news) if one.build):
        sides = [
            [one for one in side if one.build and same_commit(one.build, build)] for side in (olds, news)
        ]
        if all(sides):
            return [*sides]
    return [old.values, new.values]


def _in_unit(track: Track, unit: str) -> Track:
    factor = float(conversion_factor(track.unit, unit) or 1)
    values = [
        one._replace(value=one.value and one.value * factor, repeats=tuple(x * factor for x in one.repeats))
        for one in track.values
    ]
    return track._replace(values=values, unit=unit)


def _row(old: Track, new: Track, metric: Metric, alpha: float, tolerance_pct: float) -> SeriesChange:
    noise = gate_noise(old.values, metric), gate_noise(new.values, metric)
    sides = (
        [one for one in side if one.failure or one.value is not None] or side
        for side in _on_one_build(old, new)
    )
    before, after = (side[-latest_level(side, own) :] for side, own in zip(sides, noise, strict=True))

    def change_at(at: float) -> Change:
        return change_between(before, after, metric, "unpaired", alpha=at, noise=noise)

    environments = dict.fromkeys([new.environment, old.environment])
    row = SeriesChange(
        **dict(change_at(alpha)),
        **{name: getattr(new, name) for name in ("model", "test", "metric", "unit")},
        host=new.place,
        old_host=old.place,
        environment=" against ".join(environments),
        suite=new.suite or old.suite,
    )
    return gated(row, change_at, metric, tolerance_pct)


def _named(track: Track) -> Series:
    environment, _, variant = track.environment.partition("+")
    return Series(environment=environment, variant=variant, model=track.model, test=_split(track.test)[0])


def compare_outside(
    session: Session,
    old: str,
    new: str,
    *,
    metric_of: Callable[[Point], Metric],
    narrowing: Narrowing | None = None,
    tolerance_pct: float | None = None,
) -> Comparison:
    """`narrowing` chooses among the other people's environments, since our side's name chooses among ours."""
    narrowing, tolerance_pct = narrowing or Narrowing(), tolerance_pct or GAP_TO_ONE_PCT
    sides = [_tracks(session, name) for name in (old, new)]
    narrowing.refuse_unused([_named(track) for side in sides for track in side if not track.is_ours])
    olds, news = (
        [track for track in side if track.is_ours or narrowing.keeps(_named(track))] for side in sides
    )
    pairs, directed = list(_matched(olds, news)), []
    for before, after in pairs:
        known = all_metrics().get(after.metric)
        # Our own direction comes first.
        better = next(
            (t.better for t in (before, after) if t.is_ours),
            known.better if known else after.better or before.better,
        )
        if better:
            point = Point(test=after.test, metric=after.metric, unit=after.unit, better=better)
            directed.append((_in_unit(before, after.unit), after, metric_of(point)))
    if not directed:
        have = "; ".join(
            f"{name} has {side[0].model!r} at {side[0].test!r}" if side else f"{name} has no value"
            for name, side in ((old, olds), (new, news))
        )
        raise InputError(
            f"{old} and {new} have no model and test in common, with the same settings. For example, {have}"
        )
    rows = worst_first(_row(*one, ALPHA / len(directed), tolerance_pct) for one in directed)
    changed: dict[str, tuple[str, str]] = {}
    for before, after, _ in directed:
        changed |= changed_fields(
            *({k: t.fields.get(k) or None for k in _TOLD_APART} for t in (before, after))
        )
    alone = {_work(track) for track in news} - {_work(after) for _, after, _ in directed}
    doubts = {
        f"Not compared: {len(alone)} more of the new side's series, which the old side lacks.": bool(alone),
        "Some rows compare different builds.": any(not _share_a_build(row) for row in rows),
        "A side does not say which GPU it has.": any(bool(_gpu(a)) != bool(_gpu(b)) for a, b, _ in directed),
    }
    old, new = (Path(name).name if _is_a_file(name) else split_field(name)[1] for name in (old, new))
    return Comparison(
        by="host",
        old=old,
        new=new,
        evidence=_EVIDENCE,
        series=rows,
        gate=gate_of(rows, tolerance_pct),
        parts=[Part(by="host", old=old, new=new, changed=changed)],
        notes=[doubt for doubt, holds in doubts.items() if holds],
    )


def _share_a_build(row: SeriesChange) -> bool:
    return any(same_commit(*both) for both in product(row.old_basis.builds, row.new_basis.builds))

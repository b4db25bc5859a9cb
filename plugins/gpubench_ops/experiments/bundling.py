"""Writes a run or a comparison as a bundle. Only the fields that are named here leave the machine."""

import logging
import re
import socket
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import psutil

from gpubench_ops.errors import InputError
from gpubench_ops.home import write_atomically
from gpubench_ops.records import Point, Result, Status
from gpubench_ops.records.bundle import (
    FORMAT,
    LIMIT_MIB,
    MOST_REPEATS,
    MOST_ROWS,
    Bundle,
    BundledSeries,
    Mark,
    Setup,
    Value,
    is_plain,
)
from gpubench_ops.records.change import Basis, Comparison, SeriesChange
from gpubench_ops.records.commits import short
from gpubench_ops.records.measurement import point_label
from gpubench_ops.reports.public_text import VERSION, PublicText, gpu_products
from gpubench_ops.warehouse.results import StoredResult

log = logging.getLogger(__name__)

_CPU = re.compile(r"[\w ().,+-]+(?:@ [\d.]+GHz)?(?: x\d+)?")


class _Packer(PublicText):
    def __init__(self, results: Sequence[Result]) -> None:
        super().__init__()
        machine = socket.gethostname()
        own = {machine, machine.partition(".")[0], psutil.Process().username(), Path.home().name}
        own |= {result.job.host for result in results}
        names = "|".join(map(re.escape, sorted(filter(None, own), key=len, reverse=True)))
        self._own = re.compile(rf"(?<![^\W_])(?:{names})(?![^\W_])", re.IGNORECASE)
        self.setups: dict[Setup, int] = {}

    def _give(self, kind: str, private: object, wanted: str | None) -> str:
        wanted = wanted and self._own.sub("***", wanted)
        return super()._give(kind, private, wanted if wanted and is_plain(f"{wanted} #{MOST_ROWS}") else None)

    def _if_like(self, form: re.Pattern[str] | str, text: str | None) -> str:
        return self._own.sub("***", text) if text and re.fullmatch(form, text) and is_plain(text) else ""

    def setup_of(self, result: Result) -> int:
        fields, environment = result.fingerprint, result.job.environment
        digest = re.search(r"[0-9a-f]{12}(?=[0-9a-f]{20})", fields.image or "")
        release = re.match(r"[\d.]+", fields.kernel or "")  # the rest is its builder's to choose
        setup = Setup(
            environment=self.name("environment", environment.label),
            backend=environment.backend,
            build=self._if_like(r"[\w.+-]{1,64}", fields.build and short(fields.build)),
            image=digest[0] if digest else "",
            gpu_name=gpu_products(fields.gpu_name or ""),
            cpu=fields.cpu if fields.cpu and _CPU.fullmatch(fields.cpu) else "",
            driver=self._if_like(VERSION, fields.driver),
            kernel=release[0] if release else "",
            power_limit_w=self._if_like(r"[\d., ]+", fields.power_limit_w),
        )
        return self.setups.setdefault(setup, len(self.setups))

    def row(self, result: Result, point: Point, **fields: object) -> BundledSeries:
        params = {
            k: self._own.sub("***", v) if isinstance(v, str) else v
            for k, v in self.params(point.params).items()
        }
        label = point_label(self.name("test", point.test), params)
        return BundledSeries(
            model=self.name("model", result.job.model.name),
            model_hash=self._if_like(r"[\w:]+", result.fingerprint.model_hash)[:32],
            test=label if is_plain(label) else self._give("label", label, None),
            metric=self.name("metric", point.metric),
            unit=self.name("unit", point.unit),
            better=point.better,
            **fields,
        )

    def bundle(
        self, results: Sequence[Result], rows: Sequence[BundledSeries], gate: str | None = None
    ) -> Bundle:
        if not rows:
            raise InputError("nothing was measured, so there is no bundle")
        if len(rows) > MOST_ROWS:
            raise InputError(f"a bundle holds {MOST_ROWS:,} series at most, not {len(rows):,}; choose fewer")
        night = max(result.job.night for result in results)
        return Bundle(format=FORMAT, version=1, date=night, gate=gate, setups=list(self.setups), rows=rows)


def bundle_of_run(stored: Sequence[StoredResult]) -> Bundle:
    """Holds each series' last valid value, and its failure in any attempt. A retry has only what had failed."""
    results = [one.result for one in stored]
    packer, rows = _Packer(results), dict[tuple[str, Point], BundledSeries]()
    for own in sorted(stored, key=lambda one: one.result.finished_at):
        for position, one in enumerate(own.result.measurements):
            if one.status is Status.DEFERRED or not (one.watched or one.is_failure):
                continue
            earlier = rows.get(key := (own.result.job.case, one.point))
            value = earlier.new if earlier else Value(setup=packer.setup_of(own.result))
            if one.is_failure:
                value = value.replace(failure=one.status)
            elif one.value is not None and position not in own.quarantined:
                value = value.replace(
                    setup=packer.setup_of(own.result),
                    value=one.value,
                    repeats=[statistics.median(process) for process in one.samples[:MOST_REPEATS] if process],
                    marks=[mark for mark in get_args(Mark) if mark in one.marks],
                )
            rows[key] = packer.row(own.result, one.point, new=value)
    return packer.bundle(results, list(rows.values()))


def bundle_of_comparison(comparison: Comparison, results: Sequence[Result]) -> Bundle:
    packer = _Packer(results)
    # A run that failed early knows less of its machine.
    richest = sorted(results, key=lambda result: len(result.fingerprint.flat()))
    sides = {(r.job.position.experiment, r.job.position.side): r for r in richest if r.job.position}
    sources = {
        (new.job.environment.label, new.job.suite, new.job.model.name, point.label): (sides[name, "old"], new)
        for (name, side), new in sides.items()
        if side == "new" and (name, "old") in sides
        for point in new.job.points
    }
    points = {(point.label, point.metric): point for result in results for point in result.job.points}

    def value(result: Result, number: float | None, basis: Basis) -> Value:
        return Value(setup=packer.setup_of(result), value=number, failure=basis.failure)

    def row(change: SeriesChange) -> BundledSeries:
        test = next(iter(change.together), change.test)
        old, new = sources[change.environment, change.suite, change.model, test]
        point = points[test, change.metric]
        return packer.row(
            new,
            point.replace(test=change.test, params={}) if change.together else point,
            old=value(old, change.old, change.old_basis),
            new=value(new, change.new, change.new_basis),
            **change.model_dump(include={"outcome", "change_pct", "low_pct", "high_pct", "pairs"}),
        )

    return packer.bundle(results, list(map(row, comparison.series)), comparison.gate.result)


def write_bundle(path: Path, bundle: Bundle) -> None:
    """It has a line for each setup and row, so that its sender can read it."""
    text = re.sub(
        r'(?<=[\[,])(?=\{"(?:environment|model)":)', "\n", bundle.model_dump_json(exclude_defaults=True)
    )
    if len(text.encode()) >= LIMIT_MIB * 2**20:
        raise InputError.at(path, None, f"the bundle would be over {LIMIT_MIB} MiB; choose fewer series")
    write_atomically(path, text + "\n")
    log.info("Wrote %s, the file to send.", path)

"""Reads the results.csv of a published site."""

import re
from collections import defaultdict
from datetime import date
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import Row, read_table
from gpubench_ops.records import Status
from gpubench_ops.records.change import Observation
from gpubench_ops.records.track import Track
from gpubench_ops.reports.public_text import gpu_products
from gpubench_ops.warehouse.export import from_spreadsheet_text

_NAMES = ("machine", "environment", "model", "test", "metric", "unit")
_LIMIT_MIB = 256


def _text(row: Row, column: str) -> str:
    return from_spreadsheet_text(row.text(column) or "")


def _gpu(machine: str) -> str:
    """A machine is named `NAME (GPU)`, and either part may hold brackets."""
    inner = (
        re.fullmatch(r"(.*)\)(?: #\d+)?", machine[at.end() :]) for at in re.finditer(r" \(", machine[:500])
    )
    return next((found[1] for found in inner if found and gpu_products(found[1])), "")


def read_site_results(path: Path) -> list[Track]:
    nights: dict[tuple[str, ...], dict[date, tuple[Observation, str]]] = defaultdict(dict)
    required, optional = ("date", *_NAMES, "value"), ("status", "build", "driver")
    for row in read_table(path, required=required, optional=optional, limit_mib=_LIMIT_MIB):
        if (night := row.date("date")) is None:
            raise row.error("the date is empty")
        status = _text(row, "status").lower() or Status.OK
        value = row.number("value", _text(row, "unit")) if status == Status.OK else None
        failure = next((known for known in Status if known == status and known.is_failure), None)
        one = Observation(value, night, _text(row, "build") or None, failure=failure)
        nights[tuple(_text(row, name) for name in _NAMES)][night] = one, _text(row, "driver")
    if not nights:
        raise InputError.at(path, None, "it holds no results")
    tracks = []
    for (machine, environment, model, test, metric, unit), own in nights.items():
        fields = {"gpu_name": _gpu(machine), "driver": own[max(own)][1]}
        values = [own[night][0] for night in sorted(own)]
        tracks.append(Track(machine, environment, model, test, metric, unit, fields, values))
    return tracks

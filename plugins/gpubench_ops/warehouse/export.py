"""Every measurement as a row of CSV, JSON or Parquet, written in batches so that memory stays flat."""

import csv
import datetime as dt
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from sqlalchemy import Date, Double, Integer, Text, cast, column, select, table
from sqlalchemy.orm import Session

from gpubench_ops.errors import InputError
from gpubench_ops.warehouse.tables.base import UtcDateTime

Batches = Iterable[Sequence[Sequence[Any]]]

COLUMNS = (
    *("date", "host", "gpu", "environment", "variant", "model", "suite", "test", "params", "metric"),
    *("value", "unit", "better", "status", "reason", "purpose", "quarantine", "excluded"),
    *("build", "driver", "image", "kernel", "fingerprint", "samples", "marks"),
    *("started_at", "result_id", "history_id"),
)
_JSON_COLUMNS = ("params", "fingerprint", "samples", "marks")
_TYPES: dict[str, Any] = {"date": Date, "value": Double, "started_at": UtcDateTime, "history_id": Integer}
_VIEW = table("all_measurements", *(column(n, _TYPES.get(n, Text)) for n in (*COLUMNS, "measurement_id")))
_BATCH = 10_000
_FORMULA_STARTS = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")


def export(session: Session, stream: BinaryIO, file_format: str, since: dt.date | None = None) -> int:
    """Returns the number of rows."""
    columns = [cast(_VIEW.c[name], Text) if name in _JSON_COLUMNS else _VIEW.c[name] for name in COLUMNS]
    query = select(*columns).order_by(_VIEW.c.date, _VIEW.c.measurement_id)
    if since:
        query = query.where(_VIEW.c.date >= since)
    count = 0

    def batches() -> Iterator[Sequence[Sequence[Any]]]:
        nonlocal count
        for batch in session.execute(query.execution_options(yield_per=_BATCH)).partitions():
            count += len(batch)
            yield batch

    WRITERS[file_format](batches(), stream)
    return count


def spreadsheet_text(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    return f"'{text}" if _is_formula(text) else text


def from_spreadsheet_text(text: str) -> str:
    return text[1:] if text.startswith("'") and _is_formula(text) else text


def _is_formula(text: str) -> bool:
    # Apostrophes are skipped, so that the one we add can be told from the user's own.
    return text.lstrip(" '").startswith(_FORMULA_STARTS)


def _csv_cell(cell: object) -> object:
    if isinstance(cell, str):
        return spreadsheet_text(cell)
    return cell.isoformat() if isinstance(cell, dt.date) else cell


def _write_csv(batches: Batches, stream: BinaryIO) -> None:
    stream.write((",".join(COLUMNS) + "\r\n").encode())
    for batch in batches:
        text = io.StringIO()
        # Quoting all text keeps a semicolon from starting a cell where that is the delimiter.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_csv_cell, row) for row in batch)
        stream.write(text.getvalue().encode())


def _write_json(batches: Batches, stream: BinaryIO) -> None:
    stream.write(b"[")
    separator = "\n"
    for batch in batches:
        for row in batch:
            fields = dict(zip(COLUMNS, row, strict=True))
            fields |= {name: json.loads(fields[name]) for name in _JSON_COLUMNS}
            stream.write((separator + json.dumps(fields, default=lambda day: day.isoformat())).encode())
            separator = ",\n"
    stream.write(b"\n]\n")


def _write_parquet(batches: Batches, stream: BinaryIO) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ModuleNotFoundError:
        raise InputError("Parquet needs pyarrow: install gpubench-ops with its `parquet` extra") from None

    types = {
        "date": pa.date32(),
        "value": pa.float64(),
        "started_at": pa.timestamp("us", "UTC"),
        "history_id": pa.int64(),
    }
    schema = pa.schema([(name, types.get(name, pa.string())) for name in COLUMNS])
    with pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_table(pa.table(list(map(list, zip(*batch, strict=True))), schema=schema))


WRITERS: dict[str, Callable[[Batches, BinaryIO], None]] = {
    "csv": _write_csv,
    "json": _write_json,
    "parquet": _write_parquet,
}

"""gpubench export"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gpubench_ops.cli.command import FINE, Context, Subcommand
from gpubench_ops.cli.date_option import date_option
from gpubench_ops.errors import InputError
from gpubench_ops.home import draft_of

_ENDINGS = {".csv": "csv", ".json": "json", ".parquet": "parquet", ".prom": "prometheus"}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=list(_ENDINGS.values()),
        type=str.lower,
        help="default: by the ending of --out, else csv",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="instead of stdout")
    parser.add_argument("--since", type=date_option, metavar="DATE", help="only this night and later ones")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.alerts.prometheus import write_metrics
    from gpubench_ops.warehouse.export import export

    out: Path | None = None if arguments.out == Path("-") else arguments.out
    file_format = arguments.format or _default_format(out, as_json=bool(arguments.json))
    if out is None and arguments.json and file_format != "json":
        raise InputError(f"with --json, stdout holds only JSON: give --out for the {file_format} file")
    if out is None and file_format == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is not for a terminal: give --out FILE")
    with context.warehouse.snapshot() as session, _destination(out) as stream:
        if file_format == "prometheus":
            hosts = context.optional_config.hosts if context.optional_config else ()
            rows, what = write_metrics(session, stream, hosts, arguments.since), "samples"
        else:
            rows, what = export(session, stream, file_format, arguments.since), "measurements"
    if out:
        document = {"out": str(out), "format": file_format, "rows": rows}
        context.show(document, f"Wrote {rows:,} {what} to {out}.")
    return FINE


def _default_format(out: Path | None, *, as_json: bool) -> str:
    if out is None:
        return "json" if as_json else "csv"
    return _ENDINGS.get(out.suffix.lower(), "csv")


@contextmanager
def _destination(out: Path | None) -> Iterator[BinaryIO]:
    """An export that fails leaves the earlier file as it was."""
    if out is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif out.exists() and not out.is_file():  # a pipe or a device cannot be replaced
        with out.open("wb") as stream:
            yield stream
    else:
        with draft_of(out.resolve()) as draft, draft.open("wb") as stream:
            yield stream


COMMAND = Subcommand(
    "export",
    "write every measurement as CSV, JSON or Parquet, or metrics for Prometheus",
    _add_arguments,
    _run,
)

"""gpubench backup"""

import argparse
from pathlib import Path

from gpubench_ops.cli.command import FINE, Context, Subcommand


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="a new file, or a folder to get a dated one")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.records import utc_now
    from gpubench_ops.warehouse.backup import back_up
    from gpubench_ops.warehouse.state_files import state_files_in

    path: Path = arguments.path
    if path.is_dir():
        path /= f"gpubench-{utc_now():%Y-%m-%d-%H%M%S}.db"
    rows = back_up(context.warehouse, path)
    files = len(state_files_in(path))
    text = (
        f"Wrote {path}: {rows['results']:,} results, {sum(rows.values()):,} rows in all,"
        f" and {files:,} files of this machine's state folder."
    )
    context.show({"path": path, "rows": rows, "files": files}, text)
    return FINE


COMMAND = Subcommand("backup", "copy the warehouse and the references into one file", _add_arguments, _run)

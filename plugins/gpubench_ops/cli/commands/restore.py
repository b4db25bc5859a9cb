"""gpubench restore"""

import argparse
from pathlib import Path

from gpubench_ops.cli.command import FINE, Command, Context


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="FILE", help="a backup, or a SQLite warehouse")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.warehouse.backup import restore

    rows = restore(arguments.path, context.warehouse)
    name = context.warehouse.name
    text = f"Restored into {name}: {rows['results']:,} results, {sum(rows.values()):,} rows in all."
    context.show({"warehouse": name, "rows": rows}, text)
    return FINE


COMMAND = Command("restore", "fill an empty warehouse from a backup", _add_arguments, _run)

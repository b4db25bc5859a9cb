"""gpubench restore"""

import argparse
from pathlib import Path

from gpubench_ops.cli.command import FINE, Context, Subcommand


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="FILE", help="a backup, or a SQLite warehouse")
    parser.add_argument(
        "--state-only", action="store_true", help="restore only the state folder's files, such as references"
    )


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.home import home
    from gpubench_ops.warehouse.backup import restore, restore_state

    document: dict[str, object] = {}
    lines = []
    if arguments.state_only:
        files = restore_state(arguments.path)
    else:
        rows, files = restore(arguments.path, context.warehouse, context.optional_config)
        name = context.warehouse.name
        document = {"warehouse": name, "rows": rows}
        lines = [f"Restored into {name}: {rows['results']:,} results, {sum(rows.values()):,} rows in all."]
    lines.append(f"Restored {files.written:,} files into {home()}.")
    if files.kept:
        lines.append(
            "These differ from the backup's, and were kept. Delete one, and --state-only restores it:"
        )
        lines += [f"  {path}" for path in files.kept]
    context.show(document | {"files": files.written, "kept": files.kept}, "\n".join(lines))
    return FINE


COMMAND = Subcommand("restore", "fill an empty warehouse from a backup", _add_arguments, _run)

"""gpubench alias"""

import argparse

from gpubench_ops.cli.command import FINE, Context, Subcommand, refuse_unused
from gpubench_ops.errors import InputError


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = ("environment", "variant", "model", "host", "gpu")
    parser.add_argument("old", nargs="?", metavar="OLD", help="with no names, list the aliases")
    parser.add_argument("new", nargs="?", metavar="NEW")
    parser.add_argument("--of", choices=kinds, help="what was renamed (default: environment)")
    parser.add_argument("--remove", action="store_true", help="part OLD from its new name again")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.warehouse.joining import read_aliases, set_alias

    expected = (True, False) if arguments.remove else (arguments.old is not None,) * 2
    if (arguments.old is not None, arguments.new is not None) != expected:
        raise InputError("give OLD and NEW, or --remove OLD")
    if arguments.old is None:
        refuse_unused(arguments, ["of"], "needs the names: without them, every alias is listed")
    moved = None
    with context.warehouse.writing() as session:
        if arguments.old is not None:
            moved = set_alias(session, arguments.of or "environment", arguments.old, arguments.new)
        aliases = [{"of": of, "old": old, "new": new} for (of, old), new in read_aliases(session).items()]
    lines = ["{of} {old!r} is now {new!r}".format(**alias) for alias in aliases] or ["There are no aliases."]
    if moved is not None:
        lines.append(f"{moved:,} series moved to another history.")
    context.show({"aliases": aliases, "series_moved": moved or 0}, "\n".join(lines))
    return FINE


COMMAND = Subcommand("alias", "join a renamed environment's history to its new name", _add_arguments, _run)

"""gpubench import"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from gpubench_ops.cli.command import BAD_INPUT, FINE, Context, Subcommand, refuse_unused
from gpubench_ops.cli.date_option import date_option
from gpubench_ops.errors import InputError

if TYPE_CHECKING:
    from gpubench_ops.importers import ImportOptions


def _column(text: str) -> tuple[str, str]:
    ours, _, theirs = (part.strip() for part in text.partition("="))
    if not ours or not theirs:
        raise argparse.ArgumentTypeError(f"{text!r} is not like value=ts_mean")
    return ours.lower(), theirs


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="files and folders")
    parser.add_argument("--dry-run", action="store_true", help="show what they hold, and store nothing")
    parser.add_argument(
        "--undo", action="store_true", help="take what was imported from them out of every history"
    )
    parser.add_argument(
        "--as",
        dest="contributor",
        metavar="NAME",
        help="they are this person's bundles: keep them apart from ours",
    )
    parser.add_argument("--date", type=date_option, help="for files with none in their contents or path")
    names = parser.add_argument_group("names, in place of the files' own")
    for name in ("host", "gpu", "env", "variant", "model"):
        names.add_argument(f"--{name}", metavar="NAME")
    names.add_argument(
        "--guess-names",
        action="store_true",
        help="also store runs whose model or environment is a guess, unranked",
    )
    tables = parser.add_argument_group("history tables")
    tables.add_argument(
        "--column", type=_column, action="append", metavar="OURS=THEIRS", help="such as value=speed"
    )
    tables.add_argument("--param", action="append", metavar="COLUMN", help="make it a test parameter")
    tables.add_argument("--ignore", action="append", metavar="COLUMN", help="keep it out of the fingerprint")
    tables.add_argument(
        "--better", choices=("higher", "lower"), help="for metrics that gpubench does not know"
    )


def _options(arguments: argparse.Namespace, context: Context) -> "ImportOptions":
    from gpubench_ops.importers import ImportOptions
    from gpubench_ops.importers.history_columns import COLUMNS
    from gpubench_ops.warehouse.joining import UNKNOWN

    columns = dict(arguments.column or ())
    if unknown := [name for name in columns if name not in COLUMNS]:
        raise InputError(f"--column {unknown[0]}=...: the name before '=' is one of {', '.join(COLUMNS)}")
    if len(columns) < len(set(arguments.column or ())):
        raise InputError("--column is given twice for one column, and only one can be used")
    for column, option in {
        "host": "host",
        "gpu": "gpu",
        "environment": "env",
        "variant": "variant",
        "model": "model",
    }.items():
        if column in columns and getattr(arguments, option) is not None:
            raise InputError(f"--column {column}=... is not used, since --{option} takes that column's place")
    hosts = context.optional_config.hosts if context.optional_config else {}
    backends = {
        name: environment.backend
        for host_name, host in hosts.items()
        if arguments.host in (None, host_name)
        for name, environment in host.environments.items()
    }
    return ImportOptions(
        host=arguments.host or None,
        gpu=arguments.gpu or None,
        environment=arguments.env or None,
        variant=arguments.variant,
        model=arguments.model or None,
        date=arguments.date,
        columns=columns,
        params=tuple(arguments.param or ()),
        ignore=tuple(arguments.ignore or ()),
        better=arguments.better,
        guess_names=arguments.guess_names,
        default_host=next(iter(hosts)) if len(hosts) == 1 else UNKNOWN,
        backends=backends,
    )


def _undo(arguments: argparse.Namespace, context: Context, options: "ImportOptions") -> int:
    from gpubench_ops.alerts.detection import analyse
    from gpubench_ops.importers.importing import undo_paths
    from gpubench_ops.reports.markdown import counted

    refuse_unused(arguments, ["guess_names"], "is not used by --undo")
    count = undo_paths(arguments.paths, options, context.warehouse, dry_run=arguments.dry_run)
    if not count:
        raise InputError(f"no import from {', '.join(map(str, arguments.paths))} is in any history")
    if not arguments.dry_run:
        analyse(context.warehouse, context.alert_settings)
    said = f"{'Would take' if arguments.dry_run else 'Took'} {counted(count, 'run')} out of every history."
    context.show({"undone": count, "dry_run": arguments.dry_run}, said)
    return FINE


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.cli.import_output import JsonOutput, TextOutput, problem_lines
    from gpubench_ops.importers.importing import import_paths

    if arguments.contributor is not None:
        from gpubench_ops.cli.import_bundles import import_bundles

        return import_bundles(arguments, context)
    if not arguments.paths:
        raise InputError("name the files or folders to import")
    options, dry_run = _options(arguments, context), arguments.dry_run
    if arguments.undo:
        return _undo(arguments, context, options)
    with tempfile.TemporaryFile("w+", encoding="utf-8") as scratch:
        output = JsonOutput(scratch) if arguments.json else TextOutput()
        report = import_paths(arguments.paths, options, context.warehouse, dry_run=dry_run, on_run=output.add)
        if not report.files:
            raise InputError(f"there are no files in {', '.join(map(str, arguments.paths))}")
        output.write(report, sys.stdout, dry_run=dry_run)
    sys.stdout.flush()
    for line in problem_lines(report):
        print(line, file=sys.stderr)
    # A folder may hold other things, but a file that was named was meant.
    named = set(arguments.paths)
    bad = any(f.state != "read" and (f.state != "unrecognised" or f.path in named) for f in report.files)
    return BAD_INPUT if bad or not any(file.format for file in report.files) else FINE


COMMAND = Subcommand("import", "read logs, result files, history tables and bundles", _add_arguments, _run)

"""`gpubench import FILE --as NAME`: takes other people's bundles in, or out again."""

import argparse

from pydantic import TypeAdapter, ValidationError

from gpubench_ops.cli.command import FINE, Context, refuse_unused
from gpubench_ops.config.schema import Name
from gpubench_ops.errors import InputError
from gpubench_ops.importers.bundle_file import read_bundle
from gpubench_ops.importers.recognise import find_files
from gpubench_ops.records.bundle import Bundle, Contribution
from gpubench_ops.reports.contributed import by_gpu, by_gpu_markdown
from gpubench_ops.reports.markdown import counted
from gpubench_ops.warehouse.bundles import delete_bundle, read_contributions, store_bundle

_FOR_LOGS = (
    "date",
    "host",
    "gpu",
    "env",
    "variant",
    "model",
    "guess_names",
    "column",
    "param",
    "ignore",
    "better",
)


def import_bundles(arguments: argparse.Namespace, context: Context) -> int:
    """Every file is read before any is stored."""
    refuse_unused(arguments, _FOR_LOGS, "is not used with --as: a bundle states its own")
    try:
        name = TypeAdapter(Name).validate_python(arguments.contributor)
    except ValidationError as error:
        raise InputError(f"--as: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    bundles: dict[str, Bundle] = {}
    for path in find_files(arguments.paths):
        if isinstance(path, InputError):
            raise path
        bundle = read_bundle(path)
        bundles[bundle.id] = bundle
    if not bundles and (arguments.paths or not arguments.undo):
        raise InputError("there is no file to import")
    return (_take_out if arguments.undo else _take_in)(name, bundles, arguments.dry_run, context)


def _take_in(name: str, bundles: dict[str, Bundle], dry_run: bool, context: Context) -> int:
    with context.warehouse.writing() as session:
        earlier = [one for one in read_contributions(session) if one.bundle.id not in bundles]
        for bundle in () if dry_run else bundles.values():
            store_bundle(session, name, bundle)
    everything = [*earlier, *(Contribution(name, bundle) for bundle in bundles.values())]
    tables = [table for table in by_gpu(everything) if table.bundles.keys() & bundles.keys()]
    listed = [
        {
            "title": table.title,
            "rows": [
                {"from": line.name, "date": line.night, "gpu": line.setup.hardware}
                | line.row.model_dump(mode="json")
                for line in table.shown
            ],
        }
        for table in tables
    ]
    document = {"bundles": len(bundles), "dry_run": dry_run, "tables": listed}
    context.show(document, "\n\n".join(map(by_gpu_markdown, tables)))
    return FINE


def _take_out(name: str, bundles: dict[str, Bundle], dry_run: bool, context: Context) -> int:
    """Without files, it takes out all of the contributor's."""
    with context.warehouse.writing() as session:
        theirs = [b for _, b in read_contributions(session, name) if not bundles or b.id in bundles]
        if not theirs:
            raise InputError(f"no such bundle is stored as {name}'s")
        for bundle in () if dry_run else theirs:
            delete_bundle(session, bundle)
    said = f"{'Would delete' if dry_run else 'Deleted'} {counted(len(theirs), 'bundle')} of {name}'s."
    context.show({"undone": len(theirs), "dry_run": dry_run}, said)
    return FINE

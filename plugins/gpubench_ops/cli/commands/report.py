"""`gpubench report`: the site."""

import argparse
from pathlib import Path

from gpubench_ops.cli.command import FINE, Context, Subcommand
from gpubench_ops.cli.date_option import date_option
from gpubench_ops.errors import InputError


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="instead of reports/html in the state folder")
    parser.add_argument("--date", type=date_option, metavar="DATE", help="this night instead of the last")
    parser.add_argument(
        "--private", action="store_true", help="add host names, notes, failures' messages and dashboard links"
    )


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.config.schema import SiteConfig
    from gpubench_ops.home import state_folder
    from gpubench_ops.warehouse.nights import night_after, night_before, read_night
    from gpubench_ops.web.static_report import write_report

    folder: Path = arguments.out or state_folder("reports", "html")
    if folder.exists() and not folder.is_dir():
        raise InputError.at(folder, None, "is a file, and --out takes a folder")
    with context.warehouse.reading() as session:
        if (night := arguments.date) and not read_night(session, night).hosts:
            nearest = night_before(session, night) or night_after(session, night)
            raise InputError(f"nothing ran on {night}" + (f"; try {nearest}" if nearest else ""))
        site = context.optional_config.site if context.optional_config else SiteConfig()
        files = write_report(session, context.alert_settings, site, folder, night, private=arguments.private)
    context.show({"files": [str(path) for path in files]}, f"Wrote {len(files)} files. Open {files[0]}")
    return FINE


COMMAND = Subcommand("report", "write the results as a site for a static host", _add_arguments, _run)

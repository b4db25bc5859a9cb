"""The options that `baseline` and `backfill` share."""

import argparse
from typing import TYPE_CHECKING

from gpubench_ops.errors import InputError

if TYPE_CHECKING:
    from gpubench_ops.experiments.choice import Choice

_MOST_NIGHTS = 90


def add_backfill_options(parser: argparse.ArgumentParser, default_nights: str) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="only these suites")
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="PATTERN",
        help="these models instead of the pinned ones",
    )
    parser.add_argument(
        "--env", action="append", default=[], metavar="PATTERN", help="only these environments"
    )
    parser.add_argument(
        "--nights",
        type=int,
        metavar="N",
        help=f"measure the last N nights' commits (default: {default_nights})",
    )
    parser.add_argument("--host", help="which of the config's hosts this machine is")


def nights_of(arguments: argparse.Namespace) -> int | None:
    nights: int | None = arguments.nights
    if nights is not None and not 1 <= nights <= _MOST_NIGHTS:
        raise InputError(f"--nights must be from 1 to {_MOST_NIGHTS}, not {nights}")
    return nights


def choice_of(arguments: argparse.Namespace) -> "Choice":
    from gpubench_ops.experiments.choice import Choice

    return Choice(suites=arguments.suites, models=arguments.model, environments=arguments.env)

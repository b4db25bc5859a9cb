"""The options by which `compare` and `bisect` choose their series."""

import argparse
from typing import TYPE_CHECKING

from gpubench_ops.cli.llama_options import add_llama_options

if TYPE_CHECKING:
    from gpubench_ops.warehouse.narrowing import Narrowing


def add_narrowing(parser: argparse.ArgumentParser) -> None:
    for name, what in (("env", "environments"), ("model", "models"), ("test", "tests")):
        parser.add_argument(f"--{name}", action="append", metavar="PATTERN", help=f"only these {what}")
    add_llama_options(parser)
    parser.add_argument("--host", help="when measuring, which of the config's hosts this machine is")


def narrowing_of(arguments: argparse.Namespace) -> "Narrowing":
    from gpubench_ops.warehouse.narrowing import Narrowing

    return Narrowing(
        *(tuple(patterns or "*") for patterns in (arguments.env, arguments.model, arguments.test))
    )

"""What the commands that end in a gate share."""

import argparse

from gpubench_ops.cli.command import CANNOT_TELL, FINE, FOUND_A_PROBLEM
from gpubench_ops.cli.number_option import positive_number

EXIT_CODES = {"pass": FINE, "fail": FOUND_A_PROBLEM, "undecided": CANNOT_TELL}


def _percent(text: str) -> float:
    return positive_number(text, "a percentage above 0, such as 5", suffix="%")


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=_percent,
        metavar="PCT",
        help="pass only if a loss beyond this is ruled out (default: 5, and more for noisy metrics)",
    )

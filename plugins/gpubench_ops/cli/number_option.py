"""A number on the command line."""

import argparse
import math
from contextlib import suppress


def positive_number(text: str, wanted: str, suffix: str = "") -> float:
    """`wanted` completes the error's "is not ...". The text may end in `suffix`."""
    with suppress(ValueError):
        if 0 < (value := float(text.removesuffix(suffix))) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

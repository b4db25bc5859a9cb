"""The `--bundle` option of `run` and `compare --measure`."""

import argparse
import os
from pathlib import Path


def _destination(text: str) -> Path:
    """Refuses a bad place now, and not after an hour of measuring."""
    from gpubench_ops.importers.bundle_file import is_bundle

    path = Path(text)
    if os.path.lexists(path) and not is_bundle(path):
        raise argparse.ArgumentTypeError(f"{text} is not a bundle, and will not be replaced")
    if not os.access(f"{path.parent}/.", os.W_OK):
        raise argparse.ArgumentTypeError(f"the folder of {text} is not there, or cannot be written to")
    return path


def add_bundle_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bundle",
        type=_destination,
        metavar="FILE",
        help="also write the results as one file to send, with no host names, users or paths",
    )

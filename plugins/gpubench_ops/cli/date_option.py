"""A date on the command line."""

import argparse
from datetime import date

from gpubench_ops.host.files.dates import parse_moment


def date_option(text: str) -> date:
    readings = {
        moment.date() for moment in (parse_moment(text, "day"), parse_moment(text, "month")) if moment
    }
    if len(readings) != 1:
        cause = "could be day or month first" if readings else "is not a date"
        raise argparse.ArgumentTypeError(f"{text!r} {cause}; write YYYY-MM-DD")
    return readings.pop()

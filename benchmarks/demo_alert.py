"""`make demo-alert`: real llama.cpp on the CPU, one planted slow commit, and the message that names it."""

import logging
import sys
import tempfile
from pathlib import Path

from commit_drill import harmless, llama_lab, nights_until, slow_commit
from drill_lab import culprits
from torch_jobs import say

from gpubench_ops.airflow.demo import fetch_archive
from gpubench_ops.errors import InputError, TemporaryError

# Large, so that it is clear within minutes on a laptop that is doing other things.
_SLOWDOWN_PCT = 40
_GOOD_NIGHTS, _MOST_NIGHTS = 4, 3


def main() -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("  %(message)s"))
    logging.getLogger("gpubench_ops").addHandler(handler)
    for name in ("demo", "experiments.investigator"):
        logging.getLogger(f"gpubench_ops.{name}").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        lab = llama_lab(Path(folder), fetch_archive(), threads=1)
        say(
            f"{_GOOD_NIGHTS} good nights, each with a harmless commit. The first builds llama.cpp: some minutes."
        )
        for _ in range(_GOOD_NIGHTS):
            harmless(lab, 1)
            lab.night()
        harmless(lab, 4)
        planted = slow_commit(lab, _SLOWDOWN_PCT)
        harmless(lab, 3)
        say(f"\nEight commits land. One wastes {_SLOWDOWN_PCT}% of the time, and gpubench is not told which.")
        nights_until(lab, lambda alerts: any(culprits(alerts)), _MOST_NIGHTS)
    is_named = any(planted[:12] in message["title"] for message in lab.messages)
    say(f"The planted commit was {planted[:12]}. Messages sent: {len(lab.messages)}.")
    if not is_named:
        say("No message named it. The machine may be too busy: try again when it is quiet.")
    return not is_named


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InputError, TemporaryError) as error:
        sys.exit(f"gpubench: {error}")

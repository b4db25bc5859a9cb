"""`make demo-alert`: real llama.cpp on the CPU, one planted slow commit, and the messages that name and resolve it.

The fix is no revert, and is in another file. So gpubench must itself revert the slow commit on the tip, and build
and measure that, to know that it costs nothing now. With `--half-first`, an earlier commit gives back half of the
cost: the alert must then stay open, and say what a revert would still give back.
"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common.drill_lab import Lab, about, culprits, says_fixed, says_what_is_left
from benchmarks.common.targets import say, target
from benchmarks.drills.commit_drill import harmless, llama_lab, nights_until, set_cost, slow_commit
from gpubench_ops.airflow.demo import fetch_archive
from gpubench_ops.errors import InputError, TemporaryError

# Large, so that it is clear within minutes on a laptop that is doing other things.
_SLOWDOWN_PCT = 40
_GOOD_NIGHTS, _MOST_NIGHTS = 4, 3


def next_messages(lab: Lab) -> list[dict[str, str]]:
    told = len(lab.messages)
    nights_until(lab, lambda _: len(lab.messages) > told, _MOST_NIGHTS)
    return lab.messages[told:]


def story(lab: Lab, *, half_first: bool) -> Iterator[bool]:
    """Yields whether each act went as planted."""
    set_cost(lab, _SLOWDOWN_PCT)
    say(f"{_GOOD_NIGHTS} good nights, each with a harmless commit. The first builds llama.cpp: some minutes.")
    for _ in range(_GOOD_NIGHTS):
        harmless(lab, 1)
        lab.night()
    harmless(lab, 4)
    planted = slow_commit(lab)
    harmless(lab, 3)
    say(f"\nEight commits land. One wastes {_SLOWDOWN_PCT}% of the time, and gpubench is not told which.")
    nights_until(lab, lambda alerts: any(culprits(alerts)), _MOST_NIGHTS)
    is_named = any(planted[:12] in message["title"] for message in lab.messages)
    yield target(f"a message names the planted commit, {planted[:12]}", is_named)
    if half_first:
        say(f"\nCommit {set_cost(lab, _SLOWDOWN_PCT // 2)[:12]} gives back half of the cost.")
        messages = next_messages(lab)
        yield says_what_is_left(about(lab.alerts(), planted), messages, _SLOWDOWN_PCT // 2)
    fix = set_cost(lab, 0)[:12]
    say(f"\nCommit {fix} takes the cost to nothing. It is no revert, so gpubench has to try one itself.")
    messages = next_messages(lab)
    yield says_fixed(about(lab.alerts(), planted), messages, fix)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--half-first", action="store_true", help="fix it in two commits")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="gets the warehouse")
    arguments = parser.parse_args()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("  %(message)s"))
    logging.getLogger("gpubench_ops").addHandler(handler)
    for name in ("demo", "experiments.investigator"):
        logging.getLogger(f"gpubench_ops.{name}").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        lab = llama_lab(Path(folder), fetch_archive(), threads=1)
        is_met = all(story(lab, half_first=arguments.half_first))
        if arguments.keep:
            lab.keep(arguments.keep)
    say(f"Messages sent: {len(lab.messages)}.")
    if not is_met:
        say("The machine may be too busy: try again when it is quiet.")
    return not is_met


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InputError, TemporaryError) as error:
        sys.exit(f"gpubench: {error}")

"""Do the alerts stay true when two things happen at once?

    python -m benchmarks.detection.two_at_once --jobs 2
    python -m benchmarks.detection.two_at_once --replay "open commit: revert with slow_driver"

A simulation, in the lab of simulated_lab.py, on a steady machine. It plays every two events on one night ("with") and
on two nights in a row ("then"), after each kind of past. Exits 1 if a rule that must always hold is broken.
"""

import argparse
import gc
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.detection.simulated_lab import set_up_the_process
from tests.lab.coincidences import PASTS, Coincidence, Past, coincidences, live_on, live_the_past, named
from tests.lab.lab import open_lab
from tests.lab.rules import NEVER


def rules_broken_after(past: Past) -> dict[Coincidence, set[str]]:
    broken = {}
    with open_lab() as lab:
        gc.freeze()  # else the collector keeps walking all that was imported
        saved = live_the_past(lab, past)
        for one in coincidences(past):
            live_on(lab, saved, one)
            broken[one] = {breach.rule for breach in lab.oracle.breaches.values()}
    return broken


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1, help="processes to simulate in")
    parser.add_argument("--replay", type=named, metavar="NAME", help="prints one history")
    arguments = parser.parse_args()
    set_up_the_process()
    if one := arguments.replay:
        with open_lab() as lab:
            live_on(lab, live_the_past(lab, one.past), one)
            print("\n".join(lab.world.transcript))
        return 0
    with ProcessPoolExecutor(arguments.jobs, get_context("fork")) as pool:
        broken = {one: rules for part in pool.map(rules_broken_after, PASTS) for one, rules in part.items()}
    pasts = defaultdict(list)
    for one, rules in broken.items():
        for rule in rules:
            pasts[one.events, rule].append(str(one.past))
    print("All of this is simulated.\n\n| events | broken rule | after |\n|---|---|---|")
    for (events, rule), own in sorted(pasts.items()):
        print(f"| {events} | {rule} | {'; '.join(own)} |")
    never = sum(not rules.isdisjoint(NEVER) for rules in broken.values())
    print(f"\nOf {len(broken):,} histories, {sum(map(bool, broken.values()))} break a rule,", end=" ")
    print(f"and {never} one that must always hold.")
    return int(bool(never))


if __name__ == "__main__":
    sys.exit(main())

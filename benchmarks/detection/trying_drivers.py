"""Is a slow driver named when several are tried within days of each other?

    python -m benchmarks.detection.trying_drivers [--seed 0] [--lives 1000] [--night-noise 3]

Simulates one series with its control. After 2 to 12 nights on its first driver, it runs 1 to 4 others for 1 to 4
nights each, and then the last for 7. Each is like the one before, 10 to 25% slower, or a roll-back. Half of the last
drivers are 15 or 25% slower. As many lives again have only harmless drivers. Findings are held against the planted
speeds after every night. Processes vary by 1%, and 1% of them are outliers.
"""

import argparse
import random
from collections import Counter

from tests.analysis.one_series import FIRST, OneSeries

LAST_NIGHTS = 7


def drivers(rng: random.Random, is_harmless: bool) -> list[tuple[str, float]]:
    """Returns each night's driver and its speed."""
    installed = [("1", 1.0)]
    nights = installed * rng.randint(2, 12)
    for number in range(2, rng.randint(3, 6)):
        if len(installed) > 1 and rng.random() < 0.4:
            installed.pop()
        else:
            factor = 1 if is_harmless else rng.choice([1, 1, 1, 0.9, 0.85, 0.75])
            installed.append((str(number), installed[-1][1] * factor))
        nights += installed[-1:] * rng.randint(1, 4)
    factor = 1 if is_harmless else rng.choice([1, 1, 0.85, 0.75])
    return nights + [("last", installed[-1][1] * factor)] * LAST_NIGHTS


def live(seed: int, night_noise: float, is_harmless: bool) -> set[str]:
    nights, seen = drivers(random.Random(f"{seed} drivers"), is_harmless), set[str]()
    losses = {at for at in range(1, len(nights)) if nights[at][1] < nights[at - 1][1]}
    series, last, standing = OneSeries(seed, night=night_noise, outliers=0.01), len(nights) - LAST_NIGHTS, []
    for driver, speed in nights:
        series.driver, series.machine = driver, speed
        findings = [one for one in series.quiet(1).findings if one.kind == "regression"]
        standing = [(one.first_bad.night - FIRST).days for one in findings if not one.over]
        for one in findings:
            at = (one.first_bad.night - FIRST).days
            if one.cause == "driver" and at not in losses:
                seen.add("a harmless driver blamed" + ", provisionally" * one.provisional)
            elif not any(abs(at - loss) <= 3 for loss in losses):
                seen.add("another false alert")
        if any(one.over and (one.first_bad.night - FIRST).days == last in losses for one in findings):
            seen.add("the last driver's loss ended")
    if last in losses:
        seen.add("a slow last driver, " + ("named" if last in standing else "not named"))
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lives", type=int, default=1000)
    parser.add_argument("--night-noise", type=float, default=3, metavar="PCT")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.lives)
    for name, is_harmless in (("some slow drivers", False), ("harmless drivers", True)):
        counts = Counter(
            one for seed in seeds for one in live(seed, arguments.night_noise / 100, is_harmless)
        )
        print(f"Of {len(seeds)} simulated lives with {name}:")
        for what, count in sorted(counts.items()):
            print(f"{count:6} had {what}")


if __name__ == "__main__":
    main()

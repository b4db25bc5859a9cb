"""Do the alerts stay true in any history, and what do they cost?

    python -m benchmarks.detection.simulated_lab --jobs 2
    python -m benchmarks.detection.simulated_lab --replay 17

A simulation. The config, planning, the GDN suite, experiments, the SQLite warehouse, alerts, triage and the
importer are the product's own. llama.cpp, its builds, git, the route and the clock are those of tests/lab, and
the quality gate is left out. Exits 1 if a rule that must always hold is broken.
"""

import argparse
import gc
import logging
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from typing import Any

from tests.lab.lab import Lab, open_lab
from tests.lab.lives import Trial, quiet_life, random_life, step_trials
from tests.lab.rules import FALSE_ALERT, FALSE_IMPROVEMENT, NEVER, RULES
from tests.lab.world import Noise, Setup

PARTS = ("lives", "quiet", "step5", "step2", "noisy10")
TRIALS_WITH_ONE_PAST = 5
SEEDS_SHOWN = 12


@dataclass(frozen=True)
class Lived:
    seed: int
    breaches: Counter[str]
    faults: int
    series_nights: int
    cpu_s: float
    is_starved: bool  # its window has room for only one of its large models
    costs: Sequence[tuple[int, float]]  # each quiet night's processes and GPU seconds


def live(lab: Lab, seed: int, *, quiet: bool, nights: int, noise: Noise) -> Lived:
    started, costs = time.process_time(), []
    try:
        if quiet:
            costs = quiet_life(lab, seed, nights, noise)
        else:
            random_life(lab, seed, nights, noise)
    except Exception as error:
        error.add_note(f"in the life of seed {seed}, on {lab.world.night}")
        raise
    breaches = Counter(breach.rule for breach in lab.oracle.breaches.values())
    faults = sum(effect.alert_kind != "improvement" for effect in lab.world.effects)
    is_starved = lab.world.setup.window_hours < Setup().window_hours
    return Lived(
        seed, breaches, faults, lab.oracle.series_nights, time.process_time() - started, is_starved, costs
    )


def in_one_lab(work: Callable[[Lab, int], Any], seeds: Iterable[int]) -> list[Any]:
    with open_lab() as lab:
        gc.freeze()  # else the collector keeps walking all that was imported
        return [work(lab, seed) for seed in seeds]


def for_seeds(work: Callable[[Lab, int], Any], count: int, arguments: argparse.Namespace) -> list[Any]:
    seeds, jobs = range(arguments.seed, arguments.seed + count), min(arguments.jobs, count)
    if jobs == 1:
        return in_one_lab(work, seeds)
    with ProcessPoolExecutor(jobs, get_context("fork")) as pool:
        shares = pool.map(partial(in_one_lab, work), [seeds[job::jobs] for job in range(jobs)])
        return [outcome for share in shares for outcome in share]


def row(what: str, found: str, target: str = "") -> None:
    print(f"| {what} | {found} | {target} |", flush=True)


def seeds_with(rule: str, lives: Sequence[Lived]) -> str:
    seeds = sorted(life.seed for life in lives if life.breaches[rule])
    return f" (seeds {', '.join(map(str, seeds[:SEEDS_SHOWN]))})" if seeds else ""


def show_cpu(what: str, lives: Sequence[Lived], nights: int) -> None:
    row(f"CPU time to simulate {what}", f"{1000 * statistics.mean(x.cpu_s for x in lives) / nights:.0f} ms")


def show_lives(arguments: argparse.Namespace, noise: Noise) -> bool:
    """Prints the breaches in random lives, and tells whether the rules that must always hold did."""
    work = partial(live, quiet=False, nights=arguments.nights, noise=noise)
    lives: list[Lived] = for_seeds(work, arguments.lives, arguments)
    faults = sum(life.faults for life in lives)
    row("random lives", f"{len(lives)} of {arguments.nights} nights, with {faults} true faults")
    row("of which short of time", str(sum(life.is_starved for life in lives)))
    for rule in RULES:
        counts = [life.breaches[rule] for life in lives if life.breaches[rule]]
        found = f"{sum(counts)}, in {len(counts)} lives{seeds_with(rule, lives)}"
        starved = sum(life.breaches[rule] for life in lives if life.is_starved)
        row(
            rule,
            found + f"; {starved} in lives that are short of time" * bool(counts),
            "never" * (rule in NEVER),
        )
    show_cpu("one of their nights", lives, arguments.nights)
    return not any(life.breaches[rule] for life in lives for rule in NEVER)


def show_quiet(arguments: argparse.Namespace, noise: Noise) -> None:
    work = partial(live, quiet=True, nights=arguments.nights, noise=noise)
    lives: list[Lived] = for_seeds(work, arguments.quiet_lives or arguments.lives, arguments)
    watched = sum(life.series_nights for life in lives)
    for rule, target in ((FALSE_ALERT, "0.1"), (FALSE_IMPROVEMENT, "")):
        count = sum(life.breaches[rule] for life in lives)
        found = f"{1000 * count / watched:.2f}: {count} in {watched:,}{seeds_with(rule, lives)}"
        row(f"{rule}s in 1,000 quiet series-nights", found, target)
    processes, seconds = zip(*(cost for life in lives for cost in life.costs), strict=True)
    found = f"{statistics.mean(seconds):.0f} s in {statistics.mean(processes):.1f} processes"
    row("GPU time of a quiet night, two models", f"{found}, over {len(seconds):,} nights", "the release's")
    show_cpu("a quiet night", lives, arguments.nights)


def show_step(
    arguments: argparse.Namespace, noise: Noise, pct: float, within: int, target: str
) -> list[Trial]:
    # A trial goes on for three nights, so that a late naming's processes count too.
    work = partial(step_trials, trials=TRIALS_WITH_ONE_PAST, pct=pct, nights=3, noise=noise)
    pasts = -(-arguments.trials // TRIALS_WITH_ONE_PAST)
    trials: list[Trial] = [trial for group in for_seeds(work, pasts, arguments) for trial in group]
    named = sum(trial.named_on is not None and trial.named_on <= within for trial in trials)
    when = "on its first night" if within == 1 else f"within {within} nights"
    found = f"{named / len(trials):.0%}: {named} of {len(trials)}"
    found += f"; another commit in {sum(trial.wrong for trial in trials)}"
    row(f"a {pct}% step at {noise.process:g}% process noise, named {when}", found, target)
    return trials


def show_processes(trials: Sequence[Trial]) -> None:
    extra = [trial.extra_processes for trial in trials if trial.named_on]
    found = f"median {statistics.median(extra):.0f}, most {max(extra):.0f}" if extra else "none"
    row("processes to name a 5% commit among eight", f"{found}, of {len(extra)} named", "50 at most")


def replay(arguments: argparse.Namespace, noise: Noise) -> None:
    with open_lab() as lab:
        try:
            live(
                lab, arguments.replay, quiet=arguments.only == ["quiet"], nights=arguments.nights, noise=noise
            )
        finally:
            print("\n".join(lab.world.transcript))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lives", type=positive, default=300)
    parser.add_argument("--quiet-lives", type=positive, help="as many as --lives by default")
    parser.add_argument("--nights", type=positive, default=16, help="in each life")
    parser.add_argument("--trials", type=positive, default=200, help="of each step")
    parser.add_argument("--jobs", type=positive, default=1, help="processes to simulate in")
    parser.add_argument("--seed", type=int, default=0, help="the first life's")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--replay", type=int, metavar="SEED", help="prints a life; or `--only quiet`'s")
    for name, default in vars(Noise()).items():
        parser.add_argument(f"--{name}-pct", type=float, default=default, help=f"noise; {default} by default")
    return parser.parse_args()


def set_up_the_process() -> None:
    if "PYTHONHASHSEED" not in os.environ:  # the order of a set must not change a life
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    logging.disable(logging.WARNING)


def main() -> int:
    arguments = parse_arguments()
    set_up_the_process()
    noise = Noise(**{name: getattr(arguments, f"{name}_pct") for name in vars(Noise())})
    if arguments.replay is not None:
        replay(arguments, noise)
        return 0
    print(
        f"All of this is simulated, with no quality gate. Noise: {noise.process:g}% between processes and"
        f" {noise.night:g}% between nights;\n{noise.crashes:g}% of processes crash, and {noise.outliers:g}%"
        f" are outliers. A step slows one series of four; {TRIALS_WITH_ONE_PAST} trials share a quiet past.\n"
    )
    print("| | measured | target |\n|---|---|---|")
    passed = show_lives(arguments, noise) if "lives" in arguments.only else True
    if "quiet" in arguments.only:
        show_quiet(arguments, noise)
    if "step5" in arguments.only:
        show_processes(show_step(arguments, noise, 5, 1, "95%"))
    if "step2" in arguments.only:
        show_step(arguments, noise, 2, 3, "90%")
    if "noisy10" in arguments.only:
        show_step(arguments, replace(noise, process=4), 10, 2, "90%")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())

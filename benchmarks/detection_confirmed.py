"""With confirmation: simulated nights, driven by the `judge_history` and `next_move` that the product runs.

    python benchmarks/detection_confirmed.py --seed 1

A night's point is the median of three processes. Each night has 1% noise that all its processes share, and
3% of nightly points are 5 to 20% slow; so are 3% of the confirmation's processes. Process noise is either
1.5% and independent, or tg128's as measured on an H100. Every night has a new build, so every suspect costs
re-runs. GPU time is counted in processes, leaving out builds and warm-up processes. "pairs" is the median
number run from the step to its alert.
"""

import argparse
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpubench_ops.analysis.history import judge_history
from gpubench_ops.analysis.paired import NIGHTLY_REPEATS, night_alpha
from gpubench_ops.analysis.policy import Action, Pair, next_move
from gpubench_ops.records.metric import DEFAULT_MIN_CHANGE_PCT

TG128_FILE = Path(__file__).with_name("detection_tg128.txt")
ALPHA = night_alpha(100)
WARM_UP, QUIET_NIGHTS = 40, 100
STEP_AT, STEP_WATCHED = 60, 20


def independent_noise(rng: np.random.Generator) -> Iterator[float]:
    while True:
        yield 0.015 * rng.normal()


def measured_noise(rng: np.random.Generator, recorded: list[float]) -> Iterator[float]:
    """Blocks of neighbouring recorded processes, which keep their autocorrelation."""
    while True:
        start = rng.integers(len(recorded))
        yield from (recorded[(start + offset) % len(recorded)] for offset in range(12))


def read_tg128() -> list[float]:
    logs = [math.log(value) for value in np.loadtxt(TG128_FILE)]
    return [value - statistics.median(logs) for value in logs]


@dataclass(frozen=True)
class Setting:
    name: str
    recorded: list[float] | None = None
    thorough: bool = False


@dataclass
class Machine:
    """One series' true state: from night STEP_AT, builds or the machine itself are slower."""

    rng: np.random.Generator
    setting: Setting
    code_pct: float = 0.0
    machine_pct: float = 0.0
    values: list[float] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    alerted_index: int = -1

    def start_night(self) -> None:
        self.night = len(self.values)
        self.level = 100 * math.exp(0.01 * self.rng.normal()) * self._factor(self.machine_pct, self.night)
        recorded = self.setting.recorded
        self.noise = measured_noise(self.rng, recorded) if recorded else independent_noise(self.rng)
        point = statistics.median(self._process(self.night) for _ in range(NIGHTLY_REPEATS))
        self.values.append(point * self._outlier())

    def watch_night(self) -> Action:
        self.start_night()
        history = judge_history(
            self.values,
            better="higher",
            min_change_pct=DEFAULT_MIN_CHANGE_PCT,
            thorough=self.setting.thorough,
        )
        while True:
            move = next_move(
                self.values,
                history,
                self.pairs,
                better="higher",
                min_change_pct=DEFAULT_MIN_CHANGE_PCT,
                alpha=ALPHA,
                alerted_index=self.alerted_index,
            )
            if move.action != "measure" or move.good_index is None:
                break
            order = [move.good_index, self.night][:: 1 if self.rng.random() < 0.5 else -1]
            measured = {build: self._process(build) * self._outlier() for build in order}
            self.pairs.append(Pair(move.good_index, self.night, *(measured[at] for at in sorted(order))))
        if move.action.startswith("alert"):
            self.alerted_index = self.night
        return move.action

    def _process(self, build: int) -> float:
        return self.level * self._factor(self.code_pct, build) * math.exp(next(self.noise))

    def _outlier(self) -> float:
        return 1 - self.rng.uniform(0.05, 0.2) if self.rng.random() < 0.03 else 1.0

    @staticmethod
    def _factor(slower_pct: float, night: int) -> float:
        return 1 - slower_pct / 100 if night >= STEP_AT else 1.0


def quiet_nights(rng: np.random.Generator, setting: Setting, nights: int) -> str:
    actions: Counter[Action] = Counter()
    pairs = measured_nights = 0
    for _ in range(math.ceil(nights / QUIET_NIGHTS)):
        machine = Machine(rng, setting)
        for _ in range(WARM_UP):
            machine.start_night()
        actions.update(machine.watch_night() for _ in range(QUIET_NIGHTS))
        pairs += len(machine.pairs)
        measured_nights += len({pair.new_index for pair in machine.pairs})
    total, code, blamed = actions.total(), actions["alert_code"], actions["alert_machine"]
    return (
        f"{total} | {1000 * (code + blamed) / total:.2f} ({code} code, {blamed} machine) | "
        f"{measured_nights / total:.1%} | {2 * pairs / (NIGHTLY_REPEATS * total):.1%}"
    )


def steps(rng: np.random.Generator, setting: Setting, cause: str, pct: float, count: int) -> str:
    delays, wrong, pairs = [], 0, []
    for _ in range(count):
        machine = Machine(rng, setting, *((pct, 0) if cause == "code" else (0, pct)))
        for _ in range(STEP_AT - 5):
            machine.start_night()
        for _ in range(5):  # so that the step meets whatever suspicions and pairs came before it
            machine.watch_night()
        for night in range(STEP_WATCHED):
            if (action := machine.watch_night()).startswith("alert"):
                delays += [night] * (action == f"alert_{cause}")
                wrong += action != f"alert_{cause}"
                break
        pairs.append(sum(pair.new_index >= STEP_AT for pair in machine.pairs))
    shares = [sum(night < within for night in delays) / count for within in (1, 3, 4, STEP_WATCHED)]
    cells = [f"{share:.1%}" for share in (*shares, wrong / count)]
    return " | ".join([*cells, f"{np.mean(delays):.1f}" if delays else "-", f"{np.median(pairs):.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--nights", type=int, default=100_000, help="series-nights without a change")
    parser.add_argument("--steps", type=int, default=500, help="series for each code step")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    plain, thorough = Setting("1.5%"), Setting("1.5%, thorough", thorough=True)
    tg128 = Setting("tg128", read_tg128())

    print(f"Simulated nights without a change (seed {options.seed})\n")
    print("| process noise | series-nights | false alerts per 1000 | nights re-measured | extra GPU time |")
    print(f"|{'---|' * 5}")
    fewer = math.ceil(options.nights / 5)
    for setting, nights in (plain, options.nights), (thorough, fewer), (tg128, fewer):
        print(f"| {setting.name} | {quiet_nights(rng, setting, nights)} |", flush=True)

    print(
        "\nSimulated steps: alerted with the right cause, by the delay in nights (0 is the first bad night)\n"
    )
    print("| process noise | step | series | 0 | <= 2 | <= 3 | < 20 | wrong cause | mean delay | pairs |")
    print(f"|{'---|' * 10}")
    main_cases = [(setting, "code", pct) for setting in (plain, thorough) for pct in (5, 2)]
    others = [(plain, "code", 10), (plain, "machine", 5), (plain, "machine", 2)]
    others += [(tg128, "code", 10), (tg128, "code", 5), (tg128, "machine", 10)]
    for cases, count in (main_cases, options.steps), (others, math.ceil(options.steps / 5)):
        for setting, cause, pct in cases:
            row = steps(rng, setting, cause, pct, count)
            print(f"| {setting.name} | {cause} {pct}% | {count} | {row} |", flush=True)


if __name__ == "__main__":
    main()

"""History alone: false alarms, steps found and speed of `change_points`, beside Otava and asv in one run.

    pip install apache-otava==0.8.0 asv==0.6.6
    python -m benchmarks.detection.detection_history --seed 1 --series-dir DIR

Series are simulated unless their name begins with "real". DIR holds *.jsonl files with one object a line,
whose "values" are timings. Each series is replayed a point at a time, as a nightly job would see it.
"""

import argparse
import importlib.util
import json
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from gpubench_ops.analysis import change_points

Series = list[float]
Detector = Callable[[Series], list[int]]

SIMULATED = ("gaussian", "student-t3", "outliers", "AR(1)", "bimodal")
SAME_CHANGE = 5  # change points this close are one
WARM_UP, WATCHED = 40, 60
STEP_AT, STEP_WATCHED = 60, 20


def otava(p_value: float) -> Detector:
    from otava.analysis import compute_change_points

    def detect(series: Series) -> list[int]:
        found, _ = compute_change_points(series, window_len=50, max_pvalue=p_value, min_magnitude=0.0)
        return [change.index for change in found]

    return detect


def asv(series: Series) -> list[int]:
    from asv.step_detect import detect_steps

    return [level[0] for level in detect_steps(series)[1:]]


def simulate(kind: str, length: int, rng: np.random.Generator) -> Series:
    """A level of 100 with 1% noise of the given kind."""
    noise = rng.standard_t(3, length) / math.sqrt(3) if kind == "student-t3" else rng.normal(size=length)
    if kind == "outliers":
        noise -= (rng.random(length) < 0.03) * rng.uniform(5, 20, length)
    elif kind == "bimodal":
        noise -= 6 * (rng.random(length) < 0.3)
    elif kind == "AR(1)":
        for night in range(1, length):
            noise[night] = 0.6 * noise[night - 1] + 0.8 * noise[night]
    return [100 + float(value) for value in noise]


def flat_stretches(folder: Path) -> list[Series]:
    """Disjoint stretches whose rolling 20-point median stays within 1.5%. No detector picks them."""
    stretches, length = [], WARM_UP + WATCHED
    for path in sorted(folder.glob("*.jsonl")):
        for line in filter(str.strip, path.read_text(encoding="utf-8-sig").splitlines()):
            values, start = json.loads(line)["values"], 0
            while len(stretch := values[start : start + length]) == length:
                medians = np.median(np.lib.stride_tricks.sliding_window_view(stretch, 20), axis=1)
                if flat := np.ptp(medians) < 0.015 * np.median(stretch) and len(set(stretch)) > 20:
                    stretches.append(stretch)
                start += length if flat else 5
    return stretches


def false_alarms(detect: Detector, series: Series) -> int:
    """Nights that bring a new change point, in either direction, even one that is later taken back."""
    known, alarms = detect(series[:WARM_UP]), 0
    for end in range(WARM_UP + 1, len(series) + 1):
        new = [at for at in detect(series[:end]) if all(abs(at - old) > SAME_CHANGE for old in known)]
        known += new
        alarms += bool(new)
    return alarms


def delay(detect: Detector, series: Series, factor: float) -> int | None:
    """Nights from an injected step to its report; 0 is the first bad night."""
    stepped = series[:STEP_AT] + [value * factor for value in series[STEP_AT:]]
    known = set(detect(stepped[:STEP_AT]))
    for night in range(STEP_WATCHED):
        if any(abs(at - STEP_AT) <= SAME_CHANGE for at in {*detect(stepped[: STEP_AT + night + 1])} - known):
            return night
    return None


def print_table(title: str, columns: Iterable[str], rows: Iterable[list[str]]) -> None:
    head = ["detector", *columns]
    print(f"\n{title}\n\n| {' | '.join(head)} |\n|{'---|' * len(head)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def alarm_row(detect: Detector, quiet: dict[str, list[Series]]) -> list[str]:
    counts = [sum(false_alarms(detect, series) for series in group) for group in quiet.values()]
    sizes = [len(group) * WATCHED for group in quiet.values()]
    rates = zip([*counts, sum(counts)], [*sizes, sum(sizes)], strict=True)
    return [f"{1000 * count / size:.2f}" for count, size in rates]


def step_cell(detect: Detector, group: list[Series], factor: float) -> str:
    delays = [found for series in group if (found := delay(detect, series, factor)) is not None]
    return f"{len(delays) / len(group):.0%} / {np.mean(delays):.1f}" if delays else "0% / -"


def cpu_seconds(detect: Detector, year: list[Series]) -> float:
    detect(year[0])
    started = time.process_time()
    for series in year:
        detect(series)
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=50, help="series of each simulated kind")
    parser.add_argument("--series-dir", type=Path, help="real series; without it, simulated ones only")
    parser.add_argument("--no-peers", action="store_true", help="leave out Otava and asv")
    options = parser.parse_args()

    detectors: dict[str, Detector] = {"gpubench": change_points}
    if not options.no_peers:
        if not all(map(importlib.util.find_spec, ("otava", "asv"))):
            parser.error("install apache-otava and asv, or pass --no-peers")
        detectors |= {"Otava (default, p=1e-3)": otava(1e-3), "Otava (p=1e-5)": otava(1e-5), "asv": asv}

    rng = np.random.default_rng(options.seed)
    length = WARM_UP + WATCHED
    quiet = {kind: [simulate(kind, length, rng) for _ in range(options.count)] for kind in SIMULATED}
    steps = {
        "gaussian 2%": (quiet["gaussian"], 0.98),
        "gaussian 5%": (quiet["gaussian"], 0.95),
        "outliers 5%": (quiet["outliers"], 0.95),
    }
    if options.series_dir:
        real = flat_stretches(options.series_dir)[: options.count]
        if not real:
            parser.error(f"{options.series_dir}: no *.jsonl series with a flat stretch of {length} points")
        quiet |= {"real flat": real, "real shuffled": [rng.permutation(series).tolist() for series in real]}
        steps["real 5%"] = (real, 1.05)

    nights = WATCHED * sum(map(len, quiet.values()))
    print_table(
        f"False alarms per 1000 series-nights (seed {options.seed})",
        [*quiet, f"all ({nights} nights)"],
        ([name, *alarm_row(detect, quiet)] for name, detect in detectors.items()),
    )
    print_table(
        "Steps found / mean delay in nights",
        steps,
        ([name, *(step_cell(run, *case) for case in steps.values())] for name, run in detectors.items()),
    )
    year = [simulate("gaussian", 365, rng) for _ in range(1000)]
    for series in year[::2]:
        series[200:] = [value * 0.95 for value in series[200:]]
    seconds = {name: cpu_seconds(detect, year) for name, detect in detectors.items()}
    print_table(
        "1000 series of 365 points",
        ["CPU seconds", "times gpubench's"],
        ([name, f"{spent:.2f}", f"{spent / seconds['gpubench']:.1f}"] for name, spent in seconds.items()),
    )


if __name__ == "__main__":
    main()

"""How long each job would take on a Strix Halo machine, from its published logs. For simulated_month.py."""

import csv
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from gpubench_ops.errors import InputError
from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.records import Job, Status
from gpubench_ops.suites.gdn.bench_tests import bench_tests_of, processes_of
from gpubench_ops.suites.gdn.suite import GdnSettings

ENVIRONMENTS = ("rocm6_4_2", "rocm7_beta", "rocm7_rc", "vulkan_amdvlk", "vulkan_radv")
MODELS = 15
_GIB_PER_S = 2.5  # only gives the planner a file size for its first guess
# The logs do not say how long a hang lasted, so each is taken to last until the process's timeout.
_STATUSES = {
    "failed_silent": Status.TIMEOUT,
    "truncated": Status.TIMEOUT,
    "gpu_hang": Status.TIMEOUT,
    "vk_device_lost": Status.DEVICE_LOST,
    "mem_fault": Status.DEVICE_LOST,
    "vk_alloc_limit": Status.OUT_OF_MEMORY,
}

Figures = dict[tuple[str, str], list[float]]  # by model and environment; "" stands for any


@dataclass(frozen=True)
class Machine:
    models: list[str]  # the quickest first
    load_s: Figures
    speeds: dict[str, Figures]  # tokens/s, by "pp" and "tg"
    faults: list[Status]

    def gib(self, model: str) -> float:
        return _GIB_PER_S * _figure(self.load_s, model, "")

    def seconds(self, job: Job) -> float:
        """Every process loads the model, and llama-bench runs each test once more than it samples."""
        where = job.model.name, job.environment.name
        load_s, pp, tg = (_figure(f, *where) for f in (self.load_s, self.speeds["pp"], self.speeds["tg"]))
        if job.suite == "load_time":
            return load_s * (1 + job.repeats * len({point.test for point in job.points}))
        if job.suite == "llama_memory":
            return sum(load_s + int(p.params["n_ubatch"]) / pp for p in (job.points[0], *job.points))
        bench_tests, seconds = bench_tests_of([p for p in job.points if p.watched]), 0.0
        for repeat in range(job.repeats):
            for process in processes_of(bench_tests, first=not repeat):
                sizes = [bench_test_sizes(bench_test.test) for bench_test in process]
                seconds += load_s + (GdnSettings().samples + 1) * sum(s[0] / pp + s[1] / tg for s in sizes)
        # A profile is the warm-up too.
        return seconds + load_s * (not any(bench_test.profiled for bench_test in bench_tests))


def _figure(figures: Figures, model: str, environment: str) -> float:
    """A model with no figure of its own takes the median of all."""
    return median(figures.get((model, environment)) or figures.get((model, "")) or figures["", ""])


def _rows(path: Path) -> list[dict[str, str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))
    except OSError as error:
        raise InputError.at(path, None, str(error.strerror)) from None


def _figures(rows: list[dict[str, str]], column: str) -> Figures:
    figures: Figures = defaultdict(list)
    for row in (row for row in rows if row[column]):
        model = re.sub(r"-\d{5}-of-\d{5}$", "", row["model"])
        for key in ((model, row["env"]), (model, ""), ("", "")):
            figures[key].append(float(row[column]))
    return dict(figures)


def read_machine(folder: Path) -> Machine:
    """The models with a load time, and then those with the most results."""
    load_s = _figures(_rows(folder / "loadtime_summary.csv"), "avg_elapsed_s")
    rows = [row for row in _rows(folder / "timeseries.csv") if row["env"] in ENVIRONMENTS]
    speeds = {
        test[:2]: _figures([r for r in rows if r["test"] == test], "ts_mean") for test in ("pp512", "tg128")
    }
    measured = [model for model, environment in speeds["pp"] if model and not environment]
    measured.sort(key=lambda model: ((model, "") not in load_s, -len(speeds["pp"][model, ""])))
    models = sorted(measured[:MODELS], key=lambda model: -_figure(speeds["pp"], model, ""))
    faults = [_STATUSES.get(row["kind"], Status.CRASHED) for row in _rows(folder / "failures.csv")]
    return Machine(models, load_s, speeds, faults)

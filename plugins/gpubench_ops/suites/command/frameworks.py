"""Reads the JSON of Google Benchmark and of pytest-benchmark: each benchmark's time for one iteration."""

from collections import defaultdict
from typing import Any

from gpubench_ops.records import Metric
from gpubench_ops.records.units import conversion_factor
from gpubench_ops.suites.command.output import NoNumber, json_objects, number, quoted
from gpubench_ops.suites.command.settings import Format

ITERATION_US = Metric(name="iteration_us", unit="us", better="lower", quantity="speed")

# A benchmark's samples in microseconds, or why it has none.
Timing = list[float] | NoNumber


def timings(format_name: Format, text: str) -> dict[str, Timing]:
    """Returns each benchmark's timing, by name. One that skipped itself is left out. Raises NoNumber."""
    lists = [rows for document in json_objects(text) if isinstance(rows := document.get("benchmarks"), list)]
    by_name: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for row in (row for listed in lists for row in listed if isinstance(row, dict)):
        name = row.get("fullname") or row.get("run_name") or row.get("name")
        # A fitted complexity is no benchmark.
        if name and not row.get("skipped") and row.get("aggregate_name") not in ("BigO", "RMS"):
            by_name[str(name)].append(row)
    if not by_name:
        raise NoNumber(f"the output has no benchmark in {format_name}'s JSON; it ends with {quoted(text)}")
    found: dict[str, Timing] = {}
    for name, own in by_name.items():
        try:
            found[name] = (_google if format_name == "google-benchmark" else _pytest)(name, own)
        except NoNumber as fault:
            found[name] = fault
    return found


def _google(name: str, rows: list[dict[str, Any]]) -> list[float]:
    if failed := next((row for row in rows if row.get("error_occurred")), None):
        raise NoNumber(f"{name} reports the error {quoted(str(failed.get('error_message')))}")
    samples = []
    # With --benchmark_report_aggregates_only there are no repetitions.
    for row in [r for r in rows if not r.get("aggregate_name")] or [
        r for r in rows if r["aggregate_name"] == "median"
    ]:
        if (factor := conversion_factor(str(row.get("time_unit")), ITERATION_US.unit)) is None:
            raise NoNumber(f"{name} has the unknown time_unit {row.get('time_unit')!r}")
        samples.append(number(row.get("real_time"), f"the real_time of {name}") * float(factor))
    if not samples:
        raise NoNumber(f"{name} has neither a repetition nor a median")
    return samples


def _pytest(name: str, rows: list[dict[str, Any]]) -> list[float]:
    stats: list[dict[str, Any]] = [row["stats"] if isinstance(row.get("stats"), dict) else {} for row in rows]
    return [1e6 * number(one.get("median"), f"the median of {name}") for one in stats]

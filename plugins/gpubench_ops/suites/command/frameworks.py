"""Reads the JSON of benchmark frameworks: each benchmark's time for one iteration."""

from collections import defaultdict
from typing import Any

from gpubench_ops.records import Metric
from gpubench_ops.records.units import conversion_factor
from gpubench_ops.suites.command.output import Cases, NoNumber, json_objects, number, quoted
from gpubench_ops.suites.command.settings import Format

ITERATION_US = Metric(name="iteration_us", unit="us", better="lower", quantity="speed")

Row = dict[str, Any]


def timings(format_name: Format, text: str) -> Cases:
    """Returns each benchmark's samples in microseconds. One that skipped itself is left out. Raises NoNumber."""
    key, read = _FORMATS[format_name]
    documents = json_objects(text)
    lists = [rows for one in documents if isinstance(rows := one.get(key), list)] if key else [documents]
    by_name: dict[str, list[Row]] = defaultdict(list)
    for row in (row for listed in lists for row in listed if isinstance(row, dict)):
        if name := _name(format_name, row):
            by_name[str(name)].append(row)
    if not by_name:
        raise NoNumber(f"the output has no benchmark in {format_name}'s JSON; it ends with {quoted(text)}")
    found: Cases = {}
    for name, own in by_name.items():
        try:
            found[name] = read(name, own)
        except NoNumber as fault:
            found[name] = fault
    return found


def _name(format_name: Format, row: Row) -> object:
    if format_name == "criterion":
        return row.get("reason") == "benchmark-complete" and row.get("id")
    if format_name == "hyperfine":
        return row.get("command")
    if row.get("skipped") or row.get("aggregate_name") in ("BigO", "RMS"):  # a fitted complexity
        return None
    return row.get("fullname") or row.get("run_name") or row.get("name")


def _microseconds(name: str, row: Row, key: str, unit_key: str) -> float:
    if (factor := conversion_factor(str(row.get(unit_key)), ITERATION_US.unit)) is None:
        raise NoNumber(f"{name} has the unknown {unit_key} {row.get(unit_key)!r}")
    return number(row.get(key), f"the {key} of {name}") * float(factor)


def _object(row: Row, key: str) -> Row:
    return found if isinstance(found := row.get(key), dict) else {}


def _google(name: str, rows: list[Row]) -> list[float]:
    if failed := next((row for row in rows if row.get("error_occurred")), None):
        raise NoNumber(f"{name} reports the error {quoted(str(failed.get('error_message')))}")
    samples = []
    # With --benchmark_report_aggregates_only there are no repetitions.
    for row in [r for r in rows if not r.get("aggregate_name")] or [
        r for r in rows if r["aggregate_name"] == "median"
    ]:
        samples.append(_microseconds(name, row, "real_time", "time_unit"))
    if not samples:
        raise NoNumber(f"{name} has neither a repetition nor a median")
    return samples


def _pytest(name: str, rows: list[Row]) -> list[float]:
    return [1e6 * number(_object(row, "stats").get("median"), f"the median of {name}") for row in rows]


def _hyperfine(name: str, rows: list[Row]) -> list[float]:
    if len(rows) > 1:
        raise NoNumber(f"{len(rows)} commands are called {name}; give each its own with --command-name")
    codes = rows[0].get("exit_codes")
    # With --ignore-failure it also times the runs that failed. One that a signal ended has null.
    if failed := [code for code in codes if code != 0] if isinstance(codes, list) else []:
        raise NoNumber(f"{name} failed in {len(failed)} of hyperfine's runs")
    return [1e6 * number(rows[0].get("median"), f"the median of {name}")]


def _criterion(name: str, rows: list[Row]) -> list[float]:
    return [_microseconds(name, _object(row, "typical"), "estimate", "unit") for row in rows]


# The key of each one's list of benchmarks, and their reader. Criterion prints an object for each.
_FORMATS = {
    "google-benchmark": ("benchmarks", _google),
    "pytest-benchmark": ("benchmarks", _pytest),
    "hyperfine": ("results", _hyperfine),
    "criterion": ("", _criterion),
}

"""What each column of a history table means, and what its words stand for."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import Row, Table, column_name, read_table
from gpubench_ops.importers.reading import LOAD_SUITE, OTHER_SUITE, THROUGHPUT_SUITE, ImportOptions
from gpubench_ops.llama.logs.bench_row import bench_test_name, bench_test_sizes
from gpubench_ops.records import LOAD_S, TOKENS_PER_S, WALL_S, WATCHED_PURPOSES, Direction, Scalar
from gpubench_ops.records.metric import SHARED_METRICS
from gpubench_ops.records.units import UNKNOWN_UNIT, conversion_factor
from gpubench_ops.runner.registry import all_metrics
from gpubench_ops.warehouse.export import COLUMNS as EXPORT_COLUMNS
from gpubench_ops.warehouse.export import from_spreadsheet_text

# Each column, and its other names that need no option.
COLUMNS: dict[str, tuple[str, ...]] = {
    "date": ("night",),
    "environment": ("env",),
    "model": (),
    "test": (),
    "metric": (),
    "value": ("avg_ts", "ts_mean"),
    "host": (),
    "gpu": (),
    "variant": (),
    "build": ("build_commit", "build_number"),
    "driver": (),
    "image": (),
    "status": ("log_status",),
    "unit": (),
    "better": (),
}
_FINGERPRINT_COLUMNS = ("build", "driver", "image", "kernel")
# llama-bench's spread is a result, and its build number repeats the commit: neither is a rival cause.
_NO_CAUSES = ("stddev_ts", "ts_stddev", "build_number")
_PARAMS = TypeAdapter(dict[str, Scalar])
_PARAM_NAMES = {"fa": "flash_attn", "ub": "n_ubatch", "ubatch": "n_ubatch"}
# The shared metrics are recognised in any spelling. A suite's own is only by its exact name.
_SHARED = {metric.name: metric for metric in SHARED_METRICS}
_SHARED |= dict.fromkeys(["t_s", "tok_s", "tokens_s", "tps", "tokens_per_second"], TOKENS_PER_S)
_HIGHER = re.compile(
    r"(?:^|_)(?:per_s|per_sec|per_second|throughput|speed|[gt]?flops|fps|qps|bandwidth)(?:_|$)"
)
_LOWER = re.compile(r"_(?:s|ms|us|ns|[kmg]i?b|bytes)$|(?:^|_)(?:latency|time|seconds|memory|vram|ppl)(?:_|$)")
_UNIT = re.compile(r"(?<!_per)_(s|ms|us|ns|mib|gib)$")


@dataclass(frozen=True)
class Layout:
    table: Table
    params: tuple[str, ...]
    fingerprint: tuple[str, ...]
    has_status: bool
    status_is_the_logs: bool  # and not the row's own: the run finished this row, and failed later
    is_export: bool  # then its cells are escaped, and not every row belongs in a history

    def text(self, row: Row, column: str) -> str | None:
        text = row.text(column)
        return from_spreadsheet_text(text) if text and self.is_export else text

    def is_history(self, row: Row) -> bool:
        # Release 0.1.0 exported values whose samples held "nan" or "inf", in quotes, without quarantining them.
        quarantined = row.text("quarantine") or row.text("excluded") or '"' in (row.text("samples") or "")
        return not self.is_export or (row.text("purpose") in WATCHED_PURPOSES and not quarantined)


def open_history(path: Path, options: ImportOptions) -> Layout:
    given = {"date": options.date, "environment": options.environment, "model": options.model}
    required = [name for name in ("date", "environment", "model", "test", "value") if not given.get(name)]
    aliases = {name: (name, *others) for name, others in COLUMNS.items()}
    aliases |= {name: (theirs, *aliases.get(name, (name,))) for name, theirs in options.columns.items()}
    table = read_table(path, required=required, aliases=aliases)
    params = tuple(column_name(name) for name in options.params)
    ignored = {column_name(name) for name in options.ignore}
    headings = {column_name(cell).replace("_", "") for cell in table.header.cells}
    for name in (*options.columns.values(), *params, *ignored):
        if column_name(name).replace("_", "") not in headings:
            cause = f"an option names the column {name!r}, but there are only {', '.join(table.columns)}"
            raise InputError.at(path, table.header.line, cause)
    for name in sorted(ignored & {*params, *(COLUMNS.keys() - {*_FINGERPRINT_COLUMNS, "status"})}):
        cause = (
            f"--ignore {name} is not used: it keeps a column out of the fingerprint, and {name} is not in it"
        )
        raise InputError.at(path, table.header.line, cause)
    status = table.header.positions.get("status")
    is_export = {"purpose", "params", "result_id"} <= set(table.columns)
    own = {*COLUMNS, *_NO_CAUSES, *(EXPORT_COLUMNS if is_export else ())} - {*_FINGERPRINT_COLUMNS}
    fingerprint = tuple(column for column in table.columns if column not in {*own, *params, *ignored})
    return Layout(
        table,
        params,
        fingerprint,
        status is not None and not ignored & {*aliases["status"]},
        status is not None and column_name(table.header.cells[status]) == "log_status",
        is_export,
    )


def params_of(row: Row, layout: Layout) -> dict[str, Scalar]:
    """The row's test parameters, named and typed as live series have them."""
    params: dict[str, Scalar] = {}
    if layout.is_export:
        try:
            params = _PARAMS.validate_json(row.text("params") or "{}")
        except ValidationError:
            raise row.error('params is not a JSON object such as {"n_ubatch": 512}') from None
    for column in layout.params:
        if (text := row.text(column)) is None:
            continue
        switch = {"true": 1, "on": 1, "false": 0, "off": 0}.get(text.lower())
        number = row.number(column) if re.fullmatch(r"-?\d+(?:[.,]\d+)?", text) else switch
        value = text if number is None else int(number) if float(number).is_integer() else number
        params[_PARAM_NAMES.get(column, column)] = value
    return params


def point_of(row: Row, layout: Layout, default: Direction | None) -> tuple[str, str, str, str, Direction]:
    """The row's suite, test, metric, unit and direction."""
    test, name = layout.text(row, "test"), layout.text(row, "metric")
    if test is None:
        raise row.error("the test is empty")
    try:
        test, from_llama_bench = bench_test_name(*bench_test_sizes(test)), True
    except InputError:
        from_llama_bench = False
    if name is None and (not from_llama_bench or "metric" in row.table.columns):
        raise row.error(f"the test {test!r} has no metric; name one in a column called metric")
    name = name or TOKENS_PER_S.name
    suite = THROUGHPUT_SUITE if from_llama_bench else OTHER_SUITE
    unit = row.text("unit") or row.unit("value")
    if shared := _SHARED.get(column_name(name)):
        unit = shared.unit if unit is None or _SHARED.get(column_name(unit)) == shared else unit
        if conversion_factor(unit, shared.unit) is None:
            raise row.error(
                f"{shared.name} is in {shared.unit}, not {unit!r}; convert it, or rename the metric"
            )
        if shared in (LOAD_S, WALL_S) and not from_llama_bench:
            suite = LOAD_SUITE
        return suite, test, shared.name, unit, shared.better
    declared = all_metrics().get(name)
    if declared and conversion_factor(unit or declared.unit, declared.unit):
        return suite, test, name, unit or declared.unit, declared.better
    suffix = _UNIT.search(column_name(name))
    unit = unit or (suffix[1].replace("mib", "MiB").replace("gib", "GiB") if suffix else UNKNOWN_UNIT)
    return suite, test, name, unit, _direction(row, name, default)


def _direction(row: Row, metric: str, default: Direction | None) -> Direction:
    stated = (row.text("better") or default or "").lower()
    if stated == "higher" or (not stated and _HIGHER.search(column_name(metric.replace("/", " per ")))):
        return "higher"
    # Rates are often spelled images_s or gb_s, so only a known word before _s makes it a time.
    name = column_name(metric)
    is_rate = re.search(r"(?:s|b|tok|img|it|req)_s$", name)
    if stated == "lower" or (not stated and _LOWER.search(name) and not is_rate):
        return "lower"
    raise row.error(
        f"is a higher or a lower {metric!r} better? Say so with --better, or in a column `better`"
    )

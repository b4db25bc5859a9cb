"""Do a series page and the nightly analysis hold up as the warehouse grows?

    python -m benchmarks.warehouse.dashboard_scale [--postgres postgresql://user@127.0.0.1/postgres]

Fills two warehouses with simulated histories: 500 and 5,000 series of 365 nights. Targets: in the larger a series
page takes at most 1.5 times as long, and Last night and the matrix twice; analysing one more night grows no faster
than the data, in under 1 GiB. Pages are asked of the two in turn, and the small analysis runs before and after the
large one, so that a busy moment hits both. CPU time and memory are the analysing process's own; a PostgreSQL server's
work shows only in the wall time.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

from fastapi.testclient import TestClient
from sqlalchemy import Select, Table, column, false, func, insert, literal, select, table, text, true, update

from benchmarks.warehouse.import_scale import ENVIRONMENTS, MEMORY_LIMIT_MIB, TESTS, Cost, empty_warehouse
from gpubench_ops.alerts.detection import analyse
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import TOKENS_PER_S, Environment, Job, Model, Purpose, Result, Status, new_id
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.loading import load_results
from gpubench_ops.warehouse.tables.alerts import Watch
from gpubench_ops.warehouse.tables.base import Base
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series
from gpubench_ops.web.app import create_app
from gpubench_ops.web.visit import Visitor

PAGE_LIMIT = 1.5
FIRST_NIGHT = date(2025, 1, 1)
MORNING_PAGES, MORNING_LIMIT = ("", "matrix"), 2
OTHER_PAGES = ("series", "results", "compare?by=build")
NOISE = table("simulated_noise", column("id"), column("factor"))
NOISE_VALUES = 10007  # a prime, so that each series walks through them with its own stride


def first_night(series: int) -> list[Result]:
    levels, started = random.Random(0), datetime.combine(FIRST_NIGHT, datetime.min.time(), UTC)
    points = tuple(TOKENS_PER_S.at(test, n_ubatch=512) for test in TESTS)
    results = []
    for number in range(series // len(TESTS)):
        model, environment = divmod(number, ENVIRONMENTS)
        job = Job(
            suite="gdn",
            purpose=Purpose.NIGHTLY,
            night=FIRST_NIGHT,
            host="box",
            points=points,
            environment=Environment(name=f"env-{environment}"),
            model=Model(name=f"simulated-{model}"),
        )
        measured = tuple(point.measured([[levels.uniform(20, 2000)] * 5] * 3) for point in points)
        results.append(
            Result(
                id=new_id(),
                job=job,
                status=Status.OK,
                measurements=measured,
                started_at=started,
                finished_at=started,
            )
        )
    return results


def copy_of(source: Table, changes: dict[str, Any]) -> tuple[list[str], Select[Any]]:
    """A table's rows with some columns changed, and without those changed to None."""
    columns = {c.name: changes.get(c.name, c) for c in source.c if changes.get(c.name, c) is not None}
    return list(columns), select(*columns.values())


def fill(url: str, series: int, nights: int) -> None:
    """The database copies the first night, with 1% noise, a new build each night and a new driver every 60."""
    results, measurements = Base.metadata.tables["results"], Base.metadata.tables["measurements"]
    os.environ["GPUBENCH_WAREHOUSE"] = url
    noise, warehouse = random.Random(1), open_warehouse()
    with warehouse.writing() as session:
        load_results(session, first_night(series), {})
        session.execute(text("CREATE TEMPORARY TABLE simulated_noise (id INTEGER PRIMARY KEY, factor FLOAT)"))
        session.execute(
            insert(NOISE), [{"id": i, "factor": noise.gauss(1, 0.01)} for i in range(NOISE_VALUES)]
        )
        last_id = session.scalar(select(func.max(MeasurementRow.id)))
        for number in range(1, nights + 1):
            night, key = FIRST_NIGHT + timedelta(days=number), f"{number:04}"
            fields = {"build": f"c{number:06x}", "driver": f"25.{number // 60}.0"}
            session.execute(insert(FingerprintRow), [{"id": key, "fields": fields, **fields}])
            moment = literal(datetime.combine(night, datetime.min.time(), UTC), results.c.started_at.type)
            own = {"id": results.c.id + key, "job_id": results.c.job_id + key, "fingerprint_id": literal(key)}
            when = {"night": literal(night), "started_at": moment, "finished_at": moment, "analysed": true()}
            names, rows = copy_of(results, own | when)
            session.execute(insert(results).from_select(names, rows.where(results.c.night == FIRST_NIGHT)))
            factor = select(NOISE.c.factor).where(
                NOISE.c.id == measurements.c.series_id * number % NOISE_VALUES
            )
            value = measurements.c.value * factor.scalar_subquery()
            changes = {
                "id": None,
                "result_id": measurements.c.result_id + key,
                "night": literal(night),
                "value": value,
            }
            names, rows = copy_of(measurements, changes)
            session.execute(insert(measurements).from_select(names, rows.where(measurements.c.id <= last_id)))
        session.execute(update(ResultRow).where(ResultRow.night == FIRST_NIGHT).values(analysed=True))
        session.execute(insert(Watch).from_select([Watch.series_id, Watch.dirty], select(Series.id, false())))
        if warehouse.engine.dialect.name == "postgresql":
            session.execute(text("ANALYZE"))  # as its autovacuum would have, over a year
    warehouse.close()


def analyse_last_night(url: str, nights: int) -> Cost:
    """Runs in a process of its own. Starting Python is not counted, since that would flatter the ratio."""
    os.environ["GPUBENCH_WAREHOUSE"] = url
    warehouse = open_warehouse()
    with warehouse.writing() as session:
        last = ResultRow.night == FIRST_NIGHT + timedelta(days=nights)
        session.execute(update(ResultRow).where(last).values(analysed=False))
    wall, cpu = time.monotonic(), time.process_time()
    analyse(warehouse, AlertSettings())
    wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    # ru_maxrss would count the parent that this process was forked from.
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return Cost(wall, cpu, int(peak_kib) / 1024)


def analysis_cost(url: str, nights: int) -> Cost:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(analyse_last_night, (url, nights))


def page_seconds(client: TestClient, path: str, expected: str = "</html>") -> float:
    started = time.perf_counter()
    answer = client.get(f"/{path}")
    seconds = time.perf_counter() - started
    if answer.status_code != 200 or expected not in answer.text:
        raise SystemExit(f"/{path} gave {answer.status_code}, without {expected!r}")
    return seconds


def pages_hold(name: str, urls: list[str], sizes: list[int], nights: int) -> bool:
    clients = []
    for url in urls:
        os.environ["GPUBENCH_WAREHOUSE"] = url  # read at the first request
        clients.append(TestClient(create_app(lambda: Visitor("benchmark", may_edit=False))))
        page_seconds(clients[-1], "series/1")
    del os.environ["GPUBENCH_WAREHOUSE"]
    choice, whole = random.Random(2), f"<b>{nights + 1:,}</b>Nights"
    turns = [
        [
            page_seconds(c, f"series/{choice.randint(1, size)}", whole)
            for c, size in zip(clients, sizes, strict=True)
        ]
        for _ in range(40)
    ]
    small, large = map(statistics.median, zip(*turns, strict=True))
    met: bool = large / small <= PAGE_LIMIT
    print(
        f"{name} series page: {1000 * small:.0f} ms, {1000 * large:.0f} ms: x{large / small:.2f}: {verdict(met)}"
    )
    for path in MORNING_PAGES:
        turns = [[page_seconds(client, path, "simulated-") for client in clients] for _ in range(9)]
        small, large = map(statistics.median, zip(*turns, strict=True))
        holds = large / small <= MORNING_LIMIT
        print(
            f"{name} /{path}: {small:.2f} s, {large:.2f} s: x{large / small:.2f}: {verdict(holds)}",
            flush=True,
        )
        met = met and holds
    for path in OTHER_PAGES:
        print(f"{name} /{path}: " + ", ".join(f"{page_seconds(c, path):.2f} s" for c in clients), flush=True)
    return met


def analysis_holds(name: str, urls: list[str], sizes: list[int], nights: int) -> bool:
    costs = []
    for which in (0, 1, 0):
        costs.append(cost := analysis_cost(urls[which], nights))
        figures = f"{cost.wall_s:.1f} s wall, {cost.cpu_s:.1f} s CPU, {cost.peak_mib:.0f} MiB"
        print(f"{name} analysis of {sizes[which]} series: {figures}", flush=True)
    before, large, after = costs
    data = sizes[1] / sizes[0]
    cpu, wall = (
        2 * large.cpu_s / (before.cpu_s + after.cpu_s),
        2 * large.wall_s / (before.wall_s + after.wall_s),
    )
    met = max(cpu, wall) <= data and large.peak_mib < MEMORY_LIMIT_MIB
    print(f"{name} analysis, data x{data:g}: CPU x{cpu:.1f}, wall x{wall:.1f}: {verdict(met)}")
    return met


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--postgres", metavar="URL", help="use this server, in databases of its own, not SQLite"
    )
    parser.add_argument("--series", type=int, nargs=2, default=[500, 5000])
    parser.add_argument("--nights", type=int, default=365)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for variable in [variable for variable in os.environ if variable.startswith("GPUBENCH_")]:
            del os.environ[variable]
        os.environ["GPUBENCH_HOME"] = folder
        urls = [stack.enter_context(empty_warehouse(arguments.postgres, Path(folder))) for _ in range(2)]
        for url, size in zip(urls, arguments.series, strict=True):
            fill(url, size, arguments.nights)
        case = ("PostgreSQL" if arguments.postgres else "SQLite", urls, arguments.series, arguments.nights)
        return 0 if all([analysis_holds(*case), pages_hold(*case)]) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Does `gpubench import` grow no faster than its data, in under 1 GiB?

    python -m benchmarks.warehouse.import_scale [--postgres postgresql://user@127.0.0.1/postgres]

Imports simulated history tables of 500 and 5,000 series of 365 nights, each into an empty warehouse. The cost
of importing one row (starting Python and the gate) is taken off both, since it would flatter the ratio. The
small ones run before and after the large one, in case the machine's speed drifts. CPU time and memory are the
command's own, so a PostgreSQL server's work shows only in the wall time.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import create_engine, make_url, text

TESTS = ("pp512", "pp1024", "pp2048", "tg128", "pp2048 @ d32768")
ENVIRONMENTS = 10
MEMORY_LIMIT_MIB = 1024
COMMAND = "import sys; from gpubench_ops.cli.main import main; sys.exit(main())"


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float

    def averaged(self, other: "Cost") -> "Cost":
        return Cost(*((mine + theirs) / 2 for mine, theirs in zip(self, other, strict=True)))


def write_history(path: Path, series: int, nights: int) -> None:
    """Series by series, the order that is hardest to group into nights."""
    noise = random.Random(0)
    days = [date(2025, 1, 1) + timedelta(days=night) for night in range(nights)]
    with path.open("w") as table:
        table.write("date,environment,model,test,metric,value,build,driver\n")
        for number in range(series):
            job, test = divmod(number, len(TESTS))
            model, environment = divmod(job, ENVIRONMENTS)
            names = f"env-{environment},simulated-{model},{TESTS[test]},tokens_per_s"
            level = noise.uniform(20, 2000)
            for night, day in enumerate(days):
                value = noise.gauss(level, level / 100)
                table.write(f"{day},{names},{value:.2f},c{night:06x},25.{night // 60}.0\n")


@contextmanager
def empty_warehouse(server: str | None, folder: Path) -> Iterator[str]:
    name = f"import_scale_{uuid.uuid4().hex}"
    if server is None:
        yield f"sqlite:///{folder / name}.db"
        return
    url = make_url(server).set(drivername="postgresql+psycopg")
    with create_engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        connection.execute(text(f"CREATE DATABASE {name}"))
        try:
            yield url.set(database=name).render_as_string(hide_password=False)
        finally:
            connection.execute(text(f"DROP DATABASE {name} WITH (FORCE)"))


def measure(series: int, nights: int, server: str | None) -> Cost:
    with tempfile.TemporaryDirectory() as folder, empty_warehouse(server, Path(folder)) as url:
        write_history(Path(folder, "history.csv"), series, nights)
        variables = {name: value for name, value in os.environ.items() if not name.startswith("GPUBENCH_")}
        started = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, "-c", COMMAND, "import", "history.csv"],
            cwd=folder,
            env=variables | {"GPUBENCH_HOME": folder, "GPUBENCH_WAREHOUSE": url},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        cost = Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
        if status:
            sys.exit("the import failed")
        with create_engine(url).connect() as connection:
            stored = connection.scalar(text("SELECT count(value) FROM measurements"))
        if stored != series * nights:
            sys.exit(f"{stored} of {series * nights} rows were stored")
        return cost


def compare(name: str, server: str | None, sizes: list[int], nights: int) -> bool:
    costs = []
    for series, length in [(1, 1), (sizes[0], nights), (sizes[1], nights), (sizes[0], nights), (1, 1)]:
        costs.append(cost := measure(series, length, server))
        figures = f"{cost.wall_s:7.1f} s wall {cost.cpu_s:7.1f} s CPU {cost.peak_mib:5.0f} MiB"
        print(f"{name:10} {series:5} series x {length:3} nights {figures}", flush=True)
    fixed_before, small_before, large, small_after, fixed_after = costs
    fixed, small = fixed_before.averaged(fixed_after), small_before.averaged(small_after)
    data = sizes[1] / sizes[0]
    cpu = (large.cpu_s - fixed.cpu_s) / (small.cpu_s - fixed.cpu_s)
    wall = (large.wall_s - fixed.wall_s) / (small.wall_s - fixed.wall_s)
    whole = f"{large.cpu_s / small.cpu_s:.1f} and {large.wall_s / small.wall_s:.1f} with the start"
    met = max(cpu, wall) <= data and large.peak_mib < MEMORY_LIMIT_MIB
    verdict = "met" if met else "MISSED"
    print(f"{name:10} data x{data:g}: CPU x{cpu:.1f}, wall x{wall:.1f} ({whole}): {verdict}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--postgres", metavar="URL", help="use this server, in a database of its own, not SQLite"
    )
    parser.add_argument("--series", type=int, nargs=2, default=[500, 5000])
    parser.add_argument("--nights", type=int, default=365)
    arguments = parser.parse_args()
    name = "PostgreSQL" if arguments.postgres else "SQLite"
    return 0 if compare(name, arguments.postgres, arguments.series, arguments.nights) else 1


if __name__ == "__main__":
    sys.exit(main())

"""What does it cost to judge one more night, after a year of them?

    python -m benchmarks.warehouse.nightly_analysis [--series 5000] [--nights 365] [--controls]

Fills a SQLite warehouse with the simulated histories of dashboard_scale.py. It judges all but the last night, which
is a replay of everything, and then, in a new process, the last night. Target: 15 CPU seconds for 5,000 series without
controls. It then judges some series from their start again, and fails if a verdict differs.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from sqlalchemy import insert, literal, null, select, update

from benchmarks.warehouse.dashboard_scale import FIRST_NIGHT, copy_of, fill, verdict
from gpubench_ops.alerts.detection import analyse
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import Purpose
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.alerts import AlertMember, Watch
from gpubench_ops.warehouse.tables.base import Base
from gpubench_ops.warehouse.tables.results import FingerprintRow, ResultRow

TARGET_S_A_SERIES = 15 / 5000
CONTROL_NIGHTS = 21
SERIES_REPLAYED = 200


def add_controls(nights: int) -> None:
    """Pairs each night with an older build, which moves on every three weeks and at each new driver."""
    results, measurements = Base.metadata.tables["results"], Base.metadata.tables["measurements"]
    noise, moved, build = random.Random(3), 0, ""
    with open_warehouse().writing() as session:
        for number in range(2, nights + 1):
            if number == 2 or number - moved == CONTROL_NIGHTS or not number % 60:
                moved, build = number, f"c{number - 1:06x}"
            tonight, key = results.c.night == FIRST_NIGHT + timedelta(days=number), f"{number:04}c"
            fields = {"build": build, "driver": f"25.{number // 60}.0"}
            session.execute(insert(FingerprintRow), [{"id": key, "fields": fields, **fields}])
            session.execute(
                update(results).where(tonight).values(experiment=results.c.id, pair=0, side="new")
            )
            constants = {"purpose": "control", "side": "old", "side_build": build, "fingerprint_id": key}
            own: dict[str, Any] = {name: literal(value) for name, value in constants.items()}
            names, rows = copy_of(results, own | {"id": results.c.id + "c"})
            session.execute(insert(results).from_select(names, rows.where(tonight)))
            factor = 1 + noise.gauss(0, 0.007)
            own = {
                "id": None,
                "result_id": measurements.c.result_id + "c",
                "value": measurements.c.value * factor,
            }
            names, rows = copy_of(measurements, own)
            chosen = measurements.c.result_id.in_(select(results.c.id).where(tonight))
            session.execute(insert(measurements).from_select(names, rows.where(chosen)))


def judging_seconds() -> float:
    """Starting Python is not counted."""
    warehouse, started = open_warehouse(), time.process_time()
    analyse(warehouse, AlertSettings())
    return time.process_time() - started


def in_a_new_process(work: Callable[[], float]) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work)


def change(*statements: Any) -> None:
    with open_warehouse().writing() as session:
        for statement in statements:
            session.execute(statement)


def verdicts() -> list[Any]:
    with open_warehouse().reading() as session:
        columns = (column for column in Watch.__table__.c if column.name != "bookmark")
        return [
            set(map(repr, session.execute(query)))
            for query in (select(*columns), select(AlertMember.__table__))
        ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--series", type=int, default=5000)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--controls", action="store_true", help="give each night one pair with a control")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPUBENCH_HOME"] = folder
        fill(f"sqlite:///{folder}/warehouse.db", arguments.series, arguments.nights)
        if arguments.controls:
            add_controls(arguments.nights)
        last = update(ResultRow).where(ResultRow.night == FIRST_NIGHT + timedelta(days=arguments.nights))
        change(last.values(purpose=Purpose.MANUAL.value), update(Watch).values(dirty=True))
        everything = in_a_new_process(judging_seconds)
        change(
            last.values(purpose=Purpose.NIGHTLY.value, analysed=False),
            last.filter_by(side="old").values(purpose=Purpose.CONTROL.value),
        )
        one_night = in_a_new_process(judging_seconds)
        found = verdicts()
        change(update(Watch).where(Watch.series_id <= SERIES_REPLAYED).values(dirty=True, bookmark=null()))
        in_a_new_process(judging_seconds)
        agrees = verdicts() == found
    met = one_night <= TARGET_S_A_SERIES * arguments.series
    print(
        f"{arguments.series:,} series of {arguments.nights} nights, judged from their start: {everything:.1f} s CPU"
    )
    print(f"one more night: {one_night:.1f} s CPU, x{one_night / everything:.2f}: {verdict(met)}")
    print(f"a replay gives the same verdicts: {verdict(agrees)}")
    return 0 if met and agrees else 1


if __name__ == "__main__":
    sys.exit(main())
